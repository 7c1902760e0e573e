"""Answers requests by their routes: into English, through the LLM, and out again segment by segment."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import BatchFeature

from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..models.xbridge.vocabularies import Texts
from ..runtime.batching import batches_by_length
from ..text.glossary import Glossary, Terms
from ..text.languages import ENGLISH, is_english
from ..text.layout import Layout
from ..text.rendering import Job, Unit, Written, render
from ..text.spans import Range
from .engines import Draft, Engines
from .requests import Chat, Request, is_chat, make_requests
from .routing import CASCADE, DIRECT, MAPPINGS, RoutePlan, Router

Answer = dict[str, Any]
Messages = list[dict[str, Any]]
Reply = dict[str, Written]
"""A request's answer by language; in English too, unless no route led through it."""
Watch = Callable[[str, Callable[[], Draft]], None]
RETRY_SETTINGS = {"num_beams": 4}
READERS = {MAPPINGS: "translator", CASCADE: "translator", DIRECT: "llm"}


def answer_texts(
    model: XBridgeForConditionalGeneration, processor: XBridgeProcessor, texts: Sequence[str | Chat], **options: Any
) -> list[list[Answer]]:
    """Returns, for each text, its answer in each of its target languages. The options are the pipeline's."""
    answerer, requests = prepare(model, processor, texts, **options)
    return answerer.answer(requests)


def prepare(
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    texts: Sequence[str | Chat],
    src_lang: Texts | None = None,
    tgt_lang: Texts | None = None,
    tgt_langs: Sequence[str] | None = None,
    system_prompt: str | None = None,
    task: str | None = None,
    route: str | None = None,
    repair: bool = True,
    glossary: Terms | str | Path | None = None,
    batch_size: int | None = None,
    progress: bool = False,
    decoder_kwargs: dict[str, Any] | None = None,
    **settings: Any,
) -> tuple["Answerer", list[Request]]:
    decoder_kwargs = decoder_kwargs or {}
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"`batch_size` is {batch_size}; it must be at least 1.")
    if any((each.get("num_return_sequences") or 1) > 1 for each in (settings, decoder_kwargs)):
        raise ValueError("The pipeline gives one answer a language. For several, call `model.generate`.")
    task = task_for(processor, texts, system_prompt, task)
    requests = make_requests(
        texts, Router(model.config, processor, task, route), src_lang, tgt_lang, tgt_langs, system_prompt
    )
    engines = Engines(model, processor, batch_size, settings, decoder_kwargs)
    return Answerer(engines, task, repair, progress, None if glossary is None else Glossary.of(glossary)), requests


def task_for(processor: XBridgeProcessor, texts: Sequence[Any], system_prompt: str | None, task: str | None) -> str:
    """Whoever sends a chat or a system prompt wants an answer, even from a bridge that otherwise translates."""
    chats = system_prompt is not None or any(map(is_chat, texts))
    if task == "translate" and chats:
        raise ValueError("A translation takes no chat or system prompt. Leave those out, or pass `task='answer'`.")
    task = task or ("answer" if chats and processor.task == "translate" else processor.task)
    processor.template(task)
    return task


class Answerer:
    """A translation goes through the LLM one segment at a time; any other request goes whole."""

    def __init__(self, engines: Engines, task: str, repair: bool, progress: bool, glossary: Glossary | None) -> None:
        self.glossary = glossary
        self.engines, self.processor, self.task = engines, engines.processor, task
        self.repair, self.progress, self.translates = repair, progress, task == "translate"

    @torch.inference_mode()
    def answer(self, requests: Sequence[Request]) -> list[list[Answer]]:
        if self.translates:
            replies = self.translate(requests, [self.job(each) for each in requests])
        else:
            self._check_lengths(requests)
            replies = self._respond(requests)
        return [
            [as_answer(way, reply, each.warnings) for way in each.ways]
            for each, reply in zip(requests, replies, strict=True)
        ]

    def _check_lengths(self, requests: Sequence[Request]) -> None:
        """Refuses a request that is too long for the LLM before any model works on the others."""
        for batch in self._batches(requests):
            alike = [requests[index] for index in batch]
            chats = self._chats(alike)
            for _, messages, _ in self._to_translate(alike, chats):
                for message in messages:
                    message["content"] = "."  # What is left must fit, however short the English is.
            self._tokenised(alike, [ENGLISH] * len(alike), chats)

    def translate(self, requests: Sequence[Request], jobs: Sequence[Job]) -> list[Reply]:
        """Checks every language, English too, against the source."""

        def respond(units: list[Unit]) -> list[list[Written]]:
            # One reply has all of a request's languages, and a sentence that fails in one often fails in the others.
            parts = {(unit.job, unit.text): replace(requests[unit.job], text=unit.text) for unit in units}
            replies = dict(zip(parts, self._for_retries(units)._respond(list(parts.values())), strict=True))
            return [[replies[unit.job, unit.text][tag] for tag in unit.languages] for unit in units]

        rendered = render(jobs, respond, self.repair)
        return [dict(zip(job.languages, row, strict=True)) for job, row in zip(jobs, rendered, strict=True)]

    def job(self, request: Request) -> Job:
        """The job of translating a request."""
        layout = self.layout(request.text, request.source, request.input, "encoder")
        return Job(layout, languages_of(request), None, self.glossary)

    def _for_retries(self, units: Sequence[Unit]) -> "Answerer":
        """This answerer; or for units that have failed once, one with beams, whose own steps are not tried again."""
        if not units[0].is_retry:
            return self
        engines = replace(self.engines, decoder_settings=self.engines.decoder_settings | RETRY_SETTINGS)
        return Answerer(engines, self.task, False, False, self.glossary)

    def layout(self, text: str, language: str, route: str, mapped_reader: str = "translator") -> Layout:
        if route == MAPPINGS and not self.processor.split_sentences:
            start, end = stripped(text)
            return Layout(text, language, [(start, end)] if start < end else [], [])
        return self.processor.layout(text, language, mapped_reader if route == MAPPINGS else READERS[route])

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Of one input route each, and without empty texts."""
        by_route = defaultdict(list)
        for index, request in enumerate(requests):
            if request.text.strip():
                by_route[request.input].append(index)
        for indices in by_route.values():
            alike = [requests[index] for index in indices]
            for batch in batches_by_length([each.whole_chat for each in alike], self._batch_size(alike)):
                yield [indices[place] for place in batch]

    def _batch_size(self, requests: Sequence[Request]) -> Callable[[str], int]:
        if self.translates and all(way.input == way.output == CASCADE for each in requests for way in each.ways):
            return self.engines.translator_rows
        languages = max(len(drafted_languages(each)) for each in requests)
        return partial(self.engines.llm_rows, answers=not self.translates, languages=languages)

    def _respond(self, requests: Sequence[Request]) -> list[Reply]:
        """States are held for one batch at a time."""
        replies = [dict.fromkeys(languages_of(request), Written("")) for request in requests]
        for batch in tqdm(list(self._batches(requests)), "Answering", unit=" batches", disable=not self.progress):
            asked = [(index, language) for index in batch for language in drafted_languages(requests[index])]
            drafts = self.draft([requests[index] for index, _ in asked], [language for _, language in asked])
            owners, parts = [], []
            for (index, language), draft in zip(asked, drafts, strict=True):
                replies[index][language] = Written(draft.text.strip(), draft.truncated, draft.warnings)
                if language == ENGLISH:
                    owners.append(index)
                    parts.append((draft, stripped(draft.text), requests[index].ways))
            for index, written in zip(owners, self.write(parts), strict=True):
                replies[index] |= written
        return replies

    def draft(self, requests: Sequence[Request], languages: Sequence[str], watch: Watch | None = None) -> list[Draft]:
        """The answers in these languages, as they leave the input side. All requests have one input route."""
        route, texts = requests[0].input, [request.text for request in requests]
        decoded = [index for index, each in enumerate(requests) if any(way.output == MAPPINGS for way in each.ways)]
        if route == MAPPINGS or not self.translates:
            chats, read = self._in_english(requests)
            if self.glossary is not None and not self.translates:
                for request, language, chat in zip(requests, languages, chats, strict=True):
                    self._show_terms(request, language, chat)
            inputs = self._tokenised(requests, languages, chats)
            answers = self.engines.ask_llm(inputs, bool(decoded), texts if self.translates else (), watch)
            return [
                replace(each, truncated=each.truncated or own.truncated, warnings=own.warnings)
                for each, own in zip(answers, read, strict=True)
            ]

        sentences = [(each.text, each.source, language) for each, language in zip(requests, languages, strict=True)]
        foreign = [index for index, (_, *pair) in enumerate(sentences) if not all(map(is_english, pair))]
        translate = self.engines.translate if route == CASCADE else self.engines.translate_with_llm
        written = list(map(Written, texts))
        for index, translation in zip(foreign, translate([sentences[index] for index in foreign]), strict=True):
            written[index] = translation
        drafts = [Draft(each.text, each.truncated) for each in written]
        if shown := [index for index in decoded if languages[index] == ENGLISH and written[index].text.strip()]:
            states = self.engines.show_llm(
                [sentences[index][:2] for index in shown], [written[index] for index in shown]
            )
            for index, draft in zip(shown, states, strict=True):
                drafts[index] = draft
        return drafts

    def _chats(self, requests: Sequence[Request]) -> list[Messages]:
        """A copy of each request's messages. On the routes through English, a turn's own `english_text` serves."""
        chats = [[*map(dict, each.messages), {"role": "user", "content": each.text}] for each in requests]
        for message in chain.from_iterable(chats) if requests[0].input != DIRECT else ():
            message["content"] = message.get("english_text") or message["content"]
        return chats

    def _to_translate(self, requests: Sequence[Request], chats: list[Messages]) -> Iterator[tuple[int, Messages, str]]:
        """For each chat, its index, the messages that the translator must put into English, and their language."""
        router = Router(self.engines.model.config, self.processor, self.task)
        for index, (request, chat) in enumerate(zip(requests, chats, strict=True)):
            if request.input != DIRECT and router.can_take("input", CASCADE, request.source):
                turns = chat if request.input == CASCADE else chat[:-1]
                messages = [each for each in turns if each["role"] != "system" and not each.get("english_text")]
                self.processor.check_may_fit_in_english([each["content"] for each in messages])
                yield index, messages, request.source

    def _in_english(self, requests: Sequence[Request]) -> tuple[list[Messages], list[Written]]:
        """Returns the chats as the LLM reads them, and for each what went wrong in its translations."""
        chats, read = self._chats(requests), [Written("")] * len(requests)
        foreign = [
            (index, message, source)
            for index, messages, source in self._to_translate(requests, chats)
            for message in messages
        ]
        jobs = [
            Job(self.layout(message["content"], source, CASCADE), [ENGLISH], None, self.glossary)
            for _, message, source in foreign
        ]
        for (index, message, _), (english,) in zip(foreign, self._render(jobs, CASCADE), strict=True):
            message["content"] = english.text
            read[index] = Written(
                "", read[index].truncated or english.truncated, [*read[index].warnings, *english.warnings]
            )
        return chats, read

    def _show_terms(self, request: Request, language: str, chat: Messages) -> None:
        """Applies the glossary where no translator's text lies between the user and the LLM."""
        assert self.glossary is not None
        if not is_english(language):  # The LLM writes the user's language itself, and can only be told.
            if terms := self.glossary.listed(language):
                chat.insert(0, {"role": "system", "content": f"Use these terms exactly: {terms}."})
        elif request.input != CASCADE:
            chat[-1]["content"] = self.glossary.applied(chat[-1]["content"], request.source, ENGLISH)

    def _tokenised(self, requests: Sequence[Request], languages: Sequence[str], chats: list[Messages]) -> BatchFeature:
        sources = [request.source for request in requests]
        texts, context = [chat[-1]["content"] for chat in chats], [chat[:-1] for chat in chats]
        if requests[0].input == MAPPINGS:
            return self.processor(texts, sources, context=context, task=self.task)
        return self.processor.for_bare_llm(texts, sources, languages, self.task, context)

    def write(self, parts: Sequence[tuple[Draft, Range, Sequence[RoutePlan]]]) -> list[Reply]:
        """Writes a part of each English draft in the languages that lie beyond it."""
        replies: list[Reply] = [{} for _ in parts]
        for route in (MAPPINGS, CASCADE, DIRECT):
            owners, jobs = [], []
            for index, (draft, part, ways) in enumerate(parts):
                wanted = (way for way in ways if way.output == route and not way.skips_english)
                if languages := list(dict.fromkeys(way.target for way in wanted if not is_english(way.target))):
                    owners.append(index)
                    layout = self.layout(draft.text, ENGLISH, route)
                    jobs.append(Job(layout, languages, part, self.glossary, masks_numbers=route != MAPPINGS))
            drafts = [parts[index][0] for index in owners]
            for index, job, draft, row in zip(owners, jobs, drafts, self._render(jobs, route, drafts), strict=True):
                for language, written in zip(job.languages, row, strict=True):
                    replies[index][language] = Written(
                        written.text, written.truncated or draft.truncated, [*draft.warnings, *written.warnings]
                    )
        return replies

    def _render(self, jobs: Sequence[Job], route: str, drafts: Sequence[Draft] = ()) -> list[list[Written]]:
        def translate(units: list[Unit]) -> list[list[Written]]:
            engines = self._for_retries(units).engines
            # The decoder mapping reads the LLM's states, in which no placeholder can be put. The cascade takes those.
            decoded = [unit for unit in units if route == MAPPINGS and not unit.is_masked]
            segments = [(drafts[unit.job], unit.start, unit.end) for unit in decoded]
            from_states = iter(engines.decode(segments, [unit.languages for unit in decoded]))
            sentences = [
                (unit.text, jobs[unit.job].layout.language, language)
                for unit in units
                if route != MAPPINGS or unit.is_masked
                for language in unit.languages
            ]
            from_text = iter((engines.translate_with_llm if route == DIRECT else engines.translate)(sentences))
            return [
                [next(from_states if route == MAPPINGS and not unit.is_masked else from_text) for _ in unit.languages]
                for unit in units
            ]

        return render(jobs, translate, self.repair)


def stripped(text: str) -> Range:
    end = len(text.rstrip())
    return end - len(text.strip()), end


def drafted_languages(request: Request) -> list[str]:
    """What the LLM itself writes: English, except where it is asked and answers with no translator at all."""
    return list(dict.fromkeys(way.target if way.skips_english else ENGLISH for way in request.ways))


def languages_of(request: Request) -> list[str]:
    foreign = (way.target for way in request.ways if not is_english(way.target))
    return list(dict.fromkeys([*drafted_languages(request), *foreign]))


def as_answer(way: RoutePlan, reply: Reply, warnings: Sequence[str] = ()) -> Answer:
    written = reply[ENGLISH if is_english(way.target) else way.target]
    return {
        "generated_text": written.text,
        "english_text": None if way.skips_english else reply[ENGLISH].text,
        "src_lang": way.source,
        "tgt_lang": way.target,
        "route": way.name,
        "truncated": written.truncated,
        "warnings": [*warnings, *written.warnings],
    }
