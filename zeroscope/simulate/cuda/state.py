"""Whether this rank's program is on the emulated GPU, and the record of what was stood in for."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from zeroscope.capture.recorder import Recorder
from zeroscope.origins import FRAMEWORKS, is_users, library_of
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.cuda.source import requires_gpu
from zeroscope.simulate.cuda.statements import falls_back, running_stack
from zeroscope.trace.streams.definitions import Definition, StandIn

_TOOK_CPU_PATH = "The program found no GPU, so its code for the CPU ran. To run its CUDA code, add `--emulate-cuda`."
_TOLD_NO_AT_FIRST = (
    "The program found no GPU at {}, but used one later. To show it a GPU from the start, add `--emulate-cuda`."
)
FLASH_ATTENTION = "flash attention (as SDPA)"
_SETTINGS_FOR_GPUS = ("accelerate's GPUs", "Lightning's GPUs", "bf16", "meshes")
_KNOWN = (*FRAMEWORKS, "zeroscope", "lightning_fabric")
"""What these libraries would do with a GPU is known, and stood in for."""


class NeedsGpu(RuntimeError):
    """Nothing on the CPU can stand in for this. The message is the thing's name."""


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _is_importing(frame: Any) -> bool:
    """A library's module is being loaded, inside the user's innermost call."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


class Emulation:
    """It starts off. Patches on busy functions are made only once the program names CUDA, and change nothing until
    the program uses it."""

    def __init__(self, patches: Patches, recorder: Recorder) -> None:
        self.patches = patches
        self.active = False
        """The program has used a GPU, or cannot run without one."""
        self.declined = ""
        """Where the program, which seemed to have a path for the CPU, was first sent down it."""
        self.on_misled: Callable[[FrameType], None] = lambda _: None
        self._on_active: list[Callable[[], None]] = []
        self.on_arm: list[Callable[[], None]] = []
        self.is_gpu_program = False
        """It names a GPU itself or through a library's settings, so it must keep CUDA's rules. A program that was
        only shown a GPU, as in a dry run, need not."""
        self.card, self.capability = "CPU standing in for a GPU", (8, 0)
        self.gpu: int | None = None
        """The current GPU, once a call has set it."""
        self.library_chose_gpu = False
        """A library would have set the current GPU, or might have, had it seen one."""
        self.library_gpus: dict[int, object] = {}
        """By `id`: the CPU devices that libraries chose in place of a GPU."""
        self.recorder = recorder
        self._told: set[str] = set()

    def arm(self) -> None:
        while self.on_arm:
            self.on_arm.pop(0)()

    def has_used(self, what: str) -> bool:
        return what in self._told

    def when_active(self, action: Callable[[], None]) -> None:
        action() if self.active else self._on_active.append(action)

    def chosen_gpu(self) -> int | None:
        """The GPU that `"cuda"` means; None if a library might have chosen it."""
        is_hidden = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))  # It starts empty, so the program has set it.
        return None if is_hidden else self.gpu if self.gpu is not None or self.library_chose_gpu else 0

    def current_gpu(self) -> int:
        chosen = self.chosen_gpu()
        return chosen if chosen is not None else local_rank() if self.gpu is None else self.gpu

    def use(self, what: str, attempt: Callable[[], object] | None = None) -> None:
        """The program needs a GPU for this. `attempt` is its call, unchanged, which fails without one."""
        self.is_gpu_program |= what in _SETTINGS_FOR_GPUS
        if what in self._told:
            return
        if not self.active:
            if attempt is not None:
                self._fail_if_handled(attempt)
            if self.declined:
                self.recorder.remark(_TOLD_NO_AT_FIRST.format(self.declined))
        self.active = True
        self.arm()
        while self._on_active:
            self._on_active.pop(0)()
        self.tell(what)

    def _fail_if_handled(self, attempt: Callable[[], object]) -> None:
        """A program that tries the GPU, and takes the CPU if that fails, gets torch's own exception."""
        stack = running_stack(sys._getframe(1))
        nodes = [node for _, node in stack]
        if not falls_back(nodes):
            return
        try:
            attempt()
        except Exception as error:
            if falls_back(nodes, [kind.__name__ for kind in type(error).__mro__]):
                self._decline(stack[0][0])
                raise

    def _decline(self, asker: FrameType) -> None:
        if not self.declined:
            self.declined = f"{os.path.basename(asker.f_code.co_filename)}, line {asker.f_lineno},"
            self.tell("", _TOOK_CPU_PATH)

    def tell(self, what: str, alone: str = "") -> None:
        """Add to the report's list. `alone` is the sentence for a run in which CUDA itself was not emulated."""
        if what not in self._told:
            self._told.add(what)
            self.recorder.define(Definition(stand_in=StandIn(what, alone)))

    @property
    def wanted(self) -> bool:
        """Whether to honour a request that torch would ignore on the CPU, such as CUDA's autocast."""
        return self.active or not self.declined

    def has_gpu(self, asker: FrameType) -> bool:
        """The answer to a question such as `torch.cuda.is_available()`."""
        if asker.f_code.co_filename == "<string>" and asker.f_back is not None:
            asker = asker.f_back  # a dataclass's `__init__`, which calls a field's `default_factory`
        if not is_users(asker.f_code.co_filename):
            if library_of(asker.f_code.co_filename) not in _KNOWN and not _is_importing(asker):
                self.library_chose_gpu = True
                self.on_misled(asker)
            return False
        if self.active or requires_gpu(asker):
            self.use("the check for a GPU")
        else:
            self._decline(asker)
        return self.active

    def edit_arguments(self, owner: object, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
        """Have `edit` change the arguments, by name, that a function was given."""

        def make(original: Function) -> Function:
            signature = functools.cache(lambda: inspect.signature(original))

            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    bound = signature().bind(*args, **kwargs)
                except TypeError:
                    pass  # the call itself says what is wrong with them
                else:
                    edit(bound.arguments)
                    args, kwargs = bound.args, bound.kwargs
                return original(*args, **kwargs)

            return call

        self.patches.wrap(owner, name, make, optional=True)
