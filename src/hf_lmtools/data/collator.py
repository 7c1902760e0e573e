"""Makes batches of rows of text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..models.xbridge.processing_xbridge import XBridgeProcessor
from .corpus import TASK_COLUMNS, Row

CHECK_BATCH_SIZE = 256
FRAME_TOKENS = 8  # more than any tokenizer adds around a text


@dataclass
class XBridgeCollator:
    """Batches rows of `source`, `src_lang`, `english` and, for the decoder side, `target` and `tgt_lang`.

    The last two may be lists, and `context` may hold earlier chat messages. The stock `Trainer` needs
    `remove_unused_columns=False` to pass such rows on.

    A batch's `labels` are what `generate` should return, as Transformers' trainers expect. So where there are targets,
    `labels` holds those, and the English answers are in `shift_labels`, which is what `Trainer` counts.
    """

    processor: XBridgeProcessor
    with_targets: bool = True
    task: str | None = None
    """By default the processor's."""

    def __call__(self, rows: Sequence[Row], turn: int = 0) -> dict[str, Tensor]:
        """`turn` picks among a row's several targets."""
        if missing := [column for column in TASK_COLUMNS if any(column not in row for row in rows)]:
            raise ValueError(
                f"A row lacks {missing[0]!r}. Rows need {', '.join(TASK_COLUMNS)}, and the stock Trainer needs "
                "`remove_unused_columns=False` to keep them."
            )
        sources, languages, english = ([row[column] for row in rows] for column in TASK_COLUMNS)
        targets: dict[str, Any] = {}
        if self.with_targets and self.processor.use_decoder and any("target" in row for row in rows):
            targets["text_target"] = [pick(row.get("target"), turn) for row in rows]
            targets["tgt_lang"] = [pick(row.get("tgt_lang"), turn) for row in rows]
        context = [row.get("context") for row in rows]
        batch = dict(self.processor(sources, languages, english=english, context=context, task=self.task, **targets))
        return batch | ({"labels": batch["target_ids"], "shift_labels": batch["labels"]} if targets else {})

    def check(self, rows: Iterable[Row]) -> None:
        """Raises now what a bad row would raise hours into training."""
        suspects = self._suspects(rows)
        for start in range(0, len(suspects), CHECK_BATCH_SIZE):
            batch = suspects[start : start + CHECK_BATCH_SIZE]
            for turn in range(max(len(_as_list(row.get("target"))) for row in batch)):
                self(batch, turn)

    def usable(self, rows: Sequence[Row]) -> list[Row]:
        """Leaves out the rows that are too long for a backbone."""
        refused = set()
        for row in self._suspects(rows):
            try:
                self([row])
            except ValueError:
                refused.add(id(row))
        return [row for row in rows if id(row) not in refused]

    def _suspects(self, rows: Iterable[Row]) -> list[Row]:
        """A token covers at least a byte, so only long rows, and one for each language, need tokenising."""
        limits = self.processor.limits
        prompt_bytes = len(
            (self.processor.template(self.task or self.processor.task) + self.processor.instruction).encode()
        )
        # The LLM reads the source up to twice, and then the answer.
        safe_bytes = min(*limits.values(), (limits["llm"] - prompt_bytes) // 3) - FRAME_TOKENS
        languages_seen, suspects = set(), []
        for row in rows:
            targets, codes = (_as_list(row.get(column, [])) for column in ("target", "tgt_lang"))
            texts, languages = (row.get("source"), row.get("english"), *targets), (row.get("src_lang"), *codes)
            safe = all(isinstance(text, str) and text.strip() and len(text.encode()) <= safe_bytes for text in texts)
            if not safe or row.get("context") or languages not in languages_seen:
                languages_seen.add(languages)
                suspects.append(row)
        return suspects


def chat_of(row: Row, column: str = "source") -> Any:
    """A row's request as the pipeline takes it. Its earlier turns are in English already."""
    earlier = [message | {"english_text": message["content"]} for message in row.get("context") or ()]
    return [*earlier, {"role": "user", "content": row[column]}] if earlier else row[column]


def pick(cell: Any, turn: int) -> Any:
    choices = _as_list(cell)
    return choices[turn % len(choices)]


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]
