"""The twin's check of saved tensors: the files of all ranks together must hold what the twin's file holds."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from zeroscope.capture.model.regions import Region, TensorPiece
from zeroscope.simulate.twin.values.comparison import Comparison, count_text, shape_text
from zeroscope.simulate.twin.values.tape import Destination, Entry, RecordedPiece, Save, Subject, ValuesMissing
from zeroscope.trace.twin_notes import Strength, Where
from zeroscope.trace.verification import Quantity

_Report = Callable[[], None]


class _Checked(NamedTuple):
    """The twin's latest save to one destination. Only what a file holds in the end counts, so reports wait."""

    step: int
    path: str
    compared_with: Save | None
    reports: list[_Report]


def _side_by_side(pieces: list[RecordedPiece], whole: tuple[int, ...]) -> list[RecordedPiece] | None:
    """Plain tensors as consecutive slices of a tensor of shape `whole`, in order of rank, if they add up to it."""
    shapes = [piece.region.whole for piece in pieces]
    for dim, length in enumerate(whole):
        fits = all(shape[:dim] + shape[dim + 1 :] == whole[:dim] + whole[dim + 1 :] for shape in shapes)
        if fits and all(len(shape) == len(whole) for shape in shapes) and sum(shape[dim] for shape in shapes) == length:
            placed, offset = [], 0
            for piece, shape in zip(pieces, shapes, strict=True):
                start = tuple(offset if axis == dim else 0 for axis in range(len(whole)))
                placed.append(piece._replace(region=Region(whole, start, shape)))
                offset += shape[dim]
            return placed
    return None


class SaveChecks:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._tapes = comparison, comparison.tapes
        self._checked: dict[str, _Checked] = {}

    def check(self, destination: Destination, tensors: dict[str, TensorPiece], where: Where) -> None:
        save = None if self._comparison.is_over else self._tapes.own.saves.latest.get(destination.key)
        reports: list[_Report] = []
        if save is not None and save.where.step > where.step:
            reports = [partial(self._report_other_step, save, where.step)]
        elif save is not None:
            try:
                reports = self._compare(save, tensors)
            except ValuesMissing:
                reports = [self._comparison.ask_for_replay]
        self._checked[destination.key] = _Checked(where.step, destination.path, save, reports)

    def report(self) -> None:
        comparison, saves = self._comparison, self._tapes.own.saves.latest
        for key, checked in self._checked.items():
            if checked.compared_with is None:
                continue
            comparison.notes.saved_paths.append(checked.path)
            if saves[key] is not checked.compared_with:  # A replay has written it again since.
                self._report_other_step(saves[key], checked.step)
            else:
                for report in checked.reports:
                    report()
        for key, save in saves.items():
            if key not in self._checked and save.tensors:
                comparison.leave_out(f"{os.path.basename(save.destination.path)}, which only the sharded run saved")

    def _whole_file(self, save: Save, name: str = "") -> Entry:
        key, file = f"{save.destination.key}|{name}", os.path.basename(save.destination.path)
        return Entry(Subject(Quantity.SAVED, key, name=name, file=file), save.where)

    def _report_other_step(self, save: Save, step: int) -> None:
        if save.tensors and save.where.step != step:
            entry = self._whole_file(save, next(iter(save.tensors)))
            self._comparison.report(
                entry, f"from step {save.where.step}", f"from step {step}", needs_both_finished=True
            )

    def _compare(self, save: Save, tensors: dict[str, TensorPiece]) -> list[_Report]:
        reports, missing = list[_Report](), []
        for name, twin in tensors.items():
            pieces = self._pieces_on_disk(save, name)
            if name not in save.tensors:
                missing += [] if pieces else [name]
            elif report := self._compare_tensor(save.tensors[name], pieces, twin):
                if report.keywords["strength"] is not Strength.NEEDS_FINDING:
                    return [*reports, report]
                reports = reports or [report]
        if extra := [name for name in save.tensors if name not in tensors]:
            what = f"`{extra[0]}` in {os.path.basename(save.destination.path)}, which the unsharded run does not save"
            reports.append(partial(self._comparison.leave_out, what))
        elif missing:
            entry, shape = self._whole_file(save, missing[0]), shape_text(tensors[missing[0]].region)
            reports.append(partial(self._comparison.report, entry, "missing", shape, strength=Strength.NEEDS_FINDING))
        return reports

    def _compare_tensor(self, entry: Entry, pieces: list[RecordedPiece], twin: TensorPiece) -> partial[None] | None:
        assert entry.region is not None
        region, whole = entry.region, twin.region.whole
        report = partial(self._comparison.report, entry)
        if region.whole == whole and region.is_whole:
            return self._compare_values(entry, [RecordedPiece(self._tapes.own, entry, region)], twin, Strength.ORDINARY)
        # Pieces of a DTensor have their places, and replicas share one. Plain tensors may each be another piece.
        counts = {piece.region if region.whole == whole else id(piece.tape): piece.region.count for piece in pieces}
        if not (held := sum(counts.values())):
            return partial(report, shape_text(region), shape_text(twin.region), strength=Strength.ORDINARY)
        if held < math.prod(whole):
            texts = f"incomplete, with {held:,} of its {math.prod(whole):,} values", f"whole, {shape_text(twin.region)}"
            return partial(report, *texts, "no rank's file has the rest", strength=Strength.LOST_VALUES)
        if region.whole == whole:
            return self._compare_values(entry, pieces, twin, Strength.ORDINARY)
        if placed := _side_by_side(pieces, whole):  # The program may lay its shards out in another order.
            return self._compare_values(entry, placed, twin, Strength.NEEDS_FINDING)
        if region.count < math.prod(whole):
            self._comparison.leave_out(f"the values in {entry.subject.file}, which holds one rank's shards")
            return None
        return partial(report, shape_text(region), shape_text(twin.region), strength=Strength.NEEDS_FINDING)

    def _compare_values(
        self, entry: Entry, pieces: list[RecordedPiece], twin: TensorPiece, strength: Strength
    ) -> partial[None] | None:
        comparison = self._comparison
        pair = comparison.pair(entry, twin, [piece for piece in pieces if piece.region.whole == twin.region.whole])
        if pair is None or not (differing := comparison.beyond_rounding(pair)).any():
            return None
        pair = pair._replace(unsharded=pair.unsharded.clone())  # The program goes on to change its own.
        return partial(comparison.report_values, pair, count_text(differing), differing, strength=strength)

    def _pieces_on_disk(self, own: Save, name: str) -> list[RecordedPiece]:
        """What is left of a tensor once every rank has written. Of two pieces for one place, only one is left."""
        pieces: dict[object, RecordedPiece] = {}
        for tape in self._tapes.all:
            save = tape.saves.counterpart(own, name, self._tapes.own.saves)
            if save is not None and (region := save.tensors[name].region) is not None:
                # A distributed checkpoint takes plain tensors for replicas, and keeps one rank's.
                place = region if save.destination.merges and not region.is_whole else None
                pieces.setdefault((save.destination.path, place), RecordedPiece(tape, save.tensors[name], region))
        return list(pieces.values())
