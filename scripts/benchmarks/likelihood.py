"""Times likelihoods, beside the direct reading of TUBE's paper and a loop that evaluates one state per call."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from limits import Work, head_of, weights_in
from small_models import VOCAB, gpt2, ours
from timing import DEVICE, ON_GPU, Case, Measurement, sized, timed
from transformers import DistilBertConfig, DistilBertForMaskedLM, DynamicCache

from hf_lmtools import log_likelihood
from hf_lmtools.models.common.loading import fast_dtype

BLOCK, ORDERS, MASK = 8, 64 + 64, 0
DTYPE = fast_dtype() if ON_GPU else torch.float32  # as `log_likelihood` loads a checkpoint
SHORT_TEXTS, LOOP_TEXTS, LONG = sized((16, 8, 256), (1, 8, 64), (1, 1, 16))
TINY_BERT = {"vocab_size": VOCAB, "dim": 12, "hidden_dim": 12, "n_layers": 1}


@functools.cache
def model_named(name: str) -> Any:
    makers = {
        "DistilBERT": lambda: DistilBertForMaskedLM(DistilBertConfig(**sized({}, {}, TINY_BERT))),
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
    """Makes one full pass with full logits per step, with all of a block's orders in one batch."""
    every = torch.arange(ORDERS, device=DEVICE)
    for ids in rows.to(DEVICE):
        for start in range(0, len(ids), BLOCK):
            noisy = ids.where(torch.arange(len(ids), device=DEVICE) < start, MASK).repeat(ORDERS, 1)
            log_v = torch.zeros(ORDERS, device=DEVICE)
            for places in (start + torch.rand(ORDERS, BLOCK, device=DEVICE).argsort(1)).T:
                log_v += model(noisy).logits[every, places].float().log_softmax(-1)[every, ids[places]]
                noisy[every, places] = ids[places]


@torch.no_grad()
def one_state_per_call(model: Any, rows: torch.Tensor, stride: int) -> None:
    """Evaluates states over a cached prefix. It takes every `stride`-th state, since all take equally long."""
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


def package(model: Any, rows: torch.Tensor, compile: bool = False, **options: Any) -> None:
    if hasattr(model.base_model, "compiling"):
        model.base_model.compiling.enabled = compile
    log_likelihood(model, rows, mask_token_id=MASK, **options)


def needed_work(model: Any, length: int) -> Work:
    """Returns the work per text token. A state reads its window, or its block over a cache, and scores the masks."""
    body, head = weights_in(model), head_of(model)
    if model.can_generate() and getattr(model.config, "objective", "causal") == "causal":
        return Work(2 * (body + head), DTYPE)
    block = getattr(model.config, "attention_block_size", None)
    size = block or BLOCK
    return Work(2 * (2**size - 1) * (body * (block or length) + head * size / 2) / size, DTYPE)


def rate(
    score: Callable[..., None], name: str, count: int, length: int, share: float = 1, **options: Any
) -> Measurement:
    """`share` is how much of the whole job `score` does."""
    work, rows = partial(score, model_named(name), **options), texts(count, length)
    watch = timed(partial(work, rows[:LOOP_TEXTS, : 2 * BLOCK] if ON_GPU else rows[:1, :BLOCK]), partial(work, rows))
    tokens = share * rows.numel()
    if "budget" in options:  # how many distinct states the orders meet is a matter of chance
        return watch.measurement(tokens, "tokens")
    return watch.measurement(tokens, "tokens", needed_work(model_named(name), length).times(tokens))


def cases(args: Any) -> Iterator[Case]:
    for name, length in (("DistilBERT", 16), ("masked", 64 if ON_GPU else 32)):
        size, label = (name, SHORT_TEXTS, length), f"{name}, {length} tokens"
        yield Case(baseline := f"{label}: 64 + 64 orders", partial(rate, sampled_orders, *size))
        yield Case(f"{label}: exact", partial(rate, package, *size, block_size=BLOCK), baseline)
    stride, size = 15, ("diffusion", LOOP_TEXTS, LONG)
    loop = partial(rate, one_state_per_call, *size, share=1 / stride, stride=stride)
    yield Case(baseline := "blocks of 8: one state per call", loop)
    yield Case("blocks of 8: exact", partial(rate, package, *size), baseline)
    if ON_GPU:
        yield Case(
            "blocks of 8: exact, compiled as in a long job", partial(rate, package, *size, compile=True), baseline
        )
    long = partial(rate, package, "diffusion", 1)
    yield Case("blocks of 8: exact, one long text", partial(long, 10 * LONG), tenth=partial(long, LONG))
    sampled = partial(rate, package, "diffusion 16", 2, LONG, budget=1024)
    yield Case(baseline := "blocks of 16, 1,024 states: the paper's", partial(sampled, method="paper"))
    yield Case("blocks of 16, 1,024 states: guided", sampled, baseline)
    own, ours = (partial(rate, score, "GPT-2", length=sized(256, 256, 8)) for score in (own_loss, package))
    yield Case(baseline := "GPT-2: its own loss", partial(own, 120), tenth=partial(own, 12))
    yield Case("GPT-2: exact", partial(ours, 120), baseline, partial(ours, 12))
