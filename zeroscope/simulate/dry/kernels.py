"""Has torch choose the operators that it would on a GPU, where those need other memory than the CPU's."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.optim import optimizer as optimizers

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches

declare_role(__name__, CallerRole.DISPATCH)


class _FusedAttention(torch.autograd.Function):
    """Keeps what the GPU's kernels keep: the operands, the result and one number for each query."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        result = query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        result.copy_(value[:, :1, :1])
        context.save_for_backward(
            query, key, value, mask, result, query.new_empty(query.shape[:3], dtype=torch.float32)
        )
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        pairs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return tuple(
            torch.empty_like(operand).copy_(gradient[0, 0, 0, 0]) if needed else None for operand, needed in pairs
        )


def _attending(original: Function) -> Function:
    """The CPU's fused kernel lacks dropout, a bias that trains, and values of another width than the keys."""

    def attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
    ) -> Any:
        is_beyond = query.shape[-1] != value.shape[-1] or (attn_mask is not None and attn_mask.requires_grad)
        if is_beyond and query.dim() == 4 and query.shape[-1] == key.shape[-1] and query.numel():
            if torch.is_autocast_enabled("cpu"):
                query, key, value = (operand.to(torch.get_autocast_dtype("cpu")) for operand in (query, key, value))
            return _FusedAttention.apply(query, key, value, attn_mask)
        return original(query, key, value, attn_mask, 0.0, *args, **kwargs)

    return attention


def _dropping(original: Function) -> Function:
    """A GPU keeps one byte for each element, and the CPU a number."""

    def dropout(tensor: Any, p: float, train: bool) -> Any:
        return torch.native_dropout(tensor, p, True)[0] if train and 0 < p < 1 else original(tensor, p, train)

    return dropout


def choose_as_on_gpus(patches: Patches) -> None:
    patches.wrap(functional, "scaled_dot_product_attention", _attending)
    patches.wrap(torch._VF, "dropout", _dropping)
    patches.wrap(optimizers, "_get_foreach_kernels_supported_devices", lambda original: lambda: [*original(), "cpu"])
