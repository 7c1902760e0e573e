"""A document's prose is translated, and all else arrives byte for byte."""

import html

import pytest
import webvtt
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from hf_lmtools import translate_document


def translated(text, write=str.upper, source="de"):
    return translate_document(text, lambda sentences: list(map(write, sentences)), src_lang=source, tgt_lang="fr")


# All that should be translated is in capitals, but for the first letter of a sentence in the source.
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ein Mann im roten\nHemd spielt eine\nGitarre.", "EIN MANN IM ROTEN\nHEMD SPIELT\nEINE GITARRE."),
        (
            "1\n00:00:12,500 --> 00:00:14,750\n{\\an8}Ein Hund.\n",
            "1\n00:00:12,500 --> 00:00:14,750\n{\\an8}EIN HUND.\n",
        ),
        (
            "WEBVTT\n\nintro\n00:01.000 --> 00:02.000 align:start\n- Ein <i>Hund</i>.\n- Wo?\n",
            "WEBVTT\n\nintro\n00:01.000 --> 00:02.000 align:start\n- EIN <i>HUND</i>.\n- WO?\n",
        ),
        ("---\nlayout: post\n---\nEin Hund.", "---\nlayout: post\n---\nEIN HUND."),
        ("Das [book] hier.\n\n[book]: docs/book.md", "DAS [BOOK][book] HIER.\n\n[book]: docs/book.md"),
        ('Lies [das](docs/b.md "b") hier.', 'LIES [DAS](docs/b.md "b") HIER.'),
        ("[eins] und [b]\n\n[b]: /url", "[EINS] UND [B][b]\n\n[b]: /url"),
        ("Es ist __wichtig__ in __init__ hier.", "ES IST __WICHTIG__ IN __init__ HIER."),
        ("> [!NOTE]\n> Ein Hund.", "> [!NOTE]\n> EIN HUND."),
        ("Tippe:\n\n    pip install dog\n\nFertig.", "TIPPE:\n\n    pip install dog\n\nFERTIG."),
        ("Tippe:\n    pip install dog", "TIPPE:\n    pip install dog"),
        ("> Hund\n> ```\n> dog runs\n> ```", "> HUND\n> ```\n> dog runs\n> ```"),
        ("<style>\np { color: red }\n</style>\n<p>Hund</p >", "<style>\np { color: red }\n</style>\n<p>HUND</p >"),
        ("Öffne src/main.py und C:\\data\\a.txt jetzt.", "ÖFFNE src/main.py UND C:\\data\\a.txt JETZT."),
        ("Hallo %1$s und %(name)s und {count}.", "HALLO %1$s UND %(name)s UND {count}."),
        ("Ein Hund  \nrennt.  ", "EIN HUND  \nRENNT.  "),
        ('{"animal": "dog"}', '{"animal": "dog"}'),
        ('Hier:\n{\n  "animal": "dog"\n}\nOder {"a": "b"} so.', 'HIER:\n{\n  "animal": "dog"\n}\nODER {"a": "b"} SO.'),
        ('Gut.\n<tool_call>\n{"name": "walk"}\n</tool_call>', 'GUT.\n<tool_call>\n{"name": "walk"}\n</tool_call>'),
        ("Titel\n~~~~~\n\nEin Hund rennt.", "TITEL\n~~~~~\n\nEIN HUND RENNT."),
        ("Liste:\n\n    Der Hund rennt weit;\n", "LISTE:\n\n    DER HUND RENNT WEIT;\n"),
        ("Liste:\n\n    Alle Lehrer(innen) kommen heute\n", "LISTE:\n\n    ALLE LEHRER(INNEN) KOMMEN HEUTE\n"),
        ("| Tier | Zahl |\n|---|---|\n| Hund \\| Katze | 3 |", "| TIER | ZAHL |\n|---|---|\n| HUND \\| KATZE | 3 |"),
        ("\ufeff# Titel\r\n\r\n- Hund &amp; Katze\r\n", "\ufeff# TITEL\r\n\r\n- HUND &amp; KATZE\r\n"),
        (
            "<!doctype html><title>Hund</title><script>let a</script><p translate=no>Rex</p>Ein <code>a</code> da",
            "<!doctype html><title>HUND</title><script>let a</script><p translate=no>Rex</p>EIN <code>a</code> DA",
        ),
    ],
)
def test_only_the_prose_changes(text, expected):
    result = translated(text)
    assert (result.text, result.warnings) == (expected, [])
    assert translated(text, str).text == text


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("---\ntitle: Ein Hund rennt\n---\n", "the front matter"),
        ('{"text": "Ein Hund rennt weit."}', "JSON"),
        ("```\nEin Hund rennt.", "a code block that is not closed"),
        ('<img alt="Ein roter Hund">', "an attribute"),
        ('[1](a.md "Ein roter Hund")', "a link's title"),
        ("    x = 1\n    Ein Hund rennt weit.", "an indented code block"),
    ],
)
def test_prose_is_never_skipped_without_a_warning(text, what):
    result = translated(text)
    assert result.text == text and len(result.warnings) == 1 and result.warnings[0].endswith(f"it is {what}.")


def test_subtitles_keep_their_cues():
    text = "WEBVTT\n\nNOTE ein Satz\n\n00:01.000 --> 00:02.000\nEin Hund\nrennt weit.\n\n00:03.000 --> 00:04.000\nJa.\n"
    before, after = (webvtt.from_string(each) for each in (text, translated(text).text))
    assert [(cue.start, cue.end, cue.text.upper()) for cue in before] == [
        (cue.start, cue.end, cue.text) for cue in after
    ]


PIECES = [
    *("Hund", "Ja.", " ", " ", "\n", "\n\n", "\r\n", "\t", "    ", "1. ", "- ", "> ", "# ", "417", "3,5", "犬", "😀"),
    *(
        "`",
        "```",
        "<b>",
        "</b>",
        "<p>",
        "http://a.b",
        "„",
        "“",
        "|",
        "*",
        "**",
        "_",
        "[",
        "](a)",
        "&amp;",
        "\\",
        '{"a":',
    ),
]
ANY_TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join)


@settings(max_examples=400)
@given(ANY_TEXT)
def test_a_translator_that_returns_its_input_or_nothing_changes_no_byte(text):
    assert translated(text, str).text == text == translated(text, lambda sentence: "").text


@settings(max_examples=200)
@given(ANY_TEXT)
def test_a_translator_that_writes_nothing_useful_adds_no_line_and_loses_no_url(text):
    output = translated(text, lambda sentence: "x\nx").text
    assert output.count("\n") <= text.count("\n")
    assert output.count("http://a.b") >= text.count(" http://a.b ")


INLINES = [
    "Ein Hund rennt.",
    "eine Katze",
    "**sehr gut**",
    "_fein_",
    "`x = y`",
    "[mehr da](a/b.md)",
    "<b>fett</b>",
    "&amp;",
]
LINES = st.lists(st.sampled_from(INLINES), min_size=1, max_size=5).map(" ".join)
BLOCKS = ["{}", "# {}", "- {}\n- {}", "1. {}\n   {}", "> {}\n> {}", "{}\n{}", "| {} |\n|---|\n| {} |", "```\n{}\n```"]
DOCUMENTS = st.lists(st.builds(str.format, st.sampled_from(BLOCKS), LINES, LINES), max_size=5).map("\n\n".join)


def outline(text):
    """A document's elements with all that is no prose, and its prose."""
    elements, prose = [], ""
    for block in MarkdownIt().enable("table").parse(text):
        for token in block.children or [block]:
            if token.type == "text":
                prose += "".join(html.unescape(token.content).split())
            elif token.type != "softbreak":
                elements.append((token.type, token.attrs, token.content))
    return elements, prose


@settings(max_examples=200)
@given(DOCUMENTS)
def test_a_translator_that_upper_cases_changes_all_prose_and_no_structure(text):
    elements, prose = outline(text)
    assert outline(translated(text).text) == (elements, prose.upper())
