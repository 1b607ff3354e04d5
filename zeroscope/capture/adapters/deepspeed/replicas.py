"""The weights of an engine at ZeRO stages 0 to 2: replicated, sliced by AutoTP, or one rank's own experts."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from torch.compiler import is_compiling

from zeroscope.capture.adapters.deepspeed import optimizer as kept
from zeroscope.capture.adapters.deepspeed.optimizer import Fragments
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import WHOLE, Layout, Weight
from zeroscope.capture.model.replicas import Digests
from zeroscope.capture.uses.subclass import TracingClasses, untraced
from zeroscope.capture.uses.torch_function import UseTracer
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import ParameterId, Shard, StackId, System
from zeroscope.trace.events import Cause, Fate, Guard, State, WriteFate


class _Kept(Layout):
    system = System.REPLICATED
    quietly = without_tracing
    has_engine = True

    def guard(self, weight: Weight) -> Guard:
        return Guard.MANUAL


class _Sliced(_Kept):
    system = System.AUTOTP

    def __init__(self, whole: tuple[int, ...], own: tuple[int, ...], pieces: int, index: int) -> None:
        self._whole, self._own, self._pieces, self._index = whole, own, pieces, index

    def shape(self, tensor: Any) -> tuple[int, ...]:
        return self._whole

    def traits(self, tensor: Any) -> dict[str, Any]:
        return {"shards": self._pieces}

    def shard(self, number: ParameterId, tensor: Any) -> Shard:
        dim = next(dim for dim, (own, whole) in enumerate(zip(self._own, self._whole, strict=True)) if own != whole)
        start = min(-(-self._whole[dim] // self._pieces) * self._index, self._whole[dim] - self._own[dim])
        return Shard(number, self._own, start, start + self._own[dim], dim, device=tensor.device.type)


class _Experts(_Kept):
    system = System.EXPERTS

    def __init__(self, pieces: int) -> None:
        self._pieces = pieces

    def traits(self, tensor: Any) -> dict[str, Any]:
        return {"shards": self._pieces}


_REPLICATED = _Kept()


class Replicas:
    """The weights are traced only between an engine's calls, so that its forward, backward and step pay nothing."""

    def __init__(self, context: Context, tracer: UseTracer, collectives: Collectives) -> None:
        self._context = context
        self._collectives = collectives
        self._classes = TracingClasses(tracer.members, shortcuts=False)
        self._weights: weakref.WeakKeyDictionary[Any, list[Weight]] = weakref.WeakKeyDictionary()
        self._digests: weakref.WeakKeyDictionary[Any, Digests] = weakref.WeakKeyDictionary()
        self._has_patched = False
        context.patches.when_imported("deepspeed.module_inject.layers", self._watch_gathers)

    def hold(self, engine: Any, weights: list[Weight], shapes: dict[str, tuple[int, ...]], stack: StackId) -> None:
        """`shapes` are the weights' from before the engine took them, by name."""
        context = self._context
        weights = [weight for weight in weights if weight.layout is WHOLE or isinstance(weight.layout, _Kept)]
        for weight in weights:
            if not weight.layout.capabilities.shards:
                weight.layout = _layout(engine, weight.tensor, shapes.get("".join(weight.names[:1])))
            if weight.layout.capabilities.shards and weight.state is State.GATHERED:
                context.change(weight, State.PARTITIONED, Cause.INITIALIZE, stack)
            context.models.define_weight(weight)
            weight.fragment = Fragments(engine.optimizer, weight).part if engine.optimizer is not None else None
            self._classes.trace(weight.tensor)
        self._weights[engine] = weights
        if weights and not self._has_patched:  # Only now, so that a job under ZeRO-3 does not pay for these.
            self._has_patched = True
            for name in ("forward", "backward", "step"):
                context.patches.wrap(DeepSpeedEngine, name, self._running)
        group = getattr(engine, "seq_data_parallel_group", None) or engine.data_parallel_group
        if kept.keeps_replicas_equal(engine) and dist.get_world_size(group) > 1:
            equal = [weight for weight in weights if kept.is_broadcast(weight.tensor)]
            self._digests[engine] = Digests(context, self._collectives.group(group), lambda: equal)

    def _running(self, original: Function) -> Function:
        def run(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            weights = None if is_compiling() else self._weights.get(engine)
            if weights is None:
                return original(engine, *args, **kwargs)
            with untraced([weight.tensor for weight in weights]):
                return original(engine, *args, **kwargs)

        return run

    def before_update(self, engine: Any, stack: StackId) -> None:
        """The step ends by copying the master over the weight, whatever the program had put there."""
        fact = self._context.recorder.fact
        for weight in self._weights.get(engine, ()):
            if weight.written:
                weight.written = weight.unread = False
                fact(WriteFate(Fate.KEPT, Cause.STEP), stack, weight.id)
                if kept.differs_from_master(engine.optimizer, weight.tensor):
                    fact(WriteFate(Fate.OVERWRITTEN, Cause.STEP), stack, weight.id)
        if engine in self._digests:
            self._digests[engine].record_if_due(engine.global_steps)

    def _watch_gathers(self, layers: Any) -> None:
        def make(original: Function) -> Function:
            def cross(block: Any, *args: Any) -> Any:
                result, stack = original(block, *args), self._context.stacks.take(sys._getframe(1))
                if block.enabled:
                    for tensor in block.params:
                        weight = self._context.models.weights.get(tensor)
                        if weight is not None and isinstance(weight.layout, _Sliced):
                            self._context.change(
                                weight, State.PARTITIONED if args else State.GATHERED, Cause.MANUAL, stack
                            )
                return result

            return cross

        if self._context.patches.has(layers, "GatherReplacedLayerParams", "gathers of tensor-parallel weights"):
            for name in ("__enter__", "__exit__"):
                self._context.patches.wrap(layers.GatherReplacedLayerParams, name, make)


def _layout(engine: Any, tensor: Any, before: tuple[int, ...] | None) -> Layout:
    if (pieces := kept.expert_ranks(engine, tensor)) > 1:
        return _Experts(pieces)
    pieces, index = kept.tensor_parallel_place(engine)
    whole, own = kept.unsliced_shape(tensor) or before, tuple(tensor.shape)
    if pieces > 1 and whole is not None and len(whole) == len(own) and whole != own:
        return _Sliced(whole, own, pieces, index)
    return _REPLICATED
