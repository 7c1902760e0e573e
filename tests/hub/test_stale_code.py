"""Writing over a checkpoint of the first release deletes that release's code, and none of the user's."""

import pytest

from hf_lmtools.storage.model_folder import ModelFolder
from tests.hub.helpers import first_release_code, hosted_bridge
from tests.hub.loopback import Repo
from tests.models.lmtools.helpers import make_model

MINE = {"my_script.py": b"print(1)\n", "nn_mine.py": b"", "nn_steps.py": b"# Edited by its owner.\n"}


def code_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def saved_code(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return code_in(folder)


def pushed_over(hub, part, files):
    hub.repos["model", "owner/old"] = repo = Repo({"name": repr(sorted(files.items()))})
    repo.commit("main", files, "the first release")
    part.push_to_hub("owner/old")
    assert repo.messages[2:] == ["Upload with hf-lmtools"]
    return {name: content for name, content in repo.files.items() if name.endswith(".py")}


@pytest.mark.parametrize("pushed", [0, 1], ids=["model", "processor"])
def test_pushing_either_half_of_a_bridge_upgrades_the_code_of_both(hub, backbones, tmp_path, pushed):
    parts, old = hosted_bridge(backbones), first_release_code("xbridge")
    mine = MINE | {"copy/nn_views.py": old["nn_views.py"]}
    assert pushed_over(hub, parts[pushed], old | mine) == saved_code(tmp_path, *parts) | mine


def test_old_code_stays_on_the_hub_if_the_users_code_imports_it(hub, tmp_path):
    old, model = first_release_code("lmtools"), make_model()
    mine = {"mine.py": b"from .nn_hub_ready import HubReady\n"}
    needed = {name: old[name] for name in ("nn_hub_ready.py", "nn_export.py")}
    assert pushed_over(hub, model, old | mine) == saved_code(tmp_path, model) | mine | needed


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
def test_a_folder_is_upgraded_in_place(tmp_path, line_end):
    old = {name: code.replace(b"\n", line_end) for name, code in first_release_code("lmtools").items()}
    write(tmp_path, old | MINE)
    (model := make_model()).save_pretrained(tmp_path)
    assert code_in(tmp_path) == saved_code(tmp_path / "fresh", model) | MINE


def test_a_command_keeps_edited_code_and_the_users_modules_that_it_imports(tmp_path):
    old, model = first_release_code("lmtools"), make_model()
    mine = MINE | {"nn_views.py": old["nn_views.py"] + b"from .nn_mine import helper\n"}
    write(tmp_path, old | mine | {"config.json": b'{"model_type": "lmtools"}', "validation.json": b'{"loss": 1.0}'})
    with (folder := ModelFolder(tmp_path)).locked():
        folder.replace_model(model.save_pretrained)
    assert code_in(tmp_path) == saved_code(tmp_path / "fresh", model) | mine
