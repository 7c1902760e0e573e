import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lmtools.text import spans
from hf_lmtools.text.layout import Layout, pair_segments
from hf_lmtools.text.numbers import read_number, respell
from hf_lmtools.text.rendering import Job, Written, render


def segments(text, language="de", **options):
    return [text[start:end] for start, end in Layout.of(text, language, **options).segments]


def rendered(text, translate, source="de", target="en", lacking=(), **options):
    def units(found):
        return [[Written(translate(text[start:end]))] for _, start, end in found]

    return render([Job(Layout.of(text, source, lacking=lacking), [target])], units, **options)[0][0].text


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        (
            "de",
            "Hallo Anna. Zwei Hunde spielen z. B. am 3. Mai.",
            ["Hallo Anna.", "Zwei Hunde spielen z. B. am 3. Mai."],
        ),
        ("de", "hallo anna. zwei hunde? ja", ["hallo anna.", "zwei hunde?", "ja"]),
        ("de", "„Ein Hund rennt. Eine Katze sitzt.“ Gut.", ["„Ein Hund rennt.", "Eine Katze sitzt.“", "Gut."]),
        ("en", '"Why?" she asked. <b>Go.</b> Now.', ['"Why?" she asked.', "<b>Go.</b>", "Now."]),
        ("en", "Run `a. B` at http://a.b/c. Then stop.", ["Run `a. B` at http://a.b/c.", "Then stop."]),
        ("jpn_Jpan", "犬が走る。「猫が寝る。」はい", ["犬が走る。", "「猫が寝る。」", "はい"]),
        ("de", "# Titel\r\n\r\n1. Eins\n   - [x] Zwei\n> Drei\u2028Vier", ["Titel", "Eins", "Zwei", "Drei", "Vier"]),
        ("de", "| Hund | 3 kg |\n|---|---|\n417\n😀\nEins\tZwei", ["Hund", "Eins", "Zwei"]),
        (
            "de",
            "Vor\n````md\n```\nHund\n```\n````\nNach\n    x = hund()\n    Satz.\n~~~\noffen",
            ["Vor", "Nach", "Satz."],
        ),
    ],
)
def test_segments(language, text, expected):
    assert segments(text, language) == expected


@given(
    st.lists(st.sampled_from([*"aZé犬 ,.!?;:'-/_1(<", "www", "http", "\N{INFORMATION SOURCE}"]), max_size=8).map(
        "".join
    )
)
def test_no_line_with_a_span_passes_for_plain_prose(line):
    assert len(spans.find_spans(line)) == len(list(spans._SPANS.finditer(line)))


def test_no_letter_is_a_span_by_itself_and_passes_for_prose():
    letters = (letter for letter in map(chr, range(0x20000)) if not spans._MAY_HAVE_SPANS.search(letter))
    assert not spans._SPANS.search(" ".join(letters))


def test_a_long_sentence_is_cut_after_a_clause_then_a_word_then_anywhere_but_in_a_span():
    def cut(text, language="de"):
        return segments(text, language, is_too_long=lambda part: len(part) > 24)

    assert cut("Ein Hund rennt weit, und eine Katze") == ["Ein Hund rennt weit,", "und eine Katze"]
    assert cut("eins zwei drei vier fünf sechs") == ["eins zwei drei", "vier fünf sechs"]
    assert cut("ก" * 40, "th") == ["ก" * 20] * 2
    assert cut(f"Siehe `{'a b ' * 20}` dort") == ["Siehe", "dort"]


PARTS = [
    "Hund",
    "Ja.",
    " ",
    " ",
    "\n",
    "1. ",
    "417",
    "3,5",
    "`",
    "```",
    "<b>",
    "http://a.b",
    "„",
    "“",
    "😀",
    "|",
    "*",
    "犬",
]


@given(st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=25).map("".join))
def test_a_translator_that_writes_nothing_useful_costs_no_span_and_no_line(text):
    assert rendered(text, lambda segment: "", target="de") == text
    output, place = rendered(text, lambda segment: "x\nx", target="de"), 0
    assert output.count("\n") == text.count("\n")
    for start, end, _ in Layout.of(text, "de").spans:
        if text[start:end] != '"':
            place = output.index(text[start:end], place)


@pytest.mark.parametrize(
    ("text", "answers", "expected"),
    [
        ("Es sind 417 Hunde.", ["There are 47 dogs."], "There are 417 dogs."),
        ("3,5 kg kosten 1.250 €", ["3.5 kg cost €1,250"], "3.5 kg cost €1,250"),
        ("3,5 kg kosten 1.250 €", ["35 kg cost 1.250 €"], "3,5 kg cost 1,250 €"),
        ("Es hat -5 Grad.", ["It is 5 degrees."], "It is -5 degrees."),
        ("Von 3 bis zwölf, dann 7.", ["7 after 3 to 12."], "7 after 3 to 12."),
        ("Er gab 3 für 7 her.", ["For 8 he gave 4.", "He gave.", "For.", "Away."], "He gave 3 for 7 away."),
        ("Siehe http://a.b/c dort.", ["See http://a.b/cd there.", "See.", "There."], "See http://a.b/c there."),
        ("Ein <b>Hund</b>.", ["A </b>dog<b>.", "A.", "Dog."], "A <b>Dog</b>."),
        ("Er sagt „Hallo“.", ['He says "Hello".'], "He says „Hello“."),
        ("Hier ist Ærø heute.", ["Here is r today.", "Here is", "Today."], "Here is Ærø today."),
    ],
)
def test_what_a_translator_got_wrong_is_put_right_with_the_least_change(text, answers, expected):
    written = iter(answers)
    assert rendered(text, lambda segment: next(written), lacking="Æø") == expected
    assert next(written, None) is None
    assert rendered(text, lambda segment: answers[0], repair=False) == answers[0]


def test_a_languages_own_digits_pass():
    assert rendered("It costs 1,250.5 taka.", lambda _: "দাম ১,২৫০.৫ টাকা।", "en", "bn") == "দাম ১,২৫০.৫ টাকা।"


def test_spaces_between_sentences_follow_the_target_language():
    assert rendered("犬が走る。猫が寝る。", lambda _: "It runs.", "ja") == "It runs. It runs."
    assert rendered("A dog. A cat.", lambda _: "犬。", "en", "ja") == "犬。犬。"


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
        ("١٬٢٥٠٫٥", "ar", "1250.5"),  # noqa: RUF001
        ("๑๘", "th", "18"),
        ("12.05.2024", "de", "12.05.2024"),
        ("007", "wol_Latn", "007"),
    ],
)
def test_numbers_are_read_as_their_language_writes_them(written, language, value):
    assert read_number(written, language) == value
    for target in ("en", "de"):
        assert read_number(respell(written, language, target), target) == value


def test_a_translation_is_paired_by_sentence_then_by_line_then_whole():
    def pairs(english, german):
        found = pair_segments(Layout.of(english, "en"), Layout.of(german, "de"))
        return [(english[slice(*ours)], german[slice(*theirs)]) for ours, theirs in found]

    assert pairs("Yes. No.\n- Come. Sit.", "Ja. Nein.\n- Komm und sitz.") == [
        ("Yes.", "Ja."),
        ("No.", "Nein."),
        ("Come. Sit.", "Komm und sitz."),
    ]
    assert pairs("Yes.\nNo.", "Ja. Nein.") == [("Yes.\nNo.", "Ja. Nein.")]
    assert pairs("417", "417") == [("417", "417")]
