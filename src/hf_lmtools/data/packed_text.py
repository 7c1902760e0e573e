"""Documents laid end to end and cut into rows, in which none sees another."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from ..models.lmtools.configuration_lmtools import LMToolsConfig
from ..models.lmtools.positions import check_learned_positions
from ..nn.cross_entropy import IGNORE_INDEX
from ..nn.tokens import encode_as_text, special_frame

DOCUMENTS_AT_ONCE = 1000


def check_row_length(length: int, config: LMToolsConfig) -> None:
    if length < 2:
        raise ValueError(f"`sequence_length` is {length}. Use at least 2.")
    if length % (config.attention_block_size or 1):
        raise ValueError(f"`sequence_length` is {length}. Use a multiple of `block_size`, {config.block_size}.")
    if config.position_embedding_type == "learned":
        check_learned_positions(length, config.max_position_embeddings)


class PackedText(Dataset):
    """Rows of `input_ids`, `position_ids` and `labels`, which the default collator stacks.

    Every token of every document, and an end token after each, is a target in exactly one row. A document that does
    not fit goes on in the next row, from position 0.

    Args:
        config: the model's. A causal one gets a start token before each document. Block diffusion gets end tokens up
            to the end of a document's last block, since it samples whole blocks.
        sequence_length: tokens a row; by default `config.max_position_embeddings`.

    Attributes:
        num_tokens: the documents' tokens and one end token each: what a perplexity is taken over.
    """

    def __init__(
        self,
        documents: Sequence[str],
        tokenizer: PreTrainedTokenizerBase,
        config: LMToolsConfig,
        sequence_length: int | None = None,
    ) -> None:
        if config.objective is None or tokenizer.eos_token_id is None:
            raise ValueError("Packing needs the objective and an end token. Pass `model.config`, and set `eos_token`.")
        if isinstance(documents, str) or not len(documents):
            raise ValueError("`documents` must be a list of at least one text.")
        self.length = sequence_length or config.max_position_embeddings
        self.overlap = int(config.objective == "causal")  # a row's first token is only read, so the last row scores it
        self.alignment = config.attention_block_size or 1
        check_row_length(self.length, config)
        self.end_id, self.num_tokens = tokenizer.eos_token_id, 0

        pieces, lengths = [], list[int]()
        for start in range(0, len(documents), DOCUMENTS_AT_ONCE):
            rows = list(self._encode(list(documents[start : start + DOCUMENTS_AT_ONCE]), tokenizer))
            pieces.append(np.fromiter(chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
        self.ids, self.starts = np.concatenate(pieces), np.cumsum([0, *lengths[:-1]])

    def _encode(self, documents: list[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
        if self.overlap:
            start = [self.end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        else:
            start, _ = special_frame(tokenizer)
        for ids in encode_as_text(tokenizer, documents):
            row = [*start, *ids, self.end_id]
            self.num_tokens += len(ids) + 1
            yield row + [self.end_id] * (-len(row) % self.alignment)

    def __len__(self) -> int:
        return math.ceil(len(self.ids) / (self.length - self.overlap))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.row(range(len(self))[index])

    def row(self, index: int, shift: int = 0) -> dict[str, Tensor]:
        """A row of the text that starts `shift` tokens in, and wraps around."""
        offsets = index * (self.length - self.overlap) + np.arange(self.length)
        places, is_real = (offsets + shift) % len(self.ids), offsets < len(self.ids) + self.overlap
        in_document = places - self.starts[self.starts.searchsorted(places, side="right") - 1]
        # Padding is a row of one-token documents with no target, so that no attention mask is needed.
        positions = np.where(is_real, np.minimum(in_document, np.arange(self.length)), 0)
        ids = self.ids[places].astype(np.int64)
        labels = np.where(is_real & (positions >= self.overlap), ids, IGNORE_INDEX)
        columns = {"input_ids": ids, "position_ids": positions, "labels": labels}
        return {name: torch.from_numpy(column) for name, column in columns.items()}


class ShuffledPasses(Dataset):
    """As many rows as a run reads, in the order to read them. Each pass cuts the text at other places."""

    def __init__(self, text: PackedText, rows: int, seed: int = 0) -> None:
        self.text, self.rows, self.seed = text, rows, seed
        self._plan: tuple[int, int, np.ndarray] | None = None

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        number, place = divmod(range(self.rows)[index], len(self.text))
        if self._plan is None or self._plan[0] != number:
            random = np.random.default_rng([self.seed, number])
            shift = self.text.alignment * int(random.integers(len(self.text.ids) // self.text.alignment))
            self._plan = number, shift, random.permutation(len(self.text))
        _, shift, order = self._plan
        return self.text.row(order[place], shift)
