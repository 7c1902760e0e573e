"""Hands out an answer segment by segment, while the rest is still being written."""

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
from ..text.rendering import Written
from ..text.sentences import ends_a_sentence
from .answering import Answer, Answerer, as_answer, drafted_languages, stripped
from .engines import Draft
from .requests import Request

Emit = Callable[[Answer | None], None]
"""Takes a piece, or `None` as a chance to stop."""
# A sentence has ended for sure once its line has, or two more words have come: `Dr. Smith` is no end.
LINE_ENDED, TWO_MORE_WORDS = re.compile(r"[^\n]*\n"), re.compile(r"\s*\S+\s+\S+\s|[^\x00-\u024f]{8}")
STILL_OPEN = re.compile(r"^[^`]*(?:`[^`]*`[^`]*)*`[^`]*$|\[[^\]]*$|<\w[^>]*$")


class _Abandoned(Exception):
    """Ends the work on a stream that nobody reads any more."""


def stream_answer(
    answerer: Answerer, request: Request, guard: Callable[[], AbstractContextManager]
) -> Iterator[Answer]:
    """The pieces' texts add up to the whole answer. The work is done in a thread, inside `guard()`."""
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

    # Python would wait at exit for an ordinary thread's whole answer, and it aborts if a daemon is still inside torch.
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
    """The first segment goes alone, so that it comes soon, and then ever more at a time."""
    layout, warnings = (whole := answerer.job(request)).layout, request.warnings
    ends = [0, *(end for _, end in layout.segments[:-1]), len(layout.text)]
    jobs, size = [replace(whole, part=part) for part in pairwise(ends)], 1
    while batch := jobs[:size]:
        for reply in answerer.translate([request] * len(batch), batch):
            emit(as_answer(request.ways[0], reply, warnings))
            warnings = []
        jobs, size = jobs[size:], min(4 * size, answerer.engines.batch_size or LLM_ROWS)


def _stream_reply(answerer: Answerer, request: Request, emit: Emit) -> None:
    (way,), (language,), done = request.ways, drafted_languages(request), 0

    def hand_out(draft: Draft, end: int) -> None:
        nonlocal done
        start, done = max(done, stripped(draft.text)[0]), end
        reply = {language: Written(draft.text[start:end], draft.truncated, draft.warnings)}
        if language == ENGLISH:
            reply |= answerer.write([(draft, (start, end), [way])])[0]
        emit(as_answer(way, reply, request.warnings if start == stripped(draft.text)[0] else ()))

    def watch(text: str, draft: Callable[[], Draft]) -> None:
        emit(None)
        layout = answerer.layout(text, language, way.output)
        ended = [end for _, end in layout.segments if end > done and _has_ended(layout, end)]
        for _, end in layout.segments if ended else ():
            if done < end <= ended[-1]:
                hand_out(draft(), end)

    last = answerer.draft([request], [language], watch)[0] if request.text.strip() else Draft("")
    for _, end in answerer.layout(last.text, language, way.output).segments[:-1]:
        if end > done:
            hand_out(Draft(last.text, False, last.ids, last.states), end)
    if (end := stripped(last.text)[1]) > done or last.truncated or last.warnings or not done:
        hand_out(last, end)


def _has_ended(layout: Layout, end: int) -> bool:
    if line := LINE_ENDED.match(layout.text, end):  # A line with no stop may be wrapped, unless a blank one follows.
        return ends_a_sentence(layout.text[max(end - 40, 0) : end]) or layout.text.startswith("\n", line.end())
    return bool(TWO_MORE_WORDS.match(layout.text, end)) and not STILL_OPEN.search(layout.text.rpartition("\n")[2])
