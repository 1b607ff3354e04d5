"""The facts behind two errors of DDP's: a gradient that is ready twice, and an attribute that the wrapper hides."""

from __future__ import annotations

import inspect
import re
import traceback
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.checkpoint import CheckpointFunction

from zeroscope.capture.boundary import GuardedPatches
from zeroscope.capture.context import Context
from zeroscope.capture.stacks import Mark
from zeroscope.origins import is_ours
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import NO_STACK
from zeroscope.trace.events import HiddenAttribute, ReadyTwice

if TYPE_CHECKING:
    from zeroscope.capture.adapters.ddp import Replicas

_READY_TWICE = "Expected to mark a variable ready only once"
_INDEX = re.compile(r"Parameter at index (\d+)")
_WATCHED_STEPS = 3
_MOST_CHECKPOINTS = 4096


class DdpErrors:
    def __init__(self, context: Context, wrapped: Callable[[], list[Replicas]]) -> None:
        self._context = context
        self._wrapped = wrapped
        self._checkpoints: deque[tuple[Any, Mark]] = deque(maxlen=_MOST_CHECKPOINTS)
        """This step's reentrant checkpoints: the module that each runs, if it is known, and its call."""
        self._patches = GuardedPatches(context.boundary)
        """In place only for a wrapper's first steps."""
        self._until = -1
        context.patches.later(self._patches.undo)
        context.after_step.append(self._after_step)
        context.at_failure.append(self._explain)

    def watch_checkpoints(self) -> None:
        if self._until < 0:
            self._patches.wrap(CheckpointFunction, "forward", self._checkpointing)
        self._until = self._context.recorder.step + _WATCHED_STEPS

    def _after_step(self) -> None:
        if self._until >= 0:
            self._checkpoints.clear()
            if self._context.recorder.step >= self._until:
                self._until = -1
                self._patches.undo()

    def _checkpointing(self, original: Function) -> Function:
        def forward(ctx: Any, function: Any, *args: Any) -> Any:
            if not torch.compiler.is_compiling():
                inner = getattr(function, "func", function)
                node = self._context.models.nodes.get(getattr(inner, "__self__", inner))
                self._checkpoints.append((node, self._context.stacks.mark()))
            return original(ctx, function, *args)

        return forward

    def _explain(self, exception: BaseException) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
        frames = [frame for frame in frames if not is_ours(frame.f_code.co_filename)]
        stack = self._context.stacks.of_traceback(exception.__traceback__)
        if type(exception) is RuntimeError and _READY_TWICE in str(exception):
            fact: Any = self._ready_twice(str(exception), frames)
        elif type(exception) is AttributeError and frames and frames[-1].f_code.co_qualname == "Module.__getattr__":
            fact = self._hidden(frames[-1].f_locals["self"], frames[-1].f_locals["name"])
        else:
            return
        if fact is not None:
            self._context.recorder.fact(fact, stack)

    def _hidden(self, wrapper: Any, name: str) -> HiddenAttribute | None:
        if not isinstance(wrapper, (DistributedDataParallel, DataParallel)):
            return None
        model = inner = vars(wrapper)["_modules"].get("module")
        with self._context.inspecting():
            # A model that hands attributes on, as PEFT's and a compiled one do, is asked. No property is run.
            hands_on = type(inner).__getattr__ is not torch.nn.Module.__getattr__
            tables = [vars(inner).get(table, ()) for table in ("_modules", "_parameters", "_buffers")]
            is_there = inspect.getattr_static(inner, name, self) is not self or any(name in table for table in tables)
            if not (is_there or (hands_on and hasattr(inner, name))):
                return None
        models = self._context.models
        return HiddenAttribute(models.number(models.top(model)), name, type(wrapper).__name__)

    def _ready_twice(self, message: str, frames: list[Any]) -> ReadyTwice | None:
        """The reducer names the weight by its place in a list, and does not say whose reducer it is."""
        context, found = self._context, _INDEX.search(message)
        index = int(found[1]) if found else -1
        suspects = [replicas for replicas in self._wrapped() if index < len(replicas.reduced) and replicas.model()]
        if not suspects:
            return None
        replicas = max(suspects, key=lambda replicas: replicas.forwarded)
        rivals = [other for other in suspects if other.forwarded[0] == replicas.forwarded[0]]
        weight = replicas.reduced[index] if found and len(rivals) == 1 else None
        owners, modules = set(weight.owners if weight else ()), context.recorder.catalog.modules
        for owner in list(owners):
            while (owner := modules[owner].parent) >= 0:
                owners.add(owner)
        holding = [mark for node, mark in self._checkpoints if node is not None and node.id in owners]
        possible = [mark for node, mark in self._checkpoints if node is None or weight is None]
        is_nested = sum(frame.f_code.co_name == "_engine_run_backward" for frame in frames) > 1
        marks = holding or possible
        return ReadyTwice(
            context.models.number(replicas.model()),
            (weight.id,) if weight else (),
            reentrant=is_nested or bool(marks),
            checkpoint_stack=context.stacks.resolve(marks[0]) if marks else NO_STACK,
            checkpoints=len(holding),
            earlier_backward=context.backward_passes > replicas.forwarded[0],
        )
