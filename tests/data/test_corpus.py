import json
from pathlib import Path

import datasets
import pytest

from hf_lmtools import Corpus, TranslationRows, read_corpus, read_documents, read_task_rows
from hf_lmtools.data.files import MAX_BYTES

ENGLISH, GERMAN = ['He said "no", twice.', "NA", "007"], ["Er sagte zweimal nein.", "Größe", "007"]
EXPECTED = Corpus(ENGLISH, {"de": GERMAN}, {"de": GERMAN})
RECORDS = [{"en": en, "de": de} for en, de in zip(ENGLISH, GERMAN, strict=True)]
CSV = 'en,de\n"He said ""no"", twice.",Er sagte zweimal nein.\nNA,Größe\n007,007\n'
FILES = {
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "pasted.csv": CSV.replace("Er sagte", "Er\xa0sagte"),
    "titled.csv": "My corpus, v2\n\n" + CSV.replace("en,de", " EN , German ").replace("\nNA", "\n,\n\nNA"),
    "semicolons.csv": 'eng_Latn;deu_Latn\n"He said ""no"", twice.";Er sagte zweimal nein.\nNA;Größe\n007;007',
    "raw.tsv": "en\tde\n" + "".join(f"{row['en']}\t{row['de']}\n" for row in RECORDS),
    "spreadsheet.tsv": 'en\tde\n"He said ""no"", twice."\tEr sagte zweimal nein.\nNA\tGröße\n007\t007\n',
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "wmt.jsonl": "\n".join(json.dumps({"translation": row}) for row in RECORDS),
    "list.json": json.dumps(RECORDS, indent=1),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("name", FILES)
def test_tables_as_people_save_them(tmp_path, name):
    write(tmp_path, FILES)
    assert read_corpus(tmp_path / name, ["de", "fr"]) == EXPECTED


def test_all_that_datasets_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_parquet(tmp_path / "data.parquet")
    dataset.to_parquet(tmp_path / "hub/train.parquet")  # a folder laid out as a repository is
    assert read_corpus(dataset, ["de"]) == read_corpus(tmp_path / "data.parquet", ["de"]) == EXPECTED
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "saved/train", *tmp_path.glob("saved/train/*.arrow"), f"hub:{tmp_path / 'hub'}@train"):
        assert read_corpus(source, ["de"]) == EXPECTED
    with pytest.raises(ValueError, match="has the splits train"):
        read_corpus(tmp_path / "saved", ["de"])


def test_a_cell_may_hold_a_long_document(tmp_path):
    write(tmp_path, {"long.csv": f"text\n{'a' * 200_000}\n"})
    assert len(read_corpus(tmp_path / "long.csv", []).english[0]) == 200_000


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet"])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    monkeypatch.delattr(Path, "read_bytes")
    for read in (read_documents, read_task_rows, lambda path: read_corpus(path, [])):
        with pytest.raises(ValueError, match="larger than the limit of 4 GiB"):
            read(tmp_path / name)


def test_aligned_files_never_slip(tmp_path):
    write(
        tmp_path,
        {"a.b.en": "\ufeffOne\u2028two\r\n\r\nThree\r\n\r\n", "a.b.deu_Latn": "Eins\x0czwei\n\nDrei", "a.b.cs": "x"},
    )
    corpus = read_corpus(tmp_path / "a.b", ["de"])
    assert (corpus.english, corpus.sources) == (["One\u2028two", "Three"], {"de": ["Eins\x0czwei", "Drei"]})
    assert read_corpus(tmp_path / "a.b.en", ["de"]) == Corpus(corpus.english)


def test_a_quotation_over_several_tsv_rows_swallows_none(tmp_path):
    write(tmp_path, {"a.tsv": 'en\tde\n"Hello.\tHallo.\nBye."\tTschüss.\n'})
    assert read_corpus(tmp_path / "a.tsv", ["de"]).english == ['"Hello.', 'Bye."']


@pytest.mark.parametrize(
    ("files", "data", "message"),
    [
        ({"a.en": "1\n2\n", "a.de": "1\n"}, "a", r"a\.en has 2 lines, .*a\.de has 1 lines\. Give each"),
        ({"a.en": "1\n2\n3", "a.de": "1\n\n3"}, "a", r"a\.de, line 2 is empty\. Fill it in"),
        ({"a.en": "1\n2", "a.de": "1\nGröße".encode("latin-1")}, "a", "line 2: this is not UTF-8"),
        ({"a.de": "1"}, "a", "no English file ending"),
        ({"a.de": "1"}, "a.de", "not the English side"),
        ({"a.txt": "\n"}, "a.txt", "is empty"),
        ({}, "a", "Found neither"),
        ({"a.csv": "en,de\nYes, sir,Ja\n"}, "a.csv", "line 2: 3 cells under 2 headers"),
        ({"a.csv": 'en,de\n"Yes,Ja\nNo,Nein\n'}, "a.csv", "double quotes"),
        ({"a.csv": "en,de\nYes\n"}, "a.csv", "line 2: 'de' is empty"),
        ({"a.csv": "Yes,Ja\n"}, "a.csv", "no header"),
        ({"a.csv": "en,deu,ger\nYes,Ja,Ja\n"}, "a.csv", "all mean 'de'"),
        ({"a.jsonl": '{"en": "Yes"}\n{"en": }'}, "a.jsonl", "line 2"),
    ],
)
def test_faults_name_their_place(tmp_path, files, data, message):
    write(tmp_path, files)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_corpus(tmp_path / data, ["de"])


def test_rows_cover_each_source_and_list_other_languages_first():
    sides = {language: [f"{language}0", f"{language}1"] for language in ("de", "fr", "cs")}
    rows = list(TranslationRows(Corpus(["en0", "en1"], sides, sides)))
    assert [row["source"] for row in rows] == ["de0", "fr0", "cs0", "de1", "fr1", "cs1"]
    assert [rows[index]["target"] for index in (0, 3)] == [["fr0", "cs0", "de0"], ["cs1", "fr1", "de1"]]


def test_held_out_sentences_and_their_repeats_leave_the_training_part():
    training, held = Corpus(list("abcabcabc")).hold_out(1, seed=0)
    assert len(training) == 6 and held.english[0] not in training.english


def test_multi30k_reads_whole(shared):
    corpus = read_corpus(shared / "data/multi30k/train", ["de", "fr"])
    assert [len(texts) for texts in (corpus.english, *corpus.sources.values())] == [29_000] * 3
