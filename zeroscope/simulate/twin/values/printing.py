"""Logs what the user's code prints, and the numbers that it takes out of tensors.

The numbers tell a printed value that was computed from tensors, such as a loss, from one that was not, such as the
size of a file.
"""

from __future__ import annotations

import builtins
import logging
from pathlib import Path
from time import monotonic_ns
from typing import Any, Final

import msgspec
import numpy as np
import torch

from zeroscope.capture.context import Context
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.privacy.shortening import shorten
from zeroscope.simulate.twin.values.calling import BuiltinStandIn, calling_user
from zeroscope.simulate.twin.values.probe import Probe
from zeroscope.trace.twin_notes import Extracted, Printed

declare_role(__name__, CallerRole.DISPATCH)

_PRINTERS: Final = (
    "logging",
    "accelerate.accelerator",
    "accelerate.state",
    "accelerate.logging",
    "lightning_utilities",
)
"""They print on the program's behalf."""
_TORCH_HELPERS: Final = ("torch._tensor", "torch.overrides", "torch.utils._device", "torch.distributed.tensor._api")
"""They lie between a tensor's method and its caller, as `__format__` does for `item`."""
_CONVERSIONS: Final = ("item", "tolist", "numpy", "__float__")
_LONGEST_TEXT: Final = 20_000
_MOST_EXTRACTIONS: Final = 100_000


class Printing:
    def __init__(self, context: Context, probe: Probe, printed: Path, extracted: Path) -> None:
        self._context, self._probe = context, probe
        self._printed, self._extracted = printed.open("wb", buffering=0), extracted.open("wb", buffering=0)
        self._extractions_left = _MOST_EXTRACTIONS
        self._is_converting = False
        patches = context.patches
        patches.set(builtins, "print", BuiltinStandIn(patches.wrapper(print, self._printing)))
        patches.wrap(logging.Logger, "handle", self._logging)
        for name in _CONVERSIONS:
            patches.wrap(torch.Tensor, name, self._converting)

    def _note(self, text: str) -> None:
        printed = Printed(shorten(text, _LONGEST_TEXT).encode(errors="replace").decode(), self._probe.where())
        self._printed.write(msgspec.json.encode(printed) + b"\n")

    def _printing(self, original: Function) -> Function:
        def print_(*args: Any, **kwargs: Any) -> Any:
            if not self._probe.is_active() or not calling_user(_PRINTERS):
                return original(*args, **kwargs)
            words = self._context.boundary.forwarding(lambda: list(map(str, args)))()
            result = original(*words, **kwargs)
            self._note(" ".join(words))
            return result

        return print_

    def _logging(self, original: Function) -> Function:
        def handle(logger: Any, record: logging.LogRecord) -> Any:
            result = original(logger, record)
            if self._probe.is_active() and calling_user(_PRINTERS):
                with self._context.inspecting():
                    text = str(record.__dict__.get("message", record.msg))
                self._note(text)
            return result

        return handle

    def _converting(self, original: Function) -> Function:
        def convert(*args: Any, **kwargs: Any) -> Any:
            if not self._probe.is_active() or self._is_converting or not self._extractions_left:
                return original(*args, **kwargs)
            self._is_converting = True  # A tensor's `__torch_function__` calls the method a second time.
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_converting = False
            if (caller := calling_user(_TORCH_HELPERS)) and (numbers := np.asarray(result)).dtype.kind == "f":
                self._extractions_left -= 1
                key = self._probe.nth(f"{caller.f_code.co_filename}|{caller.f_lineno}")
                with np.errstate(all="ignore"):
                    total = repr(float(np.abs(numbers).sum(dtype=np.float64)))
                self._extracted.write(msgspec.json.encode(Extracted(key, total, monotonic_ns())) + b"\n")
            return result

        return convert
