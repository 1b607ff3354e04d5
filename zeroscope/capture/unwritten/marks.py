"""Fills new memory with a value that can be recognised, and looks for that value later.

A write by any route removes it, and it goes along with every cast, copy, gather and broadcast.
"""

from __future__ import annotations

import sys
from enum import Enum, auto
from typing import Any

import torch

from zeroscope.patching.torch_compat import without_torch_dispatch

_FLOAT = -107 * 2.0**-24
"""Exact in float16, bfloat16 and wider types, and near the zero that fresh memory often holds."""
_INTEGER = -23_131
_BYTE = 0xA5
_RUN = 4
"""Neighbours that must all hold the value. In a large weight, a single one does so by chance."""
_STRETCH = 1024
_STRETCHES = 64
_SMALL = 1 << 20


class Marked(Enum):
    NONE = auto()
    PART = auto()
    ALL = auto()


def local_memory(tensor: Any) -> Any:
    """This rank's memory under a tensor, or None if there is none that can be read."""
    library = sys.modules.get("torch.distributed.tensor")
    is_distributed = isinstance(tensor, getattr(library, "DTensor", ()))
    if is_distributed:
        tensor = tensor._local_tensor
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        return None
    try:
        # FSDP frees a gathered weight by shrinking its storage, and leaves the shape.
        return tensor if tensor.untyped_storage().nbytes() or not tensor.numel() else None
    except RuntimeError:  # as under `vmap`
        return None


def _comparable(tensor: Any) -> tuple[Any, float]:
    """The tensor with its dimensions in the order of its memory, and the value that marks its type."""
    tensor = tensor.detach()
    tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if tensor.element_size() == 1:
        return tensor.view(torch.uint8), _BYTE
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor, _FLOAT
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]), _INTEGER


def mark(tensor: Any, sparsely: bool) -> bool:
    """`sparsely` leaves most pages of a large tensor untouched, so that they take no memory. True if it did so."""
    with without_torch_dispatch():
        return _mark(*_comparable(tensor), sparsely)


def _mark(values: Any, value: float, sparsely: bool) -> bool:
    if sparsely and values.numel() > _SMALL and values.is_contiguous():
        values.as_strided((_STRETCHES, _STRETCH), (values.numel() // _STRETCHES, 1)).fill_(value)
        return True
    values.fill_(value)
    return False


def marked(tensor: Any) -> Marked:
    """It waits for the device. Of a large tensor it reads a few values in every stretch, and the last."""
    if not tensor.numel():
        return Marked.NONE
    with without_torch_dispatch():  # selective checkpointing counts the operators that it sees
        return _marked(tensor)


def _marked(tensor: Any) -> Marked:
    values, value = _comparable(tensor)
    flat = values[tuple(slice(None) if stride else 0 for stride in values.stride())].reshape(-1)
    run = min(_RUN, len(flat))
    runs = flat.unfold(0, run, 1 if len(flat) <= _SMALL // 16 else _RUN if len(flat) <= _SMALL else _STRETCH // 2)
    found = torch.cat([(runs == value).all(1), (flat[-run:] == value).all().reshape(1)])
    count = int(found.sum())
    if count == len(found):
        return Marked.ALL
    # Quantised weights repeat any byte. No boolean is ever written as this one.
    return Marked.PART if count and (value != _BYTE or tensor.dtype is torch.bool) else Marked.NONE
