"""Brings a run that an earlier release recorded up to what the rules expect. It is applied once, on loading."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from msgspec import structs

from zeroscope.syntax.reach import reach
from zeroscope.syntax.readings import follow, reading_of, through_callers, value_read
from zeroscope.syntax.tree import COMPREHENSIONS, called, stored
from zeroscope.trace.events import KEPT_COPIES, Access, AnyDetail, Kind, Reading, Route, Use
from zeroscope.trace.run import FORMAT_VERSION, Catalog, Run


def migrate(run: Run) -> Run:
    """Format 1 did not record what code did with a weight's size, values or copy. Its stored source tells that."""
    if run.format_version > 1:
        return run
    catalog, ranks = run.catalog, []
    details: list[AnyDetail] = list(catalog.details)
    numbers = {detail: number for number, detail in enumerate(details)}
    for rank in run.ranks:
        rows, positions = rank.rows.copy(), rank.positions(Kind.USE)
        pairs, pair_of_row = np.unique(rows[["detail", "stack"]][positions], return_inverse=True)
        renumbered = []
        for number, stack in pairs.tolist():
            use = details[number]
            completed = _completed(catalog, use, stack) if isinstance(use, Use) else use
            if completed not in numbers:
                numbers[completed] = len(details)
                details.append(completed)
            renumbered.append(numbers[completed])
        rows["detail"][positions] = np.array(renumbered, np.int32)[pair_of_row]
        ranks.append(replace(rank, rows=rows))
    return replace(run, catalog=replace(catalog, details=details), ranks=ranks, format_version=FORMAT_VERSION)


def _completed(catalog: Catalog, use: Use, stack: int) -> Use:
    if use.route is Route.EMPTY_COPY:
        use = structs.replace(use, copied_by=_copying_operator(catalog, use.origin_stack))
    if use.access is Access.SHAPE or use.operator == "ds_status":
        reading, lines = _follow_result(catalog, stack, use.operator)
        return structs.replace(use, reading=reading, reaches=tuple(sorted(lines)))
    if use.access is Access.READ and use.route.is_empty(use.state):
        return structs.replace(use, reaches=tuple(sorted(_follow_result(catalog, stack, use.operator)[1])))
    return use


def _copying_operator(catalog: Catalog, stack: int) -> str:
    """The name of the call that made a copy, if it is one that makes copies to be kept."""
    for maker in catalog.stack(stack)[-1:]:
        if maker.is_in("copy"):
            return "deepcopy"
        if (found := stored(maker, catalog.sources)) is not None:
            tree, node = found
            names = (called(outer) for outer in (node, *tree.above(node)))
            return next(
                ("deepcopy" if name == "copy" else name for name in names if name in (*KEPT_COPIES, "copy")), ""
            )
    return ""


def _follow_result(catalog: Catalog, stack: int, operator: str) -> tuple[Reading, frozenset[int]]:
    """What the innermost frame does with the operator's result, and the lines that the result reaches."""
    frames, sources = catalog.stack(stack)[::-1], catalog.sources
    if not frames or (found := stored(frames[0], sources)) is None:
        return Reading.UNKNOWN, frozenset()
    has_file = frames[0].file in sources
    if operator == "ds_status" and not (has_file or frames[0].user):
        return Reading.UNKNOWN, frozenset()
    if (value := value_read(operator, found[1])) is not None:
        callers = [frame for frame in frames if frame.name not in COMPREHENSIONS][1:]
        flows = through_callers(follow(*found, value), (stored(frame, sources) for frame in callers))
        if (reading := reading_of(end for flow in flows for end in flow.ends)) is not Reading.TAKEN:
            return reading, flows[0].checks
    # One line alone cannot show that later lines do not correct the size.
    return Reading.TAKEN if has_file or operator == "ds_status" else Reading.UNKNOWN, reach(*found)
