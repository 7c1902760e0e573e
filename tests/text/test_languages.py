import pytest
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB

from hf_lmtools.text.languages import language_name, resolve_code

TAGS = {
    "de": "deu_Latn", "DE": "deu_Latn", "deu": "deu_Latn", "pt-BR": "por_Latn", "zh": "zho_Hans", "zh-TW": "zho_Hant",
    "ar": "arb_Arab", "ko": "kor_Hang", "qu": "quy_Latn", "sw": "swh_Latn", "lv": "lvs_Latn", "lav_Latn": "lvs_Latn",
    "no": "nob_Latn", "fa": "pes_Arab", "ak": "aka_Latn", "tw": "twi_Latn", "sr": "srp_Cyrl", "ms": "zsm_Latn",
    "tl": "tgl_Latn", "id": "ind_Latn", "hr": "hrv_Latn", "ps": "pbt_Arab", "Pashto": "pbt_Arab", "ar-EG": "arz_Arab",
    "Haitian Creole": "hat_Latn", "Scottish Gaelic": "gla_Latn", "Chinese (Simplified)": "zho_Hans",
    "Acehnese (Arabic script)": "ace_Arab", "Standard Tibetan": "bod_Tibt", "sat_Olck": "sat_Beng",
}  # fmt: skip


@pytest.mark.parametrize(("tag", "code"), TAGS.items())
def test_iso_tags_find_nllbs_codes(tag, code):
    assert resolve_code(tag, NLLB) == code


def test_every_nllb_code_means_itself_in_any_letter_case():
    assert [resolve_code(code.lower(), NLLB) for code in NLLB] == NLLB


def test_every_nllb_code_is_found_by_its_iso_tag_and_by_the_name_that_we_show():
    assert [resolve_code(code.replace("_", "-"), NLLB) for code in NLLB] == NLLB
    assert [resolve_code(language_name(code), NLLB) for code in NLLB] == NLLB


def test_other_families():
    assert [resolve_code(tag, MBART) for tag in ("fr", "deu_Latn", "zh", "en")] == ["fr_XX", "de_DE", "zh_CN", "en_XX"]
    assert [resolve_code(tag, M2M100["m2m100"]) for tag in ("fra_Latn", "swh_Latn")] == ["fr", "sw"]
    assert [
        resolve_code(tag, ["fr", "fr_CA", "zh", "zh_Hant"]) for tag in ("fr-FR", "fr-CA", "zho_Hant", "zho_Hans")
    ] == [
        "fr",
        "fr_CA",
        "zh_Hant",
        "zh",
    ]


@pytest.mark.parametrize("tag", ["Germish", "xx", "deu_Cyrl", "", "tlh", "<unk>"])
def test_unknown_languages_are_never_guessed(tag):
    with pytest.raises(ValueError, match=r"Unknown language.*the closest are"):
        resolve_code(tag, NLLB)
