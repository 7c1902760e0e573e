"""Sampling from a block diffusion model: block by block over a cache, and within a block step by step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

ORDERS = ("random", "confidence")


@dataclass
class Canvas:
    """Prompts followed by mask tokens, padded on the left so that every row's blocks start in the same columns."""

    ids: Tensor
    is_real: Tensor
    prompt: Tensor
    """Which columns hold the prompt."""
    new: Tensor
    """Which columns hold the tokens that were asked for. The rest of their last block is sampled and dropped."""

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
    """Which of a block's hidden tokens each step reveals, and what it writes there."""

    steps: int | None
    order: str
    do_sample: bool
    warpers: LogitsProcessorList
    generator: torch.Generator | None

    def schedule(self, hidden: Tensor) -> Tensor:
        """A step for each hidden token. In order of confidence, only the number of tokens a step is kept from it."""
        if self.order == "confidence":
            count = hidden.sum(1, keepdim=True).clamp(min=1)
            return (hidden.cumsum(1) - 1) * count.clamp(max=self.steps or hidden.shape[1]) // count
        draws = torch.rand(hidden.shape, device=hidden.device, generator=self.generator)
        return (draws * self.steps).long() if self.steps else _ranks(draws.where(hidden, 2))

    def reveal(self, head: Any, states: Tensor, hidden: Tensor, due: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the places that this step fills, and their tokens."""
        if self.order == "random":
            return due, self._draw(head(states[due]).float())
        logits = head(states[hidden]).float()
        confidence = torch.zeros_like(hidden, dtype=logits.dtype).masked_scatter(hidden, logits.softmax(-1).amax(-1))
        chosen = _ranks(-confidence) < due.sum(1, keepdim=True)
        return chosen, self._draw(logits[chosen[hidden]])

    def _draw(self, logits: Tensor) -> Tensor:
        if not self.do_sample:
            return logits.argmax(-1)
        # By the cumulative sum: `multinomial` draws a random number for every token of the vocabulary.
        cumulative = self.warpers(None, logits).softmax(-1).cumsum(-1)
        draws = 1 - torch.rand(len(logits), 1, device=logits.device, generator=self.generator)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]


def _ranks(values: Tensor) -> Tensor:
    return values.argsort(dim=1, stable=True).argsort(dim=1)


class BlockSampling:
    """The `generate` of `LMToolsForBlockDiffusion`."""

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
        """Returns the prompts, with any mask tokens in them filled in, followed by the new tokens.

        Args:
            input_ids: the prompts, padded on either side; none for a text from its start.
            steps: the most network calls a block. `None` reveals one token a call.
            order: `"random"` is the model's own distribution: each token draws its step, or with no `steps` every
                order is equally likely. `"confidence"` reveals first the tokens that the model is surest of.
            do_sample: `False` writes each place's likeliest token.
            eos_token_id: ends a text, after which `pad_token_id` follows. Both default to the config's; `[]` for none.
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
        ends = input_ids.new_tensor([] if end_ids is None else end_ids).flatten()
        unmasking = Unmasking(steps, order, do_sample, LogitsProcessorList(chosen), generator)
        write = self._write_on_canvases if self.config.canvas_length else self._write
        prompts, new = write(input_ids, is_real, max_new_tokens, unmasking, ends, use_cache)
        if len(ends):
            is_end = torch.isin(new, ends)
            after_end = is_end.cumsum(1) > is_end.long()
            padding = next(each for each in (pad_token_id, self.config.pad_token_id, ends[0]) if each is not None)
            new = new.masked_fill(after_end, padding)[:, ~after_end.all(0)]
        return torch.cat([prompts, new], dim=1)

    def _write(
        self, ids: Tensor, is_real: Tensor, count: int, unmasking: Unmasking, ends: Tensor, use_cache: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the prompts with their masks filled in, and `count` new tokens for each."""
        canvas = Canvas.of(ids, is_real, count, self.config.block_size, self.config.mask_token_id)
        self._fill(canvas, unmasking, ends, use_cache)
        return ids.masked_scatter(is_real, canvas.ids[canvas.prompt]), canvas.ids[canvas.new].view(len(ids), count)

    def _write_on_canvases(
        self, ids: Tensor, is_real: Tensor, count: int, unmasking: Unmasking, ends: Tensor, use_cache: bool
    ) -> tuple[Tensor, Tensor]:
        """`_write` for an MDLM, which always fills a whole canvas, so that `count` only cuts its texts.

        A text that runs past the canvas goes on in another, whose first half shows the text's last tokens.
        """
        size, mask_id, lengths = self.config.canvas_length, self.config.mask_token_id, is_real.sum(1, keepdim=True)
        places = torch.arange(int(lengths.max()) + count + size, device=ids.device)
        in_prompt, is_new = places < lengths, (places >= lengths) & (places < lengths + count)
        texts = ids.new_full(in_prompt.shape, mask_id).masked_scatter(in_prompt, ids[is_real])
        for start in range(0, len(places) - size + 1, max(size // 2, 1)):
            part = slice(start, start + size)
            has_ended = (torch.isin(texts, ends) & is_new).cumsum(1) > 0
            is_wanted = (texts == mask_id) & (in_prompt | is_new) & ~has_ended
            if (rows := is_wanted[:, part].any(1)).any():
                whole = torch.ones_like(texts[rows, part], dtype=torch.bool)
                canvas = Canvas(texts[rows, part], whole, whole, ~whole)
                self._fill(canvas, unmasking, ends, use_cache)
                texts[rows, part] = canvas.ids
        return ids.masked_scatter(is_real, texts[in_prompt]), texts[is_new].view(len(ids), count)

    def _fill(self, canvas: Canvas, unmasking: Unmasking, ends: Tensor, use_cache: bool) -> None:
        width = canvas.ids.shape[1]
        size = self.config.block_size or max(width, 1)
        reader = self.model.executor.block_reader(self, canvas.ids, canvas.is_real, size, use_cache)
        for start in range(0, width, size):
            stop = start + size
            block = canvas.ids[:, start:stop]
            has_ended = (torch.isin(canvas.ids, ends) & canvas.new).any(1, keepdim=True)
            hidden = (block == self.config.mask_token_id) & canvas.is_real[:, start:stop] & ~has_ended
            schedule = unmasking.schedule(hidden).where(hidden, -1)
            for step in schedule[hidden].unique().tolist():
                places, tokens = unmasking.reveal(reader.model.lm_head, reader.states(start), hidden, schedule == step)
                block[places], hidden = tokens, hidden & ~places
