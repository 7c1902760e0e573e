"""Keeps the speed of a loop of many small calls from depending on how deep in the caller's stack it runs.

CPython holds frames in chunks of 16 KiB, and hands a chunk back to the system once it is empty. Where a chunk ends
inside a model's layer, each call across that end maps and unmaps memory.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

FRAME_SLOTS = 2**14  # a chunk's size is a power of two, so this frame gets one with about as many slots to spare


def with_stack_room(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=FRAME_SLOTS)
    return functools.wraps(function)(call)
