"""Measures how often the checks on translations raise a false alarm, and how many damaged numbers they catch.

    python scripts/study_text.py flores200/eng_Latn.devtest flores200/*.devtest

Reference translations stand in for a perfect translator. The files are aligned, with one sentence per line, and each is
named after its language's code. The first file is the English one.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import regex

from hf_lmtools.text.layout import Layout
from hf_lmtools.text.rendering import Job, TextOutput, Unit, render
from hf_lmtools.text.sentences import on_one_line

NUMBER = regex.compile(r"\d+")


def check_translation(sentence: str, source: str, answer: str, target: str) -> TextOutput | None:
    """Runs the checks with a translator that always returns `answer`.

    Returns `None` for a line of several sentences, since those cannot be aligned with the reference.
    """
    layout = Layout.of(sentence, source)
    if layout.segments != [(0, len(sentence))]:
        return None

    def translate(units: list[Unit]) -> list[list[TextOutput]]:
        return [[TextOutput(answer)] for _ in units]

    return render([Job(layout, [target])], translate)[0][0]


def damaged(text: str, generator: random.Random) -> str:
    """Drops one digit, or swaps two adjacent digits that differ."""
    digits = [match.start() for match in regex.finditer(r"\d", text)]
    swaps = [place for place in digits if place + 1 in digits and text[place] != text[place + 1]]
    if swaps and generator.random() < 0.5:
        place = generator.choice(swaps)
        return text[:place] + text[place + 1] + text[place] + text[place + 2 :]
    place = generator.choice(digits)
    return on_one_line(text[:place] + text[place + 1 :])


def digits_of(text: str) -> list[int]:
    return [int(each) for each in text if each.isdecimal()]


def outcomes(sentence: str, source: str, reference: str, target: str, generator: random.Random) -> Iterator[str]:
    """Yields the name of each counter that this sentence pair adds one to."""
    if (result := check_translation(sentence, source, reference, target)) is None:
        return
    has_number = bool(NUMBER.search(sentence + reference))
    for group in ("all", "numbered")[: 1 + has_number]:
        yield group
        yield from [f"{group} changed"] * (result.text != reference) + [f"{group} warned"] * bool(result.warnings)
    # A sentence that already has a warning would count as caught whatever the damage.
    if NUMBER.search(reference) and not result.warnings:
        result = check_translation(sentence, source, damaged(reference, generator), target)
        assert result is not None
        yield "damaged"
        yield from ["damaged caught"] * (bool(result.warnings) or digits_of(result.text) == digits_of(reference))


def row(name: str, counts: Counter[str]) -> str:
    shares = (
        f"{100 * counts[key] / counts[key.split()[0]]:.2f}%"
        for key in ("all changed", "all warned", "numbered changed", "numbered warned", "damaged caught")
    )
    return f"| {name} | {counts['all']} | {counts['numbered']} | {' | '.join(shares)} |"


def lines_of(path: Path) -> list[str]:
    return [on_one_line(line) for line in path.read_text(encoding="utf-8-sig").splitlines()]


def main(english: Path, *others: Path) -> None:
    print("| With English | Sentences | With numbers | Changed | Warned | Of those: changed | warned | Damage caught |")
    total, generator = Counter[str](), random.Random(0)
    for path in (path for path in others if path != english):
        counts, code = Counter[str](), path.stem
        for ours, theirs in zip(lines_of(english), lines_of(path), strict=True):
            counts.update(outcomes(ours, "en", theirs, code, generator))
            counts.update(outcomes(theirs, code, ours, "en", generator))
        print(row(code, counts), flush=True)
        total += counts
    print(row("All", total))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
