"""The batches that a dry run trained on, and whether the job's later ones may be larger."""

from __future__ import annotations

from collections import defaultdict
from math import prod

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.formatting import shape_text
from zeroscope.trace.catalog import Shape
from zeroscope.trace.events import Call, Kind, Phase, PhaseChange, Rows
from zeroscope.trace.run import Run


def _first_inputs(run: Run) -> list[tuple[int, Shape, bool]]:
    """For each forward pass: its step, the shape of its first input, and whether a backward came next."""
    rank, details = run.ranks[0], run.catalog.details
    changes = [
        event for event in run.events(rank, rank.positions(Kind.PHASE)) if event.detail != PhaseChange(Phase.BETWEEN)
    ]
    entries, found = rank.positions(Kind.ENTER), []
    for change, following in zip(changes, [*changes[1:], None], strict=False):
        at = int(np.searchsorted(entries, change.position))
        if change.detail == PhaseChange(Phase.FORWARD) and at < len(entries):
            call = details[rank.rows["detail"][entries[at]]]
            if isinstance(call, Call) and call.shapes:
                trains = following is not None and following.detail == PhaseChange(Phase.BACKWARD)
                found.append((change.subject, call.shapes[0], trains))
    return found


class Batches:
    def __init__(self, context: Context) -> None:
        run = context.run
        assert run is not None
        inputs = _first_inputs(run)
        self._by_step: dict[int, set[Shape]] = defaultdict(set)
        for step, shape, _ in [entry for entry in inputs if entry[2]] or inputs:
            self._by_step[step].add(shape)
        shapes = {shape for shapes in self._by_step.values() for shape in shapes}
        self.largest: Shape = max(sorted(shapes), key=prod, default=())
        self._smallest: Shape = min(sorted(shapes), key=prod, default=())
        self._data = [detail for detail in run.catalog.details if isinstance(detail, Rows)]

    @property
    def has_longest_rows(self) -> bool:
        return any(rows.were_all_read and rows.vary for rows in self._data)

    def _vary(self) -> bool:
        """From step to step. An epoch's last batch may have fewer rows."""
        steps = {frozenset(shapes) for shapes in self._by_step.values()}
        row_shapes = {frozenset(shape[1:] for shape in shapes) for shapes in steps}
        return len(row_shapes) > 1 or len(steps) > 2

    def doubt(self) -> str:
        """Why a batch that did not run may need more."""
        unread = [rows for rows in self._data if not rows.were_all_read]
        limit = max((rows.most_tokens for rows in unread), default=0)
        if limit > max(self.largest, default=0):
            return f"the configuration allows rows of {limit:,} tokens (make the data that long)"
        if any(rows.vary for rows in unread) or (self._vary() and (unread or not self.has_longest_rows)):
            seen = f", from {shape_text(self._smallest)} on," if self._smallest != self.largest else ""
            return f"the batches vary in size{seen} and a later one may be larger (pad them all to the longest)"
        return ""
