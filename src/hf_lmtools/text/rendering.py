"""Translates whole documents with a function that translates sentences, and changes nothing but their prose."""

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
from .languages import as_tag, checked_tag, has_spaces, is_english, is_same_variety
from .layout import Layout
from .repair import Checked, Sentence, Slot
from .spans import Range

EXCERPT_CHARACTERS = 60
MAX_SENTENCE_BYTES = 1500  # Translators drop parts of longer sentences, so those are split at a clause.
_FINAL_STOP = regex.compile(r"\s*\p{Sentence_Terminal}+$")


class TextOutput(NamedTuple):
    """Holds a translation or an answer in one language.

    Attributes:
        text: the text in the target language.
        truncated: whether generation hit the token limit in any sentence.
        warnings: a message for each sentence that may be wrong, and for each piece of prose that was not translated.
    """

    text: str
    truncated: bool = False
    warnings: Sequence[str] = ()


class Unit(NamedTuple):
    """Asks for one segment or fragment of `jobs[job]` to be translated into `languages`."""

    job: int
    start: int
    end: int
    text: str
    """The model's input."""
    languages: Sequence[str]
    is_retry: bool = False
    """Whether the first translation failed its checks, so that beam search is worth the time."""
    is_masked: bool = False
    """Whether `text` has placeholders."""


Translate = Callable[[list[Unit]], Sequence[Sequence[TextOutput]]]
"""Returns, for each unit, its translation into each of its languages."""


@dataclass
class Job:
    """Asks for a text, or a `part` of it, to be translated into several languages."""

    layout: Layout
    languages: Sequence[str]
    part: Range | None = None
    glossary: Glossary | None = None
    masks_numbers: bool = True
    """Whether the retry of a sentence with a wrong number replaces its numbers with placeholders."""

    @property
    def bounds(self) -> Range:
        return self.part or (0, len(self.layout.text))

    @property
    def segments(self) -> list[Range]:
        (start, end), segments = self.bounds, self.layout.segments
        first, last = bisect_right(segments, start, key=itemgetter(1)), bisect_left(segments, end, key=itemgetter(0))
        # While a text is being streamed, an earlier part may have ended inside what has since become one segment.
        start += self.layout.text[start : start + 1].isspace()
        return [(max(start, low), min(end, high)) for low, high in segments[first:last]]


@dataclass
class _Draft:
    """Collects the translated sentences and the warnings of one job in one language."""

    job: Job
    language: str
    pieces: dict[Range, str] = field(default_factory=dict)
    warnings: list[tuple[int, str]] = field(default_factory=list)
    truncated: bool = False

    def warn(self, start: int, end: int, message: str) -> None:
        """Adds a warning, in which `{}` becomes an excerpt of `text[start:end]`."""
        excerpt = " ".join(self.job.layout.text[start : min(end, start + 2 * EXCERPT_CHARACTERS)].split())
        cut = "..." * (len(excerpt) > EXCERPT_CHARACTERS)
        self.warnings.append((start, message.replace("{}", repr(excerpt[:EXCERPT_CHARACTERS] + cut), 1)))

    def accept(self, sentence: Sentence, checked: Checked, truncated: bool) -> None:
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
    unknown_characters: Collection[str] = (),
    repair: bool = True,
) -> TextOutput:
    """Translates the prose of a document with any translator, and keeps its markup, code and layout unchanged.

    The document may be plain text, Markdown, HTML, SRT or WebVTT. The format is detected.

    Args:
        text: the document.
        translate: a function from a list of sentences to a list of their translations. It is called up to three times:
            with all sentences, with those that failed a check, and with fragments of those that failed again. In the
            second call, sentences may hold placeholders such as `X1`, which it should copy.
        src_lang: the document's language, as a name or a tag. By default it is detected.
        tgt_lang: the language that `translate` writes.
        glossary: terms to keep or to translate in a fixed way, as a mapping or the path of a JSON or YAML file. An
            example is `{"Red Rocket": None, "refund": {"de": "Erstattung"}}`.
        unknown_characters: those that the translator's vocabulary lacks. Dashes and quotes among them are replaced by
            ASCII ones, and words in a foreign script that contain them are copied.
        repair: whether to check each sentence for wrong numbers, lost code, URLs or markup, and loops, and to retry the
            sentences that fail.

    Returns:
        A named tuple. Its `text` is the translated document, and its `warnings` name each sentence that may be wrong
        and each piece of prose that was left untranslated.

    Raises:
        ValueError: if `text` is not a string, a language is unknown, the glossary is malformed, or `translate` does not
            return one string per sentence.

    Example:
        ```python
        from hf_lmtools import translate_document

        def translate(sentences):  # A real one would call a model or a service.
            known = {"Hunde": "Dogs", "Es sind 417 Hunde.": "There are 47 dogs."}
            return [known[sentence] for sentence in sentences]

        page = "<h1>Hunde</h1><p>Es sind 417 Hunde.</p>"
        result = translate_document(page, translate, src_lang="de", tgt_lang="en")
        assert result.text == "<h1>Dogs</h1><p>There are 417 dogs.</p>"  # The lost digit is restored.
        ```
    """
    if not isinstance(text, str):
        raise ValueError(f"`text` is a {type(text).__name__}. Pass one document as a string.")
    source, warning = detect_language(text) if src_lang is None else (as_tag(src_lang), None)
    source, target = checked_tag(source), checked_tag(as_tag(tgt_lang))

    def translate_units(units: list[Unit]) -> list[list[TextOutput]]:
        outputs = list(translate([unit.text for unit in units]))
        if len(outputs) != len(units) or not all(isinstance(output, str) for output in outputs):
            raise ValueError(f"`translate` got {len(units)} sentences, and must return a list of as many strings.")
        return [[TextOutput(output)] for output in outputs]

    terms = None if glossary is None else Glossary.of(glossary)
    layout = Layout.of(
        text, source, lambda part: len(part.encode(errors="replace")) > MAX_SENTENCE_BYTES, unknown_characters
    )
    ((written,),) = render([Job(layout, [target], glossary=terms)], translate_units, repair)
    return written._replace(warnings=[*filter(None, [warning]), *written.warnings])


def render(jobs: Sequence[Job], translate: Translate, repair: bool = True) -> list[list[TextOutput]]:
    """Translates each job's text into each of its languages.

    A sentence that fails its checks is translated again as a whole. If that fails too, the first translation is kept,
    with a warning. Only a sentence that has lost code, a URL, a tag or a term is translated in fragments, because that
    costs fluency.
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
                draft.accept(sentence, checked, output.truncated)
    _translate_fragments(_translate_again(failures, translate), translate)
    return [[_joined(row[language]) for language in job.languages] for job, row in zip(jobs, drafts, strict=True)]


def _sentence(job: Job, start: int, end: int, language: str) -> Sentence:
    layout = job.layout
    terms = job.glossary.spans(layout.text, start, end, layout.language, language) if job.glossary else []
    return Sentence(layout, start, end, language, terms)


def _units(index: int, job: Job, drafts: dict[str, _Draft], repair: bool) -> list[Unit]:
    """Returns the job's sentences that need translating, and warns about any prose that is left out."""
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
        if letter := _unreadable_letter(layout, start, end):
            for language in languages:
                drafts[language].warn(start, end, f"The translator cannot read {letter!r} in {{}}.")
    return units


def _unreadable_letter(layout: Layout, start: int, end: int) -> str | None:
    """Returns a letter of a segment's prose that the model lacks. Letters inside spans are copied, and do not count."""
    if not layout.unknown_characters:
        return None
    letters = (each for text, span in layout.pieces(start, end) if not span for each in text if each.isalpha())
    return next((each for each in letters if each in layout.unknown_characters), None)


def _translate_again(failures: list[_Failure], translate: Translate) -> list[_Failure]:
    """Retries the sentences that failed a check, and returns those that still lack a span that must survive."""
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
        is_usable = again.text is not None and output.text.strip() not in ("", unit.text)  # A mere copy is unusable.
        if is_usable and (again.fault is None or failure.checked.text is None):
            failure.draft.accept(failure.sentence, again, output.truncated)
        elif failure.checked.text is not None:
            failure.draft.accept(failure.sentence, failure.checked, failure.truncated)
        else:
            broken.append(failure)
    return broken


def _translate_fragments(failures: list[_Failure], translate: Translate) -> None:
    """Translates the prose between each sentence's spans piece by piece, so that the spans stay in place."""
    wanted = defaultdict(list)
    for job, draft, sentence, checked, _ in failures:
        layout, bounds = sentence.layout, (sentence.start, sentence.end)
        draft.pieces |= {span[:2]: span.replacement for _, span in sentence.pieces if span and span.replacement}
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
            draft.accept(fragment, fragment.checked(text, []), output.truncated)


def _as_fragment(output: str, original: str) -> str:
    """Removes the capital and the full stop that translators add to a fragment, unless the original has them."""
    output = " ".join(output.split())
    if not _FINAL_STOP.search(original):
        output = _FINAL_STOP.sub("", output)
    return output[:1].lower() + output[1:] if original[0].islower() and output[1:2].islower() else output


def _joined(draft: _Draft) -> TextOutput:
    """Returns the document with its sentences replaced, and spaces between them as the target language requires."""
    layout, (place, last), parts = draft.job.layout, draft.job.bounds, list[str]()
    text, gains_spaces = layout.text, has_spaces(draft.language) and not has_spaces(layout.language)
    loses_spaces = has_spaces(layout.language) and not has_spaces(draft.language)
    for (start, end), written in sorted(draft.pieces.items()):
        if written == text[start:end]:
            continue
        between = text[place:start]
        if loses_spaces and between == " " and _FINAL_STOP.match(text, max(0, start - 2), start - 1):
            between = "" if regex.search(r"\p{Han}|\p{Hiragana}", written) else between  # Thai needs the space.
        before = gains_spaces and regex.match(r"[\p{N}\p{L}\p{Terminal_Punctuation}]", text[max(start - 1, 0) : start])
        after = gains_spaces and regex.match(r"[A-Za-z\d]", text[end : end + 1])
        is_spaced = bool(parts) and not between and parts[-1].endswith(" ")
        parts += [between, " " * bool(before and not is_spaced), written + " " * bool(after)]
        place = end
    warnings = [message for _, message in sorted(draft.warnings)]
    return TextOutput("".join([*parts, text[place:last]]), draft.truncated, warnings)
