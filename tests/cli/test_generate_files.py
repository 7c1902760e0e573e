"""What `generate --output` writes."""

import csv
import errno
import json
from pathlib import Path

import pytest

from hf_lmtools.text.detection import Detected
from hf_lmtools_command import main

ROWS = [
    {"id": "007", "text": 'Ja, "gut".\n\nNein\tso.', "tgt_lang": "fr", "route": "A7"},
    {"id": "-5", "text": "=1+1", "tgt_lang": "", "route": ""},
]


def read_back(path):
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))
        return json.load(file) if path.suffix == ".json" else list(map(json.loads, file))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".ndjson", ".json"])
def test_a_table_comes_back_with_its_columns_and_each_rows_language(generate, tmp_path, suffix):
    (tmp_path / "in.json").write_text(json.dumps(ROWS))
    assert main([*generate, "--tgt_lang=cs", f"--input={tmp_path}/in.json", f"--output={tmp_path}/out{suffix}"]) == 0
    first, second = read_back(tmp_path / f"out{suffix}")
    assert [first[name] for name in ("id", "text", "tgt_lang", "input_route")] == list(ROWS[0].values())
    assert first["generated_text"].count("\n\n") == 1 and first["route"] == "mappings"
    formula = "'=1+1" if suffix in (".csv", ".tsv") else "=1+1"
    assert [second[name] for name in ("id", "text", "generated_text", "tgt_lang")] == ["-5", formula, formula, "cs"]


def test_a_full_disk_leaves_the_source_that_was_to_be_replaced(generate, tmp_path, monkeypatch):
    (path := tmp_path / "notes.md").write_text("Ein Hund rennt.\n")
    command, write = (
        [*generate, f"--input={path}", f"--output={path}", "--overwrite", "--tgt_lang=fr"],
        Path.write_bytes,
    )

    def fill_the_disk(path, content):
        write(path, content[:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_the_disk)
        assert main(command) == 1
    assert [each.read_text() for each in tmp_path.glob("*.*")] == ["Ein Hund rennt.\n"]
    path.chmod(0o600)
    assert main(command) == 0 and path.read_text() != "Ein Hund rennt.\n" and path.stat().st_mode & 0o777 == 0o600


def test_a_file_keeps_its_hard_line_breaks_and_its_codes_spaces(generate, tmp_path, capsys):
    code = "```\nx = '\N{NO-BREAK SPACE}' \n```\n"
    (tmp_path / "in.md").write_text(f"Ja  \nNein\n{code}", encoding="utf-8")
    assert main([*generate, f"--input={tmp_path}/in.md"]) == 0
    assert (printed := capsys.readouterr().out).endswith(code) and printed.split("\n")[0].endswith("  ")


@pytest.mark.parametrize(("flag", "status"), [("--overwrite", 0), ("--overwrite true", 0), ("--overwrite False", 1)])
def test_an_on_off_flags_value_is_not_a_text(generate, tmp_path, flag, status):
    (path := tmp_path / "out.jsonl").write_text('{"text": "old"}')
    assert main([*generate, f"--output={path}", *flag.split(), "Ja"]) == status
    assert [row["text"] for row in read_back(path)] == ["old" if status else "Ja"]


def test_a_plot_replaces_only_an_earlier_plot(backbones, tmp_path):
    command = ["eval", "likelihood", f"--model={backbones['llama']}", "A dog.", f"--plot={tmp_path}/a.svg"]
    assert [main(command), main(command)] == [0, 0]
    (tmp_path / "a.svg").write_text(edited := (tmp_path / "a.svg").read_text() + "<!-- mine -->")
    assert main(command) == 1 and (tmp_path / "a.svg").read_text() == edited


def test_a_doubt_about_the_language_is_among_the_answers_warnings(generate, capsys, monkeypatch):
    monkeypatch.setattr("hf_lmtools.pipelines.requests.detect_language", lambda *_: Detected("de", "A guess."))
    assert main([*(flag for flag in generate if "src_lang" not in flag), "--tgt_lang=fr", "--json", "Taxi"]) == 0
    assert json.loads(capsys.readouterr().out)["warnings"][0] == "A guess."
