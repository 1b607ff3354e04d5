"""Whether this rank's program is on the emulated GPU, and the record of what was stood in for."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from zeroscope.capture.patches import Function, Patches
from zeroscope.capture.recorder import Recorder
from zeroscope.capture.stacks import is_ours, is_users
from zeroscope.launch.emulation.source import requires_gpu
from zeroscope.trace.definitions import Definition, StandIn

_TOOK_CPU_PATH = (
    "The program asked for a GPU, was told that there is none, and took its own path for the CPU. "
    "`--emulate-cuda` answers yes."
)


class NeedsGpu(RuntimeError):
    """Nothing on the CPU can stand in for this. The message is the thing's name."""


@functools.cache
def is_program(path: str) -> bool:
    """The user's code, and the whole of an installed package that was run with `-m`."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    package = spec.name.partition(".")[0] if spec is not None else ""
    is_main = package not in ("", "torch", "deepspeed", "accelerate", "trl") and f"-packages/{package}/" in path
    return is_users(path) or (is_main and not is_ours(path))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


class Emulation:
    """It starts off. Patches on busy functions are made only once the program names CUDA, and change nothing until
    the program uses it."""

    def __init__(self, patches: Patches, recorder: Recorder) -> None:
        self.patches = patches
        self.active = False
        """The program has used a GPU, or cannot run without one."""
        self.declined = False
        """The program has a path for the CPU, and was sent down it."""
        self.on_arm: list[Callable[[], None]] = []
        self._recorder = recorder
        self._told: set[str] = set()

    def arm(self) -> None:
        while self.on_arm:
            self.on_arm.pop(0)()

    def use(self, what: str) -> None:
        """The program needs a GPU for this."""
        if what not in self._told:
            self.active = True
            self.arm()
            self.tell(what)

    def tell(self, what: str, alone: str = "") -> None:
        """Add to the report's list. `alone` is the sentence for a run in which CUDA itself was not emulated."""
        if what not in self._told:
            self._told.add(what)
            self._recorder.define(Definition(stand_in=StandIn(what, alone)))

    @property
    def wanted(self) -> bool:
        """Whether to honour a request that torch would ignore on the CPU, such as CUDA's autocast."""
        return self.active or not self.declined

    def has_gpu(self, asker: FrameType) -> bool:
        """The answer to a question such as `torch.cuda.is_available()`."""
        if not is_program(asker.f_code.co_filename):
            return False
        if self.active or requires_gpu(asker, is_program):
            self.use("the check for a GPU")
        elif not self.declined:
            self.declined = True
            self.tell("", _TOOK_CPU_PATH)
        return self.active

    def edit_arguments(self, owner: object, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
        """Have `edit` change the arguments, by name, that a function was given."""

        def make(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    bound = inspect.signature(original).bind(*args, **kwargs)
                except TypeError:
                    pass  # the call itself says what is wrong with them
                else:
                    edit(bound.arguments)
                    args, kwargs = bound.args, bound.kwargs
                return original(*args, **kwargs)

            return call

        self.patches.wrap(owner, name, make, optional=True)
