"""From an error message or a traceback, with no trace, to the kinds of finding that lead to it."""

from __future__ import annotations

import re
from typing import NamedTuple

from zeroscope.analysis.rules.registry import KINDS

_NUMBER = re.compile(r"(?<![-\w])[1-9]\d*\b|(?<=rank)\d+")
_MORE_FORMS = {
    "The size of tensor a (0) must match the size of tensor b": ("The size of tensor a (0) must match",),
    "The size of tensor a (16) must match the size of tensor b (0)": ("must match the size of tensor b (0)",),
    "size mismatch for weight: copying a param with shape torch.Size([0]) from checkpoint": (
        "copying a param with shape torch.Size([0])",
    ),
    "mat2 must be a matrix": ("size mismatch, got input", "mat1 must be a matrix"),
    "Connection closed by peer": ("Connection reset by peer", "remote process exited"),
    "Watchdog caught collective operation timeout": ("Timed out waiting", "collective timeout"),
    "exitcode: -9": ("return code = -9", "Signal 9 (SIGKILL)"),
    "Segmentation fault": ("SIGSEGV", "exitcode: -11"),
    "CUDA out of memory": ("OutOfMemoryError",),
    "Dimension out of range (expected to be in range of [-1, 0], but got 1)": ("to be in range of [-1, 0]",),
    "ZeroDivisionError: division by zero": ("ZeroDivisionError",),
}
"""Other ways in which a listed message is worded."""
_IN_BACKWARD = re.compile(r"in (backward|_engine_run_backward)\b")


class Match(NamedTuple):
    message: str
    kinds: tuple[str, ...]
    """The likeliest first."""


def _plain(text: str) -> str:
    """Sizes and ranks differ between reports of one error, but a zero is what gives a placeholder away."""
    return _NUMBER.sub("N", " ".join(text.lower().split()).replace(" :", ":"))


def causes_of(text: str) -> list[Match]:
    """The known messages in the text, in their order there: a later error often follows from an earlier one."""
    plain, kinds = _plain(text), dict[str, list[str]]()
    for doc in KINDS.values():
        for message in doc.messages:
            kinds.setdefault(message, []).append(doc.name)
    in_backward, found = bool(_IN_BACKWARD.search(text)), []
    for message, names in kinds.items():
        places = [plain.find(_plain(form)) for form in (message, *_MORE_FORMS.get(message, ()))]
        if max(places) >= 0:
            ordered = sorted(names, key=lambda name: (name == "released-before-backward") != in_backward)
            found.append((min(place for place in places if place >= 0), Match(message, tuple(ordered))))
    return [match for _, match in sorted(found)]
