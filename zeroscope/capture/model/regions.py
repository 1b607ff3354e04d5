"""The part of a tensor that one rank holds, and its place in the whole. Finding it takes no collective."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.patching.torch_compat import is_under_functorch
from zeroscope.trace.catalog import Record, Shape


class Region(Record, frozen=True):
    """A box in a tensor of shape `whole`. If `start` has one number, it is a range of the flattened tensor."""

    whole: Shape
    start: Shape
    size: Shape

    @classmethod
    def flat(cls, whole: Shape, start: int = 0, length: int | None = None) -> Region:
        return cls(whole, (start,), (math.prod(whole) if length is None else length,))

    @property
    def count(self) -> int:
        return math.prod(self.size)

    @property
    def is_whole(self) -> bool:
        return self.count == math.prod(self.whole)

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


class TensorPiece(NamedTuple):
    region: Region
    values: Any
    """The program's own memory, in any shape."""


class SteppedWeight(NamedTuple):
    """A weight's part in a tensor that an optimizer steps."""

    weight: Weight
    region: Region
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


def piece_of(tensor: Any) -> TensorPiece | None:
    """None for a tensor whose values cannot be read here, such as a partial sum."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.trigger_wait()
    if type(tensor).__name__ == "ShardedTensor":
        return _piece_of_sharded_tensor(tensor)
    if is_distributed(tensor):
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        local = piece_of(tensor._local_tensor)
        if local is None or any(placement.is_partial() for placement in tensor.placements):
            return None
        if local.values.numel() == tensor.numel():
            return local
        _, start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        start = tuple(map(int, start)) or (0,) * tensor.dim()
        return TensorPiece(Region(tuple(tensor.shape), start, tuple(local.values.shape)), local.values)
    return TensorPiece(Region.flat(tuple(tensor.shape)), tensor.data) if is_readable(tensor) else None


def _piece_of_sharded_tensor(tensor: Any) -> TensorPiece | None:
    """FSDP1's sharded state dict holds these. A rank has one shard of each, or none."""
    whole, shards = tuple(tensor.metadata().size), tensor.local_shards()
    if not shards:
        return TensorPiece(Region.flat(whole, 0, 0), torch.empty(0, dtype=tensor.metadata().tensor_properties.dtype))
    region = Region(whole, tuple(shards[0].metadata.shard_offsets), tuple(shards[0].metadata.shard_sizes))
    return TensorPiece(region, shards[0].tensor.data) if len(shards) == 1 else None


def piece_of_weight(weight: Weight, part: str = "weight") -> TensorPiece | None:
    """`part` can also be `master`, for ZeRO-3's copy in float32."""
    tensor = weight.tensor
    if tensor is None or is_distributed(tensor):
        return None if tensor is None else piece_of(tensor)
    local = weight.local(part)
    if local is None or not is_readable(local):
        return None
    region = _region_of(weight)
    if local.numel() < region.count:
        return None  # It is on NVMe.
    return TensorPiece(region, local.data if local.numel() == region.count else local.data.view(-1)[: region.size[0]])


def _region_of(weight: Weight) -> Region:
    whole, shard = weight.layout.shape(weight.tensor), weight.shard()
    if shard.dim < 0:
        return Region.flat(whole, shard.start, shard.stop - shard.start)
    return Region(whole, tuple(shard.start * (dim == shard.dim) for dim in range(len(whole))), shard.shape)


def stepped_in(context: Context, tensor: Any) -> Iterator[SteppedWeight]:
    """The weights in a tensor that has a gradient: itself, those of a flat parameter, or those of a master copy."""
    gradient = tensor.grad.to_dense() if tensor.grad.is_sparse else tensor.grad
    if (weight := context.models.weights.get(tensor)) is not None:
        members = weight.layout.changed_by(weight, tensor)
        if is_distributed(tensor) or (members == [weight] and weight.layout.shape(tensor) == tensor.shape):
            if (own := piece_of(tensor)) and (grad := piece_of(gradient)) and own.region == grad.region:
                yield SteppedWeight(weight, own.region, own.values, grad.values)
            return
        for member in members:
            if (own := piece_of_weight(member)) and (part := member.local("grad")) is not None:
                yield SteppedWeight(member, own.region, own.values, part.data)
        return
    for find in context.master_parts:
        for parameter, start, offset, length in find(tensor):
            if (weight := context.models.weights.get(parameter)) is None or weight.tensor is None:
                continue
            region = _region_of(weight)
            if len(region.size) == 1:
                length = min(length, math.prod(region.whole) - start)
                region = Region.flat(region.whole, start, length)
            if 0 < length == region.count:
                values, part = (flat.data.reshape(-1)[offset : offset + length] for flat in (tensor, gradient))
                yield SteppedWeight(weight, region, values, part)
