"""From an error message or a traceback, with no trace, to the kinds of finding that lead to it."""

from __future__ import annotations

import re
from typing import NamedTuple

from zeroscope.analysis.rules.registry import KINDS
from zeroscope.privacy.shortening import shorten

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
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs are available|no attribute '_cuda_|have NCCL built in|"
    r"NCCL is only supported with GPUs|torch\.cuda\.is_available\(\) is False|doesn't support bf16/gpu|"
    r"Cannot access accelerator|without ATen_cuda|not linked with support for cuda",
    re.IGNORECASE,
)
_LONGEST_QUOTE = 200


class Match(NamedTuple):
    message: str
    """As the text has it."""
    kinds: tuple[str, ...]
    """The likeliest first."""


def _plain(text: str) -> str:
    """Sizes and ranks differ between reports of one error, but a zero is what gives a placeholder away."""
    return _NUMBER.sub("N", " ".join(text.lower().split()).replace(" :", ":"))


def _quote(text: str, form: str) -> str:
    """The line that has this message, or the few that a terminal has wrapped it over."""
    lines, plain = text.splitlines(), _plain(form)
    spans = (" ".join(lines[start : start + count]) for count in (1, 2, 3, 4) for start in range(len(lines)))
    quote = " ".join(next((span for span in spans if plain in _plain(span)), text).split())
    start = quote.lower().find(re.split(r"\d", form.lower())[0]) - _LONGEST_QUOTE // 4
    return shorten(quote, _LONGEST_QUOTE, start)


def lack_of_gpu_in(text: str) -> str:
    """The message in the text that says that the machine has no GPU; empty if there is none."""
    found = _NO_GPU.search(" ".join(text.split()))
    return _quote(text, found[0]) if found else ""


def causes_of(text: str) -> list[Match]:
    """The known messages in the text, in their order there: a later error often follows from an earlier one."""
    plain, kinds = _plain(text), dict[str, list[str]]()
    for doc in KINDS.values():
        for message in doc.messages:
            kinds.setdefault(message, []).append(doc.name)
    in_backward, found = bool(_IN_BACKWARD.search(text)), []
    for message, names in kinds.items():
        forms = (message, *_MORE_FORMS.get(message, ()))
        if places := [(place, form) for form in forms if (place := plain.find(_plain(form))) >= 0]:
            place, form = min(places)
            found.append((place, _quote(text, form), names))
    quoted: dict[str, list[str]] = {}
    for _, quote, names in sorted(found):
        ordered = sorted(names, key=lambda name: (name == "released-before-backward") != in_backward)
        quoted.setdefault(quote, []).extend(ordered)
    return [Match(quote, tuple(dict.fromkeys(names))) for quote, names in quoted.items()]
