"""Compares weights across ranks as a system cuts them. It sends nothing, so a load on one rank stays on that rank."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.loads import Loads
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import walk
from zeroscope.capture.model.replicas import digest, has_values
from zeroscope.capture.stacks import Mark
from zeroscope.trace.events import BeforeSharding


class WeightsBeforeSharding:
    def __init__(self, context: Context, collectives: Collectives, loads: Loads) -> None:
        self._context = context
        self._collectives = collectives
        self._loaded: IdentityTable[Mark] = IdentityTable()
        self._held: dict[int, list[tuple[BeforeSharding, Mark | None, Weight]]] = {}
        """By the `id` of each module. A load after the cut may still set every rank's shard."""
        loads.before_load.append(self._note)
        context.before_sharding.append(self._hold)
        context.on_backward.append(lambda _: self._record())
        context.at_end.append(self._record)

    def _note(self, model: Any) -> None:
        mark = self._context.stacks.mark()
        for module in (model, *(child for _, child, _ in walk(model))):
            self._loaded.put(module, mark)
            self._held.pop(id(module), None)

    def _hold(self, weight: Weight, owner: Any, tensor: Any, group: Any) -> None:
        context = self._context
        if dist.get_world_size(group) > 1 and context.has_values:
            with context.inspecting():
                values = tensor.detach()
                if has_values(values):
                    fact = BeforeSharding(self._collectives.group(group), digest(values))
                    self._held.setdefault(id(owner), []).append((fact, self._loaded.get(owner), weight))

    def _record(self) -> None:
        held, self._held = self._held, {}
        for fact, mark, weight in (entry for entries in held.values() for entry in entries):
            self._context.recorder.fact(fact, self._context.stacks.resolve(mark), weight.id)
