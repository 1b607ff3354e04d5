"""The part of a tensor that one rank holds, and its place in the whole. Finding it takes no collective."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.torch_compat import is_under_functorch
from zeroscope.trace.catalog import Record, Shape


class Cut(Record, frozen=True):
    """A box in a tensor of the shape `whole`. With one number for each, a stretch of the flattened tensor."""

    whole: Shape
    start: Shape
    size: Shape

    @classmethod
    def flat(cls, whole: Shape, start: int = 0, length: int | None = None) -> Cut:
        return cls(whole, (start,), (math.prod(whole) if length is None else length,))

    @property
    def is_whole(self) -> bool:
        return math.prod(self.size) == math.prod(self.whole)

    def places(self, device: Any) -> Any:
        """Each element's index in the flattened whole."""
        places = torch.zeros((), dtype=torch.int64, device=device)
        for start, size, whole in zip(self.start, self.size, self.whole or (1,), strict=False):
            places = places.unsqueeze(-1) * whole + torch.arange(start, start + size, device=device)
        return places.reshape(-1)

    def of(self, whole: Any) -> Any:
        """A view of a contiguous tensor."""
        box = tuple(slice(start, start + size) for start, size in zip(self.start, self.size, strict=True))
        return whole.view(-1 if len(box) == 1 else self.whole)[box]


class Piece(NamedTuple):
    cut: Cut
    values: Any
    """The program's own memory, in any shape."""


class Stepped(NamedTuple):
    """A weight's part in a tensor that an optimizer steps."""

    weight: Weight
    cut: Cut
    values: Any
    gradient: Any


def is_distributed(tensor: Any) -> bool:
    return "_local_tensor" in getattr(type(tensor), "__slots__", ())


def is_readable(tensor: Any) -> bool:
    if is_distributed(tensor):
        return is_readable(tensor._local_tensor)
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    if tensor.is_complex() or is_under_functorch(tensor):
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return not tensor.numel() or bool(tensor.untyped_storage().nbytes())


def piece_of(tensor: Any) -> Piece | None:
    """None for a tensor whose values cannot be read here, such as a partial sum."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.trigger_wait()
    if is_distributed(tensor):
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        local = piece_of(tensor._local_tensor)
        if local is None or any(placement.is_partial() for placement in tensor.placements):
            return None
        if local.values.numel() == tensor.numel():
            return local
        _, start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        start = tuple(map(int, start)) or (0,) * tensor.dim()
        return Piece(Cut(tuple(tensor.shape), start, tuple(local.values.shape)), local.values)
    return Piece(Cut.flat(tuple(tensor.shape)), tensor.data) if is_readable(tensor) else None


def piece_of_weight(weight: Weight) -> Piece | None:
    tensor = weight.tensor
    if tensor is None or is_distributed(tensor):
        return None if tensor is None else piece_of(tensor)
    local = weight.local("weight")
    if local is None or not is_readable(local):
        return None
    cut = _cut(weight)
    if local.numel() < math.prod(cut.size):
        return None  # It is on NVMe.
    return Piece(cut, local.data if local.numel() == math.prod(cut.size) else local.data.view(-1)[: cut.size[0]])


def _cut(weight: Weight) -> Cut:
    whole, shard = weight.layout.shape(weight.tensor), weight.shard()
    if shard.dim < 0:
        return Cut.flat(whole, shard.start, shard.stop - shard.start)
    return Cut(whole, tuple(shard.start * (dim == shard.dim) for dim in range(len(whole))), shard.shape)


def stepped_in(context: Context, tensor: Any) -> Iterator[Stepped]:
    """The weights in a tensor that has a gradient: itself, those of a flat parameter, or those of a master copy."""
    gradient = tensor.grad.to_dense() if tensor.grad.is_sparse else tensor.grad
    if (weight := context.models.weights.get(tensor)) is not None:
        members = weight.layout.changed_by(weight, tensor)
        if is_distributed(tensor) or (members == [weight] and weight.layout.shape(tensor) == tensor.shape):
            if (own := piece_of(tensor)) and (grad := piece_of(gradient)) and own.cut == grad.cut:
                yield Stepped(weight, own.cut, own.values, grad.values)
            return
        for member in members:
            if (own := piece_of_weight(member)) and (part := member.local("grad")) is not None:
                yield Stepped(member, own.cut, own.values, part.data)
        return
    for find in context.master_parts:
        for parameter, start, offset, length in find(tensor):
            if (weight := context.models.weights.get(parameter)) is None or weight.tensor is None:
                continue
            cut = _cut(weight)
            if len(cut.size) == 1:
                length = min(length, math.prod(cut.whole) - start)
                cut = Cut.flat(cut.whole, start, length)
            if 0 < length == math.prod(cut.size):
                values, part = (one.data.reshape(-1)[offset : offset + length] for one in (tensor, gradient))
                yield Stepped(weight, cut, values, part)
