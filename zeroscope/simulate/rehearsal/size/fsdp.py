"""Has FSDP's policies that go by size make the units that they would make at the true size."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.rehearsal.size.true_sizes import TrueSize


def _patch_torch(patches: Patches, true_size: TrueSize, module: ModuleType) -> None:
    def deciding(original: Function) -> Function:
        def policy(module: Any, recurse: bool, nonwrapped_numel: int, *args: Any, **kwargs: Any) -> Any:
            return original(module, recurse, round(nonwrapped_numel * true_size.ratio(module)), *args, **kwargs)

        return policy

    patches.wrap_everywhere(module.__name__, "size_based_auto_wrap_policy", deciding)


def _patch_accelerate(patches: Patches, true_size: TrueSize, module: ModuleType) -> None:
    """For FSDP2 it counts the elements itself."""

    def preparing(original: Function) -> Function:
        def prepare(plugin: Any, *args: Any, **kwargs: Any) -> Any:
            chosen = getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy)
            if true_size.differs and getattr(chosen, "__name__", "") == "size_based_auto_wrap_policy":
                return lambda part: sum(numel for _, numel in true_size.of_weights(part)) > plugin.min_num_params
            return original(plugin, *args, **kwargs)

        return prepare

    patches.wrap(module, "fsdp2_prepare_auto_wrap_policy", preparing, optional=True)


def install(patches: Patches, true_size: TrueSize) -> None:
    patches.when_imported("torch.distributed.fsdp.wrap", partial(_patch_torch, patches, true_size))
    patches.when_imported("accelerate.utils.fsdp_utils", partial(_patch_accelerate, patches, true_size))
