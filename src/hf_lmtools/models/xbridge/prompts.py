"""The LLM's prompts: templates in which `{source}` is the mapped text and `{text}` the text as it was typed."""

import re
from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .packing import SOURCE_SLOT
from .vocabularies import Vocabulary

SOURCE, TEXT, ANSWER = "{source}", "{text}", "{answer}"
FIELDS = re.compile(f"({re.escape(SOURCE)}|{re.escape(TEXT)})")

# For each task, a system message and a user's message.
CHAT_PROMPTS = {
    "translate": ("Repeat the user's sentence in fluent English.", SOURCE),
    "answer": (
        "The user sends a request twice, as a gloss and in its own language. Answer in English.",
        f"{SOURCE}\n{TEXT}",
    ),
}
# The paper's: nothing in stage 1, and then Alpaca's format (Taori et al., 2023).
PLAIN_PROMPTS = {
    "translate": SOURCE,
    "answer": f"{SOURCE}Below is an instruction that describes a task. Write a response that appropriately completes "
    f"the request.\n\n### Instruction:\n{TEXT}\n\n### Response:\n",
}


def default_prompts(tokenizer: PreTrainedTokenizerBase, use_chat_template: bool = True) -> tuple[dict[str, str], str]:
    """Returns each task's template and the token that ends an answer.

    Chat templates are rendered once and stored, since some hold today's date and would drift after training.
    """
    if not (use_chat_template and tokenizer.chat_template):
        start = tokenizer.bos_token or ""
        return {task: start + prompt for task, prompt in PLAIN_PROMPTS.items()}, tokenizer.eos_token
    return {task: _chat(tokenizer, *turns) for task, turns in CHAT_PROMPTS.items()}, _end_of_turn(tokenizer)


def _chat(tokenizer: PreTrainedTokenizerBase, system: str, user: str) -> str:
    def render(*turns: tuple[str, str]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    try:
        return render(("system", system), ("user", user))
    except TemplateError:  # Gemma 2 and early Mistrals have no system role
        return render(("user", f"{system}\n{user}"))


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> str:
    chat = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": ANSWER}]
    closing = tokenizer.apply_chat_template(chat, tokenize=False).partition(ANSWER)[2].lstrip()
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return next((token for token in special if closing.startswith(token)), tokenizer.eos_token)


class Prompt:
    """A template, tokenised apart from the users' text so that only the template can hold control tokens."""

    def __init__(self, template: str, vocabulary: Vocabulary) -> None:
        if template.count(SOURCE) != 1:
            raise ValueError(f"The prompt {template!r} must hold {SOURCE} exactly once.")
        self.vocabulary = vocabulary
        self.parts = [part for part in FIELDS.split(template) if part]

    def fill(self, texts: Sequence[str], sources: Sequence[Sequence[int]]) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in texts]
        for part in self.parts:
            if part == SOURCE:
                pieces = [[SOURCE_SLOT] * (len(source) + 1) for source in sources]  # one more for the boundary
            elif part == TEXT:
                pieces = self.vocabulary.encode(texts)
            else:
                pieces = [self.vocabulary.encode_markup(part)] * len(texts)
            for row, piece in zip(rows, pieces, strict=True):
                row += piece
        return rows
