"""What a ZeRO optimizer keeps: shards of gradients and state, and master copies of weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import groups as process_groups
from torch.utils._pytree import tree_leaves

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import slots
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    without_tracing,
)
from zeroscope.trace.events import Purpose

_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"
_GRADIENTS = (
    *("grad_partitions_flat_buffer", "grad_partitions_flat_buffers"),  # Stage 3
    *("averaged_gradients", "all_grad_tensors"),  # Stages 1 and 2
    "fp32_groups_gradients_flat",  # bf16 weights whose gradients add up in fp32
)
_MASTERS = (
    "fp32_partitioned_groups_flat",  # Stage 3
    "single_partition_of_fp32_groups",  # Stages 1 and 2
    "fp32_groups_flat_partition",  # bf16 weights whose gradients add up in fp32
    *("fp32_groups_flat", "fp32_groups"),  # Stage 0, with a fused optimizer and with any other
)
_OLD_BUCKETS = ("ipg_buffer", f"{_PRIVATE}ipg_bucket_flat_buffer")
"""Where the reduce bucket was before DeepSpeed had one for each dtype."""
_STEPPED = ("fp16_groups", "bit16_groups", "bf16_groups")
WRAPPERS = (
    DeepSpeedZeroOptimizer_Stage3,
    DeepSpeedZeroOptimizer,
    BF16_Optimizer,
    FP16_Optimizer,
    FP16_UnfusedOptimizer,
)
"""What an engine puts around the optimizer that it was given."""
MEASURED_STEPS = 3
_Peaks = weakref.WeakKeyDictionary[Any, int]
"""For each engine, the most bytes that a backward pass has ended with since its last step."""
_gradient_peaks, _bucket_peaks = _Peaks(), _Peaks()
_copied_weights: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
"""For an optimizer of stage 0 that has a master copy of each weight: the weights, by the `id` of their copies."""


def name_reductions(context: Context) -> None:
    """Have each reduction of gradients list the weights that they belong to, and weigh them before the last."""

    def make(original: Function) -> Function:
        def reduce(optimizer: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            local = context.local
            local.carrying[:] = [weight for tensor in tensors if (weight := context.models.weights.get(tensor))]
            local.purpose = Purpose.GRADIENTS
            try:
                return original(optimizer, tensors, *args, **kwargs)
            finally:
                local.purpose = Purpose.UNKNOWN
                local.carrying.clear()

        return reduce

    def measuring(original: Function) -> Function:
        # Stage 1 drops the gradients of other ranks' shares here, so by the step it looks like stage 2.
        def reduce(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if engine.global_steps < MEASURED_STEPS:
                with context.inspecting(), without_tracing():
                    _gradient_peaks[engine], _bucket_peaks[engine] = gradient_bytes(engine), bucket_bytes(engine)
            return original(engine, *args, **kwargs)

        return reduce

    context.wrap_if_there(
        DeepSpeedZeroOptimizer_Stage3, f"{_PRIVATE}avg_scatter_grads", make, "which gradients each reduction carries"
    )
    context.light.lifts(DeepSpeedZeroOptimizer_Stage3, f"{_PRIVATE}avg_scatter_grads")
    context.wrap_if_there(
        DeepSpeedEngine, "allreduce_gradients", measuring, "the gradients' size at the end of backward"
    )


class Shards:
    """Finds a weight's part in a stage 3 optimizer's flat buffers."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    def part(self, tensor: Any, part: str) -> Any:
        optimizer = self._optimizer()
        if not isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3) or optimizer.swap_optimizer:
            return None
        position = optimizer.grad_position.get(optimizer.get_param_id(tensor))
        if position is None:
            return None
        group, start, length = position
        flat = optimizer.fp32_partitioned_groups_flat[group]
        # An offloaded gradient reaches the master's `.grad` only with a step's last micro-batch.
        if part == "grad" and optimizer.get_param_id(tensor) not in getattr(optimizer, "_offload_copied_param_ids", ()):
            return getattr(optimizer, f"{_PRIVATE}param_id_to_grad_partition").get(optimizer.get_param_id(tensor))
        if part != "master":
            flat = flat.grad if part == "grad" else optimizer.optimizer.state.get(flat, {}).get(part)
        return flat.detach().narrow(0, start, length) if torch.is_tensor(flat) and flat.dim() else None


class Fragments:
    """Finds a whole weight's part in the flat buffers of an optimizer at stages 0 to 2."""

    def __init__(self, optimizer: Any, weight: Weight) -> None:
        self._optimizer, self._weight = weakref.ref(optimizer), weight

    def part(self, part: str) -> tuple[int, Any] | None:
        """The first element that this rank has, and the values from there."""
        optimizer: Any = self._optimizer()
        tensor = self._weight.tensor
        if (mapping := vars(tensor).get("_hp_mapping")) is not None:
            start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            if part != "grad":
                values = mapping.hp_fragment if part == "master" else (mapping.optim_fragment or {}).get(part)
                return None if values is None else (start, values)
            try:
                values = mapping.get_lp_grad_fragment(vars(tensor)["_index_in_param_group"]).reshape(-1)
            except ValueError:  # outside the time from backward to the step
                return None
            return start, values if len(values) == length else values.narrow(0, start, length)
        master = _beside_master(optimizer, tensor)[1] if "_hp_mapping" not in vars(tensor) else None
        if master is None or part in ("master", "grad"):
            return (0, master) if master is not None and part == "master" else None
        for flat, state in optimizer.optimizer.state.items():
            values = state.get(part)
            if flat.untyped_storage().data_ptr() == master.untyped_storage().data_ptr() and torch.is_tensor(values):
                offset = master.storage_offset() - flat.storage_offset()
                return (0, values.reshape(-1).narrow(0, offset, len(master))) if values.shape == flat.shape else None
        return None


def _dense(values: Iterable[Any]) -> list[Any]:
    """The tensors among some nested values, without scalars such as Adam's count of steps."""
    return [leaf for leaf in tree_leaves(list(values)) if torch.is_tensor(leaf) and leaf.dim() and not leaf.is_sparse]


def bytes_in(values: Iterable[Any], seen: set[int]) -> int:
    """The memory under some tensors, less what `seen` says was counted before."""
    total = 0
    for tensor in _dense(values):
        storage = tensor.untyped_storage()
        total += 0 if storage.data_ptr() in seen else storage.nbytes()
        seen.add(storage.data_ptr())
    return total


def gradient_bytes(engine: Any) -> int:
    """The gradients that an engine holds now, or held when a backward pass of this step ended, if that was more."""
    weights = {id(tensor): tensor for *_, tensor in slots(engine.module)}.values()
    # A gradient that waits in the reduce bucket is a view of it, and the bucket may be far larger than the model.
    attached = _dense((weight.grad, getattr(weight, "grad_accum", None)) for weight in weights)
    own = sum({gradient.data_ptr(): gradient.nbytes for gradient in attached}.values())
    seen = {gradient.untyped_storage().data_ptr() for gradient in attached}
    return max(own + bytes_in(gradients(engine.optimizer), seen), _gradient_peaks.pop(engine, 0))


def bucket_bytes(engine: Any) -> int:
    """The same for its reduce buckets, which stages 1 and 2 have only during backward."""
    optimizer = engine.optimizer
    buckets = [bucket.buffer for bucket in getattr(optimizer, "ipg_buckets", {}).values()]
    buckets += [getattr(optimizer, name, None) for name in _OLD_BUCKETS]
    return max(bytes_in(buckets, set()), _bucket_peaks.pop(engine, 0))


def gradients(optimizer: Any) -> list[Any]:
    """Those that have left `.grad`."""
    offloaded = [master.grad for master in _dense(masters(optimizer)) if master.is_leaf]
    return [*(getattr(optimizer, name, None) for name in _GRADIENTS), *offloaded]


def masters(optimizer: Any) -> list[Any]:
    return [getattr(optimizer, name, None) for name in _MASTERS]


def states(optimizer: Any) -> list[Any]:
    return list(getattr(getattr(optimizer, "optimizer", optimizer), "state", {}).values())


def stepped_tensors(optimizer: Any) -> set[int]:
    """The `id` of each of the model's parameters that an engine's optimizer updates."""
    groups = next((getattr(optimizer, name) for name in _STEPPED if hasattr(optimizer, name)), None)
    groups = [group["params"] for group in getattr(optimizer, "param_groups", ())] if groups is None else groups
    return {id(tensor) for group in groups for tensor in group}


def master_parts(optimizer: Any, master: Any) -> Iterator[tuple[Any, int, int, int]]:
    """The parameters in a tensor that the inner optimizer steps, as `Context.master_parts` lists them."""
    if isinstance(optimizer, DeepSpeedZeroOptimizer_Stage3):
        for flat, members in zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True):
            if flat is master:
                for member in members:
                    _, offset, length = optimizer.grad_position[optimizer.get_param_id(member)]
                    yield member, length * dist.get_rank(member.ds_process_group), offset, length
        return
    groups = next((getattr(optimizer, name) for name in _STEPPED if hasattr(optimizer, name)), ())
    copies = next((getattr(optimizer, name) for name in _MASTERS if hasattr(optimizer, name)), ())
    for own, members in zip(copies, groups, strict=False):
        if isinstance(own, list):  # Stage 0 with a copy of each weight
            if optimizer not in _copied_weights:
                pairs = (pair for group in zip(copies, groups, strict=True) for pair in zip(*group, strict=True))
                _copied_weights[optimizer] = {id(copy): weight for copy, weight in pairs}
            if (weight := _copied_weights[optimizer].get(id(master))) is not None:
                yield weight, 0, 0, weight.numel()
            return
        offset = 0
        if own is master:
            for member in members:
                if "_hp_mapping" not in vars(member):  # Stage 0 with a fused optimizer
                    yield member, 0, offset, member.numel()
                    offset += member.numel()
                elif (mapping := member._hp_mapping) is not None:
                    place = mapping.lp_fragment_address
                    yield member, place.start, mapping.hp_fragment_address.start, place.numel


def has_own_gradient(tensor: Any) -> bool:
    """The step takes an fp32 sum that the optimizer keeps, and `.grad` only passes through."""
    return vars(tensor).get("_hp_grad") is not None


def is_scaled(engine: Any) -> bool:
    return engine is not None and bool(engine.fp16_enabled())


def clears_partitions(optimizer: Any) -> bool:
    """Its `zero_grad` reaches gradients that have left `.grad`. That of stages 1 and 2 does not."""
    return isinstance(optimizer, (DeepSpeedZeroOptimizer_Stage3, BF16_Optimizer))


def differs_from_master(optimizer: Any, tensor: Any) -> bool:
    """Whether the part of a whole weight that this rank has a master copy of is no longer that copy."""
    with without_tracing():
        ours, master = _beside_master(optimizer, tensor)
        return master is not None and bool(((ours != master.to(ours)) & ~ours.isnan()).any())


def _beside_master(optimizer: Any, tensor: Any) -> tuple[Any, Any]:
    flat = tensor.detach().reshape(-1)
    if (mapping := vars(tensor).get("_hp_mapping")) is not None:
        place = mapping.lp_fragment_address
        return flat.narrow(0, place.start, place.numel), mapping.hp_fragment.detach()
    for number, group in enumerate(getattr(optimizer, "fp16_groups", ())):  # Stage 0
        start = 0
        for index, member in enumerate(group):
            if member is tensor and hasattr(optimizer, "fp32_groups"):
                return flat, optimizer.fp32_groups[number][index].detach().reshape(-1)
            if member is tensor:
                return flat, optimizer.fp32_groups_flat[number].detach().narrow(0, start, len(flat))
            start += member.numel()
    return flat, None


def keeps_replicas_equal(engine: Any) -> bool:
    """Compressing optimizers let ranks take local steps."""
    return bool(engine.enable_backward_allreduce) and ".onebit." not in type(engine.basic_optimizer).__module__


def is_broadcast(tensor: Any) -> bool:
    """The engine gives it the same values on all ranks of the data-parallel group."""
    return vars(tensor).get("allreduce", True) and "ds_optim_param" not in vars(tensor)


def expert_ranks(engine: Any, tensor: Any) -> int:
    """The number of ranks that hold different experts under this weight's name."""
    groups = getattr(engine, "expert_parallel_group", None) or {}
    group = None if vars(tensor).get("allreduce", True) else groups.get(vars(tensor).get("group_name"))
    return 1 if group is None else int(group.size())


def tensor_parallel_place(engine: Any) -> tuple[int, int]:
    """AutoTP's number of ranks, and this one's place among them."""
    if getattr(engine, "autotp_size", lambda: 0)() <= 1:
        return 1, 0
    return process_groups.get_tensor_model_parallel_world_size(), process_groups.get_tensor_model_parallel_rank()


def unsliced_shape(tensor: Any) -> tuple[int, ...] | None:
    """Newer releases of AutoTP keep it, for their checkpoints."""
    shape = (vars(tensor).get("ds_autotp_universal_checkpoint_meta") or {}).get("original_shape")
    return None if shape is None else tuple(map(int, shape))
