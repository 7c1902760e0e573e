"""Answers requests along their routes: into English, through the LLM, and into each target language by segment."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, filterfalse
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
from ..text.rendering import Job, TextOutput, Unit, render
from ..text.spans import Range
from .engines import Draft, Engines, OnStep
from .requests import Chat, Messages, Request, is_chat, make_requests
from .routing import CASCADE, DIRECT, MAPPINGS, ROUTES, RoutePlan, Router

Answer = dict[str, Any]
Reply = dict[str, TextOutput]
"""Holds a request's answer by language. It includes English unless every route skips English."""
RETRY_SETTINGS = {"num_beams": 4}


def answer_texts(
    model: XBridgeForConditionalGeneration, processor: XBridgeProcessor, texts: Sequence[str | Chat], **options: Any
) -> list[list[Answer]]:
    """Returns each text's answer in each of its target languages. The options are those of `XBridgePipeline`."""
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
    """Validates the texts and the pipeline's options, and returns the requests and an `Answerer` for them."""
    decoder_kwargs = decoder_kwargs or {}
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"`batch_size` is {batch_size}; it must be at least 1.")
    if any((each.get("num_return_sequences") or 1) > 1 for each in (settings, decoder_kwargs)):
        raise ValueError("The pipeline returns one answer per language. For several, call `model.generate`.")
    task = task_for(processor, texts, system_prompt, task)
    router = Router(model.config, processor, task, route)
    requests = make_requests(texts, router, src_lang, tgt_lang, tgt_langs, system_prompt)
    engines = Engines(model, processor, batch_size, settings, decoder_kwargs)
    return Answerer(engines, task, repair, progress, None if glossary is None else Glossary.of(glossary)), requests


def task_for(processor: XBridgeProcessor, texts: Sequence[Any], system_prompt: str | None, task: str | None) -> str:
    """Returns the task to run. A chat or a system prompt gets an answer, even if the bridge translates by default."""
    chats = system_prompt is not None or any(map(is_chat, texts))
    if task == "translate" and chats:
        raise ValueError("A translation takes no chat or system prompt. Leave those out, or pass `task='answer'`.")
    task = task or ("answer" if chats and processor.task == "translate" else processor.task)
    processor.template(task)  # This raises if the task is unknown.
    return task


class Answerer:
    """Runs requests through a bridge. The LLM gets a translation segment by segment, and any other request whole."""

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
            [as_answer(plan, reply, each.warnings) for plan in each.plans]
            for each, reply in zip(requests, replies, strict=True)
        ]

    def _check_lengths(self, requests: Sequence[Request]) -> None:
        """Raises if a request is too long for the LLM, before any time is spent on the others."""
        for batch in self._batches(requests):
            group = [requests[index] for index in batch]
            chats = self._chats(group)
            for _, messages, _ in self._to_translate(group, chats):
                for message in messages:
                    message["content"] = "."  # The rest of the prompt must fit, however short the translation is.
            self._tokenised(group, [ENGLISH] * len(group), chats)

    def translate(self, requests: Sequence[Request], jobs: Sequence[Job]) -> list[Reply]:
        """Translates whole documents, and checks each target language, including English, against the source."""

        def respond(units: list[Unit]) -> list[list[TextOutput]]:
            # A sentence that fails in one language often fails in the others, so it runs once for all of them.
            parts = {(unit.job, unit.text): replace(requests[unit.job], text=unit.text) for unit in units}
            replies = dict(zip(parts, self._for_retries(units)._respond(list(parts.values())), strict=True))
            return [[replies[unit.job, unit.text][tag] for tag in unit.languages] for unit in units]

        rendered = render(jobs, respond, self.repair)
        return [dict(zip(job.languages, row, strict=True)) for job, row in zip(jobs, rendered, strict=True)]

    def job(self, request: Request) -> Job:
        """Returns the job that translates a request's text."""
        layout = self.layout(request.text, request.source, request.input, "encoder")
        return Job(layout, languages_of(request), glossary=self.glossary)

    def _for_retries(self, units: Sequence[Unit]) -> "Answerer":
        """Returns this answerer or, for retried units, one that uses beam search and does not retry in turn."""
        if not units[0].is_retry:
            return self
        engines = replace(self.engines, decoder_settings=self.engines.decoder_settings | RETRY_SETTINGS)
        return Answerer(engines, self.task, False, False, self.glossary)

    def layout(self, text: str, language: str, route: str, mapped_reader: str = "translator") -> Layout:
        """Splits a text into segments for the model that reads it on `route`."""
        if route == MAPPINGS and not self.processor.split_sentences:
            start, end = stripped_range(text)
            return Layout(text, language, [(start, end)] if start < end else [], [])
        readers = {MAPPINGS: mapped_reader, CASCADE: "translator", DIRECT: "llm"}
        return self.processor.layout(text, language, readers[route])

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Yields batches of request indices, each with a single input route. Empty texts are left out."""
        by_route = defaultdict(list)
        for index, request in enumerate(requests):
            if request.text.strip():
                by_route[request.input].append(index)
        for indices in by_route.values():
            group = [requests[index] for index in indices]
            for batch in batches_by_length([each.whole_chat for each in group], self._batch_size(group)):
                yield [indices[place] for place in batch]

    def _batch_size(self, requests: Sequence[Request]) -> Callable[[str], int]:
        if self.translates and all(plan.input == plan.output == CASCADE for each in requests for plan in each.plans):
            return self.engines.translator_batch_size
        languages = max(len(llm_languages(each)) for each in requests)
        return partial(self.engines.llm_batch_size, answers=not self.translates, languages=languages)

    def _respond(self, requests: Sequence[Request]) -> list[Reply]:
        """Runs both sides batch by batch, so that only one batch's LLM states are in memory at a time."""
        replies = [dict.fromkeys(languages_of(request), TextOutput("")) for request in requests]
        for batch in tqdm(list(self._batches(requests)), "Answering", unit=" batches", disable=not self.progress):
            rows = [(index, language) for index in batch for language in llm_languages(requests[index])]
            drafts = self.draft([requests[index] for index, _ in rows], [language for _, language in rows])
            parts = {}
            for (index, language), draft in zip(rows, drafts, strict=True):
                replies[index][language] = TextOutput(draft.text.strip(), draft.truncated, draft.warnings)
                if language == ENGLISH:
                    parts[index] = draft, stripped_range(draft.text), requests[index].plans
            for index, written in zip(parts, self.write(list(parts.values())), strict=True):
                replies[index] |= written
        return replies

    def draft(
        self, requests: Sequence[Request], languages: Sequence[str], on_step: OnStep | None = None
    ) -> list[Draft]:
        """Runs the input side, and returns each request's draft in its language. All must share one input route."""
        route, texts = requests[0].input, [request.text for request in requests]
        decoded = [index for index, each in enumerate(requests) if any(plan.output == MAPPINGS for plan in each.plans)]
        if route == MAPPINGS or not self.translates:
            chats, reports = self._in_english(requests)
            if self.glossary is not None and not self.translates:
                for request, language, chat in zip(requests, languages, chats, strict=True):
                    self._apply_glossary(request, language, chat)
            inputs = self._tokenised(requests, languages, chats)
            answers = self.engines.generate_with_llm(inputs, bool(decoded), texts if self.translates else (), on_step)
            return [
                replace(each, truncated=each.truncated or own.truncated, warnings=own.warnings)
                for each, own in zip(answers, reports, strict=True)
            ]

        sentences = [(each.text, each.source, language) for each, language in zip(requests, languages, strict=True)]
        foreign = [index for index, (_, *pair) in enumerate(sentences) if not all(map(is_english, pair))]
        translate = self.engines.translate if route == CASCADE else self.engines.translate_with_llm
        written = list(map(TextOutput, texts))
        for index, translation in zip(foreign, translate([sentences[index] for index in foreign]), strict=True):
            written[index] = translation
        drafts = [Draft(each.text, each.truncated) for each in written]
        if forced := [index for index in decoded if languages[index] == ENGLISH and written[index].text.strip()]:
            sources = [sentences[index][:2] for index in forced]
            states = self.engines.teacher_force(sources, [written[index] for index in forced])
            for index, draft in zip(forced, states, strict=True):
                drafts[index] = draft
        return drafts

    def _chats(self, requests: Sequence[Request]) -> list[Messages]:
        """Returns a copy of each request's messages. Except on the direct route, `english_text` replaces `content`."""
        chats = [[*map(dict, each.messages), {"role": "user", "content": each.text}] for each in requests]
        for message in chain.from_iterable(chats) if requests[0].input != DIRECT else ():
            message["content"] = message.get("english_text") or message["content"]
        return chats

    def _to_translate(self, requests: Sequence[Request], chats: list[Messages]) -> Iterator[tuple[int, Messages, str]]:
        """Yields each chat's index, the messages that the translator must put into English, and their language."""
        router = Router(self.engines.model.config, self.processor, self.task)
        for index, (request, chat) in enumerate(zip(requests, chats, strict=True)):
            if request.input != DIRECT and router.can_take("input", CASCADE, request.source):
                turns = chat if request.input == CASCADE else chat[:-1]
                messages = [each for each in turns if each["role"] != "system" and not each.get("english_text")]
                self.processor.check_may_fit_in_english([each["content"] for each in messages])
                yield index, messages, request.source

    def _in_english(self, requests: Sequence[Request]) -> tuple[list[Messages], list[TextOutput]]:
        """Returns the chats as the LLM reads them, and for each the warnings and truncation from translating it."""
        chats, reports, foreign, jobs = self._chats(requests), [TextOutput("")] * len(requests), [], []
        for index, messages, source in self._to_translate(requests, chats):
            for message in messages:
                foreign.append((index, message))
                jobs.append(Job(self.layout(message["content"], source, CASCADE), [ENGLISH], glossary=self.glossary))
        for (index, message), (english,) in zip(foreign, self._render(jobs, CASCADE), strict=True):
            message["content"], reports[index] = english.text, _after(reports[index], english)
        return chats, reports

    def _apply_glossary(self, request: Request, language: str, chat: Messages) -> None:
        """Applies the glossary to a prompt on the routes where no translated text can be checked for its terms."""
        assert self.glossary is not None
        if not is_english(language):  # The LLM writes the user's language itself, so it can only be instructed.
            if terms := self.glossary.as_instruction(language):
                chat.insert(0, {"role": "system", "content": f"Use these terms exactly: {terms}."})
        elif request.input != CASCADE:
            chat[-1]["content"] = self.glossary.translate_terms(chat[-1]["content"], request.source, ENGLISH)

    def _tokenised(self, requests: Sequence[Request], languages: Sequence[str], chats: list[Messages]) -> BatchFeature:
        sources = [request.source for request in requests]
        texts, context = [chat[-1]["content"] for chat in chats], [chat[:-1] for chat in chats]
        if requests[0].input == MAPPINGS:
            return self.processor(texts, sources, context=context, task=self.task)
        return self.processor.for_bare_llm(texts, sources, languages, self.task, context)

    def write(self, parts: Sequence[tuple[Draft, Range, Sequence[RoutePlan]]]) -> list[Reply]:
        """Runs the output side, which writes a range of each English draft in its plans' other target languages."""
        replies: list[Reply] = [{} for _ in parts]
        for route in ROUTES:
            jobs = {}
            for index, (draft, part, plans) in enumerate(parts):
                wanted = (plan for plan in plans if plan.output == route and not plan.skips_english)
                if languages := list(dict.fromkeys(plan.target for plan in wanted if not is_english(plan.target))):
                    layout = self.layout(draft.text, ENGLISH, route)
                    jobs[index] = Job(layout, languages, part, self.glossary, masks_numbers=route != MAPPINGS)
            drafts = [parts[index][0] for index in jobs]
            rendered = self._render(list(jobs.values()), route, drafts)
            for (index, job), draft, row in zip(jobs.items(), drafts, rendered, strict=True):
                replies[index] |= {tag: _after(draft, output) for tag, output in zip(job.languages, row, strict=True)}
        return replies

    def _render(self, jobs: Sequence[Job], route: str, drafts: Sequence[Draft] = ()) -> list[list[TextOutput]]:
        def reads_states(unit: Unit) -> bool:
            # The decoder mapping reads LLM states, which cannot hold placeholders, so masked units take the cascade.
            return route == MAPPINGS and not unit.is_masked

        def translate(units: list[Unit]) -> list[list[TextOutput]]:
            engines = self._for_retries(units).engines
            decoded, others = list(filter(reads_states, units)), filterfalse(reads_states, units)
            segments = [(drafts[unit.job], unit.start, unit.end) for unit in decoded]
            from_states = iter(engines.decode(segments, [unit.languages for unit in decoded]))
            sentences = [(unit.text, jobs[unit.job].layout.language, tag) for unit in others for tag in unit.languages]
            from_text = iter((engines.translate_with_llm if route == DIRECT else engines.translate)(sentences))
            return [[next(from_states if reads_states(unit) else from_text) for _ in unit.languages] for unit in units]

        return render(jobs, translate, self.repair)


def _after(earlier: Draft | TextOutput, output: TextOutput) -> TextOutput:
    """Returns `output` with the truncation and the warnings of an earlier step added."""
    return TextOutput(output.text, earlier.truncated or output.truncated, [*earlier.warnings, *output.warnings])


def stripped_range(text: str) -> Range:
    end = len(text.rstrip())
    return end - len(text.strip()), end


def llm_languages(request: Request) -> list[str]:
    """Returns the languages of a request's drafts: English, or the target itself where both sides are direct."""
    return list(dict.fromkeys(plan.target if plan.skips_english else ENGLISH for plan in request.plans))


def languages_of(request: Request) -> list[str]:
    """Returns every language of a request's reply."""
    foreign = (plan.target for plan in request.plans if not is_english(plan.target))
    return list(dict.fromkeys([*llm_languages(request), *foreign]))


def as_answer(plan: RoutePlan, reply: Reply, warnings: Sequence[str] = ()) -> Answer:
    """Returns the dict that the pipeline gives its caller for one target language."""
    written = reply[ENGLISH if is_english(plan.target) else plan.target]
    return {
        "generated_text": written.text,
        "english_text": None if plan.skips_english else reply[ENGLISH].text,
        "src_lang": plan.source,
        "tgt_lang": plan.target,
        "route": plan.name,
        "truncated": written.truncated,
        "warnings": [*warnings, *written.warnings],
    }
