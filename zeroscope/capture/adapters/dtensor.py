"""DTensor weights: their layouts, tensor-parallel plans, and plain tensors that meet them."""

from __future__ import annotations

import inspect
import sys
import weakref
from fnmatch import fnmatch
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._pytree import tree_leaves

from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Layout, Weight
from zeroscope.capture.model.registry import children, slots
from zeroscope.capture.model.replicas import Digests
from zeroscope.capture.training.partial_values import watch_partial_values
from zeroscope.capture.uses.aliases import storage_of
from zeroscope.capture.uses.failures import bypassing_method
from zeroscope.capture.uses.saved_files import saved_by_pointer
from zeroscope.capture.uses.use_recorder import Operand, UseRecorder
from zeroscope.patching.patches import Function
from zeroscope.syntax.operands import operands_of
from zeroscope.trace.catalog import NO_STACK, ParameterId, Placement, Shard, StackId, System
from zeroscope.trace.events import BY_POINTER, Access, Cause, Engine, EngineName, Guard, Mixed, Plan, Route, State


class Distributed(Layout):
    system = System.DTENSOR

    def traits(self, tensor: Any) -> dict[str, Any]:
        if not isinstance(tensor, DTensor):
            return {}
        mesh, shards, parts = tensor.device_mesh, 1, []
        for index, placement in enumerate(tensor.placements):
            dim = getattr(placement, "dim", None)
            shards *= 1 if dim is None else mesh.size(index)
            name = mesh.mesh_dim_names[index] if mesh.mesh_dim_names else ""
            parts.append(str(Placement(name, type(placement).__name__.strip("_"), dim)))
        return {"shards": shards, "placement": ", ".join(parts)}

    def shard(self, number: ParameterId, tensor: Any) -> Shard:
        if not isinstance(tensor, DTensor) or not tensor.dim():
            return super().shard(number, tensor)
        local, dims = tensor._local_tensor, [getattr(placement, "dim", None) for placement in tensor.placements]
        dim = next((dim for dim in dims if dim is not None), 0)
        _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        start = int(offset[dim]) if offset else 0
        length = local.shape[dim] if local.dim() > dim else 0
        offsets = tuple(map(int, offset)) if len(set(dims) - {None}) > 1 else ()
        return Shard(number, tuple(local.shape), start, start + length, dim, device=local.device.type, offsets=offsets)

    def local(self, weight: Weight, part: str) -> Any:
        found = weight.tensor if part == "weight" else super().local(weight, part)
        return found._local_tensor.detach() if isinstance(found, DTensor) else found


DISTRIBUTED = Distributed()
_LOAD = inspect.unwrap(torch.nn.Module.load_state_dict).__code__


class DTensors:
    def __init__(self, context: Context, use_recorder: UseRecorder, collectives: Collectives) -> None:
        self._collectives = collectives
        self._cut: set[Weight] = set()
        self._context = context
        self._use_recorder = use_recorder
        context.models.on_new_weight.append(self._adopt)
        context.patches.wrap(DTensor, "__reduce_ex__", self._saving)
        watch_partial_values(context)
        context.patches.when_imported("torch.distributed.tensor.parallel", self._watch_plans)

    def _adopt(self, weight: Weight) -> None:
        if isinstance(weight.tensor, DTensor):
            weight.layout = DISTRIBUTED
            if weight.describe().shards > 1:
                self._cut.add(weight)
                self._context.change(weight, State.PARTITIONED, Cause.PARALLELIZE, self._context.stacks.take())

    def _watch_plans(self, _: object) -> None:
        self._context.patches.wrap_everywhere(
            "torch.distributed.tensor.parallel.api", "parallelize_module", self._planning
        )

    def _planning(self, original: Function) -> Function:
        context, models = self._context, self._context.models
        recorded: weakref.WeakSet[Any] = weakref.WeakSet()

        def parallelize(module: Any, device_mesh: Any = None, parallelize_plan: Any = None, **kwargs: Any) -> Any:
            if context.local.cause is Cause.PARALLELIZE:  # it calls itself for each entry
                return original(module, device_mesh, parallelize_plan, **kwargs)
            stack = context.stacks.take(sys._getframe(1))
            before = {name: models.weights.get(tensor) for name, *_, tensor in slots(module)}
            with context.because(Cause.PARALLELIZE):
                result = original(module, device_mesh, parallelize_plan, **kwargs)
            for name, *_, tensor in slots(module):
                known = before.get(name)
                if known is not None and isinstance(tensor, DTensor) and models.weights.get(tensor) is None:
                    known.bind(tensor)
                    self._adopt(known)
            number, top = models.number(module), models.top(module)
            if top not in recorded:
                recorded.add(top)
                context.recorder.fact(Engine(EngineName.TENSOR_PARALLEL, models.node(top).id), stack)
                if device_mesh is not None and device_mesh.ndim == 1:
                    self._compare_whole_weights(top, device_mesh)
            entries = list(parallelize_plan) if isinstance(parallelize_plan, dict) else [""]
            matched = tuple(entry for entry in entries if not entry or _matches(module, entry.split(".")))
            context.recorder.fact(
                Plan(number, matched, tuple(entry for entry in entries if entry not in matched)), stack
            )
            return result

        return parallelize

    def _compare_whole_weights(self, top: Any, mesh: Any) -> None:
        """Each rank of a tensor-parallel group computes with its own copy of what the plans leave whole."""
        model, group = weakref.ref(top), self._collectives.group(mesh.get_group())

        def weights() -> list[Weight]:
            held = slots(model()) if model() else ()
            found = [self._context.models.weights.get(tensor) for *_, tensor in held]
            return [weight for weight in dict.fromkeys(found) if weight is not None and weight not in self._cut]

        Digests(self._context, group, weights).after_each_step().also_at_the_start().also_without_steps()

    def _saving(self, original: Function) -> Function:
        def reduce(tensor: Any, protocol: int) -> Any:
            if not self._context.local.inspecting:
                self._context.light.catch_up()
                with self._context.inspecting():
                    weight = self._by_memory().get(storage_of(tensor._local_tensor))
                if weight is not None and weight.state is not State.GATHERED:
                    self._record(weight, tensor._local_tensor, Access.SAVE, self._context.stacks.take(sys._getframe(1)))
            return original(tensor, protocol)

        return reduce

    def explain(self, exception: BaseException) -> None:
        """Name the weight in an operator that met both kinds of tensor.

        DTensor refuses such an operator in C++, always, and before any hook of ours could see its operands.
        """
        if exception.__traceback__ is None:
            return
        entries = [exception.__traceback__]
        while entries[-1].tb_next is not None:
            entries.append(entries[-1].tb_next)
        if saved := saved_by_pointer(entries, DTensor):
            self._record_saved(saved, self._context.stacks.of_traceback(entries[0]))
            return
        if "DTensor" not in str(exception):
            return
        if entries[-1].tb_frame.f_code is _LOAD:  # It has caught the operator's error, and raised its own.
            self._context.models.number(entries[-1].tb_frame.f_locals["self"])
            scope, stack = entries[-1].tb_frame.f_locals, self._context.stacks.of_traceback(entries[0])
            for name, *_, tensor in slots(scope["self"]):
                given, weight = scope["state_dict"].get(name), self._context.models.weights.get(tensor)
                if weight is not None and isinstance(tensor, DTensor) and type(given) is torch.Tensor:
                    self._record(weight, tensor, Access.MIX, stack, Mixed.CHECKPOINT)
            return
        for entry in reversed(entries[-6:]):
            tensors = [value for value in tree_leaves(list(operands_of(entry))) if torch.is_tensor(value)]
            plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
            mixed, weights = self._behind([tensor for tensor in tensors if isinstance(tensor, DTensor)], plain)
            for weight, tensor in weights.items():
                stack = self._context.stacks.of_traceback(entries[0])
                self._record(weight, tensor, Access.MIX, stack, mixed, method=bypassing_method(entries, weight.tensor))
            if weights:
                return

    def _record_saved(self, saved: dict[str, Any], stack: StackId) -> None:
        """A cast or a move makes a copy, which is known by its key."""
        self._context.models.refresh()
        by_memory = self._by_memory()
        by_name = {name: weight for weight in by_memory.values() for name in weight.names}
        for key, tensor in saved.items():
            if (weight := by_memory.get(storage_of(tensor._local_tensor)) or by_name.get(key)) is not None:
                self._record(weight, tensor._local_tensor, Access.SAVE, stack, BY_POINTER)

    def _record(
        self, weight: Weight, tensor: Any, access: Access, stack: StackId, operator: str = "", **more: Any
    ) -> None:
        operand = Operand(tensor, weight, None, Route.DIRECT, weight.state, Guard.NONE)
        self._use_recorder.record_at(operand, access, str(operator) or access.value, stack, NO_STACK, **more)

    def _by_memory(self) -> dict[int, Weight]:
        weights = [weight for weight in self._context.models.all_weights() if isinstance(weight.tensor, DTensor)]
        return {storage_of(weight.tensor._local_tensor): weight for weight in weights}

    def _behind(self, distributed: list[Any], plain: list[Any]) -> tuple[Mixed, dict[Weight, Any]]:
        """The weights that the DTensors are or view; else the plain weights; else those the DTensors came from."""
        by_memory, known = self._by_memory(), self._context.models.weights
        by_gradient = {id(weight.tensor.grad): weight for weight in self._context.models.all_weights()}
        leaves = [(leaf, tensor) for tensor in distributed if (leaf := self._nearest_leaf(tensor)) is not None]
        # FSDP2 computes with a gathered form, and a graph that starts at the weight itself had no gather.
        ungathered = [(leaf, tensor) for leaf, tensor in leaves if getattr(known.get(leaf), "tensor", None) is leaf]
        ungathered = [pair for pair in ungathered if known.by_id[id(pair[0])].layout.capabilities.gathers]
        for mixed, pairs in (
            (Mixed.WEIGHT, [(by_memory.get(storage_of(tensor._local_tensor)), tensor) for tensor in distributed]),
            (Mixed.WEIGHT, [(known.get(tensor), tensor) for tensor in plain if distributed]),
            (Mixed.GRADIENT, [(by_gradient.get(id(tensor)), tensor) for tensor in plain if distributed]),
            (Mixed.WEIGHT, [(known.get(leaf), tensor) for leaf, tensor in ungathered]),
            (Mixed.ACTIVATION, [(known.get(leaf), tensor) for leaf, tensor in leaves]),
        ):
            if found := {weight: tensor for weight, tensor in pairs if weight is not None}:
                return mixed, found
        return Mixed.WEIGHT, {}

    def _nearest_leaf(self, tensor: Any) -> Any:
        nodes = [tensor.grad_fn]
        for _ in range(6):
            nodes = [earlier for node in nodes if node is not None for earlier, _ in node.next_functions][:64]
            for node in nodes:
                if torch.is_tensor(leaf := getattr(node, "variable", None)) and isinstance(leaf, DTensor):
                    return leaf
        return None


def _matches(module: Any, path: list[str]) -> bool:
    return not path or any(fnmatch(name, path[0]) and _matches(child, path[1:]) for name, child in children(module))
