"""DTensor weights: their layouts, tensor-parallel plans, and plain tensors that meet them."""

from __future__ import annotations

import sys
import weakref
from fnmatch import fnmatch
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dispatch import OpDispatcher
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._pytree import tree_leaves

from zeroscope.capture.models import children, slots
from zeroscope.capture.patches import Function
from zeroscope.capture.probe import Probe
from zeroscope.capture.uses.aliases import storage_of
from zeroscope.capture.uses.witness import Touch, Witness
from zeroscope.capture.weight import Layout, Weight
from zeroscope.trace.catalog import NO_STACK, ParameterId, Shard, System
from zeroscope.trace.events import Access, Cause, Engine, Guard, Plan, Route, State


class Distributed(Layout):
    system = System.DTENSOR

    def traits(self, tensor: Any) -> dict[str, Any]:
        if not isinstance(tensor, DTensor):
            return {}
        mesh, shards, parts = tensor.device_mesh, 1, []
        for index, placement in enumerate(tensor.placements):
            dim = getattr(placement, "dim", None)
            shards *= 1 if dim is None else mesh.size(index)
            kind = type(placement).__name__.strip("_") + ("" if dim is None else f"({dim})")
            parts.append(f"{mesh.mesh_dim_names[index]}: {kind}" if mesh.mesh_dim_names else kind)
        return {"shards": shards, "placement": ", ".join(parts)}

    def shard(self, number: ParameterId, tensor: Any) -> Shard:
        if not isinstance(tensor, DTensor) or not tensor.dim():
            return super().shard(number, tensor)
        local, dims = tensor._local_tensor, [getattr(placement, "dim", None) for placement in tensor.placements]
        dim = next((dim for dim in dims if dim is not None), 0)
        _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        start = int(offset[dim]) if offset else 0
        length = local.shape[dim] if local.dim() > dim else 0
        return Shard(number, tuple(local.shape), start, start + length, dim, device=local.device.type)

    def local(self, weight: Weight, part: str) -> Any:
        found = weight.tensor if part == "weight" else super().local(weight, part)
        return found._local_tensor.detach() if isinstance(found, DTensor) else found


DISTRIBUTED = Distributed()


class DTensors:
    def __init__(self, probe: Probe, witness: Witness) -> None:
        self._probe = probe
        self._witness = witness
        probe.models.on_new_weight.append(self._adopt)
        probe.patches.wrap(OpDispatcher, "_try_replicate_spec_for_scalar_tensor", self._mixing, optional=True)
        probe.patches.when_imported("torch.distributed.tensor.parallel", self._watch_plans)

    def _adopt(self, weight: Weight) -> None:
        if isinstance(weight.tensor, DTensor):
            weight.layout = DISTRIBUTED
            if weight.describe().shards > 1:
                self._probe.change(weight, State.PARTITIONED, Cause.PARALLELIZE, self._probe.stacks.take())

    def _watch_plans(self, _: object) -> None:
        self._probe.patches.wrap_everywhere(
            "torch.distributed.tensor.parallel.api", "parallelize_module", self._planning
        )

    def _planning(self, original: Function) -> Function:
        probe, models = self._probe, self._probe.models
        told: weakref.WeakSet[Any] = weakref.WeakSet()

        def parallelize(module: Any, device_mesh: Any = None, parallelize_plan: Any = None, **kwargs: Any) -> Any:
            if probe.local.cause is Cause.PARALLELIZE:  # it calls itself for each entry
                return original(module, device_mesh, parallelize_plan, **kwargs)
            stack = probe.stacks.take(sys._getframe(1))
            before = {name: models.weights.get(tensor) for name, *_, tensor in slots(module)}
            with probe.because(Cause.PARALLELIZE):
                result = original(module, device_mesh, parallelize_plan, **kwargs)
            for name, *_, tensor in slots(module):
                known = before.get(name)
                if known is not None and isinstance(tensor, DTensor) and models.weights.get(tensor) is None:
                    known.bind(tensor)
                    self._adopt(known)
            number, top = models.number(module), models.top(module)
            if top not in told:
                told.add(top)
                probe.journal.fact(Engine("tensor parallel", models.node(top).id), stack)
            entries = list(parallelize_plan) if isinstance(parallelize_plan, dict) else [""]
            matched = tuple(entry for entry in entries if not entry or _matches(module, entry.split(".")))
            probe.journal.fact(Plan(number, matched, tuple(entry for entry in entries if entry not in matched)), stack)
            return result

        return parallelize

    def _mixing(self, original: Function) -> Function:
        """DTensor's dispatcher comes here with each plain operand, and raises unless it is a scalar."""

        def replicate(dispatcher: Any, operator: Any, plain: Any, *args: Any) -> Any:
            if plain.numel() != 1 and not dispatcher._allow_implicit_replication and not self._probe.local.looking:
                frame = sys._getframe(1)
                operands = tree_leaves([frame.f_locals.get("args", ()), frame.f_locals.get("kwargs", {})])
                with self._probe.looking():
                    weights = self._behind([one for one in operands if isinstance(one, DTensor)], plain)
                for weight, tensor in weights.items():
                    touch = Touch(tensor, weight, None, Route.DIRECT, weight.state, Guard.NONE)
                    name, stack = str(operator).removeprefix("aten.").partition(".")[0], self._probe.stacks.take(frame)
                    self._witness.tell(touch, Access.MIX, name, stack, NO_STACK, operands=(tuple(plain.shape),))
            return original(dispatcher, operator, plain, *args)

        return replicate

    def _behind(self, operands: list[Any], plain: Any) -> dict[Weight, Any]:
        """The weights that some DTensors are, or are views or close results of; else the plain weight."""
        weights = self._probe.models.all_weights()
        sharded = [weight for weight in weights if isinstance(weight.tensor, DTensor)]
        by_memory = {storage_of(weight.tensor._local_tensor): weight for weight in sharded}
        found = {}
        for operand in operands:
            weight = by_memory.get(storage_of(operand._local_tensor)) or self._nearest_leaf(operand)
            if weight is not None:
                found[weight] = operand
        whole = [
            weight for weight in weights if weight not in sharded and storage_of(weight.tensor) == storage_of(plain)
        ]
        return {whole[0]: plain} if whole else found

    def _nearest_leaf(self, tensor: Any) -> Weight | None:
        nodes = [tensor.grad_fn]
        for _ in range(6):
            nodes = [earlier for node in nodes if node is not None for earlier, _ in node.next_functions][:64]
            for node in nodes:
                if torch.is_tensor(leaf := getattr(node, "variable", None)) and isinstance(leaf, DTensor):
                    return self._probe.models.weights.get(leaf)
        return None


def _matches(module: Any, path: list[str]) -> bool:
    return not path or any(fnmatch(name, path[0]) and _matches(child, path[1:]) for name, child in children(module))
