"""CUDA's three fused attention operators, computed on the CPU. Each keeps for backward what CUDA's keeps."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_autocast, without_torch_function

aten = torch.ops.aten
_factories = torch._C._VariableFunctions
_Generator = torch.Generator


def _has_cpu_kernel(query: Any, value: Any, bias: Any, dropout_p: float) -> bool:
    return not dropout_p and query.shape[3] == value.shape[3] and (bias is None or not bias.requires_grad)


def _unfused(query: Any, key: Any, value: Any, bias: Any, p: float, causal: bool, scale: Any, seed: int) -> Any:
    """In 32 bits: the operands for each head, the probabilities, dropout's factors and the scale."""
    groups = query.shape[1] // key.shape[1]
    query, key, value = query.float(), *(shared.float().repeat_interleave(groups, 1) for shared in (key, value))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale if bias is None else query @ key.mT * scale + bias
    if causal:
        scores.masked_fill_(_factories.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    factors: Any = 1.0
    if p:
        factors = _factories.empty_like(scores).bernoulli_(1 - p, generator=_Generator().manual_seed(seed))
        factors = factors / (1 - p) if p < 1 else factors
    return query, key, value, aten._safe_softmax(scores, -1), factors, scale


def _forward(query: Any, key: Any, value: Any, bias: Any, p: float, causal: bool, scale: Any) -> tuple[Any, Any, Any]:
    """The result, each query's logsumexp, and dropout's seed."""
    with without_torch_function(), without_autocast():
        seed = _factories.randint(1 << 62, ()) if p else _factories.zeros((), dtype=torch.int64)
        if _has_cpu_kernel(query, value, bias, p):
            result, sums = aten._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, 0.0, causal, attn_mask=bias, scale=scale
            )
            return result, sums, seed
        _, _, values, weights, factors, _ = _unfused(query, key, value, bias, p, causal, scale, int(seed))
        result = ((weights * factors) @ values).to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
        return result, _factories.zeros(query.shape[:3]), seed


def _backward(
    gradient: Any, operands: tuple[Any, Any, Any, Any], result: Any, sums: Any, seed: Any, *settings: Any
) -> tuple[Any, ...]:
    """The gradients of the query, the key, the value and the bias. `settings` are those of `_forward`."""
    (query, key, value, bias), (p, causal, scale) = operands, settings
    with without_torch_function(), without_autocast(), torch.no_grad():
        if _has_cpu_kernel(query, value, bias, p):
            sums = sums.reshape(*query.shape[:2], -1)[..., : query.shape[2]]
            gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient, query, key, value, result, sums, 0.0, causal, attn_mask=bias, scale=scale
            )
            return (*gradients, None)
        queries, keys, values, weights, factors, scale = _unfused(*operands, p, causal, scale, int(seed))
        of_weights = gradient.float() @ values.mT * factors
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        shared = of_scores.mT @ queries * scale, (weights * factors).mT @ gradient.float()
        of_key, of_value = (of_heads.unflatten(1, (key.shape[1], -1)).sum(2) for of_heads in shared)
        found = of_scores @ keys * scale, of_key, of_value, of_scores
        return tuple(
            None if operand is None else of.to(operand.dtype) for of, operand in zip(found, operands, strict=True)
        )


def _flash(q: Any, k: Any, v: Any, p: float = 0.0, causal: bool = False, _: bool = False, *, scale: Any = None) -> Any:
    result, sums, seed = _forward(q, k, v, None, p, causal, scale)
    return result, sums, None, None, q.shape[2], k.shape[2], seed, seed.clone(), _factories.empty(0, dtype=q.dtype)


def _flash_backward(
    gradient: Any, q: Any, k: Any, v: Any, result: Any, sums: Any, *rest: Any, scale: Any = None
) -> Any:
    *_, p, causal, seed, _ = rest
    return _backward(gradient, (q, k, v, None), result, sums, seed, p, causal, scale)[:3]


def _efficient(
    q: Any, k: Any, v: Any, bias: Any, _: bool, p: float = 0.0, causal: bool = False, *, scale: Any = None
) -> Any:
    result, sums, seed = _forward(q, k, v, bias, p, causal, scale)
    return result, pad(sums, (0, -q.shape[2] % 32)), seed, seed.clone()


def _efficient_backward(
    gradient: Any, q: Any, k: Any, v: Any, bias: Any, result: Any, sums: Any, seed: Any, _: Any, p: float,
    wanted: list[bool], causal: bool = False, *, scale: Any = None,
) -> Any:  # fmt: skip
    return _backward(gradient, (q, k, v, bias), result, sums, seed, p, causal, scale)


def _cudnn(
    q: Any, k: Any, v: Any, bias: Any, _: bool, p: float = 0.0, causal: bool = False, __: bool = False, *,
    scale: Any = None,
) -> Any:  # fmt: skip
    result, sums, seed = _forward(q, k, v, bias, p, causal, scale)
    return result, sums[..., None], None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


def _cudnn_backward(
    gradient: Any, q: Any, k: Any, v: Any, result: Any, sums: Any, seed: Any, _: Any, bias: Any, *rest: Any,
    scale: Any = None,
) -> Any:  # fmt: skip
    *_, p, causal = rest
    return _backward(gradient, (q, k, v, bias), result, sums, seed, p, causal, scale)[:3]


KERNELS: dict[Any, Function] = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
}
