"""What a twin's checks share: the tapes, the allowance, and the notes on what has differed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, NamedTuple

import torch

from zeroscope.capture.model.regions import Region, TensorPiece
from zeroscope.simulate.twin.values import measuring
from zeroscope.simulate.twin.values.allowance import Allowance
from zeroscope.simulate.twin.values.tape import Entry, RecordedPiece, Subject, Tapes, ValuesMissing, assemble
from zeroscope.trace.twin_notes import Mismatch, Notes, Role, Strength, read_notes, replay_marker, write_notes
from zeroscope.trace.verdict import Moment
from zeroscope.trace.verification import Difference, Quantity

ULPS: Final = 4
"""The roundings allowed in a weight. A program may add to a weight and subtract again, as LoRA's merge does."""
_KEPT_ELEMENTS: Final = 64


class Pair(NamedTuple):
    """One tensor in both runs, flat and on the CPU."""

    entry: Entry
    region: Region
    sharded: Any
    unsharded: Any

    @property
    def roundoff(self) -> float:
        return max(measuring.roundoff(self.entry.dtype), measuring.roundoff(self.unsharded.dtype))


def norm_text(values: Any) -> str:
    return f"norm {measuring.norm(values):.6g}"


def shape_text(region: Region) -> str:
    return f"of shape {list(region.whole)}"


def _element_text(region: Region, index: int) -> str:
    if len(region.size) == 1:
        place = torch.unravel_index(torch.tensor(index + region.start[0], device="cpu"), region.whole or (1,))
        return str(list(map(int, place)))
    place = torch.unravel_index(torch.tensor(index, device="cpu"), region.size)
    return str([int(offset) + start for offset, start in zip(place, region.start, strict=True)])


def _value_text(pair: Pair, values: Any, index: int) -> str:
    """The element that differs most, and the norm of all."""
    if pair.region.count == 1:
        return f"{float(values[0]):.7g}"
    if pair.entry.sampled:
        return f"norm {float(values[-1]) * math.sqrt(pair.region.count):.6g}"
    return f"{float(values[index]):.6g} at {_element_text(pair.region, index)} ({norm_text(values)})"


def _finiteness(values: Any) -> str:
    return "NaN" if values.isnan().any() else "infinity" if values.isinf().any() else "finite"


class Comparison:
    def __init__(self, folder: Path, tape_folder: Path, role: Role, rank: int, ranks: int) -> None:
        self._folder, self._tape_folder, self.rank = folder, tape_folder, rank
        self.role, self.ranks = role, ranks
        self.tapes, self.allowance, self.notes = Tapes(tape_folder, rank, ranks), Allowance(ranks), Notes()
        self.is_over = False
        """A value has differed, so all later ones may, and nothing more is compared."""
        earlier = read_notes(folder, Role.TWIN, rank).mismatches if role is not Role.TWIN else []
        self._to_confirm = next((found for found in earlier if found.strength is not Strength.NEEDS_FINDING), None)

    def write_notes(self) -> None:
        write_notes(self._folder, self.role, self.rank, self.notes)

    def cannot_reproduce(self, why: str) -> None:
        if why not in self.notes.limits and not self.is_over:
            self.notes.limits.append(why)

    def leave_out(self, what: str) -> None:
        if what not in self.notes.left_out:
            self.notes.left_out.append(what)

    def entry(self, subject: Subject) -> Entry | None:
        return None if self.is_over else self.tapes.own.entries.get(subject.key)

    def ask_for_replay(self) -> None:
        """The launcher ends this twin when it sees the marker. In turns, only a full disk leads here."""
        self.is_over = True
        self.notes.gaps.append(f"step {self.notes.steps} and later steps, because the temporary folder is full")
        replay_marker(self._tape_folder).touch()

    @contextmanager
    def reading_values(self) -> Iterator[None]:
        try:
            yield
        except ValuesMissing:
            self.ask_for_replay()

    def pair(self, entry: Entry, twin: TensorPiece, pieces: list[RecordedPiece] | None = None) -> Pair | None:
        """Count a comparison, and give both runs' values unless they are identical. Their shapes must be equal."""
        quantity, unsharded = entry.subject.quantity, twin.values.reshape(-1).cpu()
        self.notes.compared[quantity] = self.notes.compared.get(quantity, 0) + 1
        if self._to_confirm and self._to_confirm.key == entry.subject.key and self._to_confirm.indices:
            self.notes.repeated_values = tuple(unsharded[list(self._to_confirm.indices)].tolist())
            self.is_over = True
            self.write_notes()
            return None
        sharded = assemble(pieces or self.tapes.pieces(entry), TensorPiece(twin.region, unsharded))
        if not self.notes.has_nan and sharded.is_floating_point() and not math.isfinite(sharded.sum()):
            self.notes.has_nan = (state := _finiteness(sharded)) == "NaN"
            if self.notes.not_finite is None and state != "finite":
                self.notes.not_finite = self._mismatch(entry, state, _finiteness(unsharded))
        return None if sharded is unsharded else Pair(entry, twin.region, sharded, unsharded)

    def has_same_shape(self, entry: Entry, region: Region, strength: Strength = Strength.ORDINARY) -> bool:
        """Another shape is reported."""
        assert entry.region is not None
        if entry.region.whole != region.whole:
            self.report(entry, shape_text(entry.region), shape_text(region), strength=strength)
        return entry.region.whole == region.whole

    def beyond_rounding(self, pair: Pair) -> Any:
        """For a tensor that the program keeps or saves: a mask of the elements that differ by more than rounding."""
        relative = ULPS * pair.roundoff
        if relative and pair.entry.subject.quantity is not Quantity.WEIGHT:  # It may hold computed statistics.
            relative = max(relative, self.notes.allowance, self.allowance.relative())
        typical = measuring.distance(pair.unsharded, pair.unsharded).size / math.sqrt(max(len(pair.unsharded), 1))

        def allowed(chunk: slice) -> Any:
            return relative * (measuring.finite(pair.unsharded[chunk]).abs() + typical)

        return measuring.beyond(pair.sharded, pair.unsharded, allowed)

    def _mismatch(self, entry: Entry, sharded: str, unsharded: str, measure: str = "", /, **more: Any) -> Mismatch:
        subject, where = entry.subject, entry.where
        name = "" if subject.quantity is Quantity.INPUT else subject.name
        difference = Difference(
            subject.quantity, self.rank, where.step, sharded, unsharded, subject.model, subject.module, name,
            subject.file, measure, where.site, Moment(self.rank, where.position),
        )  # fmt: skip
        return Mismatch(difference, where.time, subject.key, **more)

    def report(self, entry: Entry, sharded: str, unsharded: str, measure: str = "", /, **more: Any) -> None:
        """`more` are fields of `Mismatch`. Of the mismatches that need a finding, only the first is kept."""
        if self.is_over and entry.subject.quantity is not Quantity.SAVED:  # Saves are reported at the end.
            return
        mismatch = self._mismatch(entry, sharded, unsharded, measure, **more)
        if mismatch.strength is not Strength.NEEDS_FINDING:
            self.is_over = True
        elif any(earlier.strength is Strength.NEEDS_FINDING for earlier in self.notes.mismatches):
            return
        self.notes.mismatches.append(mismatch)
        self.write_notes()

    def report_values(self, pair: Pair, measure: str, among: Any = None, before: Any = 0, **more: Any) -> None:
        """Report the elements that differ most, of those in the mask `among`. With `before`, as changes from it."""
        if self.role is Role.PERTURBED:  # Its values differ on purpose.
            return
        errors = measuring.errors(pair.sharded, pair.unsharded)
        if among is not None:
            errors.masked_fill_(~among, 0)
        indices = errors.topk(min(len(errors), _KEPT_ELEMENTS)).indices
        both = pair.sharded, pair.unsharded
        texts = [_value_text(pair, values.double() - before, int(indices[0])) for values in both]
        sharded, unsharded = (tuple(values[indices].double().tolist()) for values in both)
        kept = {"indices": tuple(indices.tolist()), "sharded": sharded, "unsharded": unsharded}
        self.report(pair.entry, texts[0], texts[1], measure, **kept, **more)


def count_text(differing: Any) -> str:
    count = len(differing)
    return f"{int(differing.sum()):,} of {count:,} elements differ by more than rounding" if count > 1 else ""


def error_text(error: float, allowed: float, size: float) -> str:
    if not (size and math.isfinite(error)):
        return ""
    return f"they differ by {100 * error / size:.3g}%, and rounding explains {100 * allowed / size:.2g}%"


def factor_text(factor: float) -> str:
    digits = 2 + max(math.ceil(-math.log10(abs(factor - 1))), 1)
    return f"it is {factor:.{digits}g} times the unsharded one, and rounding gives no such common factor"
