"""Packs documents into rows of equal length, in which no document attends to another."""

import math
from collections.abc import Sequence
from itertools import batched, chain

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from ..models.common.padding import IGNORE_INDEX
from ..models.common.tokens import added_special_tokens, encode_as_text
from ..models.lmtools.configuration_lmtools import LMToolsConfig
from ..models.lmtools.layers import check_learned_positions

DOCUMENTS_PER_BATCH = 1000
CANVAS_QUANTILE = 0.99


def check_row_length(length: int, config: LMToolsConfig) -> None:
    """Raises a `ValueError` unless the model can train on rows of this length."""
    if length < 2:
        raise ValueError(f"`sequence_length` is {length}. Use at least 2.")
    for name, size in {"block_size": config.attention_block_size, "canvas_length": config.canvas_length}.items():
        if length % (size or 1):
            raise ValueError(f"`sequence_length` is {length}. Use a multiple of `{name}`, {size}.")
    if config.position_embedding_type == "learned":
        check_learned_positions(length, config.max_position_embeddings)


def _choose_canvas_length(lengths: np.ndarray, row_length: int) -> int:
    """Returns the shortest canvas that divides a row and holds nearly every document.

    Documents are padded to the canvas with EOS tokens, which cost as much to compute as text does.
    """
    needed = min(np.quantile(lengths, CANVAS_QUANTILE, method="higher"), row_length)
    return next(size for size in range(int(needed), row_length + 1) if row_length % size == 0)


class PackedText(Dataset):
    """Packs documents into a dataset of equally long rows of `input_ids`, `position_ids` and `labels`.

    The default collator can stack the rows, and the position ids mark where each document starts. Every token of every
    document, and one EOS token after each, is a target in exactly one row. A document that does not fit continues in
    the next row, from position 0.

    Each document starts with a BOS token for a causal model, and otherwise with whatever the tokenizer puts before a
    text. Those tokens are never targets. For diffusion, which samples whole blocks, each document is padded with EOS
    tokens to the end of its last block.

    Args:
        documents: the texts, as `read_documents` returns them.
        tokenizer: the model's tokenizer, which must have an EOS token.
        config: the model's own config object. For diffusion, this sets its `start_ids`, `ends_with_eos` and
            `canvas_length`, so that sampling and scoring match the training rows.
        sequence_length: the number of tokens per row. The default is `config.max_position_embeddings`.

    Attributes:
        num_tokens: the documents' tokens plus one EOS token each. Perplexity is computed over this count.

    Raises:
        ValueError: if there is no document, objective or EOS token, or the model cannot take `sequence_length`.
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
        # A causal model cannot predict a row's first token, so rows overlap by one and the previous row predicts it.
        self.overlap = int(config.objective == "causal")
        check_row_length(self.length, config)
        self.end_id = tokenizer.eos_token_id
        if self.overlap:
            self.start_ids = [self.end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        else:
            self.start_ids, _ = added_special_tokens(tokenizer)

        pieces, counts = [], list[int]()
        for batch in batched(documents, DOCUMENTS_PER_BATCH):
            rows = encode_as_text(tokenizer, batch)
            framed = ([*self.start_ids, *ids, self.end_id] for ids in rows)
            pieces.append(np.fromiter(chain.from_iterable(framed), np.int32))
            counts += (len(ids) + 1 for ids in rows)
        self.num_tokens, lengths = sum(counts), np.array(counts) + len(self.start_ids)
        self.canvas_length = None
        if config.objective == "block_diffusion":
            config.start_ids, config.ends_with_eos = self.start_ids or None, False
            if config.block_size is None:
                config.canvas_length = config.canvas_length or _choose_canvas_length(lengths, self.length)
                self.canvas_length = config.canvas_length
        self.alignment = self.canvas_length or config.attention_block_size or 1
        self.ids, padding = np.concatenate(pieces), -lengths % self.alignment
        if padding.any():
            self.ids = np.insert(self.ids, lengths.cumsum().repeat(padding), self.end_id)
        self.starts = (lengths + padding).cumsum() - (lengths + padding)

    def __len__(self) -> int:
        return math.ceil(len(self.ids) / (self.length - self.overlap))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.row(range(len(self))[index])

    def row(self, index: int, shift: int = 0) -> dict[str, Tensor]:
        """Builds one row.

        Args:
            index: the row's number.
            shift: how many tokens into the text the first row starts. The skipped tokens wrap around to the end.

        Returns:
            `input_ids`, `position_ids` and `labels`, each of shape `(sequence_length,)`.
        """
        offsets = index * (self.length - self.overlap) + np.arange(self.length)
        indices, is_real = (offsets + shift) % len(self.ids), offsets < len(self.ids) + self.overlap
        in_document = indices - self.starts[self.starts.searchsorted(indices, side="right") - 1]
        # Each padding token is a document of its own with no target, so that no attention mask is needed.
        positions = np.where(is_real, np.minimum(in_document, np.arange(self.length)), 0)
        positions %= self.canvas_length or self.length
        ids = self.ids[indices].astype(np.int64)
        is_target = is_real & (positions >= self.overlap) & (in_document >= len(self.start_ids))
        labels = np.where(is_target, ids, IGNORE_INDEX)
        columns = {"input_ids": ids, "position_ids": positions, "labels": labels}
        return {name: torch.from_numpy(column) for name, column in columns.items()}


class ShuffledPasses(Dataset):
    """Repeats a `PackedText` for a whole run, shuffling it and moving the row boundaries on each pass.

    The rows are already in random order, so read them sequentially. `LMTrainer` does that by itself.

    Args:
        text: the packed text.
        rows: the total number of rows that the run reads, which is its steps times its batch size.
        seed: the seed for the order and the boundaries.
    """

    def __init__(self, text: PackedText, rows: int, seed: int = 0) -> None:
        self.text, self.rows, self.seed = text, rows, seed
        self._current_pass: tuple[int, int, np.ndarray] | None = None

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        number, place = divmod(range(self.rows)[index], len(self.text))
        if self._current_pass is None or self._current_pass[0] != number:
            random = np.random.default_rng([self.seed, number])
            shift = self.text.alignment * int(random.integers(len(self.text.ids) // self.text.alignment))
            self._current_pass = number, shift, random.permutation(len(self.text))
        _, shift, order = self._current_pass
        return self.text.row(int(order[place]), shift)
