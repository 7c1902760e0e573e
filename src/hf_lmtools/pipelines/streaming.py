"""Streams an answer segment by segment, while the rest is still being generated."""

import atexit
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise

import torch

from ..runtime.batching import LLM_ROWS
from ..text.languages import ENGLISH
from ..text.layout import Layout
from ..text.rendering import TextOutput
from ..text.sentences import ends_a_sentence
from .answering import Answer, Answerer, as_answer, llm_languages, stripped_range
from .engines import Draft
from .requests import Request

Emit = Callable[[Answer | None], None]
"""Sends a piece to the reader, and raises if the stream was closed. `None` only checks for that."""
# A full stop may belong to `Dr. Smith`, so a sentence counts as ended only when its line ends or two words follow.
LINE_ENDED, TWO_MORE_WORDS = re.compile(r"[^\n]*\n"), re.compile(r"\s*\S+\s+\S+\s|[^\x00-\u024f]{8}")
STILL_OPEN = re.compile(r"^[^`]*(?:`[^`]*`[^`]*)*`[^`]*$|\[[^\]]*$|<\w[^>]*$")


class _Abandoned(Exception):
    """Stops the worker thread of a stream that its reader has closed."""


def stream_answer(
    answerer: Answerer, request: Request, guard: Callable[[], AbstractContextManager]
) -> Iterator[Answer]:
    """Yields pieces whose texts concatenate to the whole answer. A thread generates them inside `guard()`."""
    pieces: queue.SimpleQueue[Answer | BaseException | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def emit(piece: Answer | None) -> None:
        if abandoned.is_set():
            raise _Abandoned
        if piece is not None:
            pieces.put(piece)

    def work() -> None:
        try:
            with guard(), torch.inference_mode():
                (_stream_translation if answerer.translates else _stream_reply)(answerer, request, emit)
        except BaseException as error:
            pieces.put(error)
        pieces.put(None)

    def stop() -> None:
        abandoned.set()
        worker.join()

    # At exit, Python waits for a non-daemon thread's whole answer, but aborts if a daemon thread is inside torch.
    # So the worker is a daemon that an exit handler stops.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    atexit.register(stop)
    try:
        while (piece := pieces.get()) is not None:
            if isinstance(piece, BaseException):
                raise piece
            yield piece
    finally:
        stop()
        atexit.unregister(stop)


def _stream_translation(answerer: Answerer, request: Request, emit: Emit) -> None:
    """Translates the first segment alone, for low latency, and the rest in growing batches."""
    layout, warnings = (whole := answerer.job(request)).layout, request.warnings
    ends = [0, *(end for _, end in layout.segments[:-1]), len(layout.text)]
    jobs, size = [replace(whole, part=part) for part in pairwise(ends)], 1
    while batch := jobs[:size]:
        for reply in answerer.translate([request] * len(batch), batch):
            emit(as_answer(request.plans[0], reply, warnings))
            warnings = []
        jobs, size = jobs[size:], min(4 * size, answerer.engines.batch_size or LLM_ROWS)


def _stream_reply(answerer: Answerer, request: Request, emit: Emit) -> None:
    """Generates an answer, and sends each segment through the output side as soon as it is complete."""
    (plan,), (language,), done = request.plans, llm_languages(request), 0

    def emit_until(draft: Draft, end: int) -> None:
        nonlocal done
        start, done = max(done, stripped_range(draft.text)[0]), end
        reply = {language: TextOutput(draft.text[start:end], draft.truncated, draft.warnings)}
        if language == ENGLISH:
            reply |= answerer.write([(draft, (start, end), [plan])])[0]
        emit(as_answer(plan, reply, request.warnings if start == stripped_range(draft.text)[0] else ()))

    def on_step(text: str, draft: Callable[[], Draft]) -> None:
        emit(None)
        layout = answerer.layout(text, language, plan.output)
        ended = [end for _, end in layout.segments if end > done and _has_ended(layout, end)]
        for _, end in layout.segments if ended else ():
            if done < end <= ended[-1]:
                emit_until(draft(), end)

    last = answerer.draft([request], [language], on_step)[0] if request.text.strip() else Draft("")
    for _, end in answerer.layout(last.text, language, plan.output).segments[:-1]:
        if end > done:
            emit_until(Draft(last.text, False, last.ids, last.states), end)
    if (end := stripped_range(last.text)[1]) > done or last.truncated or last.warnings or not done:
        emit_until(last, end)


def _has_ended(layout: Layout, end: int) -> bool:
    """Returns whether more text could no longer extend the segment that ends at `end`."""
    if line := LINE_ENDED.match(layout.text, end):  # An unpunctuated line may continue, unless a blank one follows.
        return ends_a_sentence(layout.text[max(end - 40, 0) : end]) or layout.text.startswith("\n", line.end())
    return bool(TWO_MORE_WORDS.match(layout.text, end)) and not STILL_OPEN.search(layout.text.rpartition("\n")[2])
