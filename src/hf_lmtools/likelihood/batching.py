"""Scores a bounded number of blocks at a time, with their estimators in step so that they share network calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

from . import exact, guided, orders
from .causal import token_answers
from .denoisers import Denoiser
from .estimates import LOG_W, Estimator, Tally
from .scored_model import BLOCK_CAUSAL, CAUSAL, ScoredModel
from .settings import Settings
from .windows import Block, Window

MAX_ENTRIES = 2**22  # of the answers that a wave holds
MAX_CACHED_TOKENS, MAX_UNCACHED_TOKENS = 2**14, 2**18  # of its windows, padded to the longest
GUIDED_BLOCKS = 32
FIXED_STATES = ("all_states", "left_to_right", "pseudo")
"""Estimators that ask the same of every block, so that one run serves all blocks of a size."""


class Part(NamedTuple):
    """A block, and the number of its text. A causal model's block is all that a window scores."""

    text: int
    block: Block


class BlockBatch:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.windows: list[Window] = []
        self.entries = self.longest = 0

    def add(self, part: Part, states: int) -> None:
        if not self.windows or self.windows[-1] is not part.block.window:
            self.windows.append(part.block.window)
            self.longest = max(self.longest, part.block.window.stop - part.block.window.start)
        self.parts.append(part)
        self.entries += part.block.size * states

    def is_full(self, most_tokens: int) -> bool:
        block = self.parts[-1].block
        has_enough_windows = block.stop == block.window.stop and len(self.windows) * self.longest >= most_tokens
        return self.entries >= MAX_ENTRIES or has_enough_windows


def score_parts(
    windows: Iterable[tuple[int, Window]],
    subject: ScoredModel,
    settings: Settings,
    surrogate: ScoredModel | None,
    rank: int,
    processes: int,
) -> Iterator[tuple[Part, Tally]]:
    """Scores this process's share."""
    for wave, is_guided in _waves(windows, subject, settings, rank, processes):
        if subject.kind == CAUSAL:
            answers = token_answers(subject.network, subject.before, wave.windows)
            tallies = (replace(exact.in_one_order(each, 1), by_token=each[:, LOG_W]) for each in answers)
            yield from zip(wave.parts, tallies, strict=True)
            continue
        denoiser = subject.denoiser(subject.network.with_fixed_calls() if is_guided else subject.network)
        denoiser.prepare(wave.windows)
        log_psis = [None] * len(wave.parts) if surrogate is None else _causal_surrogates(surrogate, wave)
        yield from _run(denoiser, list(_estimators(wave.parts, settings, log_psis, subject.network.device)))


def _waves(
    windows: Iterable[tuple[int, Window]], subject: ScoredModel, settings: Settings, rank: int, processes: int
) -> Iterator[tuple[BlockBatch, bool]]:
    """Processes take turns, so nothing is padded or scored twice, and one long text is shared too.

    A guided block's draws depend on the network's answers, so that another rounding can change its estimate by its
    whole error. Such blocks go in waves of their own, which are the same for any batch size and number of processes.
    """
    is_causal = subject.kind == CAUSAL
    most_tokens = MAX_CACHED_TOKENS if subject.kind == BLOCK_CAUSAL else MAX_UNCACHED_TOKENS
    plain, guided_wave, guided_turns = BlockBatch(), BlockBatch(), cycle(range(processes))
    for (text, window), turn in zip(windows, cycle(range(processes))):
        for block in [Block(window, window.first, window.stop)] if is_causal else subject.layout.blocks(window):
            if not is_causal and settings.estimator_for(block.size) == "guided":
                guided_wave.add(Part(text, block), settings.budget)
                if len(guided_wave.parts) == GUIDED_BLOCKS or guided_wave.is_full(most_tokens):
                    if next(guided_turns) == rank:
                        yield guided_wave, True
                    guided_wave = BlockBatch()
            elif turn == rank:
                plain.add(Part(text, block), 1 if is_causal else settings.most_states(block.size))
                if plain.is_full(most_tokens):
                    yield plain, False
                    plain = BlockBatch()
    if guided_wave.parts and next(guided_turns) == rank:
        yield guided_wave, True
    if plain.parts:
        yield plain, False


def _estimators(
    parts: list[Part], settings: Settings, log_psis: Sequence[float | None], device: torch.device
) -> Iterator[tuple[list[Part], Estimator[list[Tally]]]]:
    steps, budget, together = settings.steps, settings.budget, defaultdict(list)
    for part, log_psi in zip(parts, log_psis, strict=True):
        size = part.block.size
        if (name := settings.estimator_for(size)) in FIXED_STATES:
            together[name, size].append(part)
            continue
        # Each block has its own random numbers, so that neither batches nor processes change them.
        random = np.random.default_rng([settings.seed, part.text, part.block.first])
        if name == "guided":
            yield [part], guided.guided(size, budget, random, device)
        elif name == "leave_one_out":
            yield [part], orders.leave_one_out(size, steps, budget, random)
        elif name == "paper":
            yield [part], orders.as_in_the_paper(size, steps, budget, random, log_psi)
        else:
            yield [part], exact.by_rule(size, steps, name)
    for (name, size), alike in together.items():
        if name == "all_states":
            yield alike, exact.from_all_states(size, steps)
        else:
            yield alike, exact.pseudo_log_likelihood(size) if name == "pseudo" else exact.by_rule(size, steps, name)


def _run(denoiser: Denoiser, jobs: list[tuple[list[Part], Estimator[list[Tally]]]]) -> Iterator[tuple[Part, Tally]]:
    requests = [next(estimator) for _, estimator in jobs]
    while jobs:
        blocks = [[part.block for part in parts] for parts, _ in jobs]
        answered = zip(jobs, denoiser.answer(list(zip(blocks, requests, strict=True))), strict=True)
        jobs, requests = [], []
        for (parts, estimator), answers in answered:
            try:
                requests.append(estimator.send(answers))
                jobs.append((parts, estimator))
            except StopIteration as finished:
                yield from zip(parts, finished.value, strict=True)


def _causal_surrogates(surrogate: ScoredModel, wave: BlockBatch) -> list[float]:
    """The causal model's log-likelihood of each block, given the text before it."""
    windows = wave.windows
    texts = [surrogate.text_of(ids[start:first], ids[first:stop]) for ids, start, first, stop in windows]
    own_windows = [own for text in texts for own in surrogate.layout.windows(text)]
    values = np.concatenate(token_answers(surrogate.network, surrogate.before, own_windows))[:, LOG_W]
    ends = np.cumsum([window.stop - window.first for window in windows])
    offsets = {id(window): end - window.stop for window, end in zip(windows, ends, strict=True)}
    return [
        float(values[offsets[id(window)] + np.arange(first, stop)].sum()) for _, (window, first, stop) in wave.parts
    ]
