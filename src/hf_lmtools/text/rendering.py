"""Translates whole documents with a function that translates sentences, and keeps all that is not their prose."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import regex

from .detection import detect_language, is_stray_english
from .glossary import Glossary, Terms
from .languages import as_tag, has_spaces, is_english, is_same_variety, parse_tag
from .layout import Layout
from .repair import Checked, Sentence, Slot
from .spans import Range

EXCERPT_CHARACTERS = 60
MAX_SENTENCE_BYTES = 1500  # Translators drop parts of longer ones, which are therefore cut at a clause.
_FINAL_STOP = regex.compile(r"\s*\p{Sentence_Terminal}+$")


class Written(NamedTuple):
    """A translation.

    Attributes:
        text: the document in the target language.
        truncated: whether a sentence ran into the model's token limit.
        warnings: one for each sentence that may be wrong, and for each piece of prose that was not translated.
    """

    text: str
    truncated: bool = False
    warnings: Sequence[str] = ()


class Unit(NamedTuple):
    """A segment, or a fragment of one, of the text of job number `job`, to be written in `languages`."""

    job: int
    start: int
    end: int
    text: str
    """What a model should read for it."""
    languages: Sequence[str]
    is_retry: bool = False
    """Whether its first translation failed, so that a wider search is worth its time."""
    is_masked: bool = False
    """Whether `text` has placeholders."""


Translate = Callable[[list[Unit]], Sequence[Sequence[Written]]]
"""Gives each unit in each of its languages."""


@dataclass
class Job:
    """A text, or a `part` of it, to be written in several languages."""

    layout: Layout
    languages: Sequence[str]
    part: Range | None = None
    glossary: Glossary | None = None
    masks_numbers: bool = True
    """Whether a sentence with a wrong number is tried again with placeholders, or else only with a wider search."""

    @property
    def bounds(self) -> Range:
        return self.part or (0, len(self.layout.text))

    @property
    def segments(self) -> list[Range]:
        (start, end), segments = self.bounds, self.layout.segments
        first, last = bisect_right(segments, start, key=itemgetter(1)), bisect_left(segments, end, key=itemgetter(0))
        # In a text that still grows, an earlier part may have ended inside what is now one segment.
        start += self.layout.text[start : start + 1].isspace()
        return [(max(start, low), min(end, high)) for low, high in segments[first:last]]


@dataclass
class _Draft:
    """One job in one language, while its sentences come in."""

    job: Job
    language: str
    pieces: dict[Range, str] = field(default_factory=dict)
    warnings: list[tuple[int, str]] = field(default_factory=list)
    truncated: bool = False

    def warn(self, start: int, end: int, message: str) -> None:
        excerpt = " ".join(self.job.layout.text[start : min(end, start + 2 * EXCERPT_CHARACTERS)].split())
        cut = "..." * (len(excerpt) > EXCERPT_CHARACTERS)
        self.warnings.append((start, message.replace("{}", repr(excerpt[:EXCERPT_CHARACTERS] + cut), 1)))

    def take(self, sentence: Sentence, checked: Checked, truncated: bool) -> None:
        assert checked.text is not None
        self.pieces[sentence.start, sentence.end] = checked.text
        self.truncated |= truncated
        if checked.fault:
            self.warn(sentence.start, sentence.end, f"The translation of {{}} may be wrong: {checked.fault}.")


class _Failure(NamedTuple):
    job: int
    draft: _Draft
    sentence: Sentence
    checked: Checked
    truncated: bool


def translate_document(
    text: str,
    translate: Callable[[list[str]], Sequence[str]],
    *,
    src_lang: str | None = None,
    tgt_lang: str,
    glossary: Terms | str | Path | None = None,
    lacking: Collection[str] = (),
    repair: bool = True,
) -> Written:
    """Translates the prose of a document in plain text, Markdown, HTML, SRT or WebVTT, and keeps all else as it is.

    Args:
        text: the document.
        translate: any function from a list of sentences to a list of their translations. It is called again for the
            sentences that fail their checks, which may then hold placeholders such as `X1`.
        src_lang: the document's language, as a name or a tag. By default it is detected.
        tgt_lang: the language that `translate` writes.
        glossary: terms that stay or have a fixed translation: `{"Red Rocket": None, "refund": {"de": "Erstattung"}}`,
            or a JSON or YAML file of that.
        lacking: characters that the translator cannot read. Dashes and quotes among them are made plain.
        repair: whether each sentence is checked for its numbers, code, URLs and markup, and for loops.

    Returns:
        The translation as `.text`, and as `.warnings` what may be wrong in it or was left untranslated.
    """
    if not isinstance(text, str):
        raise ValueError(f"`text` is a {type(text).__name__}. Pass one document as a string.")
    source, doubt = detect_language(text) if src_lang is None else (as_tag(src_lang), None)
    for tag in (source, target := as_tag(tgt_lang)):
        if parse_tag(tag) is None:
            raise ValueError(f"Unknown language {tag!r}. Use its name, or an ISO tag such as 'de' or 'pt-BR'.")

    def translate_units(units: list[Unit]) -> list[list[Written]]:
        outputs = list(translate([unit.text for unit in units]))
        if len(outputs) != len(units) or not all(isinstance(output, str) for output in outputs):
            raise ValueError(f"`translate` got {len(units)} sentences, and must return a list of as many strings.")
        return [[Written(output)] for output in outputs]

    terms = None if glossary is None else Glossary.of(glossary)
    layout = Layout.of(
        text, source, lambda sentence: len(sentence.encode(errors="replace")) > MAX_SENTENCE_BYTES, lacking
    )
    ((written,),) = render([Job(layout, [target], None, terms)], translate_units, repair)
    return written._replace(warnings=[*filter(None, [doubt]), *written.warnings])


def render(jobs: Sequence[Job], translate: Translate, repair: bool = True) -> list[list[Written]]:
    """Returns each job's text in each of its languages.

    A sentence that fails its checks is translated again whole. If that fails too, the first translation stays, with a
    warning. Only one that has lost code, a URL, a tag or a term is cut into fragments, which costs fluency.
    """
    drafts = [{language: _Draft(job, language) for language in job.languages} for job in jobs]
    units = [unit for index, job in enumerate(jobs) for unit in _units(index, job, drafts[index], repair)]
    failures = []
    for unit, outputs in zip(units, translate(units) if units else (), strict=True):
        for language, output in zip(unit.languages, outputs, strict=True):
            draft, sentence = drafts[unit.job][language], _sentence(jobs[unit.job], unit.start, unit.end, language)
            checked = sentence.checked(output.text, sentence.slots(), repair)
            if repair and checked.fault:
                failures.append(_Failure(unit.job, draft, sentence, checked, output.truncated))
            else:
                draft.take(sentence, checked, output.truncated)
    _translate_fragments(_translate_again(failures, translate), translate)
    return [[_joined(row[language]) for language in job.languages] for job, row in zip(jobs, drafts, strict=True)]


def _sentence(job: Job, start: int, end: int, language: str) -> Sentence:
    layout = job.layout
    terms = job.glossary.spans(layout.text, start, end, layout.language, language) if job.glossary else []
    return Sentence(layout, start, end, language, terms)


def _units(index: int, job: Job, drafts: dict[str, _Draft], repair: bool) -> list[Unit]:
    """The job's sentences that need translating. What is left out gets a warning."""
    layout, units = job.layout, []
    languages = [tag for tag in drafts if not (repair and is_same_variety(layout.language, tag))]
    for (start, end), what in layout.skipped:
        for language in languages if job.bounds[0] <= start < job.bounds[1] else ():
            drafts[language].warn(start, end, f"{{}} was not translated, since it is {what}.")
    for start, end in job.segments if languages else ():
        text = layout.sentence(start, end)
        if repair and is_stray_english(text, layout.language):
            for language in (tag for tag in languages if not is_english(tag)):
                drafts[language].warn(start, end, "{} was not translated, since it is in English.")
            continue
        units.append(Unit(index, start, end, text, languages))
        if letter := _unread_letter(layout, start, end):
            for language in languages:
                drafts[language].warn(start, end, f"The translator cannot read {letter!r} in {{}}.")
    return units


def _unread_letter(layout: Layout, start: int, end: int) -> str | None:
    """A letter of a segment's prose that the model lacks. Those inside spans are copied, and so are not lost."""
    if not layout.lacking:
        return None
    letters = (each for text, span in layout.pieces(start, end) if not span for each in text if each.isalpha())
    return next((each for each in letters if each in layout.lacking), None)


def _translate_again(failures: list[_Failure], translate: Translate) -> list[_Failure]:
    """Returns the sentences that still lack something that must arrive."""
    units, wanted = [], list[list[Slot]]()
    for job, draft, sentence, checked, _ in failures:
        text, slots = sentence.text, sentence.slots()
        if checked.needs_placeholders == "spans" or (checked.needs_placeholders and draft.job.masks_numbers):
            text, slots = sentence.masked(with_numbers=checked.needs_placeholders == "numbers")
        units.append(Unit(job, sentence.start, sentence.end, text, [draft.language], True, text != sentence.text))
        wanted.append(slots)
    broken = []
    for failure, unit, slots, (output,) in zip(failures, units, wanted, translate(units) if units else (), strict=True):
        again = failure.sentence.checked(output.text, slots)
        is_usable = again.text is not None and output.text.strip() not in ("", unit.text)  # A copy translates nothing.
        if is_usable and (again.fault is None or failure.checked.text is None):
            failure.draft.take(failure.sentence, again, output.truncated)
        elif failure.checked.text is not None:
            failure.draft.take(failure.sentence, failure.checked, failure.truncated)
        else:
            broken.append(failure)
    return broken


def _translate_fragments(failures: list[_Failure], translate: Translate) -> None:
    """Translates the prose between each sentence's spans, which are then copied."""
    wanted = defaultdict(list)
    for job, draft, sentence, checked, _ in failures:
        layout, bounds = sentence.layout, (sentence.start, sentence.end)
        draft.pieces |= {span[:2]: span.written for _, span in sentence.pieces if span and span.written}
        fragments = layout.fragments(*bounds, sentence.terms)
        if fragments:
            draft.warn(*bounds, f"{{}} was translated in pieces, since {checked.fault} in the whole.")
        for start, end in fragments:
            wanted[job, start, end].append(draft)
    units = [
        Unit(*key, drafts[0].job.layout.sentence(*key[1:]), [draft.language for draft in drafts])
        for key, drafts in wanted.items()
    ]
    for unit, outputs in zip(units, translate(units) if units else (), strict=True):
        for draft, output in zip(wanted[unit[:3]], outputs, strict=True):
            fragment = Sentence(draft.job.layout, unit.start, unit.end, draft.language)
            text = _as_fragment(output.text, unit.text) if output.text.strip() else ""
            draft.take(fragment, fragment.checked(text, []), output.truncated)


def _as_fragment(output: str, original: str) -> str:
    """Translators make a sentence of whatever they get."""
    output = " ".join(output.split())
    if not _FINAL_STOP.search(original):
        output = _FINAL_STOP.sub("", output)
    return output[:1].lower() + output[1:] if original[0].islower() and output[1:2].islower() else output


def _joined(draft: _Draft) -> Written:
    """The document with its sentences replaced. Between them, spaces come and go as the target language has them."""
    layout, (place, last), parts = draft.job.layout, draft.job.bounds, list[str]()
    text, gains_spaces = layout.text, has_spaces(draft.language) and not has_spaces(layout.language)
    loses_spaces = has_spaces(layout.language) and not has_spaces(draft.language)
    for (start, end), written in sorted(draft.pieces.items()):
        if written == text[start:end]:
            continue
        between = text[place:start]
        if loses_spaces and between == " " and _FINAL_STOP.match(text, max(0, start - 2), start - 1):
            between = "" if regex.search(r"\p{Han}|\p{Hiragana}", written) else between  # Thai ends at a space.
        before = gains_spaces and regex.match(r"[\p{N}\p{L}\p{Terminal_Punctuation}]", text[max(start - 1, 0) : start])
        after = gains_spaces and regex.match(r"[A-Za-z\d]", text[end : end + 1])
        is_spaced = bool(parts) and not between and parts[-1].endswith(" ")
        parts += [between, " " * bool(before and not is_spaced), written + " " * bool(after)]
        place = end
    warnings = [message for _, message in sorted(draft.warnings)]
    return Written("".join([*parts, text[place:last]]), draft.truncated, warnings)
