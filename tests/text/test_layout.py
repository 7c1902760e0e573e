import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lmtools.text import spans
from hf_lmtools.text.layout import Layout, pair_segments


def segments(text, language="de", **options):
    layout = Layout.of(text, language, **options)
    return [layout.sentence(start, end) for start, end in layout.segments]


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
        ("en", '"Why?" she asked. <b>Go.</b> Now.', ['"Why?" she asked.', "Go.", "Now."]),
        ("en", "Run `a. B` at http://a.b/c. Then stop.", ["Run `a. B` at http://a.b/c.", "Then stop."]),
        ("de", "Sie wohnt im 4. Stock. Er nicht.", ["Sie wohnt im 4. Stock.", "Er nicht."]),
        ("de", "Wie viele sind es? 42", ["Wie viele sind es? 42"]),
        ("fr", "M. Martin joue. Il gagne.", ["M. Martin joue.", "Il gagne."]),
        ("en", "We saw approx. five dogs. They ran.", ["We saw approx. five dogs.", "They ran."]),
        ("khm_Khmr", "ឆ្កែរត់។ ឆ្មាដេក។", ["ឆ្កែរត់។", "ឆ្មាដេក។"]),
        ("bod_Tibt", "ཁྱི་རྒྱུག། ཞི་མི་ཉལ།", ["ཁྱི་རྒྱུག།", "ཞི་མི་ཉལ།"]),
        ("mya_Mymr", "ခွေးပြေးသည်၊ ကြောင်အိပ်သည်။", ["ခွေးပြေးသည်၊ ကြောင်အိပ်သည်။"]),
        ("en", "A man in a red\nshirt is playing a\nguitar.", ["A man in a red shirt is playing a guitar."]),
        ("en", "apples\npears\nplums", ["apples", "pears", "plums"]),
        ("jpn_Jpan", "犬が走る。「猫が寝る。」はい", ["犬が走る。", "「猫が寝る。」", "はい"]),
        ("de", "# Titel\r\n\r\n1. Eins\n   - [x] Zwei\n> Drei\u2028Vier", ["Titel", "Eins", "Zwei", "Drei", "Vier"]),
        ("de", "| Hund | 3 kg |\n|---|---|\n417\n😀\nEins\tZwei", ["Hund", "Eins", "Zwei"]),
        (
            "de",
            "Vor\n````md\n```\nHund\n```\n````\nNach\n    x = hund()\n    Ein Satz.\n\n~~~\noffen",
            ["Vor", "Nach", "Ein Satz."],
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
    assert len(spans.find_tokens(line)) == len(spans._TOKEN.findall(line))


def test_no_letter_is_a_span_by_itself_and_passes_for_prose():
    letters = (letter for letter in map(chr, range(0x20000)) if not spans._MAY_HAVE_TOKENS.search(letter))
    assert not spans._TOKEN.search(" ".join(letters))


def test_a_line_longer_than_the_splitters_window_has_the_same_sentences():
    assert segments("Ein Hund spielt z. B. hier. " * 500) == ["Ein Hund spielt z. B. hier."] * 500


def test_a_long_sentence_is_cut_after_a_clause_then_a_word_then_anywhere_but_in_a_span():
    def cut(text, language="de"):
        return segments(text, language, is_too_long=lambda part: len(part) > 24)

    assert cut("Ein Hund rennt weit, und eine Katze") == ["Ein Hund rennt weit,", "und eine Katze"]
    assert cut("eins zwei drei vier fünf sechs") == ["eins zwei drei", "vier fünf sechs"]
    assert cut("ก" * 40, "th") == ["ก" * 20] * 2
    assert cut(f"Siehe `{'a b ' * 20}` dort") == ["Siehe", "dort"]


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
