"""Measures the checks on translations, with people's translations standing in for a perfect translator.

    python scripts/study_text.py flores200/eng_Latn.devtest flores200/*.devtest

Each file has one sentence a line and its language's code in its name. The first is English.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import regex

from hf_lmtools.text.layout import Layout
from hf_lmtools.text.rendering import Job, Unit, Written, render
from hf_lmtools.text.sentences import on_one_line

NUMBER = regex.compile(r"\d+")


def outcome(sentence: str, source: str, answer: str, target: str) -> Written | None:
    """What comes of a translator that answers the same each time. Lines of several sentences have no alignment."""
    layout = Layout.of(sentence, source)
    if layout.segments != [(0, len(sentence))]:
        return None

    def translate(units: list[Unit]) -> list[list[Written]]:
        return [[Written(answer)] for _ in units]

    return render([Job(layout, [target])], translate)[0][0]


def damaged(text: str, generator: random.Random) -> str:
    """Drops a digit of one number, or swaps two that differ."""
    digits = [match.start() for match in regex.finditer(r"\d", text)]
    swaps = [place for place in digits if place + 1 in digits and text[place] != text[place + 1]]
    if swaps and generator.random() < 0.5:
        place = generator.choice(swaps)
        return text[:place] + text[place + 1] + text[place] + text[place + 2 :]
    place = generator.choice(digits)
    return on_one_line(text[:place] + text[place + 1 :])


def digits_of(text: str) -> list[int]:
    return [int(each) for each in text if each.isdecimal()]


def events(sentence: str, source: str, reference: str, target: str, generator: random.Random) -> Iterator[str]:
    if (result := outcome(sentence, source, reference, target)) is None:
        return
    has_number = bool(NUMBER.search(sentence + reference))
    for group in ("all", "numbered")[: 1 + has_number]:
        yield group
        yield from [f"{group} changed"] * (result.text != reference) + [f"{group} warned"] * bool(result.warnings)
    # A sentence that is warned of anyway would count as caught whatever was done to it.
    if NUMBER.search(reference) and not result.warnings:
        result = outcome(sentence, source, damaged(reference, generator), target)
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
            counts.update(events(ours, "en", theirs, code, generator))
            counts.update(events(theirs, code, ours, "en", generator))
        print(row(code, counts), flush=True)
        total += counts
    print(row("All", total))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
