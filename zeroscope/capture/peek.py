"""Reads this rank's shard of a weight, and summarises tensors, with no collective and no change of state."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zeroscope.capture.model.parameter import Weight

_BLOCK = 1 << 22


@dataclass(frozen=True)
class Statistics:
    """Of the finite values; `count` includes the others."""

    count: int = 0
    finite: int = 0
    zeros: int = 0
    total: float = 0.0
    squares: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(
            self.count + other.count, self.finite + other.finite, self.zeros + other.zeros, self.total + other.total,
            self.squares + other.squares, min(self.minimum, other.minimum), max(self.maximum, other.maximum),
        )  # fmt: skip

    @property
    def mean(self) -> float:
        return self.total / self.finite if self.finite else math.nan

    @property
    def std(self) -> float:
        return math.sqrt(max(self.squares / self.finite - self.mean**2, 0)) if self.finite else math.nan

    def __str__(self) -> str:
        words = [f"mean {self.mean:.3g}, std {self.std:.3g}, from {self.minimum:.3g} to {self.maximum:.3g}"]
        lost = [f"{self.count - self.finite:,} not finite"] if self.finite < self.count else []
        return ", ".join((words if self.finite else []) + lost) or "no values"


@dataclass(frozen=True)
class Piece:
    """This rank's values among those that were asked for."""

    values: NDArray[Any]
    flat: slice | NDArray[np.int64] | None
    """Where they go in the flattened selection, when the weight is cut flat."""
    axes: tuple[NDArray[np.int64], ...]
    """Otherwise, where they go along each of its axes."""
    extent: str
    """Which part of the weight the rank keeps, in words; equal on replicas."""
    statistics: Statistics | None = None
    """Of its whole shard."""


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].Tensor)


def _plain(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor).detach()


def _has_values(tensor: Any) -> bool:
    """FSDP2 frees a gathered weight's storage and keeps its shape; reading it would end the process."""
    if tensor.is_meta or tensor.layout != sys.modules["torch"].strided:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def to_array(tensor: Any) -> NDArray[Any]:
    """A copy. The types that NumPy lacks, such as bfloat16, become float32, which holds them exactly."""
    tensor = _plain(tensor)
    if not _has_values(tensor):
        raise ValueError(f"this {describe(tensor)} cannot become an array")
    try:
        return np.array(tensor.numpy(force=True))
    except TypeError:
        return np.array(tensor.float().numpy(force=True))


def statistics(tensor: Any) -> Statistics:
    found = Statistics()
    for block in tensor.reshape(-1).split(_BLOCK):
        values = to_array(block.abs() if block.is_complex() else block).astype(np.float64)
        good = values[np.isfinite(values)]
        found += Statistics(
            len(values), len(good), int((good == 0).sum()), float(good.sum()), float(np.square(good).sum()),
            float(good.min(initial=math.inf)), float(good.max(initial=-math.inf)),
        )  # fmt: skip
    return found


def describe(tensor: Any, weight: Weight | None = None) -> str:
    """One line, such as `float32[4, 16]: mean 0.01, std 0.98, from -2.4 to 2.9`."""
    local, dtype = _plain(tensor), str(tensor.dtype).removeprefix("torch.")
    shape = list(weight.describe().shape if weight else tensor.shape)
    head = f"{dtype}{shape}" + (f" on {local.device}" if local.device.type != "cpu" else "")
    if weight is not None and not local.numel() and all(shape):
        return f"{head}, partitioned: peek at {weight.describe().name} for its values"
    if list(local.shape) != shape:
        head += f", of which this rank has {list(local.shape)}"
    if not _has_values(local):
        return f"{head} without values in memory"
    if local.numel() > 4 or local.is_complex():
        return f"{head}: {statistics(local)}"
    values = ", ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in local.reshape(-1).tolist())
    return f"{head}: {values or 'empty'}"


def _held_indices(weight: Weight, shape: tuple[int, ...]) -> list[NDArray[np.int64]]:
    """Along each axis, the indices that this rank keeps."""
    torch, tensor, shard = sys.modules["torch"], weight.tensor, weight.shard()
    held = [torch.arange(size) for size in shape]
    if not hasattr(tensor, "placements"):
        held[shard.dim] = held[shard.dim][shard.start : shard.stop]
    else:
        # On a mesh of several dimensions the shard is a block, or strided: cut the indices as torch cut the weight.
        mesh = tensor.device_mesh
        for axis, (placement, coordinate) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
            if (dim := getattr(placement, "dim", None)) is not None:
                line = held[dim].view([1] * dim + [-1])
                pieces, _ = placement._split_tensor(line, mesh.size(axis), with_padding=False)
                held[dim] = pieces[coordinate].reshape(-1)
    return [indices.numpy() for indices in held]


def _span(indices: NDArray[np.int64], size: int) -> str:
    if len(indices) in (0, size):
        return ":" if len(indices) else "0:0"
    strided = " in parts" if indices[-1] - indices[0] + 1 != len(indices) else ""
    return f"{indices[0]}:{indices[-1] + 1}{strided}"


def piece(weight: Weight, part: str, selection: tuple[range, ...], summarise: bool) -> Piece | None:
    """None when this rank keeps no such part: no gradient yet, or no optimizer state of that name."""
    fragment = weight.fragment(part) if weight.fragment and part != "weight" else None
    if (local := fragment[1] if fragment else weight.local(part)) is None:
        return None
    if any(placement.is_partial() for placement in getattr(local, "placements", ())):
        raise ValueError("its values are partial sums, which only a collective would complete")
    torch, local = sys.modules["torch"], _plain(local)
    shape, shard = weight.describe().shape, weight.shard()
    wanted = [np.arange(axis.start, axis.stop, axis.step) for axis in selection]
    if fragment and weight.layout.capabilities.shards:
        raise ValueError("the optimizer splits this rank's shard again, and zeroscope cannot join those parts")
    if fragment or (shard.dim < 0 and not hasattr(weight.tensor, "placements")):
        start, stop = (fragment[0], fragment[0] + local.numel()) if fragment else (shard.start, shard.stop)
        stop = min(stop, math.prod(shape))
        local = local.reshape(-1)[: max(stop - start, 0)]
        if len(local) < stop - start:
            raise ValueError(f"this rank has {len(local)} of the {stop - start} values of its shard in memory")
        extent = f"elements {start:,} to {stop - 1:,}" if stop > start else "padding only"
        summary = statistics(local) if summarise else None
        if selection == tuple(map(range, shape)):
            return Piece(to_array(local), slice(start, max(start, stop)), (), extent, summary)
        offsets = np.ravel_multi_index(np.ix_(*wanted), shape).reshape(-1)
        mine = np.flatnonzero((offsets >= start) & (offsets < stop))
        return Piece(to_array(local[torch.from_numpy(offsets[mine] - start)]), mine, (), extent, summary)
    held = _held_indices(weight, shape)
    if not all(map(len, held)):
        local = local.new_empty([len(indices) for indices in held])
    if tuple(local.shape) != tuple(map(len, held)):
        raise ValueError(f"it has the shape {list(local.shape)}, which is not that of this rank's shard")
    values, axes = local, []
    for dim, (asked, kept) in enumerate(zip(wanted, held, strict=True)):
        _, there, here = np.intersect1d(asked, kept, assume_unique=True, return_indices=True)
        values = values.index_select(dim, torch.from_numpy(here).to(values.device))
        axes.append(there)
    extent = f"[{', '.join(map(_span, held, shape))}]"
    return Piece(to_array(values), None, tuple(axes), extent, statistics(local) if summarise else None)
