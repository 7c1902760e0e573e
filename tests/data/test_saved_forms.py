"""Files as people save and name them give the clean file's result, or an error that names the cause."""

import bz2
import gzip
import json
import lzma

import pytest

from hf_lmtools import read_corpus, read_documents, read_task_rows
from hf_lmtools.data import files
from hf_lmtools.data.corpus import languages_in
from hf_lmtools.evaluation.suites import read_maths

ENGLISH, GERMAN = ["A dog, at last.", "It rains."], ["Ein Hund, endlich.", "Es regnet."]
PAIRS = "".join(f"{en}\t{de}\n" for en, de in zip(ENGLISH, GERMAN, strict=True))
PROBLEMS = [{"question": "One and one?", "answer": "2"}, {"question": "Nine twice?", "answer": "18"}]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in PROBLEMS)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    packers = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    path.write_bytes(packers.get(path.suffix, bytes)(text.encode()))
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.txt", f"en\tde\n{PAIRS}"),
        ("pairs.txt", f"\ufeffMy sentences\r\nEnglish\tGerman\r\n{PAIRS}"),
        ("pairs.tab", f"text_en\tTranslation (German)\n{PAIRS}"),
        ("pairs", f"en;de\n{PAIRS}".replace("\t", ";")),
        *((f"pairs.tsv{suffix}", f"en\tde\n{PAIRS}") for suffix in (".gz", ".bz2", ".xz")),
    ],
)
def test_a_table_of_pairs_is_read_whatever_it_is_called(tmp_path, name, text):
    corpus = read_corpus(write(tmp_path / name, text), ["de"])
    assert (corpus.english, corpus.sources) == (ENGLISH, {"de": GERMAN})


def test_prose_is_not_taken_for_a_table_nor_a_table_for_prose(tmp_path):
    prose = ["English, they say, is easy.", "Text, too, has commas.", "One\ttab is a flaw."]
    assert read_corpus(write(tmp_path / "a.txt", "\n".join(prose)), []).english == prose
    assert read_documents(tmp_path / "a.txt") == prose
    for read in (read_task_rows, lambda path: read_corpus(path, ["de"])):
        with pytest.raises(ValueError, match="line 1: most lines hold a tab"):
            read(write(tmp_path / "deu.txt", PAIRS))


@pytest.mark.parametrize(
    ("english", "german", "start"),
    [
        ("test.eng.txt", "test.deu.txt", "test"),
        ("test.en.gz", "test.de.gz", "test"),
        ("test_en.txt", "test_de.txt", "test"),
        *(("news-src.eng.txt", "news-ref.deu.txt", start) for start in ("news", "news-ref", "")),
    ],
)
def test_aligned_files_are_found_under_their_published_names(tmp_path, english, german, start):
    folder = tmp_path / "set"
    write(folder / english, "\n".join(ENGLISH))
    write(folder / german, "\n".join(GERMAN))
    corpus = read_corpus(folder / start, ["de"])
    assert (corpus.english, corpus.sources) == (ENGLISH, {"de": GERMAN}) and len(languages_in(folder / start)) == 1
    if "_" not in german:
        with pytest.raises(ValueError, match="is not the English side"):
            read_corpus(folder / german, ["de"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, JSON_LINES) for name in ("a.ndjson", "a.jsonl.gz", "a.txt")),
        ("a.csv", "ID,Question,Incorrect Answer,Correct Answer\n1,One and one?,3,2\n2,Nine twice?,81,18\n"),
        ("a.txt", "question\tground_truth\nOne and one?\t2\nNine twice?\t18\n"),
    ],
)
def test_a_tasks_answers_are_found(tmp_path, name, text):
    expected = [{"request": row["question"], "english": row["answer"]} for row in PROBLEMS]
    assert read_task_rows(write(tmp_path / name, text)) == expected


@pytest.mark.parametrize("header", ["Question,Lösung", "prompt,Model reply", "question,A"])
def test_a_column_that_may_be_the_answer_is_not_passed_over(tmp_path, header):
    with pytest.raises(ValueError, match=f"is '{header.partition(',')[2]}' the answer"):
        read_task_rows(write(tmp_path / "a.csv", f"{header}\nOne and one?,2\n"))
    assert read_task_rows([{"prompt": "Hi", "tone": "warm", "id": 1}]) == [{"request": "Hi"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mgsm_de.tsv", "One and one?\t2.0\nNine twice?\t1.8E+01\n"),
        ("mgsm_de.tsv.gz", "Question\tAnswer\nOne and one?\t$2\nNine twice?\t1,80E+01\n"),
        ("mgsm_de.json", JSON_LINES),
        ("german.jsonl", JSON_LINES.replace('"18"', '"9 + 9 = 18\\n#### 18"')),
    ],
)
def test_a_maths_answer_is_its_value(tmp_path, name, text):
    (suite,) = read_maths(write(tmp_path / "maths" / name, text).parent, ["de"])
    assert (suite.texts, suite.references["en"]) == ([row["question"] for row in PROBLEMS], ["2", "18"])


@pytest.mark.parametrize("cell", ["#DIV/0!", "Err:502", "18-Jan", "1/2", "1.2.2024", "#N/A"])
def test_a_spreadsheets_accident_is_no_maths_answer(tmp_path, cell):
    with pytest.raises(ValueError, match=f"line 2: the answer '{cell}' is not a number"):
        read_maths(write(tmp_path / "mgsm_de.tsv", f"One and one?\t2\nHalf?\t{cell}\n"), ["de"])


@pytest.mark.parametrize(
    ("row", "message"), [("Total\t2", "is not a question"), ("How much?\t70.000", "70000 or 70.0000")]
)
def test_a_total_and_a_point_that_may_group_thousands_are_refused(tmp_path, row, message):
    with pytest.raises(ValueError, match=message):
        read_maths(write(tmp_path / "mgsm_de.tsv", f"One and one?\t2\n{row}\n"), ["de"])


def test_an_archive_that_is_cut_or_too_large_and_a_spreadsheet_are_refused_as_such(tmp_path, monkeypatch):
    path = write(tmp_path / "a.txt.gz", "A dog runs.\n" * 1000)
    (tmp_path / "cut.txt.gz").write_bytes(path.read_bytes()[:-9])
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    for name, message in {"a.txt.gz": "larger than", "cut.txt.gz": "cannot be unpacked", "a.xlsx": "as CSV"}.items():
        (tmp_path / name).touch()
        with pytest.raises(ValueError, match=message):
            read_documents(tmp_path / name)
