"""Has torch choose the operators that it would on a GPU, where those differ from the CPU's only in their memory."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.cuda import kernel_packages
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
    kernels.has_values = False
    patches.set(kernel_packages, "window_mask", lambda *_: None)
    if hasattr(aten, "_fused_rms_norm_backward"):
        _fuse_rms_norm(kernels)
    patches.wrap(optimizers, "_get_foreach_kernels_supported_devices", lambda original: lambda: [*original(), "cpu"])


class _Attention(torch.autograd.Function):
    """Keeps what a fused kernel keeps: the operands, the result and one number for each query."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any) -> tuple[Any, Any]:
        result = query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        context.save_for_backward(query, key, value, result.copy_(value[:, :1, :1]), sums.copy_(query[..., 0]))
        return result, sums

    @staticmethod
    def backward(context: Any, gradient: Any, _: Any) -> Any:
        return tuple(torch.empty_like(operand).copy_(gradient[0, 0, 0, 0]) for operand in context.saved_tensors[:3])


def fuse_flex_attention(patches: Patches) -> None:
    """It is counted as compiled. Its masks and its changes to the scores take no memory there."""

    def patch(module: ModuleType) -> None:
        def fusing(original: Function) -> Function:
            def flex_attention(*args: Any, **kwargs: Any) -> Any:
                given = inspect.signature(original).bind(*args, **kwargs).arguments
                operands = [given[name] for name in ("query", "key", "value")]
                if torch.is_autocast_enabled("cpu"):
                    operands = [operand.to(torch.get_autocast_dtype("cpu")) for operand in operands]
                result, sums = _Attention.apply(*operands)
                if (asked := given.get("return_aux")) is not None:
                    return result, module.AuxOutput(*(sums if wanted else None for wanted in asked))
                return (result, sums) if given.get("return_lse") else result

            return flex_attention

        patches.wrap(module, "flex_attention", fusing)

    patches.when_imported("torch.nn.attention.flex_attention", patch)
