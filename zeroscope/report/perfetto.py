"""The run in the Trace Event format that ui.perfetto.dev opens: a process for each rank, a track for each weight."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Final, NamedTuple

from zeroscope.analysis.explain.event_text import tell
from zeroscope.analysis.state import resident_bytes
from zeroscope.report.pieces.gaps import Gap, gaps
from zeroscope.trace.catalog import innermost_user_frame
from zeroscope.trace.events import Call, Change, Collective, Event, Kind, PhaseChange, State, Use
from zeroscope.trace.run import Rank, Run
from zeroscope.trace.verdict import Verdict

_Track = tuple[int, str]
"""Where it sorts, and its name."""
_FINDINGS, _STEPS, _FORWARD, _BACKWARD, _WAITS, _COLLECTIVES, _FACTS = enumerate(
    ("findings", "steps", "forward", "backward", "waits", "collectives", "other events")
)
_FIRST_WEIGHT: Final = 10


class _Slice(NamedTuple):
    start: int
    end: int | None
    """None for an instant."""
    name: str
    arguments: dict[str, object]


class _Tracks:
    """One rank's events, as slices by track."""

    def __init__(self, run: Run, end: int) -> None:
        self.run, self.end = run, end
        self.slices: dict[_Track, list[_Slice]] = defaultdict(list)
        self._open: dict[tuple[_Track, object], list[int]] = defaultdict(list)

    def _begin(self, track: _Track, key: object, event: Event, name: str, until: int | None, **told: object) -> None:
        """A slice that lasts `until` then, unless a later event ends it."""
        if event.stack >= 0 and (frame := innermost_user_frame(self.run.catalog.stack(event.stack))):
            told["site"] = frame.place
        self._open[track, key].append(len(self.slices[track]))
        self.slices[track].append(_Slice(event.time, until, name, told))

    def _finish(self, track: _Track, key: object, event: Event) -> None:
        if started := self._open.get((track, key)):
            at = started.pop()
            self.slices[track][at] = self.slices[track][at]._replace(end=event.time)
            if not started:
                del self._open[track, key]

    def _weight(self, weight: int) -> _Track:
        found = self.run.catalog.parameters[weight]
        return _FIRST_WEIGHT + weight, f"{self.run.catalog.models[found.model].label}: {found.name}"

    def leave_out(self, gap: Gap, event: Event) -> None:
        """Every slice ends at a gap. Only the weights' states are known after it."""
        still_open, self._open = self._open, defaultdict(list)
        for (track, key), started in still_open.items():
            slices = self.slices[track]
            for at in started:
                if (span := slices[at]).end is None:
                    continue
                slices[at] = span._replace(end=gap.start)
                if track[0] >= _FIRST_WEIGHT:
                    self._open[track, key].append(len(slices))
                    slices.append(span._replace(start=gap.end))
        self.slices[_STEPS].append(_Slice(gap.start, gap.end, gap.label, {"what": tell(self.run, event)}))

    def take(self, event: Event) -> None:
        catalog = self.run.catalog
        match event.detail:
            case PhaseChange(phase):
                self._finish(_STEPS, None, event)
                self._begin(_STEPS, None, event, phase, self.end, step=event.subject)
            case Call(shapes, backward):
                track = _BACKWARD if backward else _FORWARD
                if event.kind is Kind.EXIT:
                    self._finish(track, event.subject, event)
                else:
                    name = catalog.module_name(event.subject)
                    self._begin(track, event.subject, event, name, None if backward else self.end, shapes=str(shapes))
            case Change(state, cause):
                track = self._weight(event.subject)
                self._finish(track, None, event)
                sharded = catalog.parameters[event.subject].capabilities.shards
                if state is not State.PARTITIONED:
                    self._begin(track, None, event, state if sharded else "whole", self.end, cause=cause)
            case Collective() as collective:
                key = collective.group, event.subject
                if event.kind is Kind.COLLECTIVE:
                    self._begin(_COLLECTIVES, key, event, collective.operation, None, what=tell(self.run, event))
                elif event.kind is Kind.WAIT:
                    self._begin(_WAITS, key, event, f"wait for {collective.operation}", self.end)
                else:
                    self._finish(_COLLECTIVES, key, event)
                    self._finish(_WAITS, key, event)
            case Use(access, operator):
                name = f"{access}: {operator}"
                self._begin(self._weight(event.subject), Use, event, name, None, what=tell(self.run, event))
            case fact:
                self._begin(_FACTS, None, event, type(fact).__name__, None, what=tell(self.run, event))


def _in_lanes(slices: list[_Slice], nest: bool) -> Iterator[tuple[int, _Slice]]:
    """Perfetto drops slices that overlap on a track without nesting, so those go to further lanes."""
    lanes: list[list[int]] = []
    for span in sorted(slices, key=lambda span: (span.start, -(span.start if span.end is None else span.end))):
        if span.end is None:
            yield 0, span
            continue
        for number, ends in enumerate([*lanes, []]):
            while ends and ends[-1] <= span.start:
                ends.pop()
            if not ends or (nest and span.end <= ends[-1]):
                lanes[number : number + 1] = [ends]
                ends.append(span.end)
                yield number, span
                break


def _rank_events(run: Run, verdict: Verdict, rank: Rank, end: int, first_thread: int) -> Iterator[dict[str, object]]:
    tracks, pid = _Tracks(run, end), rank.rank + 1  # Perfetto takes process 0 for the kernel's idle task.
    left_out = gaps(run, rank)
    for event in run.events(rank):
        if gap := left_out.get(event.position):
            tracks.leave_out(gap, event)
        else:
            tracks.take(event)
    for finding in verdict.findings:
        for moment in finding.moments:
            if moment.rank == rank.rank:
                told: dict[str, object] = {"what": finding.title, "site": finding.site.place if finding.site else ""}
                time = int(rank.rows["time"][moment.position])
                tracks.slices[_FINDINGS].append(_Slice(time, None, f"{finding.severity}[{finding.kind}]", told))
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"rank {rank.rank}"}}
    threads: dict[tuple[_Track, int], int] = {}
    for track, slices in sorted(tracks.slices.items()):
        for lane, span in _in_lanes(slices, nest=track != _COLLECTIVES):
            if (track, lane) not in threads:
                tid = threads[track, lane] = first_thread + len(threads)
                yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": track[1]}}
                yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_sort_index", "args": {"sort_index": tid}}
            shape = {"ph": "i", "s": "t"} if span.end is None else {"ph": "X", "dur": span.end - span.start}
            place = {"pid": pid, "tid": threads[track, lane], "ts": span.start}
            yield {**shape, **place, "name": span.name, "cat": "zeroscope", "args": span.arguments}
    positions, sizes = resident_bytes(run, rank)
    for time, size in zip(rank.rows["time"][positions].tolist(), sizes.tolist(), strict=True):
        yield {"ph": "C", "pid": pid, "ts": time, "name": "resident weights", "args": {"bytes": size}}


def render(run: Run, verdict: Verdict) -> str:
    end = max((int(rank.rows["time"][-1]) for rank in run.ranks if len(rank.rows)), default=0)
    lines, thread = [], run.about.world_size + 1  # Thread ids are unique over all processes, and are no process's id.
    for rank in run.ranks:
        for event in _rank_events(run, verdict, rank, end, thread):
            thread += event["name"] == "thread_name" and event["ph"] == "M"
            lines.append(json.dumps(event, separators=(",", ":")))
    about = json.dumps({"source": f"zeroscope {verdict.analyser}", "command": run.about.command})
    return f'{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":[\n' + ",\n".join(lines) + "\n]}\n"
