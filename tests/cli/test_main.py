import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hf_lmtools.cli import train_xbridge
from hf_lmtools_command import COMMANDS, main
from tests.tiny import GERMAN, ROWS, write_corpus
from tests.training.helpers import run_on_two_processes

CONFIGS = Path(__file__).parents[2] / "configs/xbridge"
BRIEF = ["--warm_start.encoder_steps=2", "--warm_start.decoder_steps=2"]
BRIEF += ["--stage1.max_steps=2", "--stage1_decoder.max_steps=2", "--stage2.max_steps=1", "--stage3.max_steps=1"]
BRIEF += ["--route_rows=0", "--training.scored_rows=1", "--training.logging_strategy=no"]


def parse(config, *flags):
    return train_xbridge.recipe_from(
        train_xbridge.parser().parse_args([f"--config={config}", "--output_dir=out", *flags])
    )


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_recipe_trains(backbones, tmp_path, capsys, config):
    flags = [f"--translator={backbones['nllb']}", f"--llm={backbones['llama']}", f"--data={write_corpus(tmp_path)}"]
    flags += ["--languages", "de", "fr", f"--output_dir={tmp_path}/out", "--synthetic_sources=false", "--json", *BRIEF]
    if is_for_a_task := "--task_data" in config.read_text().partition("\n")[0]:
        (tmp_path / "task.json").write_text(json.dumps(ROWS * 2))
        flags += [f"--task_data={tmp_path}/task.json"]
    assert main(["train", "xbridge", f"--config={config.stem}", *flags]) == 0
    printed = capsys.readouterr()
    assert "english_chrf" in json.loads(printed.out)["validation"]["stage3" if is_for_a_task else "stage1"]
    assert "100%" in printed.err and "' -> " in printed.err


@pytest.mark.slow
def test_the_command_trains_on_two_processes(backbones, tmp_path):
    flags = [f"--translator={backbones['nllb']}", f"--llm={backbones['llama']}", f"--data={write_corpus(tmp_path)}"]
    flags += [f"--output_dir={tmp_path}/out", "--training.use_cpu=true", "--json", *BRIEF, "--languages", "de", "fr"]
    command = Path(sys.executable).with_name("hf-lmtools")
    printed = run_on_two_processes("--no-python", command, "train", "xbridge", *flags)
    assert set(json.loads(printed)["validation"]) == {"stage1", "stage1_decoder"}
    assert (tmp_path / "out/model.safetensors").exists() and not (tmp_path / "out/unfinished").exists()


def test_flags_override_the_yaml_and_the_yaml_the_defaults():
    recipe = parse(CONFIGS / "cpu.yaml", "--stage1.learning_rate", "3e-4", "--languages", "de", "no")
    assert (recipe.stage1.learning_rate, recipe.stage1.batch_size, recipe.languages) == (3e-4, 8, ["de", "no"])
    assert (recipe.stage1_decoder.learning_rate, recipe.stage3.epochs) == (1e-4, 3)


def test_the_papers_recipe():
    recipe = parse(CONFIGS / "paper.yaml")
    for phase in (recipe.stage1, recipe.stage2, recipe.stage3):
        assert (phase.learning_rate, phase.batch_size, phase.epochs, phase.max_steps) == (2e-5, 128, 3, None)
    assert recipe.joint and not (recipe.use_chat_template or recipe.warm_start.encoder_steps)


def test_the_quickstart_reloads_and_compares(backbones, tmp_path, capsys):
    flags = [f"--translator={backbones['t5']}", f"--encoder={backbones['t5']}", f"--llm={backbones['llama']}"]
    flags += [f"--data={write_corpus(tmp_path)}", f"--output_dir={tmp_path}/out", *BRIEF]
    assert main(["quickstart", f"--config={CONFIGS / 'quickstart.yaml'}", *flags]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in (" -> en: ", " -> fr: ", "plain translation", "fr -> de"))


def test_generate_keeps_lines_aligned_from_arguments_files_and_standard_input(generate, tmp_path, capsys, monkeypatch):
    assert main([*generate, "--tgt_lang=fr,cs", "--json", *GERMAN[:2]]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]
    assert [(record["text"], record["tgt_lang"]) for record in records] == [
        (t, x) for t in GERMAN[:2] for x in ("fr", "cs")
    ]
    cells = [" ".join(record["generated_text"].split()) for record in records]

    content = f"\ufeff{GERMAN[0]}\r\n\r\n{GERMAN[1]}\r\n".encode()
    (tmp_path / "in.txt").write_bytes(content)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    for flags in ([f"--input={tmp_path}/in.txt"], []):
        assert main([*generate, "--tgt_lang=fr,cs", *flags]) == 0
        assert capsys.readouterr().out == "{}\t{}\n\n{}\t{}\n".format(*cells)


def test_texts_that_look_like_yaml_stay_text(generate, capsys):
    texts = ["007", "null", "a: b", "[1, 2]"]
    assert main([*generate, "--json", *texts]) == 0
    assert [json.loads(line)["text"] for line in capsys.readouterr().out.split("\n")[:-1]] == texts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tgt_lang=xx", "Ja"], "Unknown language 'xx'"),
        (["--input=nowhere"], "nowhere"),
        (["--output=/", "Ja"], "Cannot write"),
        (["--num_beams=many", "Ja"], "num_beams"),
        (["--colour=red", "Ja"], "--colour"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_exit(generate, capsys, flags, message):
    assert main([*generate, *flags]) > 0
    printed = capsys.readouterr()
    assert not printed.out and message in printed.err and printed.err.count("\n") == 1


def test_a_file_keeps_its_layout_whole_or_streamed_and_is_not_overwritten_unasked(generate, tmp_path, capsys):
    (tmp_path / "in.md").write_text(f"# {GERMAN[0]}\n\n- {GERMAN[4]}\n```\n  x = 1\n```\n")
    command = [*generate, "--tgt_lang=fr", f"--input={tmp_path}/in.md"]
    assert [main([*command, f"--output={tmp_path}/out.md"]) for _ in range(2)] == [0, 1]
    written = (tmp_path / "out.md").read_text()
    assert re.fullmatch(r"# .+\n\n- .+\n```\n  x = 1\n```\n", written) and GERMAN[0] not in written
    assert main([*command, "--stream"]) == 0 and capsys.readouterr().out == written


def test_a_table_gives_each_row_its_language(generate, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("Text;src_lang\nIl pleut.;French\nJa;\n")
    assert main([*generate, "--json", f"--input={tmp_path}/in.csv"]) == 0
    assert [json.loads(line)["tgt_lang"] for line in capsys.readouterr().out.split("\n")[:-1]] == ["fr", "de"]


def test_help_does_not_import_torch():
    check = "import sys, hf_lmtools_command as c\ntry: c.main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    assert (
        "eval xbridge"
        in subprocess.run([sys.executable, "-c", check], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"usage: hf-lmtools {command}" in capsys.readouterr().out


def test_unknown_commands_and_recipes_are_answered_with_the_known_ones(capsys):
    assert main(["train"]) and "train xbridge, train lm" in capsys.readouterr().err
    assert main(["train", "lm", "--config=tiny"]) and "masked, ptb" in capsys.readouterr().err
