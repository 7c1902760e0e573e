import pytest

from hf_lmtools import Corpus, complete_corpus
from hf_lmtools.data import llm_english, synthesis
from hf_lmtools.data.cache import cached_texts
from tests.tiny import ENGLISH, GERMAN


@pytest.fixture
def translations(monkeypatch):
    """Replaces the random translator's noise by something readable, and lists the calls."""
    calls = []

    def translate(translator, vocabulary, texts, src_lang, tgt_lang):
        calls.append(tgt_lang)
        return ["" if text == "Yes" else f"{tgt_lang[:3]} {text}" for text in texts]

    monkeypatch.setattr(synthesis, "translate_plainly", translate)
    return calls


def test_missing_sides_are_made_and_failures_dropped_from_every_side(backbones, translations):
    corpus = complete_corpus(Corpus(ENGLISH, {"de": GERMAN}, {"de": GERMAN}), ["de", "fr"], *backbones.bridge())
    assert translations == ["fra_Latn"]
    assert corpus.english == ENGLISH[:2] + ENGLISH[3:] and corpus.sources["de"] == GERMAN[:2] + GERMAN[3:]
    assert corpus.sources["fr"] == corpus.targets["fr"] == [f"fra {text}" for text in corpus.english]


def test_the_paper_reads_machine_translations_and_writes_human_ones(backbones, translations):
    corpus = Corpus(ENGLISH[:1], {"de": GERMAN[:1]}, {"de": GERMAN[:1]})
    corpus = complete_corpus(corpus, ["de"], *backbones.bridge(), synthetic_sources=True)
    assert (corpus.sources, corpus.targets) == ({"de": ["deu A dog runs."]}, {"de": GERMAN[:1]})


def test_the_cache_serves_only_the_same_texts_language_and_weights(backbones, translations):
    model, processor = backbones.bridge()
    for texts, language in ((ENGLISH, "de"), (ENGLISH, "deu_Latn"), (ENGLISH[1:], "de"), (ENGLISH, "fr")):
        complete_corpus(Corpus(texts), [language], model, processor)
    assert len(translations) == 3
    model.translator.model.decoder.layer_norm.weight.data += 1
    complete_corpus(Corpus(ENGLISH), ["de"], model, processor)
    assert len(translations) == 4


def test_an_llm_that_writes_no_english_is_an_error_not_a_hang(backbones):
    model, processor = backbones.bridge()
    with pytest.raises(ValueError, match="Pass some as `data`"):
        llm_english.write_english(model.llm, processor.tokenizer, 500, seed=0)


@pytest.mark.parametrize("damage", [b"", b'["cut', b"\xff\x00", b"null", b"[1]"])
def test_a_damaged_cache_entry_is_written_again(tmp_path, damage):
    assert cached_texts("key", lambda: ["first"]) == cached_texts("key", pytest.fail) == ["first"]
    (entry,) = tmp_path.rglob("*.json")
    entry.write_bytes(damage)
    assert cached_texts("key", lambda: ["second"]) == cached_texts("key", pytest.fail) == ["second"]
