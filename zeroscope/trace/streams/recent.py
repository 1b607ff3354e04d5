"""Keeps a light stream bounded. Once it is long, its events go to pages beside it, of which two exist at a time.

Before a page is deleted, its steps that have a new use or fact are copied to the stream. Definitions always go there.
"""

from __future__ import annotations

import contextlib
import re
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

import numpy as np
from numpy.typing import NDArray

from zeroscope.trace.events import Kind, LightCall
from zeroscope.trace.light import Light, StepRange
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import ROW, Rows, Run
from zeroscope.trace.streams.stream import TEXT, StreamWriter

FIRST_STEPS: Final = 5
"""They are watched in full, and kept."""
PAGE_BYTES: Final = 4 * 2**20
_LONGEST_START: Final = 16
"""Pages' worth. A stream that is so long within its first steps starts to drop events even so."""
_SUFFIX: Final = ".zeroscope-recent"
_LARGEST_PAGE: Final = 64 * 2**20


def _page_path(stream: Path, number: int) -> Path:
    return stream.with_suffix(f".{number}{_SUFFIX}")


def _events_in(path: Path) -> Rows:
    rows: Rows = np.fromfile(path, ROW)
    rows = rows[: len(rows) if rows["kind"].all() else int((rows["kind"] == 0).argmax())]
    events: Rows = rows[rows["kind"] != TEXT]
    return events


def _steps_of(rows: Rows) -> NDArray[np.int32]:
    phases = np.flatnonzero(rows["kind"] == Kind.PHASE)
    return np.append(0, rows["subject"][phases])[np.searchsorted(phases, np.arange(len(rows)), side="right")]


class Pages:
    def __init__(self, path: Path, stream: StreamWriter, is_routine: Callable[[int], bool]) -> None:
        """`is_routine` tells by its number whether a detail is never a reason to keep a step."""
        self._path, self._stream, self._is_routine = path, stream, is_routine
        self._count = 0
        self._seen: set[tuple[int, int, int]] = set()
        self._kept_steps: set[int] = set()

    def is_due(self, current: StreamWriter, step: int) -> bool:
        is_start = current is self._stream and step < FIRST_STEPS
        return current.size >= PAGE_BYTES * (_LONGEST_START if is_start else 1)

    def begin(self, phase: bytes) -> StreamWriter:
        """A new page, which opens with the row of the present phase, so that its events have their step."""
        page = StreamWriter(_page_path(self._path, self._count))
        page.write(phase)
        self._count += 1
        return page

    def retire(self, full: StreamWriter) -> None:
        """`full` was written before the newest page. The page before it goes."""
        if full is self._stream:
            self._new_steps(_events_in(self._path))
            return
        full.close()
        if self._count > 2:
            rows = _events_in(oldest := _page_path(self._path, self._count - 3))
            steps = self._new_steps(rows)
            for row in rows[np.isin(steps, list(self._kept_steps))]:
                self._stream.write(row.tobytes())
            if self._stream.error is None:
                oldest.unlink()

    def _new_steps(self, rows: Rows) -> NDArray[np.int32]:
        """Note the steps to keep, and give each row's step. What became of a write shows in the step after it."""
        steps, chosen = _steps_of(rows), np.flatnonzero(np.isin(rows["kind"], (Kind.USE, Kind.FACT)))
        self._kept_steps &= {*steps[:1].tolist(), *(steps[:1] + 1).tolist()} - {0}
        for event, step in zip(
            rows[chosen][["subject", "detail", "stack"]].tolist(), steps[chosen].tolist(), strict=True
        ):
            if event not in self._seen and not self._is_routine(event[1]):
                self._seen.add(event)
                self._kept_steps |= {step, step + 1}
        return steps


def read_pages(stream: Path) -> Rows:
    """Read them before the stream itself, which then has every definition that they need."""
    name = re.compile(rf"{re.escape(stream.stem)}\.(\d{{1,9}}){_SUFFIX}")
    found = (name.fullmatch(path.name) for path in stream.parent.glob(f"{stream.stem}.*{_SUFFIX}"))
    pages: list[Rows] = []
    for number in sorted(int(match[1]) for match in found if match)[-3:]:
        with contextlib.suppress(FileNotFoundError):  # The rank has just retired it.
            status = (path := _page_path(stream, number)).stat()
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_PAGE:
                raise TraceError(f"cannot read {path}: it is not a page of a light stream")
            pages.append(_events_in(path)[bool(pages) :])
    return np.concatenate([np.empty(0, ROW), *pages])


def with_pages(kept: Rows, recent: Rows) -> Rows:
    """The stream can hold copies of the oldest page's rows, and after a full disk, later ones."""
    if not len(recent):
        return kept
    return np.concatenate([kept[kept["time"] < recent["time"][0]], recent, kept[kept["time"] > recent["time"][-1]]])


def _ranges(pairs: Iterable[tuple[int, int]]) -> tuple[StepRange, ...]:
    ranges: list[StepRange] = []
    for first, last in sorted(pairs):
        if ranges and first <= ranges[-1].last + 1:
            ranges[-1] = StepRange(ranges[-1].first, max(last, ranges[-1].last))
        else:
            ranges.append(StepRange(first, last))
    return tuple(ranges)


def light_steps(run: Run) -> Light:
    codes = [code for code, detail in enumerate(run.catalog.details) if isinstance(detail, LightCall)]
    light: set[int] = set()
    dropped: set[tuple[int, int]] = set()
    for rank in run.ranks:
        light.update(rank.steps(np.flatnonzero(np.isin(rank.rows["detail"], codes))).tolist())
        steps = np.unique(rank.rows["subject"][rank.positions(Kind.PHASE)])
        # The steps on both sides of a gap can have lost a part.
        dropped.update((int(steps[at]), int(steps[at + 1])) for at in np.flatnonzero(np.diff(steps) > 1))
    return Light(_ranges((step, step) for step in light), _ranges(dropped))
