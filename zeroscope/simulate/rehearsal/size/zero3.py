"""Has ZeRO-3 keep, prefetch and release each weight of a shrunk model as it would at the true size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Final

import torch

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.rehearsal.size.true_sizes import LEFT_OUT, TrueSize

declare_role(__name__, CallerRole.RUNTIME)

_TRUE_NUMEL: Final = "zeroscope_true_numel"
_PRIVATE: Final = "_PartitionedParameterCoordinator__"
_Sides = dict[int, tuple[int, int]]
"""For each module in a shortened list of layers: the list, and the elements left out if it is in the last layer."""


class _SameAsSmall:
    """The true size of a weight that was given none. A weight's own field comes before this."""

    def __get__(self, weight: Any, _: type) -> Any:
        return self if weight is None else vars(weight)["ds_numel"]


def _with_true_numel(code: CodeType) -> CodeType:
    constants = tuple(_with_true_numel(item) if isinstance(item, CodeType) else item for item in code.co_consts)
    names = tuple(_TRUE_NUMEL if name == "ds_numel" else name for name in code.co_names)
    return code.replace(co_names=names, co_consts=constants)


def _undecorated(function: object, file: str | None, depth: int = 6) -> Iterator[FunctionType]:
    if isinstance(function, FunctionType) and function.__code__.co_filename == file:
        yield function
    elif isinstance(function, FunctionType) and depth:
        for cell in function.__closure__ or ():
            yield from _undecorated(cell.cell_contents, file, depth - 1)


def _count_true_numel(module: ModuleType, method: object) -> None:
    """DeepSpeed's own code then decides by the true sizes. Its gathers and buffers keep the small ones."""
    for function in _undecorated(method, module.__file__):
        function.__code__ = _with_true_numel(function.__code__)


class _LeftOut:
    """Stands in the order of modules for the layers that the small model lacks."""

    def __init__(self, numel: int) -> None:
        self._weight = SimpleNamespace(**{"ds_id": -1, _TRUE_NUMEL: numel})

    def named_parameters(self, recurse: bool = False) -> list[tuple[str, Any]]:
        return [("", self._weight)]

    def ds_external_parameters(self) -> list[Any]:
        return []


def _crossings(order: Sequence[Any], start: int, sides: _Sides) -> dict[int, int]:
    """The true model runs the missing layers whenever it passes between its last layer and an earlier one.

    This gives those places in the order of modules, from `start` on, each with the elements of those layers.
    """
    found, last_side = {}, dict[int, int]()
    for position, module in enumerate(order if sides else ()):
        if id(module) in sides:
            layers, left_out = sides[id(module)]
            if position >= start and last_side.get(layers, left_out) != left_out:
                found[position] = left_out or last_side[layers]
            last_side[layers] = left_out
    return found


def _patch_coordinator(patches: Patches, sides: _Sides, module: ModuleType) -> None:
    coordinator = module.PartitionedParameterCoordinator
    for method in vars(coordinator).values():
        _count_true_numel(module, method)

    def releasing(original: Function) -> Function:
        def params_to_release(self: Any, submodule: Any, step_id: int) -> Any:
            """The missing layers count towards the distance at which a weight is used again."""
            whole = list(order := getattr(self, f"{_PRIVATE}submodule_order"))
            for position, numel in reversed(_crossings(order, step_id, sides).items()):
                whole.insert(position, _LeftOut(numel))
            setattr(self, f"{_PRIVATE}submodule_order", whole)
            try:
                return original(self, submodule, step_id)
            finally:
                setattr(self, f"{_PRIVATE}submodule_order", order)

        return params_to_release

    def fetching(original: Function) -> Function:
        def fetch_sub_module(self: Any, *args: Any, **kwargs: Any) -> Any:
            """A prefetch does not see past missing layers that it could not have gathered by now."""
            order, queue, step_id, bucket, most_live = (
                getattr(self, _PRIVATE + name)
                for name in (
                    "submodule_order",
                    "param_queue",
                    "step_id",
                    "prefetch_bucket_sz",
                    "max_n_available_params",
                )
            )
            reach, hidden = min(bucket * (step_id + 1), most_live), []
            crossings = _crossings(order, step_id + 1, sides) if self.is_complete_trace() else {}
            limit = next((position for position, numel in crossings.items() if numel > reach), math.inf)
            while queue and queue[-1].step_id_last_used_at >= limit:
                hidden.append(queue.pop())
            try:
                return original(self, *args, **kwargs)
            finally:
                if hidden:
                    queue.extend(reversed(hidden))

        return fetch_sub_module

    patches.wrap(coordinator, f"{_PRIVATE}params_to_release", releasing, optional=True)
    patches.wrap(coordinator, "fetch_sub_module", fetching, optional=True)


def _patch_offload(patches: Patches, true_size: TrueSize, sides: _Sides, module: ModuleType) -> None:
    from deepspeed.runtime.zero.partition_parameters import Init

    def marking(original: Function) -> Function:
        def mark_persistent_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
            for weight, numel in true_size.of_weights(self.module):
                vars(weight)[_TRUE_NUMEL] = numel
                if numel > Init.param_persistence_threshold:
                    weight.ds_persist = False  # `zero.Init` went by the small size.
            for layers in self.module.modules():
                if isinstance(layers, torch.nn.ModuleList) and any(LEFT_OUT in vars(layer) for layer in layers):
                    for layer in layers:
                        sides.update(
                            dict.fromkeys(map(id, layer.modules()), (id(layers), vars(layer).get(LEFT_OUT, 0)))
                        )
            return original(self, *args, **kwargs)

        return mark_persistent_parameters

    _count_true_numel(module, vars(module.DeepSpeedZeRoOffload).get("mark_persistent_parameters"))
    patches.wrap(module.DeepSpeedZeRoOffload, "mark_persistent_parameters", marking, optional=True)


def _patch_engine(patches: Patches, true_size: TrueSize, module: ModuleType) -> None:
    """Transformers, accelerate and TRL fill two of the sizes from the hidden size, which they found small."""

    def initializing(original: Function) -> Function:
        def initialize(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if (zero := getattr(kwargs.get("config_class"), "zero_config", None)) is not None:
                for small, true in true_size.hidden_sizes.items():
                    if zero.param_persistence_threshold == 10 * small:
                        zero.param_persistence_threshold = 10 * true
                    if zero.prefetch_bucket_size == int(0.9 * small * small):
                        zero.prefetch_bucket_size = int(0.9 * true * true)
            return original(engine, *args, **kwargs)

        return initialize

    patches.wrap(module.DeepSpeedEngine, "__init__", initializing)


def install(patches: Patches, true_size: TrueSize) -> None:
    sides: _Sides = {}
    patches.set(torch.Tensor, _TRUE_NUMEL, _SameAsSmall())
    zero = "deepspeed.runtime.zero"
    patches.when_imported(f"{zero}.partitioned_param_coordinator", partial(_patch_coordinator, patches, sides))
    patches.when_imported(f"{zero}.parameter_offload", partial(_patch_offload, patches, true_size, sides))
    patches.when_imported("deepspeed.runtime.engine", partial(_patch_engine, patches, true_size))
