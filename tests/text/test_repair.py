"""What the checks leave alone, what they put right, and what they report."""

import pytest

from hf_lmtools import translate_document
from hf_lmtools.text.numbers import read_number, respell


def scripted(text, *answers, source="de", target="en", **options):
    """Translates with these answers in turn, and returns the result and what the translator was given."""
    waiting, asked = list(answers), []

    def translate(sentences):
        asked.extend(sentences)
        return [waiting.pop(0) for _ in sentences]

    result = translate_document(text, translate, src_lang=source, tgt_lang=target, **options)
    assert not waiting
    return result, asked


@pytest.mark.parametrize(
    ("source", "text", "target", "output"),
    [
        ("en", "The town has 3 million people.", "zh", "该镇有300万人。"),
        ("zh", "这里有5万人。", "en", "There are 50,000 people here."),
        ("ja", "1万5000人が来た。", "en", "15,000 people came."),
        ("en", "It cost £120 million.", "ja", "それは1億2000万ポンドかかった。"),
        ("en", "We meet at 3 pm today.", "de", "Wir treffen uns heute um 15 Uhr."),
        ("en", "We meet at 3:30 p.m. today.", "fr", "On se voit à 15 h 30."),
        ("en", "The wall is 20 feet high.", "de", "Die Mauer ist 6 Meter hoch."),
        ("en", "Take .5 kg of flour.", "de", "Nimm 0,5 kg Mehl."),
        ("en", "It cost 2 billion euros.", "es", "Costó 2.000 millones de euros."),
        ("de", "3,5 kg kosten 1.250 €", "en", "3.5 kg cost €1,250"),
        ("de", "Von 3 bis zwölf, dann 7.", "en", "7 after 3 to 12."),
        ("de", "Es kamen 40 Hunde.", "en", "Forty dogs came."),
        ("en", "It costs 1,250.5 taka.", "bn", "দাম ১,২৫০.৫ টাকা।"),
        ("en", "It is from the 19th century.", "fr", "Il date du XIXe siècle."),
        ("en", "It opened in 2019.", "th", "เปิดในปี 2562"),
        ("en", "Is it 1,000 euros?", "fr", "C'est 1\u202f000\xa0euros\u202f?"),
        ("ja", "3曲目を歌った。", "en", "He sang his third song."),
        ("ja", "11月6日から1週間かかった。", "en", "It took a week from Nov. 6."),
        ("en", "It cost £120 million.", "ja", "それは1億2千万ポンドかかった。"),
        ("en", "No one saw the last one.", "ja", "誰も最後のを見なかった。"),
        ("en", "It covers 10 square miles.", "de", "Es umfasst 26 km²."),
        ("de", "Nein, nein, nein, nein!", "en", "No, no, no, no!"),
    ],
)
def test_a_right_translation_is_left_alone(source, text, target, output):
    result, _ = scripted(text, output, source=source, target=target)
    assert (result.text, result.warnings) == (output, [])


@pytest.mark.parametrize(
    ("text", "answers", "expected"),
    [
        ("Es sind 417 Hunde.", ["There are 47 dogs."], "There are 417 dogs."),
        ("Es wiegt 3,5 kg.", ["It weighs 35 kg."], "It weighs 3,5 kg."),
        ("Es hat -5 Grad.", ["It is 5 degrees.", "It is X1 degrees."], "It is -5 degrees."),
        ("Er gab 3 für 7 her.", ["For 8 he gave 4.", "For X2 he gave X1."], "For 7 he gave 3."),
        ("Siehe http://a.b/c dort.", ["See http://a.b/cd there.", "See X1 there."], "See http://a.b/c there."),
        ("Ein <b>Hund</b> rennt.", ["A </b>dog<b> runs.", "A X1 dog X2 runs."], "A <b>dog</b> runs."),
        ("Ein **Hund** rennt.", ["A ** dog ** runs."], "A **dog** runs."),
        ("Hallo Anna", ["Hello hello hello hello", "Hello Anna"], "Hello Anna"),
    ],
)
def test_a_slip_is_put_right_and_any_other_fault_is_translated_again_whole(text, answers, expected):
    result, _ = scripted(text, *answers)
    assert (result.text, result.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("text", "output", "fault"),
    [
        ("Er gab 30 für 70 her.", "For 80 he gave 40.", "30 is missing"),
        ("Es kamen viele Hunde.", "417 dogs came.", "417 is not in the source"),
        ("Es kostet 30 000 Euro.", "It costs 30,00 euros.", "30 000 is missing"),
        ("Es kamen über tausend.", "Over ,000 came.", "not a complete number"),
        ("Es endete 2-2 gestern.", "It ended 2- yesterday.", "2-2 is missing"),
        ("Hallo Anna", "Hallo hallo hallo hallo", "repeats itself"),
        ("Zwei Männer sitzen auf einer langen Bank im Park.", "Two.", "far too short"),
    ],
)
def test_what_fails_twice_stays_and_is_reported(text, output, fault):
    result, _ = scripted(text, output, output)
    assert result.text == output and len(result.warnings) == 1 and fault in result.warnings[0]
    assert scripted(text, output, repair=False)[0][:3] == (output, False, [])


def test_a_slip_is_put_right_in_the_outputs_own_digits_and_a_count_in_words_is_missed():
    assert scripted("এটি ২০১৮ সাল।", "It is 208.", source="bn")[0].text == "It is 2018."
    result, _ = scripted("Six dogs came in June.", "6月に犬が来た。", source="en", target="ja")
    assert not result.warnings
    result, _ = scripted("Six dogs came.", "犬が来た。", "犬が来た。", source="en", target="ja")
    assert "Six is missing" in result.warnings[0]


@pytest.mark.parametrize(
    ("text", "target", "output", "fault"),
    [
        ("He won his third race.", "ja", "彼はレースに勝った。", "third is missing"),
        ("It took an hour.", "ja", "時間かかった。", "an hour is missing"),
        ("They want a second summit.", "zh", "他们想要峰会。", "second is missing"),
        ("Two dogs came.", "th", "สุนัขมา", "Two is missing"),
        ("Opinion is divided.", "ja", "意見がつに割れている。", "not a complete number"),
        ("He is 6 feet 6 inches tall.", "ja", "彼は6フィートインチだ。", "less often"),
        ("It rained 10 inches.", "de", "Es regnete 0 Zoll.", "10 is missing"),
    ],
)
def test_a_small_number_that_is_lost_is_reported(text, target, output, fault):
    assert fault in scripted(text, output, output, source="en", target=target)[0].warnings[0]


def test_a_sentence_is_cut_only_to_keep_what_must_arrive():
    result, asked = scripted("Siehe `a.b` dort.", "See there.", "See there.", "See.", "There.")
    assert asked == ["Siehe `a.b` dort.", "Siehe X1 dort.", "Siehe", "dort."]
    assert result.text == "See `a.b` there." and "in pieces" in result.warnings[0]
    result, _ = scripted("Ein **Hund** rennt.", "A dog** runs.", "A dog runs.")
    assert result.text == "A dog runs." and "emphasis was lost" in result.warnings[0]


@pytest.mark.parametrize(
    ("source", "text", "unknown_characters", "read"),
    [
        ("en", "A man—wearing a red shirt—is riding a bike.", "—", "A man - wearing a red shirt - is riding a bike."),
        ("zh", "我今天想吃鸡肉", "鸡", "我今天想吃鸡肉"),
        ("uz", "O‘zbekiston go‘zal", "‘", "O'zbekiston go'zal"),
        ("de", "Ein Ma\u0308dchen", "\u0308", "Ein Mädchen"),
        ("de", "Ein Fahr&shy;rad, ein Drei\xadrad", "\xad", "Ein Fahrrad, ein Dreirad"),
        ("de", "Er sagt „Hallo“ zu mir.", "„“", 'Er sagt "Hallo" zu mir.'),
    ],
)
def test_the_model_reads_one_normalised_sentence(source, text, unknown_characters, read):
    result, asked = scripted(
        text, "C'est toute la phrase.", source=source, target="fr", unknown_characters=unknown_characters
    )
    assert asked == [read] and result.text == "C'est toute la phrase."
    assert ["鸡" in warning for warning in result.warnings] == [True] * (source == "zh")


def test_a_word_in_a_script_that_the_model_cannot_read_is_copied():
    result, _ = scripted("Hier steht 鸡 dran.", "It says here.", "It says X1 here.", unknown_characters="鸡")
    assert (result.text, result.warnings) == ("It says 鸡 here.", [])


def test_spaces_between_sentences_follow_the_target_language():
    assert scripted("犬が走る。猫が寝る。", "It runs.", "It naps.", source="ja")[0].text == "It runs. It naps."
    assert scripted("A dog. A cat.", "犬。", "猫。", source="en", target="ja")[0].text == "犬。猫。"


def test_english_inside_a_german_text_and_a_text_in_the_wanted_language_pass_untouched():
    text = "Was heißt dieser Fehler? The file could not be found on this computer."
    result, asked = scripted(text, "What does this error mean?")
    assert asked == ["Was heißt dieser Fehler?"] and result.text.endswith(text[24:]) and not result.warnings
    assert "in English" in scripted(text, "Que signifie cette erreur ?", target="fr")[0].warnings[0]
    assert scripted(text, target="deu_Latn")[0].text == text
    assert scripted("我喜欢猫。", "我喜歡貓。", source="zho_Hans", target="zho_Hant")[0].text == "我喜歡貓。"


GLOSSARY = {"Red Rocket": None, "refund": {"de": "Erstattung"}}


def test_a_glossary_holds_in_both_directions():
    english, german = "You get a refund for Red Rocket.", "Sie bekommen eine Erstattung für Red Rocket."
    there = ["Sie bekommen eine Rückzahlung für Rote Rakete.", "Sie bekommen eine X1 für X2."]
    assert scripted(english, *there, source="en", target="de", glossary=GLOSSARY)[0].text == german
    assert scripted(english, german, source="en", target="de", glossary=GLOSSARY)[0].text == german
    assert (
        scripted(german, "You get money for Red Rocket.", "You get a X1 for X2.", glossary=GLOSSARY)[0].text == english
    )
    assert scripted("Refunding it.", "Zahle.", source="en", target="de", glossary=GLOSSARY)[0].text == "Zahle."


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff{\r\n\t"Red Rocket": null,\r\n\t"refund": {"no": "refusjon"}\r\n}',
        "Red Rocket:\nrefund:\n  no: refusjon\n",
    ],
)
def test_a_glossary_file_in_json_or_yaml(tmp_path, content):
    (path := tmp_path / "terms").write_text(content, encoding="utf-8")
    result, _ = scripted(
        "A refund for Red Rocket.", "Nei.", "En X1 for X2.", source="en", target="nob_Latn", glossary=path
    )
    assert result.text == "En refusjon for Red Rocket."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"glossary": {"refund": "Erstattung"}}, "texts by language"),
        ({"glossary": {"refund": {"Elvish!": "x"}}}, "unknown language"),
        ({"tgt_lang": "Elvish!"}, "Unknown language"),
        ({"translate": lambda sentences: []}, "as many strings"),
        ({"text": ["Hund"]}, "one document"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        translate_document(**{"text": "Ein Hund.", "translate": list, "src_lang": "de", "tgt_lang": "en"} | options)


@pytest.mark.parametrize(
    ("written", "language", "value"),
    [
        ("1.250", "de", "1250"),
        ("1.250", "en", "1.250"),
        ("1,250", "deu_Latn", "1.250"),
        ("1,250", "es-MX", "1250"),
        ("0,125", "en", "0.125"),
        ("1.250,50", "en", "1250.50"),
        ("70\u202f000", "fr", "70000"),
        ("1,00,000", "hi", "100000"),
        ("١٬٢٥٠٫٥", "ar", "1250.5"),
        ("๑๘", "th", "18"),
        ("12.05.2024", "de", "12.05.2024"),
        ("007", "wol_Latn", "007"),
    ],
)
def test_numbers_are_read_as_their_language_writes_them(written, language, value):
    assert read_number(written, language) == value
    for target in ("en", "de"):
        assert read_number(respell(written, language, target), target) == value
