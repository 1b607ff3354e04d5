"""Has torch choose the operators that it would on a GPU, where those differ from the CPU's only in their memory."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import optimizer as optimizers

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Patches
from zeroscope.simulate.cuda.kernels.install import GpuKernels

declare_role(__name__, CallerRole.DISPATCH)

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _fuse_rms_norm(kernels: GpuKernels) -> None:
    """With a kernel for the CPU, it is no longer taken apart. It then keeps its input, and one number for each row."""
    from torch._decomp import decomposition_table

    forward, backward = aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default

    def normalise(*args: Any) -> Any:
        return forward._op_dk(_COMPOSITE, *args)

    kernels.register("CPU", {forward: normalise, backward: decomposition_table[backward]})


def choose_as_on_gpus(patches: Patches, kernels: GpuKernels) -> None:
    if hasattr(aten, "_fused_rms_norm_backward"):
        _fuse_rms_norm(kernels)
    patches.wrap(optimizers, "_get_foreach_kernels_supported_devices", lambda original: lambda: [*original(), "cpu"])
