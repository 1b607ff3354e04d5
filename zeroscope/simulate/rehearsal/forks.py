"""Runs a function in a forked copy of the rank, so that the program sees nothing of what it does."""

from __future__ import annotations

import os
import pickle
import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from zeroscope.capture.context import Context

T = TypeVar("T")


class ForkFailed(RuntimeError):
    """The message is the end of the traceback in the copy."""


def in_fork(context: Context, function: Callable[[], T]) -> T:
    """The function must stay on the CPU, and issue no collective."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python 3.12 warns of any fork beside threads.
        child = os.fork()
    if not child:
        try:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            torch.set_num_threads(1)  # The threads of OpenMP's pool are not copied.
            with open(writing, "wb") as pipe, context.inspecting():
                try:
                    pickle.dump(function(), pipe)
                except Exception as error:
                    pickle.dump(ForkFailed("".join(traceback.format_exception_only(error)).strip()), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    if not answer:
        raise ForkFailed("the death of its process")
    result: T = pickle.loads(answer)
    if isinstance(result, ForkFailed):
        raise result
    return result
