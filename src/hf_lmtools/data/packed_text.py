"""Documents laid end to end and cut into rows, in which none sees another."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from ..models.common.padding import IGNORE_INDEX
from ..models.common.tokens import encode_as_text, special_frame
from ..models.lmtools.configuration_lmtools import LMToolsConfig
from ..models.lmtools.layers import check_learned_positions

DOCUMENTS_AT_ONCE, WHOLE_SHARE = 1000, 0.99


def check_row_length(length: int, config: LMToolsConfig) -> None:
    if length < 2:
        raise ValueError(f"`sequence_length` is {length}. Use at least 2.")
    for name, size in {"block_size": config.attention_block_size, "canvas_length": config.canvas_length}.items():
        if length % (size or 1):
            raise ValueError(f"`sequence_length` is {length}. Use a multiple of `{name}`, {size}.")
    if config.position_embedding_type == "learned":
        check_learned_positions(length, config.max_position_embeddings)


def _canvas_for(lengths: np.ndarray, row_length: int) -> int:
    """The shortest canvas that divides a row and holds nearly every document, since end tokens cost as much as text."""
    needed = min(np.quantile(lengths, WHOLE_SHARE, method="higher"), row_length)
    return next(size for size in range(int(needed), row_length + 1) if row_length % size == 0)


class PackedText(Dataset):
    """Rows of `input_ids`, `position_ids` and `labels`, which the default collator stacks.

    Every token of every document, and an end token after each, is a target in exactly one row. A document that does
    not fit goes on in the next row, from position 0.

    Args:
        config: the model's own. A causal one gets a start token before each document, and the others any that the
            tokenizer adds; none is a target. Diffusion gets end tokens up to the end of a document's last block, since
            it samples whole blocks. Its `start_ids` and `canvas_length` are set here, for sampling and scoring.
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
        check_row_length(self.length, config)
        self.end_id = tokenizer.eos_token_id
        if self.overlap:
            self.start_ids = [self.end_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        else:
            self.start_ids, _ = special_frame(tokenizer)

        pieces, counts = [], list[int]()
        for start in range(0, len(documents), DOCUMENTS_AT_ONCE):
            rows = encode_as_text(tokenizer, documents[start : start + DOCUMENTS_AT_ONCE])
            pieces.append(
                np.fromiter(chain.from_iterable([*self.start_ids, *ids, self.end_id] for ids in rows), np.int32)
            )
            counts += (len(ids) + 1 for ids in rows)
        self.num_tokens, lengths = sum(counts), np.array(counts) + len(self.start_ids)
        self.canvas_length = None
        if config.objective == "block_diffusion":
            config.start_ids, config.ends_with_eos = self.start_ids or None, False
            if config.block_size is None:
                self.canvas_length = config.canvas_length = config.canvas_length or _canvas_for(lengths, self.length)
        self.alignment = self.canvas_length or config.attention_block_size or 1
        self.ids, filling = np.concatenate(pieces), -lengths % self.alignment
        if filling.any():
            self.ids = np.insert(self.ids, lengths.cumsum().repeat(filling), self.end_id)
        self.starts = (lengths + filling).cumsum() - (lengths + filling)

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
        positions %= self.canvas_length or self.length
        ids = self.ids[places].astype(np.int64)
        is_target = is_real & (positions >= self.overlap) & (in_document >= len(self.start_ids))
        labels = np.where(is_target, ids, IGNORE_INDEX)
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
