"""Groups blocks into batches of bounded memory, and runs their estimators in lockstep to share forward passes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

from . import exact, guided, orders
from .denoisers import Denoiser, causal_stats
from .estimates import LOG_PROB, Estimator, Tally
from .scored_model import BLOCK_CAUSAL, CAUSAL, ScoredModel
from .settings import Settings
from .windows import Block, Window

MAX_ENTRIES = 2**22  # This many table entries fill a batch.
MAX_CACHED_TOKENS, MAX_UNCACHED_TOKENS = 2**14, 2**18  # These limit a batch's windows, padding included.
GUIDED_BLOCKS_PER_BATCH = 32
FIXED_STATE_ESTIMATORS = ("all_states", "left_to_right", "pseudo")
"""These request the same states for every block, so one run serves all blocks of the same size."""


class NumberedBlock(NamedTuple):
    """Pairs a block with the index of its text. For a causal model, a block is all that one window scores."""

    text: int
    block: Block


type Job = tuple[list[NumberedBlock], Estimator[list[Tally]]]
"""A job pairs an estimator with the blocks that it scores."""


class BlockBatch:
    """Collects the blocks that are scored together, and the windows that contain them."""

    def __init__(self) -> None:
        self.items: list[NumberedBlock] = []
        self.windows: list[Window] = []
        self.entries = self.longest = 0

    def add(self, item: NumberedBlock, states: int) -> None:
        if not self.windows or self.windows[-1] is not item.block.window:
            self.windows.append(item.block.window)
            self.longest = max(self.longest, item.block.window.stop - item.block.window.start)
        self.items.append(item)
        self.entries += item.block.size * states

    def is_full(self, max_tokens: int) -> bool:
        block = self.items[-1].block
        has_enough_windows = block.stop == block.window.stop and len(self.windows) * self.longest >= max_tokens
        return self.entries >= MAX_ENTRIES or has_enough_windows


def score_blocks(
    windows: Iterable[tuple[int, Window]],
    scored: ScoredModel,
    settings: Settings,
    surrogate: ScoredModel | None,
    rank: int,
    processes: int,
) -> Iterator[tuple[NumberedBlock, Tally]]:
    """Scores this process's share of the blocks, and yields each block with its tally."""
    for batch, is_guided in _batches(windows, scored, settings, rank, processes):
        if scored.kind == CAUSAL:
            stats = causal_stats(scored.network, scored.prefix_ids, batch.windows)
            tallies = (replace(exact.in_one_order(each, 1), by_token=each[:, LOG_PROB]) for each in stats)
            yield from zip(batch.items, tallies, strict=True)
            continue
        denoiser = scored.denoiser(scored.network.with_fixed_calls() if is_guided else scored.network, batch.windows)
        log_psis = [None] * len(batch.items) if surrogate is None else _causal_surrogates(surrogate, batch)
        yield from _run(denoiser, list(_estimators(batch.items, settings, log_psis, scored.network.device)))


def _batches(
    windows: Iterable[tuple[int, Window]], scored: ScoredModel, settings: Settings, rank: int, processes: int
) -> Iterator[tuple[BlockBatch, bool]]:
    """Yields this process's batches, each with a flag that says whether it holds guided blocks.

    The processes take turns, so no work is duplicated and even a single long text is shared between them.

    The guided estimator chooses its samples from the model's outputs, so a change in rounding can move its estimate by
    its whole Monte Carlo error. Guided blocks therefore get batches of their own, which are the same for any
    `batch_size` and any number of processes.
    """
    is_causal = scored.kind == CAUSAL
    max_tokens = MAX_CACHED_TOKENS if scored.kind == BLOCK_CAUSAL else MAX_UNCACHED_TOKENS
    plain, guided_batch, guided_turns = BlockBatch(), BlockBatch(), cycle(range(processes))
    for (text, window), turn in zip(windows, cycle(range(processes))):
        for block in [Block(window, window.first, window.stop)] if is_causal else scored.layout.blocks(window):
            if not is_causal and settings.estimator_for(block.size) == "guided":
                guided_batch.add(NumberedBlock(text, block), settings.budget)
                if len(guided_batch.items) == GUIDED_BLOCKS_PER_BATCH or guided_batch.is_full(max_tokens):
                    if next(guided_turns) == rank:
                        yield guided_batch, True
                    guided_batch = BlockBatch()
            elif turn == rank:
                plain.add(NumberedBlock(text, block), 1 if is_causal else settings.max_states(block.size))
                if plain.is_full(max_tokens):
                    yield plain, False
                    plain = BlockBatch()
    if guided_batch.items and next(guided_turns) == rank:
        yield guided_batch, True
    if plain.items:
        yield plain, False


def _estimators(
    items: list[NumberedBlock], settings: Settings, log_psis: Sequence[float | None], device: torch.device
) -> Iterator[Job]:
    """Chooses the estimator for each block of a batch, and yields the jobs."""
    steps, budget, groups = settings.steps, settings.budget, defaultdict(list)
    for item, log_psi in zip(items, log_psis, strict=True):
        size = item.block.size
        if (name := settings.estimator_for(size)) in FIXED_STATE_ESTIMATORS:
            groups[name, size].append(item)
            continue
        # Each block has its own seed, so that its samples depend on neither the batching nor the number of processes.
        random = np.random.default_rng([settings.seed, item.text, item.block.first])
        if name == "guided":
            yield [item], guided.guided(size, budget, random, device)
        elif name == "leave_one_out":
            yield [item], orders.leave_one_out(size, steps, budget, random)
        elif name == "paper":
            yield [item], orders.as_in_the_paper(size, steps, budget, random, log_psi)
        else:
            yield [item], exact.by_rule(size, steps, name)
    for (name, size), group in groups.items():
        if name == "all_states":
            yield group, exact.from_all_states(size, steps)
        else:
            yield group, exact.pseudo_log_likelihood(size) if name == "pseudo" else exact.by_rule(size, steps, name)


def _run(denoiser: Denoiser, jobs: list[Job]) -> Iterator[tuple[NumberedBlock, Tally]]:
    """Advances all estimators by one request at a time, and yields each block's tally when its estimator returns."""
    requests = [next(estimator) for _, estimator in jobs]
    while jobs:
        blocks = [[item.block for item in items] for items, _ in jobs]
        evaluated = zip(jobs, denoiser.evaluate(list(zip(blocks, requests, strict=True))), strict=True)
        jobs, requests = [], []
        for (items, estimator), stats in evaluated:
            try:
                requests.append(estimator.send(stats))
                jobs.append((items, estimator))
            except StopIteration as finished:
                yield from zip(items, finished.value, strict=True)


def _causal_surrogates(surrogate: ScoredModel, batch: BlockBatch) -> list[float]:
    """Returns the causal surrogate's log-likelihood of each block, given the text before it."""
    windows = batch.windows
    texts = [surrogate.make_text(ids[start:first], ids[first:stop]) for ids, start, first, stop in windows]
    own_windows = [own for text in texts for own in surrogate.layout.windows(text)]
    values = np.concatenate(causal_stats(surrogate.network, surrogate.prefix_ids, own_windows))[:, LOG_PROB]
    ends = np.cumsum([window.stop - window.first for window in windows])
    offsets = {id(window): end - window.stop for window, end in zip(windows, ends, strict=True)}
    blocks = (item.block for item in batch.items)
    return [float(values[offsets[id(window)] + np.arange(first, stop)].sum()) for window, first, stop in blocks]
