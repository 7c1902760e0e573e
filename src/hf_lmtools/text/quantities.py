"""Compares the numbers of a sentence with those of its translation, by their values."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise

import regex

from .languages import ENGLISH
from .number_words import ONE_UNIT, english_values, folded, has_number_words, has_plain_numerals, magnitudes, spellings
from .numbers import in_digits_of, read_number, respell
from .sentences import base_language
from .spans import NUMBER

MAX_DIGITS = 30
SMALL = 12  # Up to this value, languages differ in using digits or words, and the words have many forms.
BUDDHIST_ERA = 543
CONVERSION_TOLERANCE = Decimal("0.065")
# Translators convert these imperial units. Each pattern maps to the metric values that one such unit may become.
UNITS = {
    r"miles?|mph|mi": ("1.609", "1609"),
    r"feet|foot|ft": ("0.3048", "30.48"),
    r"inch(?:es)?": ("2.54", "25.4", "0.0254"),
    r"yards?|yd": ("0.9144",),
    r"pounds?|lbs?": ("0.4536", "453.6"),
    r"ounces?|oz": ("28.35", "29.57"),
    r"gallons?": ("3.785", "4.546"),
    r"acres?": ("0.4047", "4047"),
    r"knots?": ("1.852",),
    r"stone": ("6.35",),
}
_NUMBER = regex.compile(rf"(?<![\p{{L}}\d.])\.\d++(?![.,]\d)|{NUMBER}")
_DIGIT = regex.compile(r"\d")
_HALF_DAY = regex.compile(r"(?:[:.]\d\d)? ?(?:[ap]\.? ?m\b|o'clock)")
_CLOCK = regex.compile(r" ?(?::|h ?\d|h\b|uhr|時|点|时|น\.)")
_ROMAN = regex.compile(r"(?<![A-Za-z])[IVX]+(?![A-Z]|[a-z]{3})")
_MINUS = regex.compile(r"[-\u2013\u2212]|(?i:min|moins|menos|零下|минус|マイナス)")
_WORD = regex.compile(r"(?<![\w-])\p{L}++(?:(?<=ty)-\p{L}++)?")
# These English words count as numbers only in the contexts that the patterns match.
_SMALL_NUMBERS = {
    1: regex.compile(rf"{ONE_UNIT.pattern}|(?<!\b(?:no|the|this|that|which|any|\w+(?:al|est|er|ly)) )\bone(?=[ -]\w)"),
    5: regex.compile(r"(?<=\b(?:in|since|until|last|of|\d+) )May\b|\bMay(?= \d)"),
    2: regex.compile(r"(?i)(?<=\b(?:the|a|his|her|its|their) )second(?= \p{L})|\btwice\b"),
}
_NUMERALS = "\u3007一二三四五六七八九十百千万何数幾半"
_COUNTERS = "[ヶヵカか]月|[かヵカ]国|[番度回日年]目|(?<!今|先|来|毎)週間|[年月]生(?!まれ)"
_COUNTERS_AFTER_A_PARTICLE = r"つ[のはがをに目で]|[倍位回台歳](?!\p{Han})|年間|分の\d|[億万]ドル"
# Matches the remains of a number that has lost digits: `.000`, `15:0`, `05` outside a time or date, `pm` without an
# hour, and a Japanese counter without a number.
_BROKEN = regex.compile(
    r"(?<![\d\p{L}])[.,]000|\b\d\d:\d\b|(?<![\d.,:/h時-]\s?)0\d++(?!\s?[.,:/h-]|\d)"
    rf"|(?<![\d{_NUMERALS}]\s?)(?:{_COUNTERS}|(?<=^|[\s\p{{P}}はをがにのもう])(?:{_COUNTERS_AFTER_A_PARTICLE}))"
    r"|(?<=\b(?i:at|by|until|around) )[ap]\.?m\b"
)
_SIDE_BY_SIDE = regex.compile(r"\d+(?: [1-9]\d\d)+")
_SCORE = regex.compile(r"(?<![\d.,])(\d) ?[-\u2013:&] ?(\d)(?![\d]|[.,]\d)")
_CHAIN = regex.compile(r" ?(?:多|余|餘|de |d'|-)? ?")


@dataclass
class Quantity:
    """Holds a number as it is written, and every value that it may mean.

    Attributes:
        values: its value times any magnitude word, and the other values that a correct translation may give.
        parts: the components of a time or a date, which a translation may write separately.
        is_plain: whether its digits alone give its value, as they do without a magnitude word or a time of day.
    """

    start: int
    end: int
    written: str
    values: set[Decimal]
    parts: list[Decimal] = field(default_factory=list)
    is_plain: bool = True


def quantities_in(text: str, language: str) -> list[Quantity]:
    """Returns the numbers that a text writes in digits."""
    if not _DIGIT.search(text):
        return []
    pattern, powers = magnitudes(language)
    lower = "".join(small if len(small := each.lower()) == 1 else each for each in text)
    found: list[Quantity] = []
    last_power, last_end = 0, -1
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        read = read_number("0" * match[0].startswith(".") + match[0], language).lstrip("-")
        groups = [Decimal(int(group[:MAX_DIGITS])) for group in regex.findall(r"\d+", match[0])]
        quantity = Quantity(start, end, match[0], {Decimal(read)} if read.count(".") < 2 else set())
        is_time = len(groups) == 2 and bool(regex.fullmatch(r"[012]?\d\.[0-5]\d", match[0]))
        if is_time or read.count(".") > 1 or _SIDE_BY_SIDE.fullmatch(match[0]):
            quantity.parts = [group for group in groups if group]
        if _HALF_DAY.match(lower, end) or _CLOCK.match(lower, end):
            quantity.values |= {(groups[0] + 12) % 24} if groups[0] <= 24 and len(groups) == 1 else set()
            if is_time and "p" in lower[end : end + 2]:
                quantity.parts[:1] = [(groups[0] + 12) % 24]
            quantity.is_plain = False

        before = base_language(language) == "sw" and regex.search(r"\p{L}+ $", lower[max(start - 12, 0) : start])
        word = pattern.match(lower, _CHAIN.match(lower, end).end()) or (before and pattern.match(before[0]))
        if word and quantity.values:
            scaled = {value * 10**power for value in quantity.values for power in powers[word[0]]}
            # A single letter may be a unit, as in `5m`.
            quantity.values = scaled | (quantity.values if word[0].isascii() and len(word[0]) < 3 else set())
            quantity.is_plain = False
            if found and start - found[-1].end < 6 and last_end != start:  # As in `3 to 5 million`.
                found[-1].values |= {value * 10**power for value in found[-1].values for power in powers[word[0]]}
        power = max(powers[word[0]]) if word else 0
        if start == last_end and power < last_power:  # As in `1万5000`.
            found[-1].values = {first + second for first in found[-1].values for second in quantity.values}
            found[-1].end, found[-1].written = end, text[found[-1].start : end]
        else:
            found.append(quantity)
        last_power, last_end = power, word.end() if word and not before else -1
    return found


@dataclass
class SentenceNumbers:
    """Holds a sentence and the numbers that it states."""

    text: str
    language: str
    quantities: list[Quantity]

    @classmethod
    def of(cls, text: str, language: str) -> "SentenceNumbers":
        return cls(text, language, quantities_in(text, language))

    def stated_values(self) -> set[Decimal]:
        return {value for each in self.quantities if each.written != "00" for value in (*each.values, *each.parts)}

    def omitted(self, other: "SentenceNumbers") -> list[Quantity]:
        """Returns the quantities of `other` that this sentence does not give in any form."""
        values = self.stated_values()
        missing = [each for each in other.quantities if values.isdisjoint(each.values)]
        if missing:
            values |= set(self._implied(other))
        return [
            each
            for each in missing
            if not any(value in values or self._spells(value) or self._converts(value, other) for value in each.values)
            and not (each.parts and all(part in values or self._spells(part) for part in each.parts))
            and each.written != "00"  # The minutes of `15:00` need not be said.
        ]

    def spells(self, quantity: Quantity) -> bool:
        return any(map(self._spells, quantity.values))

    def _implied(self, other: "SentenceNumbers") -> Iterator[Decimal]:
        """Yields the other forms of this sentence's years, such as `90` for `1990`, and its Roman numerals' values."""
        for quantity in self.quantities:
            for year in (value for value in quantity.values if 1000 <= value < 2700 and quantity.written.isdecimal()):
                if "th" in map(base_language, (self.language, other.language)):
                    yield from (year + BUDDHIST_ERA, year - BUDDHIST_ERA)
                if year % 10 == 0 or regex.search(r"\d{4} ?[-/\u2013] ?\d\d\b", self.text + other.text):
                    yield from (year % 100, year // 100 + 1)
        for quantity in (each for each in self.quantities if len(each.written) == 2 and each.written.isdecimal()):
            if quantity.written[1] == "0" or self.text[quantity.start - 1 : quantity.start] in "-/\u2013'":
                yield from (Decimal(century + int(quantity.written)) for century in (1800, 1900, 2000))
        for numeral in _ROMAN.findall(self.text):
            digits = [{"I": 1, "V": 5, "X": 10}[letter] for letter in numeral]
            yield Decimal(sum(-own if own < after else own for own, after in pairwise([*digits, 0])))

    def _spells(self, value: Decimal) -> bool:
        """Returns whether the sentence gives `value` in words, including forms such as `three million`."""
        text, (pattern, powers) = folded(self.text), magnitudes(self.language)
        if value == 1 and ONE_UNIT.search(text):
            return True
        found = (powers[word] for word in pattern.findall(text) if len(word) > 2 or not word.isascii())
        for power in {0}.union(*found):
            count = value / 10**power
            if (power and count == 1) or ((words := spellings(count, self.language)) and words.search(text)):
                return True
        return False

    def _converts(self, value: Decimal, other: "SentenceNumbers") -> bool:
        """Returns whether this sentence gives `value` in another unit. One sentence must name the unit in English."""
        for numbers, is_own in ((self, True), (other, False)):
            for quantity in numbers.quantities:
                after = numbers.text[quantity.end : quantity.end + 24].lower()
                for imperial in quantity.values if is_own else quantity.values & {value}:
                    rivals = [value] if is_own else [each for own in self.quantities for each in own.values]
                    for metric in _metric_values(imperial, after):
                        tolerance = max(abs(metric) * CONVERSION_TOLERANCE, Decimal("0.5"))
                        if any(abs(rival - metric) <= tolerance for rival in filter(None, rivals)):
                            return True
        return False


def _metric_values(value: Decimal, after: str) -> Iterator[Decimal]:
    for names, factors in UNITS.items():
        if unit := regex.match(rf"(?: ?(?:-|to) ?[\d.,]+)?[ -]?(square |sq )?(?:{names})\b", after):
            yield from (value * Decimal(factor) ** (2 if unit[1] else 1) for factor in factors)
    if regex.match(r" ?(?:°|degrees )? ?f(?:ahrenheit)?\b", after):
        yield abs(value - 32) * 5 / 9


def checked_numbers(sentence: str, source: str, output: str, target: str) -> tuple[str, str | None]:
    """Checks the numbers of `output`, which translates `sentence` from `source` into `target`.

    Returns:
        The translation, with a mistyped number corrected if that is unambiguous, and a description of any other fault.
    """
    original, written = SentenceNumbers.of(sentence, source), SentenceNumbers.of(output, target)
    in_words = SentenceNumbers(sentence, source, _in_words(sentence, source, target))
    if not (original.quantities or written.quantities or in_words.quantities or _BROKEN.search(output)):
        return output, None
    missing, extra = written.omitted(original), original.omitted(written)
    if len(missing) == len(extra) == 1 and _is_typo(missing[0], extra[0]):
        right = in_digits_of(respell(missing[0].written, source, target), extra[0].written)
        return output[: extra[0].start] + right + output[extra[0].end :], None
    if missing := missing or written.omitted(in_words):
        return output, f"{missing[0].written} is missing or has another value"
    if (broken := _BROKEN.search(output)) and not _BROKEN.search(sentence):
        return output, f"{broken[0].strip()} is not a complete number"
    digits = Counter(map(int, _DIGIT.findall(output)))
    for score in _SCORE.finditer(sentence):  # Nobody spells out only half of a score such as `2-1`.
        if (wanted := Counter(map(int, score.groups()))) & digits and wanted - digits:
            return output, f"{score[0]} is missing or has another value"
    for numbers, quantity in ((own, each) for own in (original, in_words) for each in own.quantities):
        if _mentions(numbers, quantity) > _mentions(written, quantity) > 0 and not written.spells(quantity):
            return output, f"{quantity.written} is there less often than in the source"
    # An extra small number may translate a word such as `both`, so it is a fault only if a source number has gone.
    stated = written.stated_values()
    is_one_gone = len(written.quantities) <= len(original.quantities)
    is_one_gone |= any(stated.isdisjoint(each.values) for each in original.quantities)
    if extra := [each for each in extra if is_one_gone or not _is_small(each)]:
        return output, f"{extra[0].written} is not in the source"
    negative = [each for each in original.quantities if _is_negative(each, sentence) and each.values & stated]
    if negative and not _MINUS.search(output):
        return output, f"{negative[0].written} has lost its sign"
    return output, None


def _in_words(sentence: str, source: str, target: str) -> list[Quantity]:
    """Returns the numbers and months that an English sentence spells out.

    Small numbers have too many inflected forms to check reliably, so they count only if the target never inflects them.
    """
    if base_language(source) != ENGLISH or not has_number_words(target):
        return []
    least = 0 if has_plain_numerals(target) else SMALL
    values = english_values()
    words = [(word, values[word[0]]) for word in _WORD.finditer(sentence) if values.get(word[0], 0) > least]
    if not least:
        words += [(word, Decimal(value)) for value, use in _SMALL_NUMBERS.items() for word in use.finditer(sentence)]
    return [Quantity(word.start(), word.end(), word[0], {value}) for word, value in words]


def _mentions(numbers: SentenceNumbers, quantity: Quantity) -> int:
    return sum(not quantity.values.isdisjoint((*each.values, *each.parts)) for each in numbers.quantities)


def _is_negative(quantity: Quantity, text: str) -> bool:
    return quantity.written[0] in "-\u2212" and not _DIGIT.search(text[max(quantity.start - 3, 0) : quantity.start])


def _is_small(quantity: Quantity) -> bool:
    return any(0 < value <= SMALL and value == int(value) for value in quantity.values)


def _is_typo(wanted: Quantity, found: Quantity) -> bool:
    """Returns whether `found` is `wanted` with its decimal point lost, one digit lost, or two digits swapped."""
    right, wrong = ("".join(str(int(digit)) for digit in _DIGIT.findall(each.written)) for each in (wanted, found))
    if not (wanted.is_plain and found.is_plain):
        return False
    if right == wrong:
        return found.written.isdecimal() and len(wanted.values) == 1 and not wanted.parts
    dropped = (right[:place] + right[place + 1 :] for place in range(len(right)) if right[place] != "0")
    swapped = (right[:place] + right[place + 1] + right[place] + right[place + 2 :] for place in range(len(right) - 1))
    return 3 <= len(right) <= MAX_DIGITS and wanted.written.isdecimal() and (wrong in dropped or wrong in swapped)
