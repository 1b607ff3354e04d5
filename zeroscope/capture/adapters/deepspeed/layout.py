"""How ZeRO-3 stores one weight, and what keeps it whole at a moment."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from zeroscope.capture.model.parameter import Layout, Weight
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import ParameterId, Shard, System
from zeroscope.trace.events import Guard, State

_HOOK = Guard.HOOK


class Zero3(Layout):
    system = System.ZERO3
    quietly = without_tracing
    has_engine = True

    def __init__(self, tensor: Any, ranks: tuple[int, ...], index: int, offload: str) -> None:
        self._ranks, self._index, self._offload = ranks, index, offload
        self.shard_numel = -(-vars(tensor)["ds_numel"] // len(ranks))
        self.order: int = vars(tensor)["ds_id"]
        """Its place among the weights of one gather."""
        self.held = True
        """Somebody gathered it by hand."""
        self.fetched_in = -1
        """The engine's forward in which it was last read as a module's attribute."""
        self.updated = False
        """A gather has stored new values in the shard since the last step."""

    def shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(vars(tensor)["ds_shape"])

    def traits(self, tensor: Any) -> dict[str, Any]:
        return {"shards": len(self._ranks), "persistent": vars(tensor)["ds_persist"], "offload": self._offload}

    def shard(self, number: ParameterId, tensor: Any) -> Shard:
        numel, size = vars(tensor)["ds_numel"], self.shard_numel
        start, stop = min(size * self._index, numel), min(size * (self._index + 1), numel)
        return Shard(number, (size,), start, stop, -1, size - (stop - start), self._offload or tensor.device.type)

    def local(self, weight: Weight, part: str) -> Any:
        if part == "weight":
            return vars(weight.tensor)["ds_tensor"]
        return weight.optimizer.part(weight.tensor, part) if weight.optimizer else None

    def guard(self, weight: Weight) -> Guard:
        if self.open_blocks:
            return Guard.CONTEXT
        if weight.tensor.__dict__["ds_active_sub_modules"]:
            return _HOOK
        # Inside the engine's forward, `module.weight` would have gathered it had it not been here.
        if weight.engine is not None and self.fetched_in == weight.engine.forward:
            return _HOOK
        return Guard.MANUAL if self.held else Guard.NONE

    def holders(self, weight: Weight, modules: Iterable[Any]) -> list[Any]:
        active = vars(weight.tensor)["ds_active_sub_modules"]
        return [module for module in modules if vars(module).get("ds_id") in active]

    def needs_backward_check(self, weight: Weight) -> bool:
        return weight.state is State.GATHERED

    def ranks(self, weight: Weight) -> tuple[int, ...]:
        return self._ranks

    def gather(self, weight: Weight) -> None:
        weight.tensor.all_gather()

    def release(self, weight: Weight, updated: bool) -> None:
        tensor = weight.tensor
        if updated:
            dist.broadcast(tensor.data, self._ranks[0], vars(tensor)["ds_process_group"])
        tensor.partition(has_been_updated=updated)


def layout_of(weight: Weight) -> Zero3:
    assert isinstance(weight.layout, Zero3)
    return weight.layout
