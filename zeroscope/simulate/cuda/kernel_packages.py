"""The common functions of `flash_attn`, and apex's `FusedAdam`, for a program that imports them with no fallback."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from zeroscope.origins import is_ours, is_users
from zeroscope.simulate.cuda.state import FLASH_ATTENTION, Emulation, NeedsGpu
from zeroscope.simulate.cuda.statements import is_caught
from zeroscope.syntax.running import running_statements


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    deterministic: bool = False,
    **more: Any,
) -> Any:
    """Each is (batch, length, heads, size). Where the lengths differ, the last query lines up with the last key."""
    if given := [name for name, value in more.items() if torch.is_tensor(value) or value]:
        raise NeedsGpu(f"flash attention's `{given[0]}`")
    is_plain = tuple(window_size) == (-1, -1) and (not causal or q.shape[1] == k.shape[1])
    mask = None if is_plain else window_mask(q, k, window_size[0], 0 if causal else window_size[1])
    q, k, v = (operand.transpose(1, 2) for operand in (q, k, v))
    return scaled_dot_product_attention(
        q, k, v, mask, dropout_p, causal and is_plain, scale=softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def window_mask(q: Any, k: Any, left: int, right: int) -> Any:
    """The keys that each query sees. A side that is negative has no limit."""
    queries, keys = (torch.arange(operand.shape[1], device=q.device) for operand in (q, k))
    behind = queries[:, None] + (k.shape[1] - q.shape[1]) - keys
    return ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def flash_attn_varlen_func(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int, max_seqlen_k: int,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    pieces = [(q[None, slice(*ours)], k[None, slice(*theirs)], v[None, slice(*theirs)]) for ours, theirs in spans]
    return torch.cat([flash_attn_func(*piece, *args, **kwargs)[0] for piece in pieces])


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)


def flash_attn_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def index_first_axis(tensor: Any, indices: Any) -> Any:
    return tensor[indices]


def unpad_input(hidden_states: Any, attention_mask: Any) -> tuple[Any, ...]:
    lengths, kept = attention_mask.sum(-1, dtype=torch.int32), attention_mask.flatten().nonzero().flatten()
    starts = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[kept], kept, starts, int(lengths.max()), lengths


def pad_input(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


class FusedAdam(torch.optim.Adam):
    def __init__(self, params: Any, adam_w_mode: bool = True, **settings: Any) -> None:
        known = {name: settings[name] for name in ("lr", "betas", "eps", "weight_decay") if name in settings}
        super().__init__(params, **known, decoupled_weight_decay=adam_w_mode)


_ATTENTION = [value for name, value in globals().items() if name.startswith("flash_attn_")]
_MODULES: dict[str, tuple[str, Sequence[Any]]] = {
    "flash_attn": (FLASH_ATTENTION, _ATTENTION),
    "flash_attn.flash_attn_interface": (FLASH_ATTENTION, _ATTENTION),
    "flash_attn.bert_padding": (FLASH_ATTENTION, (index_first_axis, unpad_input, pad_input)),
    "apex": ("apex's FusedAdam", ()),
    "apex.optimizers": ("apex's FusedAdam", (FusedAdam,)),
}


class KernelPackages:
    """Comes before an installed package too, whose kernels would need a GPU."""

    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation

    def spec_for(self, name: str) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename.startswith("<frozen") or is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        if not is_users(frame.f_code.co_filename) or any(map(is_caught, running_statements(frame))):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        what, members = _MODULES[module.__name__]
        self._emulation.use(what)
        vars(module).update({member.__name__: member for member in members})
