"""The LLM's prompts: templates in which `{source}` is the mapped text and `{text}` the text as it was typed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .executor import TokenType
from .vocabularies import Vocabulary

SOURCE, TEXT, SYSTEM, HISTORY = "{source}", "{text}", "{system}", "{history}"
USER, ASSISTANT = "{user}", "{assistant}"
JOINED_TEXT = "{joined_text}"
"""Like `{text}`, but tokenised in one piece with the words around it, among which a control token is then text."""
FROM, INTO = "{source_language}", "{target_language}"
FIELDS = re.compile(f"({'|'.join(map(re.escape, (SOURCE, TEXT, SYSTEM, HISTORY, USER, ASSISTANT)))})")
FIELD_TYPES = {SOURCE: TokenType.SOURCE, SYSTEM: TokenType.CONTEXT, HISTORY: TokenType.CONTEXT}
OPEN_REASONING = re.compile(r"<([\w:]*think\w*|thought|reasoning)>\s*\Z")  # DeepSeek-R1 and its kind
# Some templates put white space or empty reasoning before a finished answer, though the LLM answers without either.
NO_CHANNEL = re.compile(r"\s*(<think>\s*</think>\s*)?")

# For the bridge and for the bare LLM, each task's system message and user's message.
CHAT_PROMPTS = {
    "prompts": {
        "translate": ("Repeat the user's sentence in fluent English.", SOURCE),
        "answer": (
            f"The user sends a request twice, as a gloss and in its own language. Answer in English.{SYSTEM}",
            f"{HISTORY}{SOURCE}\n{TEXT}",
        ),
    },
    "bare_prompts": {
        "translate": (
            "You are a translator. Reply with the translation alone.",
            f"Translate this text from {FROM} into {INTO}:\n{TEXT}",
        ),
        "answer": (f"You are a helpful assistant. Answer in {INTO}.{SYSTEM}", f"{HISTORY}{TEXT}"),
    },
}
# The paper's: nothing in stage 1, and then Alpaca's format (Taori et al., 2023).
ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
ALPACA_TURN = f"{SYSTEM}\n\n### Instruction:\n{HISTORY}{TEXT}\n\n### Response:\n"
PLAIN_PROMPTS = {
    "prompts": {"translate": SOURCE, "answer": f"{SOURCE}{ALPACA}{ALPACA_TURN}"},
    "bare_prompts": {"translate": f"{FROM}: {TEXT}\n{INTO}:", "answer": f"{ALPACA} Answer in {INTO}.{ALPACA_TURN}"},
}
PLAIN_TURN = f"{USER}\n\n### Response:\n{ASSISTANT}\n\n### Instruction:\n"


@dataclass(frozen=True)
class Context:
    """What the LLM reads before a request: a system prompt, and earlier pairs of request and answer."""

    system: str = ""
    turns: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, messages: Sequence[Any] | None) -> "Context":
        """Reads chat messages: any system messages, and then the user's and the assistant's in turn."""
        messages = list(messages or ())
        if not all(isinstance(each, dict) and isinstance(each.get("content"), str) for each in messages):
            raise ValueError('A chat message is not of the form {"role": "user", "content": "some text"}. Make it so.')
        system = [each["content"] for each in messages if each.get("role") == "system"]
        turns = [each["content"] for each in messages[len(system) :]]
        roles = [each.get("role") for each in messages]
        if roles[len(system) :] != ["user", "assistant"] * (len(turns) // 2):
            raise ValueError(
                f"A chat has the roles {roles} before its last request. Put any 'system' message first, and then "
                "'user' and 'assistant' in turn."
            )
        return cls("\n".join(filter(None, system)), tuple(zip(turns[::2], turns[1::2], strict=True)))

    def messages(self) -> list[dict[str, str]]:
        turns = [pair for turn in self.turns for pair in zip(("user", "assistant"), turn, strict=True)]
        system = [("system", self.system)] if self.system else []
        return [{"role": role, "content": text} for role, text in system + turns]


def default_templates(tokenizer: PreTrainedTokenizerBase, use_chat_template: bool = True) -> dict[str, Any]:
    """The processor's `prompts`, `bare_prompts`, `turn` and `end_token`.

    Chat templates are rendered once and stored, since some hold today's date and would drift after training.
    """
    if not (use_chat_template and tokenizer.chat_template):
        start = tokenizer.bos_token or ""
        plain = {name: {task: start + each for task, each in tasks.items()} for name, tasks in PLAIN_PROMPTS.items()}
        return {**plain, "turn": PLAIN_TURN, "end_token": tokenizer.eos_token}
    chat = {
        name: opening_the_answer(tokenizer, {task: _chat(tokenizer, *each) for task, each in tasks.items()})
        for name, tasks in CHAT_PROMPTS.items()
    }
    rendered = _render(tokenizer, ("user", USER), ("assistant", ASSISTANT), ("user", TEXT))
    turn = rendered[rendered.index(USER) : rendered.index(TEXT)]
    # An answer may end otherwise as the last turn than as an earlier one, as gpt-oss's does.
    closings = (text.partition(ASSISTANT)[2].lstrip() for text in (_finished_turn(tokenizer), turn))
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    ends = (token for closing in closings for token in special if closing.startswith(token))
    return {**chat, "turn": turn, "end_token": next(ends, tokenizer.eos_token)}


def opening_the_answer(tokenizer: PreTrainedTokenizerBase, prompts: dict[str, str]) -> dict[str, str]:
    """Extends the prompts that end where the LLM would begin to reason, up to where its answer begins."""
    if not tokenizer.chat_template:
        return prompts
    asking = _render(tokenizer, ("user", USER)).partition(USER)[2]
    answering = _finished_turn(tokenizer).partition(ASSISTANT)[0]
    extension = answering.removeprefix(asking) if answering.startswith(asking) else ""
    if opened := OPEN_REASONING.search(asking):
        closing = f"</{opened[1]}>"
        extension = extension if closing in extension else f"\n{closing}\n\n"
    elif NO_CHANNEL.fullmatch(extension):
        extension = ""
    return {task: prompt + extension * prompt.endswith(asking) for task, prompt in prompts.items()}


def _finished_turn(tokenizer: PreTrainedTokenizerBase) -> str:
    """What follows the user's words in a chat that ends with the assistant's answer."""
    return _render(tokenizer, ("user", USER), ("assistant", ASSISTANT)).partition(USER)[2]


def _render(tokenizer: PreTrainedTokenizerBase, *turns: tuple[str, str]) -> str:
    def render(as_parts: bool) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text} for role, text in turns
        ]
        asks = turns[-1][0] == "user"
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=asks, enable_thinking=False
        )

    # Some multimodal models' templates read only a list of parts, and drop a plain string.
    return rendered if turns[-1][1] in (rendered := render(as_parts=False)) else render(as_parts=True)


def _chat(tokenizer: PreTrainedTokenizerBase, system: str, user: str) -> str:
    try:
        return _render(tokenizer, ("system", system), ("user", user))
    except TemplateError:  # Gemma 2 and early Mistrals have no system role
        return _render(tokenizer, ("user", f"{system}\n{user}"))


class PromptWriter:
    """Tokenises templates apart from the users' text, so that only a template can hold control tokens."""

    def __init__(self, vocabulary: Vocabulary, turn: str) -> None:
        self.vocabulary, self.turn = vocabulary, turn
        self._markup: dict[str, list[int]] = {}

    def fill(
        self, template: str, text: str, text_ids: list[int], source_length: int, context: Context
    ) -> list[tuple[int, TokenType]]:
        """Returns the prompt's ids, each with its type."""
        values = {TEXT: text_ids, SOURCE: [self.vocabulary.pad_id] * (source_length + 1)}  # One is for the boundary.
        for field, ids in {SYSTEM: self._system(context), HISTORY: self._history(context)}.items():
            if ids and field not in template:
                raise ValueError(f"This prompt has no {field}. Pass `task='answer'`, or add that field to the prompt.")
            values[field] = ids
            template = template if ids else template.replace(field, "")
        for part in FIELDS.split(template):
            if JOINED_TEXT in part:
                values[part] = self.vocabulary.encode([part.replace(JOINED_TEXT, text)])[0]
        return self._substitute(template, values)

    def _system(self, context: Context) -> list[int]:
        return self.vocabulary.encode([f"\n{context.system}"])[0] if context.system else []

    def _history(self, context: Context) -> list[int]:
        turns = (dict(zip((USER, ASSISTANT), self.vocabulary.encode(turn), strict=True)) for turn in context.turns)
        return [token for turn in turns for token, _ in self._substitute(self.turn, turn)]

    def _substitute(self, template: str, values: dict[str, list[int]]) -> list[tuple[int, TokenType]]:
        tokens = list[tuple[int, TokenType]]()
        for part in filter(None, FIELDS.split(template)):
            if part not in values and part not in self._markup:
                self._markup[part] = self.vocabulary.encode_markup(part)
            tokens += zip(
                values[part] if part in values else self._markup[part], repeat(FIELD_TYPES.get(part, TokenType.TEXT))
            )
        return tokens
