import pytest

from hf_lmtools.text.detection import detect_language, general_label, is_in_language
from hf_lmtools.text.profiles import fit_profile

CODES = ["eng_Latn", "deu_Latn", "fra_Latn", "ces_Latn"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ein Hund rennt.", "deu_Latn"),
        ("A dog runs.", "eng_Latn"),
        ("Pes běží.", "ces_Latn"),
        ("Un chien court.\n```\nthe dog is running through the park with the other dogs\n```", "fra_Latn"),
        ("Danke!", "deu_Latn"),
        ("Hallo", "deu_Latn"),
        ("Super, merci !", "fra_Latn"),
        ("Thanks!", "eng_Latn"),
        ("Was heißt dieser Fehler? The file could not be found on this computer, and so it was not read.", "deu_Latn"),
        ("417", "deu_Latn"),
        ("", "deu_Latn"),
    ],
)
def test_the_prose_decides_and_without_any_the_first_trained_language(text, expected):
    assert detect_language(text, CODES, ["de", "fr", "en"]).language == expected


def test_a_language_that_the_translator_lacks_is_not_taken_for_one_that_it_has():
    with pytest.raises(ValueError, match=r"looks like Spanish.*pass `src_lang`"):
        detect_language("El perro corre por el parque todos los días.", CODES)
    assert detect_language("犬が走る。", None).language == "ja"


def test_an_answer_in_the_wrong_language():
    texts = ["Zwei Hunde spielen.", "18", "Two dogs are playing.", "Deux chiens jouent dans la neige."]
    assert [is_in_language(text, "deu_Latn", ["en"]) for text in texts] == [True, True, False, False]


NEIGHBOURS = {
    "zho_Hant": "這隻狗每天都在公園裡奔跑，然後回家睡覺。",
    "zho_Hans": "这只狗每天都在公园里奔跑，然后回家睡觉。",
    "ckb_Arab": "سەگەکە هەموو ڕۆژێک لە پارکەکە ڕادەکات و دواتر دەگەڕێتەوە ماڵەوە.",
    "ceb_Latn": "Ang iro nagdagan sa parke matag adlaw ug dayon mopauli aron matulog.",
    "tgl_Latn": "Ang aso ay tumatakbo sa parke araw-araw at pagkatapos ay umuuwi para matulog.",
    "tir_Ethi": "እቲ ከልቢ መዓልታዊ ኣብቲ መናፈሻ ይጎዪ እዩ፣ ድሕሪኡ ድማ ናብ ገዝኡ ይምለስ።",
    "amh_Ethi": "ውሻው በየቀኑ በፓርኩ ውስጥ ይሮጣል፣ ከዚያም ለመተኛት ወደ ቤት ይመለሳል።",
    "ydd_Hebr": "דער הונט לויפט יעדן טאָג אין פּאַרק און דערנאָך גייט ער אַהיים שלאָפֿן.",
    "heb_Hebr": "הכלב רץ בפארק כל יום ואחר כך חוזר הביתה לישון.",
}


@pytest.mark.parametrize("code", NEIGHBOURS)
def test_a_language_is_not_taken_for_its_bigger_neighbour(code):
    assert detect_language(NEIGHBOURS[code], [*CODES, *NEIGHBOURS]) == (code, None)


def test_a_few_characters_tell_chinese_scripts_apart():
    assert [detect_language(text, NEIGHBOURS).language for text in ("這是什麼", "这是什么")] == ["zho_Hant", "zho_Hans"]


def test_a_bridge_detects_a_language_that_no_identifier_has_by_its_training_text():
    sentences = ["Mbwa yikimbila mu lupango lwa bana.", "Bana bakimbila ku lupango lwa mbwa.", "Mbwa ya bana yilala."]
    profiles, codes = {"kmb_Latn": fit_profile(sentences, general_label)}, [*CODES, "kmb_Latn", "swh_Latn"]
    assert detect_language("Bana balala mu lupango.", codes, (), profiles).language == "kmb_Latn"
    assert detect_language("Ein Hund rennt im Park.", codes, (), profiles).language == "deu_Latn"


def test_a_profile_overrules_the_identifier_only_where_that_mistook_the_training_text():
    sentences = [
        "Der Hund rennt durch den Park.",
        "Die Kinder spielen mit dem Hund.",
        "Der Mann rennt mit den Kindern.",
    ]
    profiles, codes = {"ltz_Latn": fit_profile(sentences, general_label)}, [*CODES, "ltz_Latn"]
    assert detect_language("Der Mann rennt durch den Park.", codes, (), profiles).language == "ltz_Latn"
    assert detect_language("Gestern war das Wetter viel zu schlecht.", codes, (), profiles).language == "deu_Latn"


def test_a_short_message_favours_the_expected_language_and_a_guess_gets_a_warning():
    codes = [*CODES, "nld_Latn"]
    assert [detect_language("Hallo", codes, [tag]).language for tag in ("de", "nl")] == ["deu_Latn", "nld_Latn"]
    assert "is uncertain" in detect_language("Taxi", codes).warning
