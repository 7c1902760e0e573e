"""Completes task rows: the LLM answers bare prompts, and the translator makes the other languages."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from tqdm.auto import tqdm

from ..models.common.loading import weight_checksum
from ..models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.answering import Answer, answer_texts
from ..text.languages import ENGLISH
from ..text.quantities import checked_numbers
from .cache import shows_progress, written_shards
from .collator import chat_of
from .corpus import Row

SHARD_TEXTS = 512  # what an interruption can lose


def complete_task_rows(
    rows: Sequence[Row],
    languages: Sequence[str],
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    languages_per_row: int | None = None,
    max_new_tokens: int | None = None,
    accelerator: Any = None,
) -> list[Row]:
    """Returns training rows for what `read_task_rows` read. What the models write is cached on disk.

    Each English request is put into `languages_per_row` of `languages`, in turn, or into all. A row is dropped if
    its answer or a translation ran into a token limit, or has a wrong number. The processes of an `accelerator` share
    the work, and each must make the same call.
    """
    fill = partial(_fill, model, processor, accelerator)
    rows = [dict(row) for row in rows]
    unanswered = [row for row in rows if "english" not in row]
    chats = [chat_of(row, "request") for row in unanswered]
    options = {"task": "answer", "route": "direct", "max_new_tokens": max_new_tokens}
    fill(unanswered, "english", chats, [ENGLISH] * len(chats), options)

    count = min(languages_per_row or len(languages), len(languages))
    spread: list[Row] = []
    for number, row in enumerate(row for row in rows if row["english"]):
        turns = (languages[(number * count + step) % len(languages)] for step in range(count))
        spread += [row | {"src_lang": language} for language in turns] if "request" in row else [row]

    options = {"task": "translate", "route": "cascade"}
    unread = [row for row in spread if "source" not in row]
    texts = [row.pop("request") for row in unread]
    fill(unread, "source", texts, [row["src_lang"] for row in unread], options)
    unwritten = [row for row in spread if "target" not in row and processor.use_decoder]
    targets: list[Any] = [row.setdefault("tgt_lang", row["src_lang"]) for row in unwritten]
    fill(unwritten, "target", [row["english"] for row in unwritten], targets, options)
    return [row for row in spread if row["source"] and row.get("target", True)]


def _is_sound(answer: Answer) -> bool:
    """A translation with a wrong number would teach the bridge to change numbers."""
    if answer["truncated"]:
        return False
    if not answer["warnings"]:
        return True
    return checked_numbers(answer["english_text"], ENGLISH, answer["generated_text"], answer["tgt_lang"])[1] is None


def _fill(
    model: XBridgeForConditionalGeneration,
    processor: XBridgeProcessor,
    accelerator: Any,
    rows: list[Row],
    column: str,
    texts: list[Any],
    targets: list[str],
    options: dict[str, Any],
) -> None:
    """Sets each row's `column` to the answer for its English text, or to nothing where that is unsound."""
    if not rows:
        return
    writer = model.translator if options["task"] == "translate" else model.llm
    prompt = None if writer is model.translator else (processor.bare_prompts, processor.turn, processor.instruction)
    key = (weight_checksum(writer), str(writer.dtype), prompt, options)

    def write(shard: list[Any], languages: list[str]) -> list[str]:
        answers = answer_texts(model, processor, shard, src_lang=ENGLISH, tgt_lang=languages, **options)
        return [answer["generated_text"] if _is_sound(answer) else "" for (answer,) in answers]

    starts = range(0, len(rows), SHARD_TEXTS)
    parts = ((texts[start : start + SHARD_TEXTS], targets[start : start + SHARD_TEXTS]) for start in starts)
    written = chain.from_iterable(
        written_shards((((key, *part), partial(write, *part)) for part in parts), accelerator)
    )
    bar = {"total": len(rows), "unit": " texts", "disable": not shows_progress(accelerator)}
    for row, text in zip(rows, tqdm(written, f"Writing the {column} side", **bar), strict=True):
        row[column] = text
