"""Keeps the LLM's states for one block of rows, so that the decoder side can train on them without the LLM."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from tqdm.auto import tqdm

from ...data.collator import XBridgeCollator
from ...data.corpus import Row
from ...models.xbridge.modeling_xbridge import XBridgeForConditionalGeneration
from ...nn.cross_entropy import IGNORE_INDEX
from ...nn.ragged import batches_by_length

SAMPLED_WEIGHTS = 4
RowKey = tuple[str, ...]


class KeptStates:
    """States by row, dropped as soon as anything that they were computed from changes."""

    def __init__(self, model: XBridgeForConditionalGeneration, collator: XBridgeCollator, batch_size: int) -> None:
        self.model, self.batch_size = model, batch_size
        self.collator = dataclasses.replace(collator, with_targets=False)
        self._states: dict[RowKey, Tensor] = {}
        self._origin: object = None

    def __len__(self) -> int:
        return len(self._states)

    def holds(self, rows: Sequence[Row]) -> bool:
        return all(_key(row) in self._states for row in rows) and self._origin == self._current_origin()

    def fill(self, rows: Sequence[Row], progress: bool = False) -> None:
        """Replaces all kept states by those of `rows`."""
        self._states, self._origin = {}, self._current_origin()
        batches = batches_by_length([row["source"] + row["english"] for row in rows], self.batch_size)
        for indices in tqdm(batches, desc="Keeping LLM states", unit=" batches", leave=False, disable=not progress):
            batch_rows = [rows[index] for index in indices]
            batch = {name: tensor.to(self.model.device) for name, tensor in self.collator(batch_rows).items()}
            lengths = (batch["labels"] != IGNORE_INDEX).sum(1).tolist()
            states = self.model.answer_states(**batch).split(lengths)
            self._states.update(zip(map(_key, batch_rows), states, strict=True))

    def gather(self, rows: Sequence[Row]) -> Tensor:
        return torch.cat([self._states[_key(row)] for row in rows])

    def _current_origin(self) -> object:
        """Cheap enough for every step. Version counters see any write but those to `.data`, which samples catch."""
        model = self.model
        # An adapter may be training the translator's decoder, which the states do not depend on.
        reader = model.translator.get_encoder() if model.encoder is None else model.encoder
        modules = filter(None, [reader, model.encoder_mapping, model.llm_lora, model.llm])
        weights = [weight for module in modules for weight in module.parameters() if not isinstance(weight, DTensor)]
        samples = torch.cat([weight.detach().flatten()[:SAMPLED_WEIGHTS].to(self.model.device) for weight in weights])
        processor = self.collator.processor
        versions = [(weight.data_ptr(), weight._version) for weight in weights]
        return versions, samples.tolist(), processor.prompts[processor.task], processor.instruction


def _key(row: Row) -> RowKey:
    return row["source"], row["src_lang"], row["english"], str(row.get("context"))
