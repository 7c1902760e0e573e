import json

import pytest
import torch
from transformers import pipeline

from tests.tiny import FRENCH, GERMAN

SHORT = {"max_new_tokens": 5, "decoder_kwargs": {"max_new_tokens": 8}}


@pytest.fixture(scope="module")
def pipe(backbones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    for part in backbones.bridge():
        part.save_pretrained(folder)
    return pipeline("xbridge", model=str(folder), **SHORT)


def direct(pipe, text, source, target):
    output = pipe.model.generate(**pipe.processor(text, source, target), return_dict_in_generate=True, **SHORT)
    english = pipe.processor.decode_english(output.english_sequences)[0]
    decoded = pipe.processor.batch_decode(output.sequences, skip_special_tokens=True)[0].strip()
    return {
        "generated_text": english if target == "en" else decoded,
        "english_text": english,
        "tgt_lang": target,
        "truncated": True,
    }


@pytest.mark.parametrize("batch_size", [1, 3, 32])
def test_mixed_languages_come_back_in_order_as_the_model_gives_them(pipe, batch_size):
    texts, sources, targets = GERMAN[:3] + FRENCH[:2], ["de"] * 3 + ["fr"] * 2, ["fr", "en", "cs", "de", "en"]
    answers = pipe(texts, src_lang=sources, tgt_lang=targets, batch_size=batch_size)
    assert answers == [direct(pipe, *job) for job in zip(texts, sources, targets, strict=True)]


def test_several_languages_a_text(pipe):
    answers = pipe(GERMAN[:2], src_lang="de", tgt_langs=["fr", "en", "cs"])
    assert answers == [[direct(pipe, text, "de", target) for target in ("fr", "en", "cs")] for text in GERMAN[:2]]


def test_the_answer_is_in_the_askers_language_by_default(pipe):
    assert pipe(GERMAN[0], src_lang="de") == [direct(pipe, GERMAN[0], "de", "de")]
    assert pipe([], src_lang="de") == []


def test_an_answer_cut_by_the_decoder_says_so(pipe):
    whole_english = {"eos_token_id": list(range(pipe.model.llm.config.vocab_size))}
    (answers,) = pipe(GERMAN[0], src_lang="de", tgt_langs=["en", "fr"], **whole_english)
    assert [answer["truncated"] for answer in answers] == [False, True]


def test_a_bad_text_anywhere_stops_the_call_before_any_generation(pipe, monkeypatch):
    monkeypatch.setattr(pipe.model, "generate", None)
    with pytest.raises(ValueError, match=r"`text\[8\]` is empty"):
        pipe([*GERMAN, ""], src_lang="de", batch_size=1)
    with pytest.raises(ValueError, match="Unknown language 'xx'"):
        pipe(GERMAN, src_lang="de", tgt_lang=["fr"] * 2 + ["xx"] * 6, batch_size=1)


def test_a_saved_pipeline_loads_without_a_trust_flag(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert "custom_pipelines" not in json.loads((tmp_path / "config.json").read_text())
    loaded = pipeline("xbridge", model=str(tmp_path), dtype=torch.float32)
    assert loaded(GERMAN[:2], src_lang="de", **SHORT) == pipe(GERMAN[:2], src_lang="de")
