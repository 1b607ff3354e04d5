"""Hashes a model's weights at its first forward after a load, so that analysis can compare the ranks' loads."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.loads import Loads, local_digest, weight_in
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import own_parameters, unwrapped, walk
from zeroscope.capture.stacks import Mark
from zeroscope.trace.catalog import System
from zeroscope.trace.events import LoadedValues

_MOST_TIMES = 4
"""For one line. Some programs load in every step, and reading values waits for the GPU."""


@dataclass
class _Line:
    """The loads of one line that no forward has followed yet."""

    position: int
    allowed: bool
    modules: list[tuple[weakref.ref[Any], dict[str, System]]] = field(default_factory=list)
    """Each with the system that held each of its weights."""


def _system(weight: Weight | None) -> System:
    return System.PLAIN if weight is None else weight.layout.system


class LoadedWeights:
    def __init__(self, context: Context, loads: Loads) -> None:
        self._context = context
        self._lines: dict[Mark, _Line] = {}
        self._times: Counter[Mark] = Counter()
        self._before: IdentityTable[tuple[int, dict[str, str]]] = IdentityTable()
        """For a module: a step, and its weights' digests before that step's first load, which a later one may undo."""
        loads.before_load.append(self._before_load)
        loads.at_forward.append(self._at_forward)

    def _own(self, module: Any) -> Iterator[tuple[str, Weight | None, Any]]:
        tensors = dict(own_parameters(module))
        for name in tensors | self._context.models.node(module).flattened:
            weight = weight_in(self._context, module, name)
            if _system(weight) is not System.ZERO3:  # One rank rightly loads into a gather.
                yield name, weight, tensors.get(name)

    def _before_load(self, model: Any) -> None:
        context, mark, step = self._context, self._context.stacks.mark(), self._context.recorder.step
        if not dist.is_initialized() or dist.get_world_size() < 2 or self._times[mark] >= _MOST_TIMES:
            return
        line = self._lines.setdefault(mark, _Line(context.recorder.count, allowed.get()))
        for module in (unwrapped(model), *(child for _, child, _ in walk(unwrapped(model)))):
            if not (own := list(self._own(module))):
                continue
            line.modules.append((weakref.ref(module), {name: _system(weight) for name, weight, _ in own}))
            if (before := self._before.get(module)) is None or before[0] != step:
                digests = {name: local_digest(context, weight or tensor) for name, weight, tensor in own}
                self._before.put(module, (step, digests))

    def _at_forward(self) -> None:
        node = self._context.models.node
        for mark, line in list(self._lines.items()):
            first = next((module for reference, _ in line.modules if (module := reference()) is not None), None)
            if first is None or node(first).scanned:  # If not, the model has been neither called nor wrapped.
                del self._lines[mark]
                self._times[mark] += 1
                self._record(line, mark)

    def _record(self, line: _Line, mark: Mark) -> None:
        context = self._context
        by_model: dict[int, dict[Weight, tuple[str, bool]]] = {}
        for reference, systems in line.modules:
            if (module := reference()) is None or (before := self._before.get(module)) is None:
                continue
            for name, weight, _ in self._own(module):
                # A system that took the weight after the load has sent it, or has had it compared as it was cut.
                if weight and systems.get(name) is _system(weight) and (now := local_digest(context, weight)):
                    by_model.setdefault(weight.model, {})[weight] = (now, now != before[1].get(name))
        for weights in by_model.values():
            fact = LoadedValues(
                tuple(weight.id for weight in weights),
                tuple(now for now, _ in weights.values()),
                tuple(weight.id for weight, (_, changed) in weights.items() if changed),
                context.recorder.count - line.position,
                line.allowed,
            )
            context.recorder.fact(fact, context.stacks.resolve(mark))
