"""Keeps the LLM's hidden states for a block of rows, so that the decoder side trains without rerunning the LLM."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, batched, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from tqdm.auto import tqdm

from ...data.collator import XBridgeCollator
from ...data.corpus import Row
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ...models.xbridge.processing_xbridge import XBridgeProcessor
from ...runtime.batching import batches_by_length

STATE_BUFFER_GIB = 4.0
SAMPLED_WEIGHTS, TEXTS_PER_BATCH = 4, 4096
RowKey = tuple[str, ...]


def answer_lengths(processor: XBridgeProcessor, rows: Iterable[Row]) -> Iterator[int]:
    """Yields each row's number of hidden states: one per token of its English answer, and one for the end token."""
    for batch in batched(rows, TEXTS_PER_BATCH):
        yield from (len(ids) + 1 for ids in processor.llm_vocabulary.encode([row["english"].strip() for row in batch]))


def rows_that_fit(processor: XBridgeProcessor, rows: Iterable[Row], token_bytes: int, gib: float) -> int:
    """Returns how many rows' hidden states fit in `gib`, even if those rows are the longest."""
    longest_first = np.sort(np.fromiter(answer_lengths(processor, rows), np.int64))[::-1]
    return int(longest_first.cumsum().searchsorted(gib * 2**30 / token_bytes, side="right"))


class KeptStates:
    """Caches the LLM's hidden states by row. They become invalid when a weight or prompt that produced them changes.

    Attributes:
        rows: the distinct rows whose states are kept.
        states: their states, concatenated in one tensor, which the decoder's warm start reads without a copy.
    """

    def __init__(self, model: XBridgeForConditionalGeneration, collator: XBridgeCollator, batch_size: int) -> None:
        self.model, self.batch_size = model, batch_size
        self.collator = dataclasses.replace(collator, with_targets=False)
        self.rows: list[Row] = []
        self.states = torch.empty(0)
        self._slices: dict[RowKey, slice] = {}
        self._fingerprint: object = None

    def holds(self, rows: Sequence[Row]) -> bool:
        """Returns whether valid states are kept for all of `rows`."""
        return all(_key(row) in self._slices for row in rows) and self._fingerprint == self._current_fingerprint()

    def fill(self, rows: Sequence[Row], progress: bool = False) -> None:
        """Runs the LLM on `rows`, and replaces all kept states with theirs."""
        self.states, self._slices, self._fingerprint = torch.empty(0), {}, None  # The old states are freed first.
        self.rows = list({_key(row): row for row in rows}.values())
        offsets = [0, *accumulate(answer_lengths(self.collator.processor, self.rows))]
        slices = {_key(row): slice(*pair) for row, pair in zip(self.rows, pairwise(offsets), strict=True)}
        # Repeated rows are run too, since all processes must run a sharded LLM equally often.
        batches = batches_by_length([row["source"] + row["english"] for row in rows], self.batch_size)
        for indices in tqdm(batches, desc="Keeping LLM states", unit=" batches", leave=False, disable=not progress):
            batch_rows = [rows[index] for index in indices]
            batch = {name: tensor.to(self.model.device) for name, tensor in self.collator(batch_rows).items()}
            states, spans = self.model.answer_states(**batch), [slices[_key(row)] for row in batch_rows]
            if not len(self.states):
                self.states = states.new_empty(offsets[-1], states.shape[1])
            for span, part in zip(spans, states.split([span.stop - span.start for span in spans]), strict=True):
                self.states[span] = part
        self._slices, self._fingerprint = slices, self._current_fingerprint()

    def gather(self, rows: Sequence[Row]) -> Tensor:
        return torch.cat([self.states[self._slices[_key(row)]] for row in rows])

    def _current_fingerprint(self) -> object:
        """Returns a value that changes with the weights and the prompt, and is cheap enough to compute at every step.

        A tensor's version counter detects every write except those through `.data`, which the sampled values catch.
        """
        model = self.model
        # An adapter may be training the translator's decoder, which the states do not depend on.
        encoder = model.translator.get_encoder() if model.encoder is None else model.encoder
        modules = filter(None, [encoder, model.encoder_mapping, model.llm_lora, model.llm])
        weights = [weight for module in modules for weight in module.parameters() if not isinstance(weight, DTensor)]
        samples = torch.cat([weight.detach().flatten()[:SAMPLED_WEIGHTS].to(self.model.device) for weight in weights])
        processor = self.collator.processor
        versions = [(weight.data_ptr(), weight._version) for weight in weights]
        return versions, samples.tolist(), processor.prompts[processor.task], processor.instruction


def _key(row: Row) -> RowKey:
    return row["source"], row["src_lang"], row["english"], str(row.get("context"))
