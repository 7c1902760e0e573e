"""Samples from a block diffusion model: block by block with a KV cache, and step by step within each block."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

ORDERS = ("random", "confidence")


@dataclass
class Canvas:
    """Holds prompts followed by mask tokens, left-padded so that every row's blocks start in the same columns."""

    ids: Tensor
    is_real: Tensor
    prompt: Tensor
    """This is true in the columns that hold the prompt."""
    new: Tensor
    """This is true in the columns of the requested tokens. The rest of the last block is sampled and dropped."""

    @classmethod
    def of(cls, ids: Tensor, is_real: Tensor, new_tokens: int, block_size: int | None, mask_id: int) -> "Canvas":
        size, lengths = block_size or 1, is_real.sum(1, keepdim=True)
        whole = lengths // size * size
        start, total = whole.max() - whole, -(-(lengths + new_tokens) // size) * size
        position = torch.arange(int((start + total).max()), device=ids.device) - start
        prompt = (position >= 0) & (position < lengths)
        new = (position >= lengths) & (position < lengths + new_tokens)
        filled = torch.full_like(position, mask_id).masked_scatter(prompt, ids[is_real])
        return cls(filled, (position >= 0) & (position < total), prompt, new)


@dataclass
class Unmasking:
    """Decides which of a block's masked positions each step unmasks, and samples their tokens."""

    steps: int | None
    order: str
    do_sample: bool
    warpers: LogitsProcessorList
    generator: torch.Generator | None

    def schedule(self, is_masked: Tensor) -> Tensor:
        """Assigns each masked position a step. In confidence order, this only sets how many tokens a step unmasks."""
        if self.order == "confidence":
            count = is_masked.sum(1, keepdim=True).clamp(min=1)
            return (is_masked.cumsum(1) - 1) * count.clamp(max=self.steps or is_masked.shape[1]) // count
        draws = torch.rand(is_masked.shape, device=is_masked.device, generator=self.generator)
        return (draws * self.steps).long() if self.steps else _ranks(draws.where(is_masked, 2))

    def reveal(self, head: Any, states: Tensor, is_masked: Tensor, is_due: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a mask of the positions that this step unmasks, and their tokens."""
        if self.order == "random":
            return is_due, self._draw(head(states[is_due]).float())
        logits = head(states[is_masked]).float()
        confidence = logits.new_zeros(is_masked.shape).masked_scatter(is_masked, logits.softmax(-1).amax(-1))
        chosen = _ranks(-confidence) < is_due.sum(1, keepdim=True)
        return chosen, self._draw(logits[chosen[is_masked]])

    def _draw(self, logits: Tensor) -> Tensor:
        if not self.do_sample:
            return logits.argmax(-1)
        # Inverting the CDF takes one random number per row, where `multinomial` takes one per vocabulary entry.
        cumulative = self.warpers(None, logits).softmax(-1).cumsum(-1)
        draws = 1 - torch.rand(len(logits), 1, device=logits.device, generator=self.generator)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]


def _ranks(values: Tensor) -> Tensor:
    return values.argsort(dim=1, stable=True).argsort(dim=1)


class BlockSampling:
    """Provides the `generate` method of `LMToolsForBlockDiffusion`."""

    config: Any
    model: Any
    lm_head: Any

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int = 64,
        steps: int | None = None,
        order: str = "random",
        do_sample: bool = True,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        num_return_sequences: int = 1,
        eos_token_id: int | list[int] | None = None,
        pad_token_id: int | None = None,
        use_cache: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Continues the prompts, and fills in any mask tokens that they contain.

        Args:
            input_ids: the prompts, `(batch, seq)`. Without them, the model samples a text from its start.
            attention_mask: 0 at padding, which may be on either side, and 1 elsewhere.
            max_new_tokens: the most tokens to add to each prompt.
            steps: the most forward passes per block. `None` unmasks one token per pass.
            order: `"random"` samples the model's own distribution: each token is unmasked at a random step or, without
                `steps`, in a uniformly random order. `"confidence"` first unmasks the most confident predictions.
            do_sample: whether to sample each token. `False` takes the likeliest one.
            temperature: divides the logits before sampling.
            top_k: if set, samples only from this many of the likeliest tokens.
            top_p: if set, samples only from the likeliest tokens that together have this probability.
            num_return_sequences: the number of samples per prompt.
            eos_token_id: the token or tokens that end a text. The default is the config's, and `[]` never stops early.
            pad_token_id: the token that fills a row after its EOS. The default is the config's, or else EOS.
            use_cache: whether to keep the finished blocks in a KV cache.
            generator: the source of random numbers, for repeatable samples.

        Returns:
            The prompts followed by the new tokens, `(batch * num_return_sequences, seq + new)`.

        Raises:
            ValueError: if `order` is unknown or a count is out of range.
        """
        if order not in ORDERS:
            raise ValueError(f"`order` is {order!r}. Use one of {ORDERS}.")
        if (steps is not None and steps < 1) or num_return_sequences < 1 or max_new_tokens < 0:
            raise ValueError("`steps` and `num_return_sequences` must be at least 1, and `max_new_tokens` at least 0.")
        if input_ids is None:
            input_ids = torch.tensor([self.config.start_ids or []], dtype=torch.long, device=self.model.device)
        is_real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        input_ids, is_real = (rows.repeat_interleave(num_return_sequences, dim=0) for rows in (input_ids, is_real))

        warpers = {TemperatureLogitsWarper: float(temperature), TopKLogitsWarper: top_k, TopPLogitsWarper: top_p}
        chosen = (warper(value) for warper, value in warpers.items() if do_sample and value is not None)
        end_ids = self.config.eos_token_id if eos_token_id is None else eos_token_id
        eos_ids = input_ids.new_tensor([] if end_ids is None else end_ids).flatten()
        unmasking = Unmasking(steps, order, do_sample, LogitsProcessorList(chosen), generator)
        sample = self._sample_on_canvases if self.config.canvas_length else self._sample
        prompts, new = sample(input_ids, is_real, max_new_tokens, unmasking, eos_ids, use_cache)
        if len(eos_ids):
            is_end = torch.isin(new, eos_ids)
            after_end = is_end.cumsum(1) > is_end.long()
            padding = next(each for each in (pad_token_id, self.config.pad_token_id, eos_ids[0]) if each is not None)
            new = new.masked_fill(after_end, padding)[:, ~after_end.all(0)]
        return torch.cat([prompts, new], dim=1)

    def _sample(
        self, ids: Tensor, is_real: Tensor, count: int, unmasking: Unmasking, eos_ids: Tensor, use_cache: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the prompts with their masks filled in, and `count` new tokens for each."""
        canvas = Canvas.of(ids, is_real, count, self.config.block_size, self.config.mask_token_id)
        self._fill(canvas, unmasking, eos_ids, use_cache)
        return ids.masked_scatter(is_real, canvas.ids[canvas.prompt]), canvas.ids[canvas.new].view(len(ids), count)

    def _sample_on_canvases(
        self, ids: Tensor, is_real: Tensor, count: int, unmasking: Unmasking, eos_ids: Tensor, use_cache: bool
    ) -> tuple[Tensor, Tensor]:
        """Does the job of `_sample` for an MDLM, which always fills a whole canvas, so that `count` only truncates.

        A longer text continues on another canvas, whose first half holds the last tokens so far.
        """
        size, mask_id, lengths = self.config.canvas_length, self.config.mask_token_id, is_real.sum(1, keepdim=True)
        positions = torch.arange(int(lengths.max()) + count + size, device=ids.device)
        in_prompt, is_new = positions < lengths, (positions >= lengths) & (positions < lengths + count)
        texts = ids.new_full(in_prompt.shape, mask_id).masked_scatter(in_prompt, ids[is_real])
        for start in range(0, len(positions) - size + 1, max(size // 2, 1)):
            part = slice(start, start + size)
            has_ended = (torch.isin(texts, eos_ids) & is_new).cumsum(1) > 0
            is_wanted = (texts == mask_id) & (in_prompt | is_new) & ~has_ended
            if (rows := is_wanted[:, part].any(1)).any():
                whole = torch.ones_like(texts[rows, part], dtype=torch.bool)
                canvas = Canvas(texts[rows, part], whole, whole, ~whole)
                self._fill(canvas, unmasking, eos_ids, use_cache)
                texts[rows, part] = canvas.ids
        return ids.masked_scatter(is_real, texts[in_prompt]), texts[is_new].view(len(ids), count)

    def _fill(self, canvas: Canvas, unmasking: Unmasking, eos_ids: Tensor, use_cache: bool) -> None:
        """Unmasks the canvas in place, block by block. A row that has produced EOS skips its later blocks."""
        width = canvas.ids.shape[1]
        size = self.config.block_size or max(width, 1)
        reader = self.model.executor.block_decoder(self, canvas.ids, canvas.is_real, size, use_cache)
        head = reader.model.lm_head
        for start in range(0, width, size):
            block, is_real = canvas.ids[:, start : start + size], canvas.is_real[:, start : start + size]
            has_ended = (torch.isin(canvas.ids, eos_ids) & canvas.new).any(1, keepdim=True)
            is_masked = (block == self.config.mask_token_id) & is_real & ~has_ended
            schedule = unmasking.schedule(is_masked).where(is_masked, -1)
            for step in schedule[is_masked].unique().tolist():
                chosen, tokens = unmasking.reveal(head, reader.states(start), is_masked, schedule == step)
                block[chosen], is_masked = tokens, is_masked & ~chosen
