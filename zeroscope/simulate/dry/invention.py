"""Harmless numbers for the integers and truth values that a program computes from tensors with no values.

Such a tensor counts as all ones, so nothing overflows and every check for NaN passes. Choices such as `topk` go round
all the candidates, which balances experts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from zeroscope.simulate.dry.shapes import leaves, mapped
from zeroscope.simulate.dry.storages import CPU, Content, Storage, factories

SMALL = 1 << 20
"""Elements. Up to this size, an invented tensor holds its numbers."""
CHOICES = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "median", "mode", "sort"), 1),
    **dict.fromkeys(("topk", "kthvalue"), 2),
    "multinomial": 9,
}
"""Operators that choose along a dimension, with the place of that dimension among their arguments."""
_KEEP_A_CONSTANT = frozenset({"any", "all", "max", "min", "amax", "amin", "mean", "sum", "_to_copy", "clone"})


def stand_ins(args: Any, kwargs: dict[str, Any], storages: Sequence[Storage], shrunk: bool = False) -> Any:
    """The arguments, with a constant for each tensor that holds no numbers. `shrunk` leaves one element of each."""
    remaining = iter(storages)

    def replace(tensor: Any) -> Any:
        storage, single = next(remaining), (1,) * tensor.dim()
        if storage.content >= Content.UNIFORM:
            constant = factories.full(single, storage.fill, dtype=tensor.dtype, device=CPU)
            return constant if shrunk else constant.expand(tensor.shape).clone()
        return tensor.as_strided(single, single) if shrunk and tensor.numel() else tensor

    return mapped((args, kwargs), torch.Tensor, replace)


def choose_evenly(name: str, args: Any, kwargs: dict[str, Any], indices: Any) -> None:
    """It starts in the middle, as the first and last entries of a vocabulary end a text."""
    scores, at = args[0], CHOICES[name]
    dim = args[at] if len(args) > at else kwargs.get("dim", None if name.startswith("arg") else -1)
    candidates = scores.numel() if dim is None or not scores.dim() else scores.shape[dim]
    rows = indices.movedim(dim, -1) if dim is not None and 0 < scores.dim() == indices.dim() else indices[..., None]
    if picks := rows.shape[-1] if rows.numel() else 0:
        starts = factories.arange(rows.numel() // picks, device=CPU) * (picks if picks < candidates else 1)
        chosen = starts[:, None] + factories.arange(picks, device=CPU) + candidates // 2
        rows.copy_((chosen % candidates).view(rows.shape))


def constant_result(operator: Any, args: Any, kwargs: dict[str, Any], storages: Sequence[Storage]) -> float:
    """What every element of a large result is, as far as one element of each operand tells."""
    if torch.Tag.pointwise not in operator.tags and operator.overloadpacket.__name__ not in _KEEP_A_CONSTANT:
        return 0
    args, kwargs = stand_ins(args, kwargs, storages, shrunk=True)
    result = next(leaves(operator(*args, **kwargs)))
    value: float = result.reshape(-1)[0].item() if result.numel() else 0
    return value
