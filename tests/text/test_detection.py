import pytest

from hf_lmtools.text.detection import detect_language, is_in_language

CODES = ["eng_Latn", "deu_Latn", "fra_Latn", "ces_Latn"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ein Hund rennt.", "deu_Latn"),
        ("A dog runs.", "eng_Latn"),
        ("Pes běží.", "ces_Latn"),
        ("Un chien court.\n```\nthe dog is running through the park with the other dogs\n```", "fra_Latn"),
        ("417", "deu_Latn"),
        ("", "deu_Latn"),
    ],
)
def test_the_prose_decides_and_without_any_the_first_trained_language(text, expected):
    assert detect_language(text, CODES, ["de", "fr", "en"]) == expected


def test_a_language_that_the_translator_lacks_is_not_taken_for_one_that_it_has():
    with pytest.raises(ValueError, match="looks like Spanish.*pass `src_lang`"):
        detect_language("El perro corre por el parque todos los días.", CODES)
    assert detect_language("犬が走る。", None) == "ja"


def test_an_answer_in_the_wrong_language():
    texts = ["Zwei Hunde spielen.", "18", "Two dogs are playing.", "Deux chiens jouent dans la neige."]
    assert [is_in_language(text, "deu_Latn", ["en"]) for text in texts] == [True, True, False, False]
