"""DeepSpeed in a dry run: a device that is not the host, no kernels, and no work for each of the other ranks."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.cuda import optimizer_kernels
from zeroscope.simulate.cuda.libraries import deepspeed as emulated
from zeroscope.simulate.dry.limits import CannotSimulate
from zeroscope.simulate.dry.memory.parts import BlockLabeller
from zeroscope.simulate.dry.storages import Storages
from zeroscope.trace.memory import Part

declare_role(__name__, CallerRole.RUNTIME)


def _patch_accelerator(patches: Patches, storages: Storages, module: ModuleType) -> None:
    def on_accelerator(_: Any, tensor: Any) -> bool:
        return (storage := storages.of(tensor)) is not None and not storage.on_host

    patches.replace(module.CPU_Accelerator, "on_accelerator", on_accelerator)


class _WholeWeights:
    """Stands for the pieces of a coalesced gather, as one piece that has each weight whole."""

    def __init__(self, piece: Any, weights: list[Any]) -> None:
        self._flat, self._weights = piece._base if piece._base is not None else piece, iter(weights)

    def narrow(self, *_: Any) -> Any:
        return self._flat.narrow(0, 0, vars(next(self._weights))["ds_numel"])


def _patch_gathers(patches: Patches, module: ModuleType) -> None:
    """A coalesced gather cuts its buffer into a view for each rank, and each of those into one for each weight."""

    def own_rank_only(*bounds: int) -> range:
        return range(1) if sys._getframe(1).f_code.co_name == "_all_gather_dtype" else range(*bounds)

    def waiting(original: Function) -> Function:
        def wait(handle: Any, *args: Any, **kwargs: Any) -> Any:
            if not handle.complete and not handle.quantization:
                handle.partitions, handle.world_size = [_WholeWeights(handle.partitions[0], handle.params)], 1
            return original(handle, *args, **kwargs)

        return wait

    patches.set(module, "range", own_rank_only)
    patches.wrap(module.AllGatherCoalescedHandle, "wait", waiting)


def _patch_reductions(patches: Patches, module: ModuleType) -> None:
    def reduce_scatter_coalesced(tensors: list[Any], group: Any = None) -> list[Any]:
        """The same buffer, collective and results as DeepSpeed's, without a slice of each tensor for each rank."""
        ranks = module.dist.get_world_size(group)
        sizes = [math.ceil(tensor.numel() / ranks) for tensor in tensors]
        with torch.no_grad():
            flat = tensors[0].view(-1)
            if len(tensors) > 1 or flat.numel() % ranks:
                flat = flat.new_empty(sum(sizes) * ranks).copy_(flat[:1])
            own = flat[: sum(sizes)]
            module._torch_reduce_scatter_fn(flat, own, group=group)
            return list(own.split(sizes))

    patches.wrap_everywhere(module.__name__, "reduce_scatter_coalesced", lambda _: reduce_scatter_coalesced)


def _label_engines(patches: Patches, parts: BlockLabeller, module: ModuleType) -> None:
    from zeroscope.capture.adapters.deepspeed import optimizer as kept

    engines: weakref.WeakSet[Any] = weakref.WeakSet()

    def held() -> Iterator[tuple[Part, Any]]:
        for optimizer in [engine.optimizer for engine in engines]:
            yield Part.OPTIMIZER, [kept.masters(optimizer), kept.states(optimizer)]
            yield Part.GRADIENTS, kept.gradients(optimizer)

    def initializing(original: Function) -> Function:
        def init(engine: Any, *args: Any, **kwargs: Any) -> None:
            original(engine, *args, **kwargs)
            engines.add(engine)

        return init

    parts.holders.append(held)
    patches.wrap(module.DeepSpeedEngine, "__init__", initializing)


def _no_nvme(*_: Any, **__: Any) -> NoReturn:
    raise CannotSimulate("offload to NVMe; with `cpu` in its place, the device's memory is much the same")


def _refuse_nvme(patches: Patches, module: ModuleType) -> None:
    def checking(original: Function) -> Function:
        def init(config: Any, *args: Any, **kwargs: Any) -> None:
            original(config, *args, **kwargs)
            places = (config.zero_config.offload_param, config.zero_config.offload_optimizer)
            if any(place is not None and place.device == "nvme" for place in places):
                _no_nvme()

        return init

    patches.wrap(module.DeepSpeedConfig, "__init__", checking)


def _skip_kernels(patches: Patches) -> None:
    """The real ones work in place, where the stand-ins for them make temporary tensors."""
    kernels = optimizer_kernels.Kernels
    for name in ("adam_update_scaled", "multi_tensor_adam", "multi_tensor_lion"):
        patches.set(kernels, name, lambda *_: None)
    patches.set(kernels, "lamb", lambda *_: torch.ones(()))
    patches.set(emulated, "_is_prebuilt", lambda _: False)


def install(patches: Patches, storages: Storages, parts: BlockLabeller, stand_in: Callable[[str], str]) -> None:
    """`stand_in` gives the file to read in place of another rank's."""

    def naming(original: Function) -> Function:
        return lambda *args, **kwargs: list(map(stand_in, original(*args, **kwargs)))

    def patch(_: ModuleType) -> None:
        modules = sys.modules
        _patch_gathers(patches, modules["deepspeed.runtime.zero.partition_parameters"])
        _patch_reductions(patches, modules["deepspeed.runtime.comm.coalesced_collectives"])
        _label_engines(patches, parts, modules["deepspeed.runtime.engine"])
        _refuse_nvme(patches, modules["deepspeed.runtime.config"])
        engine = modules["deepspeed.runtime.engine"].DeepSpeedEngine
        patches.wrap(engine, "_get_mp_rank_zero_checkpoint_names", naming, optional=True)

    _skip_kernels(patches)
    patches.when_imported("deepspeed.accelerator.cpu_accelerator", partial(_patch_accelerator, patches, storages))
    patches.when_imported("deepspeed", patch)
