"""Measures how two tensors differ, and keeps the twin's notes on it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from zeroscope.capture.values.allowance import rms
from zeroscope.capture.values.pieces import Cut
from zeroscope.capture.values.tape import Entry
from zeroscope.trace.twin_notes import ROUNDED, TWIN, Found, Notes, read_notes, write_notes
from zeroscope.trace.verdict import Moment
from zeroscope.trace.verification import Difference, Quantity

_KEPT_ELEMENTS = 64


def describe(values: Any) -> str:
    return f"norm {rms(values) * math.sqrt(values.numel()):.6g}"


def reversed_signs(like: Any) -> Any:
    """1 and -1 in an irregular order, made without touching the random state."""
    index = torch.arange(like.numel(), device=like.device)
    return ((index * 2654435761 >> 15 & 1) * 2 - 1).view(like.shape).to(like.dtype)


def _gaps(theirs: Any, ours: Any) -> Any:
    """Two NaNs, or two like infinities, are no distance apart."""
    gaps = (theirs.double() - ours.double()).abs().nan_to_num(math.inf, math.inf)
    return gaps.masked_fill_((theirs == ours) | (theirs.isnan() & ours.isnan()), 0)


def _element(cut: Cut, index: int) -> str:
    if len(cut.size) == 1:
        place = torch.unravel_index(torch.tensor(index + cut.start[0], device="cpu"), cut.whole or (1,))
        return str(list(map(int, place)))
    place = torch.unravel_index(torch.tensor(index, device="cpu"), cut.size)
    return str([int(one) + start for one, start in zip(place, cut.start, strict=True)])


def _value(entry: Entry, values: Any, cut: Cut, index: int) -> str:
    """The size of the whole, and the element that differs most."""
    count = math.prod(cut.size)
    if count == 1:
        return f"{float(values[0]):.7g}"
    if entry.sampled:
        return f"norm {float(values[-1]) * math.sqrt(count):.6g}"
    return f"{float(values[index]):.6g} at {_element(cut, index)} ({describe(values)})"


class Differences:
    def __init__(self, folder: Path, run: int, rank: int) -> None:
        self._place, self._rank = (folder, run, rank), rank
        self.notes = Notes()
        self.is_over = False
        """The runs have parted, so there is nothing more to compare."""
        self._repeats = run == ROUNDED
        firsts = read_notes(folder, TWIN, rank).found if self._repeats else []
        self._wanted = next((found for found in firsts if not found.needs_finding), None)

    def write(self) -> None:
        write_notes(*self._place, self.notes)

    def _found(
        self, entry: Entry, sharded: str, unsharded: str, measure: str = "", kept: Any = (), **more: Any
    ) -> Found:
        subject, where = entry.subject, entry.where
        name = "" if subject.quantity is Quantity.INPUT else subject.name
        difference = Difference(
            subject.quantity, self._rank, where.step, sharded, unsharded, subject.model, subject.module, name,
            subject.file, measure, where.site, Moment(self._rank, where.position),
        )  # fmt: skip
        return Found(difference, where.time, subject.key, **dict(kept), **more)

    def add(
        self, entry: Entry, sharded: str, unsharded: str, needs_finding: bool = False, late: bool = False,
        if_ended: bool = False, **more: Any,
    ) -> None:  # fmt: skip
        """`late`: it is reported after its time. `if_ended`: it counts only if both runs reached their ends."""
        if self.is_over and not late:
            return
        if not (needs_finding and any(found.needs_finding for found in self.notes.found)):
            found = self._found(entry, sharded, unsharded, needs_finding=needs_finding, if_ended=if_ended, **more)
            self.notes.found.append(found)
            self.is_over |= not needs_finding
            self.write()

    def is_identical(self, entry: Entry, theirs: Any, ours: Any) -> bool:
        """Every comparison starts here."""
        quantity = entry.subject.quantity
        self.notes.compared[quantity] = self.notes.compared.get(quantity, 0) + 1
        if self._wanted is not None and self._wanted.key == entry.subject.key and self._wanted.indices:
            self.notes.again = tuple(ours[list(self._wanted.indices)].tolist())
            self.is_over = True
            self.write()
            return True
        if not self.notes.has_nan and theirs.is_floating_point() and not math.isfinite(theirs.sum()):
            self._note_not_finite(entry, theirs, ours)
        if theirs.dtype is ours.dtype and torch.equal(theirs, ours):
            return True
        return not bool(_gaps(theirs, ours).any())

    def _note_not_finite(self, entry: Entry, theirs: Any, ours: Any) -> None:
        def words(values: Any) -> str:
            return "NaN" if values.isnan().any() else "infinity" if values.isinf().any() else "finite"

        self.notes.has_nan = words(theirs) == "NaN"
        if self.notes.not_finite is None and words(theirs) != "finite":
            self.notes.not_finite = self._found(entry, words(theirs), words(ours))

    def _report(self, entry: Entry, theirs: Any, ours: Any, gaps: Any, cut: Cut, measure: str, **more: Any) -> None:
        origin = more.pop("origin", 0)
        indices = gaps.topk(min(len(gaps), _KEPT_ELEMENTS)).indices
        sharded, unsharded = (_value(entry, one.double() - origin, cut, int(indices[0])) for one in (theirs, ours))
        kept = {"indices": indices, "sharded": theirs[indices].double(), "unsharded": ours[indices].double()}
        self.add(
            entry,
            sharded,
            unsharded,
            measure=measure,
            kept={name: tuple(one.tolist()) for name, one in kept.items()},
            **more,
        )

    def check_norm(self, entry: Entry, theirs: Any, ours: Any, allowed: float, cut: Cut) -> float:
        """Compare the norm of the difference with `allowed`, and return it as a share of the twin's norm."""
        gaps = _gaps(theirs, ours)
        distance, size = float(gaps.norm()), float(ours.double().nan_to_num(0, 0, 0).norm())
        self.notes.exact &= distance > allowed or entry.subject.quantity is not Quantity.OUTPUT
        if distance > allowed and not self._repeats:
            self._report(entry, theirs, ours, gaps, cut, _measure(distance, allowed, size))
        return distance / size if size and distance <= allowed else 0.0

    def check_elements(self, entry: Entry, theirs: Any, ours: Any, allowed: Any, cut: Cut, **more: Any) -> bool:
        """Whether each element is within its allowance."""
        gaps = _gaps(theirs, ours)
        far = gaps > allowed
        if self._repeats or not bool(far.any()):
            return True
        measure = f"{int(far.sum()):,} of {len(far):,} elements differ by more than rounding"
        self._report(entry, theirs, ours, gaps * far, cut, measure if len(far) > 1 else "", **more)
        return False


def _measure(distance: float, allowed: float, size: float) -> str:
    if not (size and math.isfinite(distance)):
        return ""
    return f"they differ by {100 * distance / size:.3g}%, and rounding explains {100 * allowed / size:.2g}%"
