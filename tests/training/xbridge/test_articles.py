from hf_lmtools import Corpus, XBridgeForConditionalGeneration, XBridgeProcessor, read_corpus
from hf_lmtools.training.xbridge import articles


def test_articles_go_as_whole_words_from_a_share_of_the_sources_alone(monkeypatch):
    monkeypatch.setattr(articles, "find_articles", lambda *args: {"fr": {"un", "l"}, "cs": set()})
    sides = {"fr": ["Un chien brun unit l'herbe et un"] * 200, "cs": ["Pes un l běží."] * 200}
    corpus = articles.with_some_articles_dropped(None, None, Corpus(["A dog."] * 200, sides, sides), 0.25, seed=0)
    assert set(corpus.sources["fr"]) == {sides["fr"][0], "Chien brun unit herbe et un"}
    assert 130 < corpus.sources["fr"].count(sides["fr"][0]) < 170
    assert corpus.sources["cs"] == sides["cs"] and corpus.targets == sides


def test_a_trained_translator_shows_which_words_are_articles(shared):
    names = {"translator": shared / "models/nllb-mini", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    model, processor = XBridgeForConditionalGeneration.from_backbones(**names), XBridgeProcessor.from_backbones(**names)
    found = articles.find_articles(model, processor, read_corpus(shared / "data/multi30k/val", ["de", "fr", "cs"]))
    assert found["de"] >= {"ein", "eine", "der"} and found["fr"] >= {"un", "une", "la"}
    assert not {"mann", "in", "homme", "dans", "muž", "na"} & set.union(*found.values())
