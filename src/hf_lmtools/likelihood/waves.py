"""Scores a bounded number of blocks at a time, with their estimators in step so that they share network calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from . import exact, guided, orders
from .causal import token_log_probabilities
from .denoisers import Denoiser
from .estimates import Asking, Tally
from .settings import Settings
from .subjects import BLOCK_CAUSAL, CAUSAL, Subject
from .windows import Block, Window

MAX_ENTRIES = 2**22  # of the answers that a wave holds
MAX_CACHED_TOKENS, MAX_UNCACHED_TOKENS = 2**14, 2**18  # of its windows, padded to the longest
FIXED_STATES = ("all_states", "left_to_right", "pseudo")
"""Estimators that ask the same of every block, so that one run serves all blocks of a size."""


class Part(NamedTuple):
    """A block, and the number of its text. A causal model's block is all that a window scores."""

    text: int
    block: Block


def score_parts(
    windows: Iterable[tuple[int, Window]], subject: Subject, settings: Settings, surrogate: Subject | None
) -> Iterator[tuple[Part, Tally]]:
    for wave in _waves(windows, subject, settings):
        distinct = list({id(part.block.window): part.block.window for part in wave}.values())
        if subject.kind == CAUSAL:
            values = token_log_probabilities(subject.network, subject.before, distinct)
            yield from zip(wave, (Tally.exact(float(each.sum()), 1) for each in values), strict=True)
            continue
        denoiser = subject.denoiser()
        denoiser.prepare(distinct)
        log_psis = [None] * len(wave) if surrogate is None else _causal_surrogates(surrogate, wave, distinct)
        yield from _run(denoiser, list(_estimators(wave, settings, log_psis)))


def _waves(windows: Iterable[tuple[int, Window]], subject: Subject, settings: Settings) -> Iterator[list[Part]]:
    wave, entries, count, longest = list[Part](), 0, 0, 0
    is_causal = subject.kind == CAUSAL
    most_tokens = MAX_CACHED_TOKENS if subject.kind == BLOCK_CAUSAL else MAX_UNCACHED_TOKENS
    for text, window in windows:
        for block in [Block(window, window.first, window.stop)] if is_causal else subject.layout.blocks(window):
            if not wave or wave[-1].block.window is not window:
                count, longest = count + 1, max(longest, window.stop - window.start)
            entries += block.size * (1 if is_causal else settings.most_states(block.size))
            wave.append(Part(text, block))
            if entries >= MAX_ENTRIES or (block.stop == window.stop and count * longest >= most_tokens):
                yield wave
                wave, entries, count, longest = [], 0, 0, 0
    if wave:
        yield wave


def _estimators(
    wave: list[Part], settings: Settings, log_psis: Sequence[float | None]
) -> Iterator[tuple[list[Part], Asking[list[Tally]]]]:
    steps, budget, together = settings.steps, settings.budget, defaultdict(list)
    for part, log_psi in zip(wave, log_psis, strict=True):
        size = part.block.size
        if (name := settings.estimator_for(size)) in FIXED_STATES:
            together[name, size].append(part)
            continue
        # Each block has its own random numbers, so that neither batches nor processes change them.
        random = np.random.default_rng([settings.seed, part.text, part.block.first])
        if name == "guided":
            yield [part], guided.guided(size, budget, random)
        elif name == "leave_one_out":
            yield [part], orders.leave_one_out(size, steps, budget, random)
        elif name == "paper":
            yield [part], orders.as_in_the_paper(size, steps, budget, random, log_psi)
        else:
            yield [part], exact.by_rule(size, steps, name)
    for (name, size), parts in together.items():
        if name == "all_states":
            yield parts, exact.from_all_states(size, steps)
        else:
            yield parts, exact.pseudo_log_likelihood(size) if name == "pseudo" else exact.by_rule(size, steps, name)


def _run(denoiser: Denoiser, jobs: list[tuple[list[Part], Asking[list[Tally]]]]) -> Iterator[tuple[Part, Tally]]:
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


def _causal_surrogates(surrogate: Subject, wave: list[Part], windows: list[Window]) -> list[float]:
    """The causal model's log-likelihood of each block, given the text before it."""
    texts = [surrogate.text_of(ids[start:first], ids[first:stop]) for ids, start, first, stop in windows]
    own_windows = [own for text in texts for own in surrogate.layout.windows(text)]
    values = np.concatenate(token_log_probabilities(surrogate.network, surrogate.before, own_windows))
    ends = np.cumsum([window.stop - window.first for window in windows])
    offsets = {id(window): end - window.stop for window, end in zip(windows, ends, strict=True)}
    return [float(values[offsets[id(window)] + np.arange(first, stop)].sum()) for _, (window, first, stop) in wave]
