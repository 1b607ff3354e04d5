"""CUDA's choice among the kernels of `scaled_dot_product_attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from zeroscope.simulate.cuda.places.refusals import Refusals
from zeroscope.trace.events import GpuRule

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_AMPERE = (8, 0)


def choose(query: Any, key: Any, value: Any, mask: Any, causal: bool, grouped: bool, capability: Any) -> Any:
    """The first kernel that is allowed and takes these inputs, or None."""
    allowed, operands = torch.backends.cuda, (query, key, value)
    fusable = all(operand.dim() == 4 and operand.numel() and operand.stride(-1) == 1 for operand in operands)
    if fusable and query.shape[0] == key.shape[0] == value.shape[0] and key.shape[1] == value.shape[1]:
        width, same_heads = query.shape[3], query.shape[1] == key.shape[1]
        heads_fit = same_heads or (grouped and query.shape[1] % key.shape[1] == 0)
        is_half = query.dtype in _HALVES and capability >= _AMPERE and heads_fit
        mask_fits = mask is None or mask.dim() == 0 or mask.stride(-1) == 1 or mask.shape[-1] == 1
        is_square = not causal or query.shape[2] == key.shape[2]
        if allowed.flash_sdp_enabled() and is_half and mask is None and is_square and width == value.shape[3] <= 256:
            return SDPBackend.FLASH_ATTENTION
        dtypes = (torch.float32, torch.float16, *([torch.bfloat16] if capability >= _AMPERE else []))
        is_aligned = all(operand.shape[3] * operand.element_size() % 16 == 0 for operand in operands)
        if allowed.mem_efficient_sdp_enabled() and query.dtype in dtypes and same_heads and is_aligned and mask_fits:
            return SDPBackend.EFFICIENT_ATTENTION
        suits_cudnn = is_half and is_aligned and max(width, value.shape[3]) <= 128 and mask_fits
        suits_cudnn = suits_cudnn and not (mask is not None and mask.requires_grad) and allowed.cudnn_sdp_enabled()
        # Before Hopper it comes after the math kernel, which takes everything.
        if suits_cudnn and (capability >= (9, 0) or not allowed.math_sdp_enabled()):
            return SDPBackend.CUDNN_ATTENTION
    return SDPBackend.MATH if allowed.math_sdp_enabled() else None


def _is_malformed(query: Any, key: Any, value: Any, mask: Any, causal: bool) -> bool:
    if len({query.dtype, key.dtype, value.dtype}) > 1 or min(query.dim(), key.dim(), value.dim()) < 2:
        return True
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return True
    return mask is not None and (causal or mask.dtype not in (torch.bool, torch.float32, query.dtype))


def attend(
    capability: tuple[int, int],
    refusals: Refusals,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    mask, operands = attn_mask, (query, key, value)
    if _is_malformed(*operands, mask, is_causal):  # Torch says what is wrong.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return aten.scaled_dot_product_attention.default._op_dk(
            composite, *operands, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    kernel = choose(*operands, mask, is_causal, enable_gqa, capability)
    if kernel is None:
        error = RuntimeError("No available kernel. Aborting execution.")
        refusals.refuse(GpuRule.ATTENTION_KERNEL, error, "scaled_dot_product_attention")
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(mask.logical_not(), -torch.inf)
    if kernel == SDPBackend.MATH:
        return aten._scaled_dot_product_attention_math(
            *operands, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if kernel == SDPBackend.FLASH_ATTENTION:
        if not (extra := -(width := query.shape[3]) % 8):
            return aten._scaled_dot_product_flash_attention(*operands, dropout_p, is_causal, scale=scale)[0]
        padded, scale = [pad(operand, (0, extra)) for operand in operands], width**-0.5 if scale is None else scale
        return aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0][..., :width]
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    needs_backward = torch.is_grad_enabled() and any(
        operand is not None and operand.requires_grad for operand in (*operands, mask)
    )
    is_efficient = kernel == SDPBackend.EFFICIENT_ATTENTION
    fused = aten._scaled_dot_product_efficient_attention if is_efficient else aten._scaled_dot_product_cudnn_attention
    return fused(*operands, mask, needs_backward, dropout_p, is_causal, scale=scale)[0]
