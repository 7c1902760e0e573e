"""From what users pass to checked requests: texts or chats, each with its languages and routes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..models.xbridge.prompts import Context
from ..models.xbridge.vocabularies import Texts, per_text, targets_per_text
from ..text.detection import Detected, detect_language
from ..text.languages import ENGLISH, as_tag
from .routing import DIRECT, RoutePlan, Router

Chat = Sequence[dict[str, Any]]
MAX_CHARACTERS = 1_000_000
ENOUGH_TO_DETECT = 30


@dataclass
class Request:
    text: str
    ways: list[RoutePlan]
    """One for each language wanted. All have the same source and input route."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """What came before it in a chat."""
    warnings: list[str] = field(default_factory=list)

    @property
    def source(self) -> str:
        return self.ways[0].source

    @property
    def whole_chat(self) -> str:
        return "".join([*(message["content"] for message in self.messages), self.text])

    @property
    def input(self) -> str:
        return self.ways[0].input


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
    """Raises for any bad text, chat or language, so that none stops a long job halfway."""
    chats = [_split(item, index, system_prompt) for index, item in enumerate(items)]
    given = [src_lang] * len(items) if src_lang is None or isinstance(src_lang, str) else list(src_lang)
    per_text(["" if tag is None else tag for tag in given], "src_lang", len(items))
    pairs = zip(chats, given, strict=True)
    found = [_detect(*chat, router) if tag in (None, "auto") else Detected(tag, None) for chat, tag in pairs]
    sources = [each.language for each in found]
    if tgt_lang is None and tgt_langs is None:
        tgt_lang = sources if router.config.has_decoder else ENGLISH
    ways: dict[tuple[str, str], RoutePlan] = {}
    requests = []
    for (text, messages), (source, doubt), targets in zip(
        chats, found, targets_per_text(tgt_lang, tgt_langs, len(items)), strict=True
    ):
        for target in targets:
            if (source, target) not in ways:
                ways[source, target] = router.way(as_tag(source), as_tag(target))
        requests.append(Request(text, [ways[source, target] for target in targets], messages, [doubt] if doubt else []))
    return requests


def _split(item: Any, index: int, system_prompt: str | None) -> tuple[str, list[dict[str, Any]]]:
    messages = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
    if is_chat(item):
        *earlier, last = item
        if last.get("role") != "user":
            raise ValueError(f"Chat {index} ends with the role {last.get('role')!r}. End it with the user's request.")
        item, messages = last.get("content"), messages + earlier
    Context.of(messages)
    if not isinstance(item, str):
        raise ValueError(f"`text[{index}]` is {item!r}. Pass strings, or chats as lists of messages.")
    if (size := len(item) + sum(len(message["content"]) for message in messages)) > MAX_CHARACTERS:
        raise ValueError(f"`text[{index}]` has {size} characters, and the limit is {MAX_CHARACTERS}. Split it.")
    return item, messages


def _detect(text: str, messages: list[dict[str, Any]], router: Router) -> Detected:
    """A short reply leans to the language of the user's earlier messages, and then to the bridge's."""
    processor = router.processor
    known = getattr(processor.encoder_vocabulary, "reads_its_languages", False)
    codes = processor.encoder_vocabulary.markers if known and router.forced.get("input") != DIRECT else None  # type: ignore[attr-defined]
    expected = [*router.config.languages, *processor.language_profiles, ENGLISH]
    earlier = "\n\n".join(message["content"] for message in reversed(messages) if message["role"] == "user")
    if len(text) < ENOUGH_TO_DETECT and earlier:
        chat = detect_language(earlier, codes, expected, processor.language_profiles)
        own = detect_language(text, codes, [chat.language], processor.language_profiles)
        return chat if own.doubt or len(text.split()) < 3 else own
    return detect_language(text, codes, expected, processor.language_profiles)
