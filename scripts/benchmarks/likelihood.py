"""Scoring texts, beside the direct reading of TUBE's paper and a loop that evaluates one state a call."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from small_models import VOCAB, gpt2, ours
from timing import DEVICE, ON_GPU, Case, Measurement, timed
from transformers import DistilBertConfig, DistilBertForMaskedLM, DynamicCache

from hf_lmtools import log_likelihood, metric_path
from hf_lmtools.nn.precision import fast_dtype

BLOCK, ORDERS, MASK = 8, 64 + 64, 0
DTYPE = fast_dtype() if ON_GPU else torch.float32  # as `log_likelihood` loads a checkpoint
SHORT_TEXTS, LOOP_TEXTS, LONG = (16, 8, 256) if ON_GPU else (1, 8, 64)


@functools.cache
def model_named(name: str) -> Any:
    makers = {
        "DistilBERT": lambda: DistilBertForMaskedLM(DistilBertConfig()),
        "masked": partial(ours, "masked"),
        "diffusion": partial(ours, "block_diffusion", BLOCK),
        "diffusion 16": partial(ours, "block_diffusion", 16),
        "GPT-2": gpt2,
    }
    return makers[name]().to(DEVICE, DTYPE).eval()


def texts(count: int, length: int) -> torch.Tensor:
    return torch.randint(1, min(VOCAB, 30_000), (count, length), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def sampled_orders(model: Any, rows: torch.Tensor) -> None:
    """One full pass with full logits a step, all of a block's orders in one batch."""
    every = torch.arange(ORDERS, device=DEVICE)
    for ids in rows.to(DEVICE):
        for start in range(0, len(ids), BLOCK):
            noisy = ids.where(torch.arange(len(ids), device=DEVICE) < start, MASK).repeat(ORDERS, 1)
            log_v = torch.zeros(ORDERS, device=DEVICE)
            for places in (start + torch.rand(ORDERS, BLOCK, device=DEVICE).argsort(1)).T:
                log_v += model(noisy).logits[every, places].float().log_softmax(-1)[every, ids[places]]
                noisy[every, places] = ids[places]


@torch.no_grad()
def one_state_a_call(model: Any, rows: torch.Tensor, stride: int) -> None:
    """Over a cached prefix. It takes every `stride`-th state, since all take equally long."""
    rows, cache = rows.to(DEVICE), DynamicCache()
    states = (torch.arange(2**BLOCK - 1, device=DEVICE)[:, None] >> torch.arange(BLOCK, device=DEVICE) & 1).bool()
    for block in rows.split(BLOCK, dim=1):
        for shown in states[::stride]:
            model(block.where(shown, MASK), cache=cache).logits.float().log_softmax(-1).gather(2, block[..., None])
            cache.crop(-BLOCK)
        model.model(block, cache=cache)


@torch.no_grad()
def own_loss(model: Any, rows: torch.Tensor) -> None:
    for batch in rows.to(DEVICE).split(8):
        model(batch, labels=batch, use_cache=False)


def package(model: Any, rows: torch.Tensor, **options: Any) -> None:
    log_likelihood(model, rows, mask_token_id=MASK, **options)


def metric(model: Any, rows: torch.Tensor) -> None:
    import evaluate

    evaluate.load(metric_path("tube")).compute(predictions=rows, model=model)


def rate(
    score: Callable[..., None], name: str, count: int, length: int, share: float = 1, **options: Any
) -> Measurement:
    """`share` is how much of the whole job `score` does."""
    work, rows = partial(score, model_named(name), **options), texts(count, length)
    watch = timed(partial(work, rows[:LOOP_TEXTS, : 2 * BLOCK] if ON_GPU else rows[:1, :BLOCK]), partial(work, rows))
    return watch.measurement(share * rows.numel() / watch.seconds, "tokens/s")


def cases() -> Iterator[Case]:
    for name, length in (("DistilBERT", 16), ("masked", 64 if ON_GPU else 32)):
        size = (name, SHORT_TEXTS, length)
        yield f"{name}, {length} tokens: 64 + 64 orders", partial(rate, sampled_orders, *size)
        yield f"{name}, {length} tokens: exact", partial(rate, package, *size, block_size=BLOCK)
    size, stride = ("diffusion", LOOP_TEXTS, LONG), 15 if ON_GPU else 3
    yield "blocks of 8: one state a call", partial(rate, one_state_a_call, *size, share=1 / stride, stride=stride)
    yield "blocks of 8: exact", partial(rate, package, *size)
    yield "blocks of 8: exact, through evaluate", partial(rate, metric, *size)
    for method in ("auto", "paper"):
        yield f"blocks of 16, 1,024 states: {method}", partial(rate, package, "diffusion 16", 2, LONG, method=method)
    for label, score in (("its own loss", own_loss), ("exact", package)):
        yield f"GPT-2: {label}", partial(rate, score, "GPT-2", 128, 256)
