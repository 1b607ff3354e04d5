"""Compares weights across ranks as a system cuts them. It sends nothing, so a load on one rank stays on that rank."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import walk
from zeroscope.capture.model.replicas import digest, has_values
from zeroscope.capture.patches import Function
from zeroscope.capture.stacks import Mark
from zeroscope.trace.events import BeforeSharding


class Loads:
    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._context = context
        self._collectives = collectives
        self._loaded: IdentityTable[Mark] = IdentityTable()
        context.patches.wrap(torch.nn.Module, "load_state_dict", self._loading)
        context.before_sharding.append(self._record)

    def _loading(self, original: Function) -> Function:
        def load_state_dict(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            mark = self._context.stacks.mark()
            for module in (model, *(child for _, child, _ in walk(model))):
                self._loaded.put(module, mark)
            return original(model, *args, **kwargs)

        return load_state_dict

    def _record(self, weight: Weight, owner: Any, tensor: Any, group: Any) -> None:
        context = self._context
        if dist.get_world_size(group) > 1:
            with context.inspecting():
                values = tensor.detach()
                if has_values(values):
                    fact = BeforeSharding(self._collectives.group(group), digest(values))
                    context.recorder.fact(fact, context.stacks.resolve(self._loaded.get(owner)), weight.id)
