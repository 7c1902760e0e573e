import json

import pytest
from transformers import pipeline

from hf_lmtools import read_suites
from hf_lmtools.evaluation.suites import read_maths, read_translations
from hf_lmtools.metrics.answers import accuracy
from hf_lmtools.metrics.translation import chrf_plus_plus
from hf_lmtools_command import main
from tests.tiny import ENGLISH, FRENCH, GERMAN

SHORT = ["--max_new_tokens=4", "--decoder.max_new_tokens=6"]


@pytest.fixture(scope="module")
def bridge(backbones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    for part in backbones.bridge(languages=["de"], routes={"translate": {"input": {"de": "mappings"}}}):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def flores(tmp_path):
    for code, texts in {"eng_Latn": ENGLISH, "deu_Latn": GERMAN, "fra_Latn": FRENCH, "swh_Latn": GERMAN}.items():
        (tmp_path / f"{code}.devtest").write_text("\n".join(texts[:3]) + "\n")
    return tmp_path


def results_of(capsys, bridge, *flags):
    assert main(["eval", "xbridge", f"--model={bridge}", "--outputs", *SHORT, *flags]) == 0
    return json.loads(capsys.readouterr().out)["results"]


def test_every_system_is_scored_on_what_the_pipeline_gives_by_its_route(bridge, flores, capsys):
    results = results_of(capsys, bridge, f"--data={flores}")
    assert [each["trained"] for each in results] == [True] * 8 + [False] * 8  # Swahili is not the translator's
    pipe = pipeline("xbridge", model=bridge, max_new_tokens=4, decoder_kwargs={"max_new_tokens": 6})
    for result, route in zip(results, ["mappings", "mappings", "cascade", "direct"], strict=False):
        outputs = [each["generated_text"] for each in pipe(GERMAN[:3], src_lang="de", tgt_lang="en", route=route)]
        assert (result["route"], result["outputs"]) == (route, outputs)
        assert result["scores"]["chrF++"]["value"] == chrf_plus_plus(outputs, ENGLISH[:3], "en").value
        assert "tok:13a" in result["scores"]["BLEU"]["signature"] and "wrong language" in result["scores"]


def test_the_table_and_the_plot(bridge, flores, capsys):
    flags = [f"--model={bridge}", f"--data={flores}", f"--plot={flores}/plot.svg", "--languages", "de:en", "de:fr"]
    assert main(["eval", "xbridge", *SHORT, *flags]) == 0
    trained, unseen, signatures = capsys.readouterr().out.split("\n\n")
    assert "de -> en" in trained and "mappings/cascade" in unseen and "nrefs:1" in signatures
    assert "Unseen languages" in (flores / "plot.svg").read_text()


def test_maths_is_scored_in_english_and_decoded_and_summaries_by_rouge(bridge, tmp_path, capsys):
    (tmp_path / "mgsm_de.tsv").write_text('"Wie viel?" fragt er.\t1,250\n')
    results = results_of(capsys, bridge, "--task=maths", f"--data={tmp_path}", "--systems", "mappings")
    assert [(each["target"], each["scores"]["accuracy"]["value"]) for each in results] == [("en", 0), ("de", 0)]
    (suite,) = read_maths(tmp_path, ["de"])
    assert suite.texts == ['"Wie viel?" fragt er.'] and accuracy(["1.250"], suite.references["de"], "de").value == 100

    (tmp_path / "french_test.jsonl").write_text(json.dumps({"text": FRENCH[1], "summary": FRENCH[0]}))
    results = results_of(capsys, bridge, "--task=summary", f"--data={tmp_path}/french_test.jsonl")
    assert {each["target"] for each in results} == {"fr"} and "ROUGE-L" in results[0]["scores"]


@pytest.mark.parametrize("content", ['"Ja, wie viel?","1,250"', "\ufeffJa, wie viel?;1,250\r\n\r\n"])
def test_maths_as_a_spreadsheet_saves_it(tmp_path, content):
    (tmp_path / "German.csv").write_text(content)
    (suite,) = read_maths(tmp_path, ["de"])
    assert (suite.texts, suite.references["en"]) == (["Ja, wie viel?"], ["1250"])


def test_a_missing_language_is_refused_by_name(backbones, flores):
    model, processor = backbones.bridge()
    for language, message in {"cs": "nothing in cs", "swh_Latn": "Unknown language 'swh_Latn'"}.items():
        with pytest.raises(ValueError, match=message):
            read_suites(model.config, processor, "translation", flores, [language])


def test_the_published_flores_and_mgsm_files_are_read_whole(shared):
    suites = read_translations(shared / "data/flores200", ["ja:Thai", "zh:en"])
    assert [(len(suite.texts), *map(len, suite.references.values())) for suite in suites] == [(1012, 1012)] * 2
    english, *others = read_maths(
        shared / "data/mgsm", ["en", "bn", "de", "es", "fr", "ja", "ru", "sw", "te", "th", "zh"]
    )
    for suite in others:
        assert len(suite.texts) == 250
        assert accuracy(english.references["en"], suite.references["en"], "en").value == 100
