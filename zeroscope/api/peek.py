"""Puts a weight together from the shards that the ranks send."""

from __future__ import annotations

import difflib
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zeroscope.capture.model.registry import EARLIER
from zeroscope.capture.peek import Absence, Piece, Selection, Statistics
from zeroscope.errors import LiveError
from zeroscope.formatting import ranks_text, shape_text
from zeroscope.trace.catalog import Parameter

Index = int | slice | tuple[int | slice, ...]
MOST_VALUES = 1 << 27
_MAP_SIDE = 128


class NoSuchWeight(LiveError):
    def __init__(self, name: str, near: Sequence[str]) -> None:
        super().__init__(f"no weight is called {name}" + (f"; did you mean {' or '.join(near)}?" if near else ""))
        self.near = near


class NoSuchPart(LiveError):
    def __init__(self, name: str, part: str, absences: Collection[Absence]) -> None:
        if Absence.NOT_REDUCED in absences:
            self.brief = "computed, but not reduced yet"
            why = "Each rank has computed its own, which waits in the reduce bucket until that is full or backward ends"
        elif part == "grad":
            self.brief = "none yet in this step"
            why = "It has one from its part of backward until the optimizer's step"
        else:
            self.brief = "none"
            why = "The parts are weight, grad, master, and after a step the optimizer's states, such as exp_avg"
        super().__init__(f"{name} has no {'reduced ' * (Absence.NOT_REDUCED in absences)}{part} now. {why}")


def find(name: str, weights: Sequence[tuple[str, Parameter]]) -> Parameter:
    """Find a weight by its dotted name or a suffix. Write `Model:name` if two current models share the name."""
    label, _, dotted = name.rpartition(":")
    candidates = [(model, weight) for model, weight in weights if label in ("", model)]
    exact = {weight.key: (model, weight) for model, weight in candidates if dotted in weight.names}
    found = exact or {
        weight.key: (model, weight)
        for model, weight in candidates
        if any(full.endswith(f".{dotted}") for full in weight.names)
    }
    current = [weight for model, weight in found.values() if f"({EARLIER}" not in model or len(found) == 1]
    if len(current) == 1:
        return current[0]
    if found:
        choices = [f"{model}:{weight.name}" for model, weight in found.values()]
        raise LiveError(f"{name} fits {len(choices)} weights, such as {', '.join(choices[:4])}")
    near = difflib.get_close_matches(dotted, [own for _, weight in weights for own in weight.names], 3)
    raise NoSuchWeight(name, near)


def parse_index(text: str) -> Index:
    """What stands between the brackets, such as `0, 8:16`."""
    try:
        parts = [[int(end) if end.strip() else None for end in part.split(":")] for part in text.split(",")]
        return tuple(operator.index(ends[0]) if len(ends) == 1 else slice(*ends) for ends in parts)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise LiveError(f"{text!r} is not an index; write numbers and slices, such as `0, 8:16`") from None


def select(shape: Sequence[int], index: Index | None) -> tuple[Selection, tuple[int, ...]]:
    """The indices along each axis, and the shape of the result."""
    parts = () if index is None else index if isinstance(index, tuple) else (index,)
    if len(parts) > len(shape):
        raise LiveError(f"{len(parts)} indices are too many for the shape {shape_text(shape)}")
    selection, result = [], []
    for size, part in zip(shape, [*parts, *[slice(None)] * len(shape)], strict=False):
        try:
            chosen = range(size)[part if isinstance(part, slice) else operator.index(part)]
        except (IndexError, TypeError, ValueError):
            raise LiveError(f"{part!r} does not index an axis of length {size}") from None
        selection.append(chosen if isinstance(chosen, range) else range(chosen, chosen + 1))
        result += [len(chosen)] if isinstance(chosen, range) else []
    return tuple(selection), tuple(result)


def thin_out(selection: Selection) -> Selection:
    """Few enough indices for a heat map, spread evenly."""
    sides = [_MAP_SIDE] + [max(round(_MAP_SIDE ** (1 / max(len(selection) - 1, 1))), 2)] * (len(selection) - 1)
    sides = [_MAP_SIDE * 4] if len(selection) == 1 else sides
    return tuple(axis[:: math.ceil(len(axis) / side) or 1] for axis, side in zip(selection, sides, strict=False))


def assemble(pieces: Mapping[int, Piece], selection: Selection) -> tuple[NDArray[Any], NDArray[np.int16]]:
    """The values, and for each the lowest rank that holds it, or -1."""
    shape = tuple(map(len, selection))
    values = np.zeros(shape, np.result_type(*(piece.values.dtype for piece in pieces.values())))
    owners = np.full(shape, -1, np.int16)
    for rank, piece in sorted(pieces.items(), reverse=True):
        for whole, own in ((values, piece.values), (owners, rank)):
            if piece.flat is not None:
                whole.reshape(-1)[piece.flat] = own
            else:
                whole[np.ix_(*piece.axes)] = own
    return values, owners


def _axis_text(axis: range, size: int) -> str:
    if len(axis) == 1 or axis == range(size):
        return ":" if len(axis) == size else str(axis[0])
    return f"{axis.start}:{axis.stop if axis.stop >= 0 else ''}" + f":{axis.step}" * (axis.step != 1)


@dataclass(frozen=True)
class Summary:
    """A weight, or a slice of it, at a glance. The statistics cover all of that; `values` may be an even sample."""

    name: str
    part: str
    weight: Parameter
    shards: dict[int, tuple[str, Statistics]]
    """For each rank, the part that it keeps and its statistics."""
    selection: Selection
    values: NDArray[Any]
    owners: NDArray[np.int16]
    covered: Selection
    """What the statistics are of."""

    @property
    def _is_slice(self) -> bool:
        return self.covered != tuple(map(range, self.weight.shape))

    @property
    def statistics(self) -> Statistics:
        distinct = dict(self.shards[rank] for rank in sorted(self.shards, reverse=True))
        return sum(distinct.values(), Statistics())

    @property
    def disagrees(self) -> bool:
        """Ranks that keep the same part have different values in it."""
        return len(set(self.shards.values())) > len({extent for extent, _ in self.shards.values()})

    @property
    def brief(self) -> str:
        return str(self.statistics) + " (the lowest rank's; the ranks differ)" * self.disagrees

    @property
    def title(self) -> str:
        what = self.name if self.part == "weight" else f"{self.part} of {self.name}"
        index = ", ".join(map(_axis_text, self.covered, self.weight.shape))
        return f"{what} {shape_text(self.weight.shape)}" + f", slice [{index}]" * self._is_slice

    def rows(self) -> list[tuple[str, str, str]]:
        """Rows of (ranks, part, statistics): the full weight first, then each set of ranks that hold the same part."""
        holders: dict[tuple[str, Statistics], list[int]] = {}
        for rank, shard in sorted(self.shards.items()):
            holders.setdefault(shard, []).append(rank)
        whole = self.statistics
        missing = "" if whole.count == (size := math.prod(map(len, self.covered))) else f" of {size:,}"
        lead = "{:,} in its " if self._is_slice else ""
        shards = [
            (ranks_text(ranks), lead.format(numbers.count) + extent, str(numbers))
            for (extent, numbers), ranks in holders.items()
        ]
        return [("slice" if self._is_slice else "whole", f"{whole.count:,}{missing} elements", self.brief), *shards]

    def __repr__(self) -> str:
        rows = self.rows()
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join([self.title, *(f"  {who:<{first}}  {part:<{second}}  {text}" for who, part, text in rows)])

    def html(self, inline: bool = True) -> str:
        from zeroscope.api.display.heat_map import Sample, render

        return render(Sample(self.title, self.selection, self.values, self.owners), self.rows(), inline)

    def _repr_html_(self) -> str:
        return self.html(inline=False)
