import pytest

from hf_lmtools import Corpus, TranslationRows, choose_routes
from hf_lmtools.evaluation import scoring
from hf_lmtools.metrics.translation import chrf
from hf_lmtools.training.xbridge import routes

SIDES = {language: [f"{language} sentence number {n} of many" for n in range(40)] for language in ("en", "de", "fr")}
FOREIGN = {language: SIDES[language] for language in ("de", "fr")}


@pytest.mark.parametrize(
    ("right", "inputs", "outputs"),
    [
        ({"de mappings": 30, "auto/mappings fr": 30}, ("mappings", "cascade"), ("cascade", "mappings")),
        ({"de mappings": 11, "auto/mappings fr": 11}, ("cascade", "cascade"), ("cascade", "cascade")),
        ({"fr direct": 20, "fr mappings": 15, "auto/direct de": 12}, ("cascade", "direct"), ("direct", "cascade")),
    ],
    ids=["a clear lead", "a lead that may be luck", "a language that the LLM knows"],
)
def test_each_side_of_each_language_gets_its_best_route(backbones, monkeypatch, right, inputs, outputs):
    def answer_texts(model, processor, texts, src_lang, tgt_langs, route, **options):
        """The cascade gets ten sentences right, and the others as many as `right` says."""
        target = tgt_langs[0][:2]
        count = right.get(
            f"{src_lang[0]} {route}" if target == "en" else f"{route} {target}", 10 * ("cascade" in route)
        )
        numbers = [int(text.split()[3]) for text in texts]
        return [
            [{"generated_text": SIDES[target][number] if number < count else "?", "truncated": False}]
            for number in numbers
        ]

    monkeypatch.setattr(scoring, "answer_texts", answer_texts)
    model, processor = backbones.bridge()
    scores = choose_routes(model, processor, TranslationRows(Corpus(SIDES["en"], FOREIGN, FOREIGN)))
    expected = {"input": inputs, "output": outputs}
    assert model.config.routes["translate"] == {
        side: dict(zip(FOREIGN, chosen, strict=True)) for side, chosen in expected.items()
    }
    assert set(scores["input de"]) == {"mappings", "cascade", "direct"}


def test_chrf_is_the_same_score_in_the_choice_of_routes_as_in_validation():
    outputs, references = ["A dog is running."], ["A dog runs."]
    plain, plus_plus = (routes.METRICS[name](outputs, references, "en").value for name in ("chrf", "chrf++"))
    assert plain == chrf(outputs, references, "en").value != plus_plus
