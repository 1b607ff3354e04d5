"""Reads this rank's shard of a weight, and summarises tensors, with no collective and no change of state."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zeroscope.capture.model.parameter import Weight
from zeroscope.trace.events import Gradient, Intent

_BLOCK = 1 << 22
Selection = tuple[range, ...]
"""The indices along each axis."""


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
    """Of its part of the values that were to be summarised."""


class Absence(Enum):
    """Why a rank sends no piece."""

    NOT_KEPT = auto()
    NO_BACKWARD_YET = auto()
    NOT_REDUCED = auto()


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


def _held_indices(tensor: Any) -> list[NDArray[np.int64]]:
    """Along each axis of a DTensor, the indices that this rank keeps."""
    mesh, held = tensor.device_mesh, [sys.modules["torch"].arange(size) for size in tensor.shape]
    # On a mesh of several dimensions the shard is a block, or strided: cut the indices as torch cut the weight.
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


class _Cut(NamedTuple):
    """The first fields of a `Piece`, with the values still a tensor."""

    values: Any
    flat: slice | NDArray[np.int64] | None = None
    axes: tuple[NDArray[np.int64], ...] = ()


class _FlatShard:
    """A run of the flattened tensor's elements."""

    def __init__(self, local: Any, shape: tuple[int, ...], start: int, stop: int) -> None:
        self.shape, self._start, self._stop = shape, start, max(start, min(stop, math.prod(shape)))
        self.local = local.reshape(-1)[: (length := self._stop - start)]
        if len(self.local) < length:
            raise ValueError(f"this rank has {len(self.local)} of the {length} values of its shard in memory")
        self.extent = f"elements {start:,} to {self._stop - 1:,}" if length else "padding only"

    def cut(self, selection: Selection) -> _Cut:
        if selection == tuple(map(range, self.shape)):
            return _Cut(self.local, slice(self._start, self._stop))
        wanted = [np.arange(axis.start, axis.stop, axis.step) for axis in selection]
        offsets = np.ravel_multi_index(np.ix_(*wanted), self.shape).reshape(-1)
        mine = np.flatnonzero((offsets >= self._start) & (offsets < self._stop))
        return _Cut(self.local[sys.modules["torch"].from_numpy(offsets[mine] - self._start)], mine)


class _BlockShard:
    """Some indices along each axis."""

    def __init__(self, local: Any, shape: tuple[int, ...], held: list[NDArray[np.int64]]) -> None:
        own = tuple(map(len, held))
        self.shape, self._held, self.local = shape, held, local if all(own) else local.new_empty(own)
        if tuple(self.local.shape) != own:
            raise ValueError(f"it has the shape {list(local.shape)}, which is not that of this rank's shard")
        self.extent = f"[{', '.join(map(_span, held, shape))}]"

    def cut(self, selection: Selection) -> _Cut:
        values, axes = self.local, []
        for dim, (axis, kept) in enumerate(zip(selection, self._held, strict=True)):
            asked = np.arange(axis.start, axis.stop, axis.step)
            _, there, here = np.intersect1d(asked, kept, assume_unique=True, return_indices=True)
            values = values.index_select(dim, sys.modules["torch"].from_numpy(here).to(values.device))
            axes.append(there)
        return _Cut(values, None, tuple(axes))


def _statistics_in(shard: _FlatShard | _BlockShard, selection: Selection) -> Statistics:
    if selection == tuple(map(range, shard.shape)):
        return statistics(shard.local)
    first, *others = selection
    rows = max(_BLOCK // max(math.prod(map(len, others)), 1), 1)
    blocks = (shard.cut((first[at : at + rows], *others)).values for at in range(0, len(first), rows))
    return sum(map(statistics, blocks), Statistics())


def _piece(shard: _FlatShard | _BlockShard, selection: Selection, summarised: Selection | None) -> Piece:
    values, flat, axes = shard.cut(selection)
    summary = None if summarised is None else _statistics_in(shard, summarised)
    return Piece(to_array(values), flat, axes, shard.extent, summary)


def _refuse_partial(tensor: Any) -> None:
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise ValueError("its values are partial sums, which only a collective would complete")


def _missing_gradient(weight: Weight) -> Absence | None:
    """An engine's buffers keep the last step's gradient, or zeros, until this step's has been reduced into them."""
    if not weight.layout.has_engine or weight.gradients is None:
        return None
    if weight.gradients.state(weight, None, Intent.READ) is not Gradient.MOVED:
        return Absence.NO_BACKWARD_YET
    with weight.layout.quietly():
        in_bucket = weight.layout.capabilities.has_placeholders and weight.tensor.grad is not None
    return Absence.NOT_REDUCED if in_bucket else None


def piece(weight: Weight, part: str, selection: Selection, summarised: Selection | None) -> Piece | Absence:
    """The values in `selection`, and the statistics of those in `summarised`."""
    if part == "grad" and (absence := _missing_gradient(weight)):
        return absence
    fragment = weight.fragment(part) if weight.fragment and part != "weight" else None
    if (local := fragment[1] if fragment else weight.local(part)) is None:
        return Absence.NOT_KEPT
    _refuse_partial(local)
    local, shape, shard = _plain(local), weight.describe().shape, weight.shard()
    if fragment and weight.layout.capabilities.shards:
        raise ValueError("the optimizer splits this rank's shard again, and zeroscope cannot join those parts")
    if fragment:
        return _piece(_FlatShard(local, shape, fragment[0], fragment[0] + local.numel()), selection, summarised)
    if hasattr(weight.tensor, "placements"):
        held = _held_indices(weight.tensor)
    elif shard.dim < 0:
        return _piece(_FlatShard(local, shape, shard.start, shard.stop), selection, summarised)
    else:
        held = [np.arange(size) for size in shape]
        held[shard.dim] = held[shard.dim][shard.start : shard.stop]
    return _piece(_BlockShard(local, shape, held), selection, summarised)


def distributed_piece(tensor: Any) -> Piece | None:
    """All that this rank has of a DTensor. None for a tensor that every rank has whole."""
    _refuse_partial(tensor)
    if all(placement.is_replicate() for placement in getattr(tensor, "placements", ())):
        return None
    shape = tuple(tensor.shape)
    return _piece(_BlockShard(_plain(tensor), shape, _held_indices(tensor)), tuple(map(range, shape)), None)
