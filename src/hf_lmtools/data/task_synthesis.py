"""Completes task rows: the LLM answers prompts that have no answer, and the translator adds the other languages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..models.common.loading import weight_checksum
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.answering import Answer, answer_texts
from ..text.languages import ENGLISH
from ..text.quantities import checked_numbers
from .cache import generate_texts
from .collator import as_chat
from .corpus import Row

SHARD_TEXTS = 512  # An interruption loses at most one shard of this size.


def complete_task_rows(
    rows: Sequence[Row],
    languages: Sequence[str],
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    languages_per_row: int | None = None,
    max_new_tokens: int | None = None,
    accelerator: Any = None,
) -> list[Row]:
    """Turns the rows from `read_task_rows` into training rows, by generating whatever they lack.

    The LLM answers each request that has no answer, and the translator translates the requests and answers. All of this
    is cached on disk. A row is dropped if its answer or a translation was truncated or has a wrong number.

    Args:
        rows: the rows that `read_task_rows` returned.
        languages: the languages to translate into.
        model: the bridge whose backbones are used.
        processor: the bridge's processor.
        languages_per_row: how many of `languages` each English request is translated into. Successive rows rotate
            through the languages. The default is all of them.
        max_new_tokens: the token limit for the LLM's answers.
        accelerator: an `Accelerator` whose processes share the work. Each of them must make the same call.

    Returns:
        Rows for `XBridgeCollator`, one per request and language.
    """

    def fill(rows: list[Row], column: str, texts: list[Any], targets: list[str], options: dict[str, Any]) -> None:
        """Sets each row's `column` to the output for its English text, or to "" if that output is unusable."""
        if not rows:
            return
        backbone = model.translator if options["task"] == "translate" else model.llm
        prompt = (processor.bare_prompts, processor.turn, processor.instruction) if backbone is model.llm else None
        key = (weight_checksum(backbone), str(backbone.dtype), prompt, options)
        starts = range(0, len(rows), SHARD_TEXTS)
        parts = ((texts[start : start + SHARD_TEXTS], targets[start : start + SHARD_TEXTS]) for start in starts)
        shards = (((key, *part), partial(generate, *part, options)) for part in parts)
        outputs = generate_texts(shards, len(rows), f"Writing the {column} side", accelerator)
        for row, text in zip(rows, outputs, strict=True):
            row[column] = text

    def generate(texts: list[Any], targets: list[str], options: dict[str, Any]) -> list[str]:
        answers = answer_texts(model, processor, texts, src_lang=ENGLISH, tgt_lang=targets, **options)
        return [answer["generated_text"] if _is_usable(answer) else "" for (answer,) in answers]

    rows = [dict(row) for row in rows]
    unanswered = [row for row in rows if "english" not in row]
    chats = [as_chat(row, "request") for row in unanswered]
    options = {"task": "answer", "route": "direct", "max_new_tokens": max_new_tokens}
    fill(unanswered, "english", chats, [ENGLISH] * len(chats), options)

    count = min(languages_per_row or len(languages), len(languages))
    expanded: list[Row] = []
    for number, row in enumerate(row for row in rows if row["english"]):
        assigned = (languages[(number * count + step) % len(languages)] for step in range(count))
        expanded += [row | {"src_lang": language} for language in assigned] if "request" in row else [row]

    options = {"task": "translate", "route": "cascade"}
    without_source = [row for row in expanded if "source" not in row]
    texts = [row.pop("request") for row in without_source]
    fill(without_source, "source", texts, [row["src_lang"] for row in without_source], options)
    without_target = [row for row in expanded if "target" not in row and processor.use_decoder]
    targets: list[Any] = [row.setdefault("tgt_lang", row["src_lang"]) for row in without_target]
    fill(without_target, "target", [row["english"] for row in without_target], targets, options)
    return [row for row in expanded if row["source"] and row.get("target", True)]


def _is_usable(answer: Answer) -> bool:
    """Rejects a truncated output, and one with a wrong number, which would teach the bridge to change numbers."""
    if answer["truncated"]:
        return False
    if not answer["warnings"]:
        return True
    return checked_numbers(answer["english_text"], ENGLISH, answer["generated_text"], answer["tgt_lang"])[1] is None
