"""Turns the texts or chats that a user passes into validated requests, each with its languages and routes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ..models.xbridge.prompts import Context
from ..models.xbridge.vocabularies import Texts, per_text, targets_per_text
from ..text.detection import Detected, detect_language
from ..text.languages import ENGLISH, as_tag
from .routing import DIRECT, RoutePlan, Router

Chat = Sequence[dict[str, Any]]
Messages = list[dict[str, Any]]
MAX_CHARACTERS = 1_000_000
ENOUGH_TO_DETECT = 30


@dataclass
class Request:
    """Holds one text to translate or answer."""

    text: str
    plans: list[RoutePlan]
    """One plan per target language. All have the same source language and input route."""
    messages: Messages = field(default_factory=list)
    """The system prompt and the earlier turns of its chat."""
    warnings: list[str] = field(default_factory=list)

    @property
    def source(self) -> str:
        return self.plans[0].source

    @property
    def whole_chat(self) -> str:
        return "".join([*(message["content"] for message in self.messages), self.text])

    @property
    def input(self) -> str:
        return self.plans[0].input


def is_chat(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(each, dict) for each in item)


def make_requests(
    items: Sequence[str | Chat],
    router: Router,
    src_lang: Texts | None = None,
    tgt_lang: Texts | None = None,
    tgt_langs: Sequence[str] | None = None,
    system_prompt: str | None = None,
) -> list[Request]:
    """Returns a request for each item. All are validated first, so that a bad one cannot stop a long job halfway."""
    chats = [_text_and_history(item, index, system_prompt) for index, item in enumerate(items)]
    given = [src_lang] * len(items) if src_lang is None or isinstance(src_lang, str) else list(src_lang)
    per_text(["" if tag is None else tag for tag in given], "src_lang", len(items))
    pairs = zip(chats, given, strict=True)
    found = [_detect(*chat, router) if tag in (None, "auto") else Detected(tag, None) for chat, tag in pairs]
    sources = [each.language for each in found]
    if tgt_lang is None and tgt_langs is None:
        tgt_lang = sources if router.config.has_decoder else ENGLISH
    plan, all_targets = cache(router.plan), targets_per_text(tgt_lang, tgt_langs, len(items))
    return [
        Request(text, [plan(as_tag(source), as_tag(tag)) for tag in targets], messages, [warning] if warning else [])
        for (text, messages), (source, warning), targets in zip(chats, found, all_targets, strict=True)
    ]


def _text_and_history(item: Any, index: int, system_prompt: str | None) -> tuple[str, Messages]:
    messages = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
    if is_chat(item):
        *earlier, last = item
        if last.get("role") != "user":
            raise ValueError(f"Chat {index} ends with the role {last.get('role')!r}. End it with the user's request.")
        item, messages = last.get("content"), messages + earlier
    Context.of(messages)  # This raises if the roles or contents are invalid.
    if not isinstance(item, str):
        raise ValueError(f"`text[{index}]` is {item!r}. Pass strings, or chats as lists of messages.")
    if (size := len(item) + sum(len(message["content"]) for message in messages)) > MAX_CHARACTERS:
        raise ValueError(f"`text[{index}]` has {size} characters, and the limit is {MAX_CHARACTERS}. Split it.")
    return item, messages


def _detect(text: str, messages: Messages, router: Router) -> Detected:
    """Detects a request's language. A short one favours the user's earlier messages, then the bridge's languages."""
    processor = router.processor
    known = getattr(processor.encoder_vocabulary, "reads_its_languages", False)
    codes = processor.encoder_vocabulary.markers if known and router.forced.get("input") != DIRECT else None  # type: ignore[attr-defined]
    expected = [*router.config.languages, *processor.language_profiles, ENGLISH]
    earlier = "\n\n".join(message["content"] for message in reversed(messages) if message["role"] == "user")
    if len(text) < ENOUGH_TO_DETECT and earlier:
        chat = detect_language(earlier, codes, expected, processor.language_profiles)
        own = detect_language(text, codes, [chat.language], processor.language_profiles)
        return chat if own.warning or len(text.split()) < 3 else own
    return detect_language(text, codes, expected, processor.language_profiles)
