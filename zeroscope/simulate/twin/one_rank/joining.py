"""Makes one batch out of the batches of several ranks."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

_ARRAYS = (torch.Tensor, np.ndarray)


class CannotJoin(Exception):
    pass


def leaves(batch: Any) -> Iterator[Any]:
    """A tokenizer's batch is a mapping that torch's pytree does not know."""
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(item)
    else:
        yield batch


def _is_same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, _ARRAYS) and isinstance(second, _ARRAYS):
        return first.shape == second.shape and bool((first == second).all())
    return type(first) is type(second) and isinstance(first, str | bytes | int | float | None) and first == second


def is_same(first: Any, second: Any) -> bool:
    ours, theirs = list(leaves(first)), list(leaves(second))
    return len(ours) == len(theirs) and all(map(_is_same_leaf, ours, theirs))


def distinct(values: Sequence[Any]) -> list[Any]:
    """Ranks that share a model's slices have the same batch, which counts once."""
    return [value for at, value in enumerate(values) if not any(is_same(value, other) for other in values[:at])]


def _holds_samples(items: Sequence[Any], rows: int) -> bool:
    """Whether a list has an item for each sample, and not for each field of the batch."""
    return len(items) == rows and not all(isinstance(item, Mapping) or _length(item) == rows for item in items)


def _length(item: Any) -> int | None:
    return len(item) if isinstance(item, list | tuple) or (isinstance(item, _ARRAYS) and item.ndim) else None


def joined(batches: Sequence[Any], rows: Sequence[int]) -> Any:
    """`rows` has the number of samples in each."""
    first = batches[0]
    if any(type(batch) is not type(first) for batch in batches):
        raise CannotJoin
    if isinstance(first, _ARRAYS) and first.ndim:
        if any(batch.shape != (count, *first.shape[1:]) for batch, count in zip(batches, rows, strict=True)):
            raise CannotJoin
        return torch.cat(list(batches)) if isinstance(first, torch.Tensor) else np.concatenate(batches)
    if isinstance(first, MutableMapping) and all(batch.keys() == first.keys() for batch in batches):
        whole = copy.copy(first)
        whole.update({key: joined([batch[key] for batch in batches], rows) for key in first})
        return whole
    if isinstance(first, list | tuple):
        if all(map(_holds_samples, batches, rows)):
            items = [item for batch in batches for item in batch]
        elif all(len(batch) == len(first) for batch in batches):
            items = [joined(fields, rows) for fields in zip(*batches, strict=True)]
        else:
            raise CannotJoin
        return getattr(first, "_make", type(first))(items)
    if isinstance(first, str | None) and len(distinct(batches)) == 1:
        return first
    raise CannotJoin


def _is_padded_in(part: Any, whole: Any, start: int) -> bool:
    if not isinstance(part, torch.Tensor) or not isinstance(whole, torch.Tensor):
        return False
    if part.ndim != whole.ndim or not part.ndim:
        return bool(part.ndim == whole.ndim)  # a count of the batch's tokens, say
    rows = whole[start : start + len(part)]
    padded_right = rows[tuple(slice(size) for size in part.shape)]
    padded_left = rows[tuple(slice(-size, None) for size in part.shape)]
    return any(torch.equal(part, corner) for corner in (padded_right, padded_left))


def are_padded_in(batches: Sequence[Any], rows: Sequence[int], whole: Any) -> bool:
    """Whether `whole` has the batches' samples, in order, and besides them only padding."""
    fields = list(leaves(whole))
    for at, batch in enumerate(batches):
        parts, start = list(leaves(batch)), sum(rows[:at])
        if len(parts) != len(fields) or not all(map(_is_padded_in, parts, fields, [start] * len(parts))):
            return False
    return True
