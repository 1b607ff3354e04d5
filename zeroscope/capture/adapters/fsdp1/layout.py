"""How FSDP1 stores a unit and each weight in it. Only this file reads the fields of its handle and flat parameter."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from zeroscope.capture.model.parameter import Layout, Weight
from zeroscope.capture.model.registry import Node
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import ParameterId, Shard, System
from zeroscope.trace.events import Cause, Guard, State

_HOOKS = {"FORWARD": Cause.FORWARD, "BACKWARD_PRE": Cause.BACKWARD, "BACKWARD_POST": Cause.BACKWARD}


def handle_of(wrapper: Any) -> Any:
    """None for a wrapper that was left no weights."""
    return vars(wrapper).get("_handle")


def is_freed(tensor: Any) -> bool:
    with without_tracing():
        return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


class Unit:
    """One wrapper's flat parameter. It keeps nothing of the program's alive."""

    def __init__(self, wrapper: Any, node: Node) -> None:
        handle = handle_of(wrapper)
        self._wrapper, self._handle, self._flat = map(weakref.ref, (wrapper, handle, handle.flat_param))
        self.node = node
        self.weights: list[Weight] = []
        self.is_sharded: bool = handle.uses_sharded_strategy
        self.has_originals: bool = handle._use_orig_params
        self.shards: int = handle.world_size if self.is_sharded else 1
        self.offload = "cpu" if handle._offload_params else ""
        self.originals_are_whole = False
        self.flat_is_whole = False
        self.views: set[int] = set()
        """The `id` of each view of the gathered flat parameter that a module holds in place of its weight."""
        self.block = Cause.NONE
        """What the program holds the unit gathered for: `summon_full_params` or a checkpoint."""
        self.stored = False
        """That block has copied the gathered values into the shard."""
        self.in_backward = False
        self.record_loss: Callable[[], None] | None = None
        """Records the `.data =` that last gave the flat parameter other memory."""

    @property
    def flat(self) -> Any:
        return self._flat()

    @property
    def originals(self) -> list[Any]:
        return self.flat._params or []

    @property
    def hook(self) -> Cause:
        """The hook that is running the unit, if one is."""
        handle = self._handle()
        return Cause.NONE if handle is None else _HOOKS.get(handle._training_state.name, Cause.NONE)

    @property
    def is_root(self) -> bool:
        wrapper = self._wrapper()
        return wrapper is not None and bool(wrapper._is_root)

    @property
    def has_started(self) -> bool:
        """Its first use has fixed the memory of its shard."""
        return "_local_shard" in vars(self.flat)

    @property
    def is_summoned(self) -> bool:
        handle = self._handle()
        return handle is not None and handle._training_state.name == "SUMMON_FULL_PARAMS"

    def slots(self) -> list[tuple[Any, str]]:
        """The module and the attribute of each weight, in the order of `weights`."""
        return [(info.module, info.param_name) for info in self.flat._param_infos]

    def tied_slots(self) -> list[tuple[Any, str]]:
        """The further places of the weights that have several."""
        return [(info.module, info.param_name) for info in self.flat._shared_param_infos]

    def layouts(self) -> Iterator[Flattened]:
        kind = Sharded if self.is_sharded else Flattened
        for shape, cut in zip(self.flat._shapes, self.flat._shard_param_infos, strict=True):
            numbers = (cut.offset_in_shard, cut.intra_param_start_idx, cut.numel_in_shard)
            yield kind(self, tuple(map(int, shape)), *(numbers if cut.in_shard else (0, 0, 0)))

    def shard(self) -> Any:
        """This rank's part of the flat parameter, whether or not the unit is gathered."""
        return vars(self.flat).get("_local_shard", self.flat.data)


class Flattened(Layout):
    """A weight inside a flat parameter. As it stands it is that of `NO_SHARD`, where every rank has all of it."""

    system = System.REPLICATED
    quietly = without_tracing

    def __init__(self, unit: Unit, shape: tuple[int, ...], offset: int, start: int, length: int) -> None:
        """This rank keeps `length` elements of the weight from `start` on, at `offset` in its flat shard."""
        self.unit = unit
        self.whole_shape = shape
        self.length = length
        self._offset, self._start = offset, start

    def shape(self, tensor: Any) -> tuple[int, ...]:
        return self.whole_shape

    def traits(self, tensor: Any) -> dict[str, Any]:
        return {"shards": self.unit.shards, "offload": self.unit.offload, "unit": self.unit.node.id}

    def shard(self, number: ParameterId, tensor: Any) -> Shard:
        shape = (self.length,) if self.unit.is_sharded else self.whole_shape
        stop = self._start + self.length
        return Shard(number, shape, self._start, stop, device=self.unit.offload or tensor.device.type)

    def changed_by(self, weight: Weight, tensor: Any) -> list[Weight]:
        return self.unit.weights if tensor is self.unit.flat else [weight]

    def is_watched_apart(self, weight: Weight, tensor: Any) -> bool:
        return True

    def local(self, weight: Weight, part: str) -> Any:
        unit = self.unit
        if unit.flat is None:
            return None
        with without_tracing():
            if part != "weight" and unit.has_originals:
                return super().local(weight, part)
            flat = unit.shard() if part == "weight" else super().local(unit.weights[0], part)
            if flat is None or flat.shape != unit.shard().shape:  # a step count, or a gradient that is not yet reduced
                return None
            values = flat[self._offset : self._offset + self.length]
            return values if unit.is_sharded else values.view(self.whole_shape)


class Sharded(Flattened):
    system = System.FSDP1

    @property
    def open_blocks(self) -> int:  # type: ignore[override]
        return int(self.unit.is_summoned and not self.unit.flat_is_whole)

    def guard(self, weight: Weight) -> Guard:
        unit = self.unit
        if weight.state is not State.GATHERED:
            return Guard.NONE
        if unit.block is not Cause.NONE:
            return Guard.CONTEXT if unit.block is Cause.SUMMON else Guard.MANUAL
        # Under every strategy, the root unit stays gathered from its forward to its backward.
        return Guard.HOOK if unit.hook is not Cause.NONE or unit.is_root else Guard.NONE

    def needs_backward_check(self, weight: Weight) -> bool:
        return weight.state is State.GATHERED

    def is_piece(self, weight: Weight, tensor: Any) -> bool:
        """Whether a parameter holds this rank's elements only. An original one does so even in forward."""
        if tensor is self.unit.flat:
            return not self.unit.flat_is_whole
        return tensor is weight.tensor and not self.unit.originals_are_whole

    def is_watched_apart(self, weight: Weight, tensor: Any) -> bool:
        if tensor is self.unit.flat or self.is_piece(weight, tensor):
            return True
        # `offload_to_cpu=True` hands out a copy, which outlives the block.
        return weight.state is not State.GATHERED and (id(tensor) in self.unit.views or not is_freed(tensor))
