"""Records the stages of a job's life: building, training, evaluating, saving, and the code after training."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.trace.events import JobStage, Phase, StageChange

declare_role(__name__, CallerRole.DISPATCH)


class _Saver(NamedTuple):
    module: str
    owner: str
    """The class that has the function, if it is a method."""
    function: str
    position: int
    """That of the argument which names the file or the folder."""
    keyword: str


_SAVERS = (
    _Saver("torch", "", "save", 1, "f"),
    _Saver("safetensors.torch", "", "save_file", 1, "filename"),
    _Saver("torch.distributed.checkpoint.filesystem", "FileSystemWriter", "__init__", 1, "path"),
    _Saver("torch.distributed.checkpoint.state_dict_saver", "", "async_save", 1, "checkpoint_id"),
    _Saver("deepspeed.runtime.engine", "DeepSpeedEngine", "save_checkpoint", 1, "save_dir"),
    _Saver("accelerate.accelerator", "Accelerator", "save_state", 1, "output_dir"),
    _Saver("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", 1, "save_directory"),
    _Saver("lightning.fabric.fabric", "Fabric", "save", 1, "path"),
    _Saver("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint", 1, "filepath"),
    _Saver("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint", 1, "filepath"),
)


class _Depth(threading.local):
    calls = 0
    evaluations = 0
    saves = 0


class Stages:
    """A stage lasts until the next begins, so a callback after a save belongs to that save."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._depth = context, _Depth()
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._path = ""
        """Of the last save, which another thread may finish."""
        self.stage = JobStage.BUILD
        self.on_training_call: list[Callable[[Any, Any], None]] = []
        """Called with a model and its arguments, before an outermost call that can train."""
        self.after_call: list[Callable[[], None]] = []
        """Called after any outermost call of a module."""
        self.on_save: list[Callable[[str], None]] = []
        """Called with the file or folder, before an outermost save."""
        self.other_calls = 0
        """Counts the outermost calls of a model that cannot train."""
        context.recorder.fact(StageChange(self.stage))
        patches.wrap(torch.nn.Module, "__call__", self._calling)
        for saver in _SAVERS:
            patches.when_imported(saver.module, partial(self._watch_saver, patches, saver))

    def enter(self, stage: JobStage) -> None:
        if stage is not self.stage:
            self.stage = stage
            self._context.recorder.fact(StageChange(stage), self._context.stacks.take(sys._getframe(1)))

    def _calling(self, original: Function) -> Function:
        context, depth = self._context, self._depth

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or depth.calls or depth.evaluations:
                return original(module, *args, **kwargs)
            if context.phase is Phase.BACKWARD or context.local.inspecting:
                return original(module, *args, **kwargs)
            evaluates = context.boundary.guard(self._before_call)(module, (args, kwargs))
            depth.calls += 1
            try:
                with self.evaluating() if evaluates else nullcontext():
                    return original(module, *args, **kwargs)
            finally:
                depth.calls -= 1
                for callback in self.after_call:
                    context.boundary.guard(callback)()

        return call

    def _before_call(self, module: Any, arguments: Any) -> bool:
        """Returns whether the call is a part of an evaluation."""
        with self._context.inspecting():
            can_train = torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())
        if can_train:
            if module not in self._trained:
                self._trained.update(module.modules())
            self.enter(JobStage.TRAIN)
            for callback in self.on_training_call:
                callback(module, arguments)
            return False
        self.other_calls += 1
        # A reference model never trains, and a trainer that samples from its policy leaves it in training mode.
        return any(part in self._trained and not part.training for part in (module, *module.children()))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """An evaluation after training does not end the code after training."""
        was_over = self.stage is JobStage.EXPORT
        self.enter(JobStage.EVALUATE)
        self._depth.evaluations += 1
        try:
            yield
        finally:
            self._depth.evaluations -= 1
        if was_over:
            self.enter(JobStage.EXPORT)

    @contextmanager
    def saving(self, path: str) -> Iterator[None]:
        is_begun = self._depth.saves or (
            path == self._path and threading.current_thread() is not threading.main_thread()
        )
        if not is_begun and self._context.recorder.step and self.stage is not JobStage.EXPORT:
            self._path = path
            self.enter(JobStage.SAVE)
            for callback in self.on_save:
                self._context.boundary.guard(callback)(path)
        self._depth.saves += 1
        try:
            yield
        finally:
            self._depth.saves -= 1

    def _watch_saver(self, patches: Patches, saver: _Saver, library: ModuleType) -> None:
        def make(original: Function) -> Function:
            def save(*args: Any, **kwargs: Any) -> Any:
                target = args[saver.position] if len(args) > saver.position else kwargs.get(saver.keyword) or ""
                path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
                if not isinstance(path, str | os.PathLike):  # Pickling a tensor saves it into memory.
                    return original(*args, **kwargs)
                with self.saving(os.fspath(path)):
                    return original(*args, **kwargs)

            return save

        if saver.owner:
            patches.wrap(getattr(library, saver.owner), saver.function, make, optional=True)
        else:
            patches.wrap_everywhere(saver.module, saver.function, make)
