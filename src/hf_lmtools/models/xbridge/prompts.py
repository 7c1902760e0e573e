"""Builds the LLM's prompts from templates in which `{source}` is the mapped text and `{text}` the text as typed."""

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
"""This is like `{text}`, but is tokenised together with the words around it. Special tokens there count as text."""
FROM, INTO = "{source_language}", "{target_language}"
FIELDS = re.compile(f"({'|'.join(map(re.escape, (SOURCE, TEXT, SYSTEM, HISTORY, USER, ASSISTANT)))})")
FIELD_TYPES = {SOURCE: TokenType.SOURCE, SYSTEM: TokenType.CONTEXT, HISTORY: TokenType.CONTEXT}
OPEN_REASONING = re.compile(r"<([\w:]*think\w*|thought|reasoning)>\s*\Z")  # DeepSeek-R1's prompt ends like this.
# Some templates put white space or empty reasoning before a finished answer, though the LLM answers without either.
EMPTY_REASONING = re.compile(r"\s*(<think>\s*</think>\s*)?")

# Each task has a system message and a user message. `bare_prompts` are for the LLM without mapped text.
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
# The paper uses no prompt in stage 1, and Alpaca's format (Taori et al., 2023) after it.
ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
ALPACA_TURN = f"{SYSTEM}\n\n### Instruction:\n{HISTORY}{TEXT}\n\n### Response:\n"
PLAIN_PROMPTS = {
    "prompts": {"translate": SOURCE, "answer": f"{SOURCE}{ALPACA}{ALPACA_TURN}"},
    "bare_prompts": {"translate": f"{FROM}: {TEXT}\n{INTO}:", "answer": f"{ALPACA} Answer in {INTO}.{ALPACA_TURN}"},
}
PLAIN_TURN = f"{USER}\n\n### Response:\n{ASSISTANT}\n\n### Instruction:\n"


@dataclass(frozen=True)
class Context:
    """Holds what comes before a request: a system prompt, and earlier pairs of request and answer."""

    system: str = ""
    turns: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, messages: Sequence[Any] | None) -> "Context":
        """Parses chat messages. Any system messages come first, and then the user and the assistant alternate."""
        messages = list(messages or ())
        if not all(isinstance(each, dict) and isinstance(each.get("content"), str) for each in messages):
            raise ValueError('A chat message is not of the form {"role": "user", "content": "some text"}. Correct it.')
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
    """Returns the default `prompts`, `bare_prompts`, `turn` and `end_token` of the processor.

    Chat templates are rendered once and stored, since some include today's date and would change after training.
    """
    if not (use_chat_template and tokenizer.chat_template):
        start = tokenizer.bos_token or ""
        plain = {name: {task: start + each for task, each in tasks.items()} for name, tasks in PLAIN_PROMPTS.items()}
        return {**plain, "turn": PLAIN_TURN, "end_token": tokenizer.eos_token}
    chat = {
        name: skip_reasoning(tokenizer, {task: _chat(tokenizer, *each) for task, each in tasks.items()})
        for name, tasks in CHAT_PROMPTS.items()
    }
    rendered = _render(tokenizer, ("user", USER), ("assistant", ASSISTANT), ("user", TEXT))
    turn = rendered[rendered.index(USER) : rendered.index(TEXT)]
    # The last answer of a chat may end with another token than the earlier ones, as in gpt-oss.
    closings = (text.partition(ASSISTANT)[2].lstrip() for text in (_finished_turn(tokenizer), turn))
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    ends = (token for closing in closings for token in special if closing.startswith(token))
    return {**chat, "turn": turn, "end_token": next(ends, tokenizer.eos_token)}


def skip_reasoning(tokenizer: PreTrainedTokenizerBase, prompts: dict[str, str]) -> dict[str, str]:
    """Extends each prompt that ends where the LLM would start to reason, so that it ends where the answer starts."""
    if not tokenizer.chat_template:
        return prompts
    prompt_end = _render(tokenizer, ("user", USER)).partition(USER)[2]
    before_answer = _finished_turn(tokenizer).partition(ASSISTANT)[0]
    extension = before_answer.removeprefix(prompt_end) if before_answer.startswith(prompt_end) else ""
    if opened := OPEN_REASONING.search(prompt_end):
        closing = f"</{opened[1]}>"
        extension = extension if closing in extension else f"\n{closing}\n\n"
    elif EMPTY_REASONING.fullmatch(extension):
        extension = ""
    return {task: prompt + extension * prompt.endswith(prompt_end) for task, prompt in prompts.items()}


def _finished_turn(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the text that follows the user's message in a chat that ends with the assistant's answer."""
    return _render(tokenizer, ("user", USER), ("assistant", ASSISTANT)).partition(USER)[2]


def _render(tokenizer: PreTrainedTokenizerBase, *turns: tuple[str, str]) -> str:
    def render(as_parts: bool) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text} for role, text in turns
        ]
        options = {"add_generation_prompt": turns[-1][0] == "user", "enable_thinking": False}
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)

    # Some multimodal models' templates read only a list of parts, and drop a plain string.
    return rendered if turns[-1][1] in (rendered := render(as_parts=False)) else render(as_parts=True)


def _chat(tokenizer: PreTrainedTokenizerBase, system: str, user: str) -> str:
    try:
        return _render(tokenizer, ("system", system), ("user", user))
    except TemplateError:  # Gemma 2 and early Mistral models have no system role.
        return _render(tokenizer, ("user", f"{system}\n{user}"))


class PromptWriter:
    """Tokenises templates separately from users' text, so that only a template can contain special tokens."""

    def __init__(self, vocabulary: Vocabulary, turn: str) -> None:
        self.vocabulary, self.turn = vocabulary, turn
        self._markup: dict[str, list[int]] = {}

    def fill(
        self, template: str, text: str, text_ids: list[int], source_length: int, context: Context
    ) -> list[tuple[int, TokenType]]:
        """Fills in a template, and returns each token's id and type."""
        values = {TEXT: text_ids, SOURCE: [self.vocabulary.pad_id] * (source_length + 1)}  # The boundary takes a slot.
        system = self.vocabulary.encode([f"\n{context.system}"])[0] if context.system else []
        for field, ids in {SYSTEM: system, HISTORY: self._history(context)}.items():
            if ids and field not in template:
                raise ValueError(f"This prompt has no {field}. Pass `task='answer'`, or add that field to the prompt.")
            values[field] = ids
            template = template if ids else template.replace(field, "")
        for part in FIELDS.split(template):
            if JOINED_TEXT in part:
                values[part] = self.vocabulary.encode([part.replace(JOINED_TEXT, text)])[0]
        return self._substitute(template, values)

    def _history(self, context: Context) -> list[int]:
        turns = (dict(zip((USER, ASSISTANT), self.vocabulary.encode(turn), strict=True)) for turn in context.turns)
        return [token for turn in turns for token, _ in self._substitute(self.turn, turn)]

    def _substitute(self, template: str, values: dict[str, list[int]]) -> list[tuple[int, TokenType]]:
        tokens = list[tuple[int, TokenType]]()
        for part in filter(None, FIELDS.split(template)):
            if part not in values and part not in self._markup:
                self._markup[part] = self.vocabulary.encode_markup(part)
            ids = values[part] if part in values else self._markup[part]
            tokens += zip(ids, repeat(FIELD_TYPES.get(part, TokenType.TEXT)))
        return tokens
