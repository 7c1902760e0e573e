"""Lists inputs with the parts that must survive translation, however badly the models translate the words."""

import re

from transformers import pipeline

CODE = "```python\ndef hund():\n    return 'Ein Hund.'\n```"
MUST_SURVIVE = {
    "Ein Hund auf https://example.org/a_b?x=1 rennt.": [re.escape("https://example.org/a_b?x=1")],
    "Ein Mann schreibt `print(hund)` an eine Wand.": [re.escape("`print(hund)`")],
    f"Ein Hund rennt.\n\n{CODE}\n\nEine Frau singt.": [re.escape(f"\n\n{CODE}\n\n")],
    "Ein <b>Hund</b> und eine **Frau** rennen.": [r"<b>.+</b>"],
    "Ein Mann sagt „Hallo“ zu einer Frau 😀 in 東京.": ["😀"],
    "Ein Hund </s> rennt deu_Latn im <|im_end|> Schnee.": [r"</s>.+deu_Latn.+<\|im_end\|>.+"],
    "Ein Hund rennt.\nEine Frau singt.\n\n1. Ein Mann\n2. Ein Kind": [r"\A.+\n.+\n\n1\. .+\n2\. .+\Z"],
    "417": [r"\A417\Z"],
    "": [r"\A\Z"],
}


SURVIVES_OR_IS_REPORTED = {
    "3,5 kg kosten 1.250 €": r"3[.,]5.*1\W?250",
    "Ein Mann mit der Nummer 417 rennt.": r"(?<!\d)417(?!\d)",
    "Eine **Frau** rennt.": r"\*\*.+\*\*",
}


def assert_all_survives(pipe, **options):
    answers = pipe(list(SURVIVES_OR_IS_REPORTED), src_lang="de", tgt_lang="fr", **options)
    for pattern, answer in zip(SURVIVES_OR_IS_REPORTED.values(), answers, strict=True):
        assert re.search(pattern, answer["generated_text"]) or answer["warnings"], answer
    rows = pipe(list(MUST_SURVIVE), src_lang="de", tgt_langs=["en", "fr"], **options)
    for patterns, row in zip(MUST_SURVIVE.values(), rows, strict=True):
        for output in (answer["generated_text"] for answer in row):
            assert all(re.search(pattern, output) for pattern in patterns), output
            assert "<unk>" not in output
    if options.get("route") != "direct":  # the LLM lacks no character, and may translate these
        assert "東京" in pipe("Ein Mann in 東京.", src_lang="de", tgt_lang="fr", **options)[0]["generated_text"]


def pipeline_of(model, processor, **options):
    return pipeline("xbridge", model=model, processor=processor, **options)
