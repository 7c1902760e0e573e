"""Turns rows of text into a bridge's training batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from torch import Tensor

from ..models.xbridge.processing_xbridge import XBridgeProcessor
from .corpus import TASK_COLUMNS, Row

CHECK_BATCH_SIZE = 256
MAX_SPECIAL_TOKENS = 8  # No tokenizer adds this many around a text.


@dataclass
class XBridgeCollator:
    """Tokenises and pads rows of text into a batch for `XBridgeForConditionalGeneration`.

    Each row is a dict with the text in `source`, its language in `src_lang`, and the English answer in `english`. To
    train the decoder side, a row also needs the translated answer in `target` and its language in `tgt_lang`; these two
    may be lists. `context` may hold earlier chat messages. The stock `Trainer` passes such rows on only with
    `remove_unused_columns=False`.

    Transformers' trainers expect `labels` to be what `generate` should return. So in a batch with targets, `labels`
    holds the targets, and the English answers are in `shift_labels`, whose tokens `Trainer` counts.

    Args:
        processor: the bridge's processor.
        with_targets: whether to include the targets. Only the decoder side needs them.
        task: `"translate"` or `"answer"`, which selects the prompt. The default is the processor's task.

    Example:
        ```python
        from hf_lmtools import XBridgeCollator, XBridgeForConditionalGeneration, XBridgeProcessor

        backbones = {"translator": "facebook/nllb-200-distilled-600M", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        model = XBridgeForConditionalGeneration.from_backbones(**backbones)
        collator = XBridgeCollator(XBridgeProcessor.from_backbones(**backbones))
        row = {"source": "Ein Hund.", "src_lang": "de", "english": "A dog.", "target": "Un chien.", "tgt_lang": "fr"}
        print(model(**collator([row])).loss)
        ```
    """

    processor: XBridgeProcessor
    with_targets: bool = True
    task: str | None = None

    def __call__(self, rows: Sequence[Row], turn: int = 0) -> dict[str, Tensor]:
        """Collates one batch.

        Args:
            rows: the batch's rows.
            turn: which target to use in a row that lists several. The index wraps around.

        Returns:
            The keyword arguments of the model's `forward`.

        Raises:
            ValueError: if a row lacks a column, has an unknown language, or has an empty or overlong text.
        """
        if missing := [column for column in TASK_COLUMNS if any(column not in row for row in rows)]:
            raise ValueError(
                f"A row lacks {missing[0]!r}. Rows need {', '.join(TASK_COLUMNS)}, and the stock Trainer needs "
                "`remove_unused_columns=False` to keep them."
            )
        sources, languages, english = ([row[column] for row in rows] for column in TASK_COLUMNS)
        targets: dict[str, Any] = {}
        if self.with_targets and self.processor.use_decoder and any("target" in row for row in rows):
            targets["text_target"] = [pick_target(row.get("target"), turn) for row in rows]
            targets["tgt_lang"] = [pick_target(row.get("tgt_lang"), turn) for row in rows]
        context = [row.get("context") for row in rows]
        batch = dict(self.processor(sources, languages, english=english, context=context, task=self.task, **targets))
        return batch | ({"labels": batch["target_ids"], "shift_labels": batch["labels"]} if targets else {})

    def check(self, rows: Iterable[Row]) -> None:
        """Validates rows up front, so that a bad one does not stop training hours later.

        Args:
            rows: the rows to check.

        Raises:
            ValueError: if collating one of the rows would fail.
        """
        for batch in batched(self._rows_to_check(rows), CHECK_BATCH_SIZE):
            for turn in range(max(len(_as_list(row.get("target"))) for row in batch)):
                self(batch, turn)

    def usable(self, rows: Sequence[Row]) -> list[Row]:
        """Filters out the rows that cannot be collated, such as those that are too long for a backbone.

        Args:
            rows: the rows to filter.

        Returns:
            The other rows, in their order.
        """
        rejected = set()
        for row in self._rows_to_check(rows):
            try:
                self([row])
            except ValueError:
                rejected.add(id(row))
        return [row for row in rows if id(row) not in rejected]

    def _rows_to_check(self, rows: Iterable[Row]) -> list[Row]:
        """Returns the rows that must be tokenised to know that they are valid.

        A token covers at least one byte, so a short text is certain to fit. That leaves long or malformed rows, rows
        with a context, and one row per combination of languages.
        """
        limits = self.processor.limits
        prompt_bytes = len(
            (self.processor.template(self.task or self.processor.task) + self.processor.instruction).encode()
        )
        # The LLM reads the source up to twice, and then the answer.
        safe_bytes = min(*limits.values(), (limits["llm"] - prompt_bytes) // 3) - MAX_SPECIAL_TOKENS
        languages_seen, suspects = set(), []
        for row in rows:
            targets, codes = (_as_list(row.get(column, [])) for column in ("target", "tgt_lang"))
            texts, languages = (row.get("source"), row.get("english"), *targets), (row.get("src_lang"), *codes)
            safe = all(isinstance(text, str) and text.strip() and len(text.encode()) <= safe_bytes for text in texts)
            if not safe or row.get("context") or languages not in languages_seen:
                languages_seen.add(languages)
                suspects.append(row)
        return suspects


def as_chat(row: Row, column: str = "source") -> Any:
    """Returns a row's request as a pipeline input. Earlier turns are marked as English, so they are not translated."""
    earlier = [message | {"english_text": message["content"]} for message in row.get("context") or ()]
    return [*earlier, {"role": "user", "content": row[column]}] if earlier else row[column]


def pick_target(cell: Any, turn: int) -> Any:
    """Returns entry `turn` of a row's `target` or `tgt_lang`, wrapping around. A single value is returned as it is."""
    choices = _as_list(cell)
    return choices[turn % len(choices)]


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]
