"""Finds the streams that `record` left in folders, tells runs apart, and makes a run of one's streams."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from msgspec import structs

from zeroscope.privacy.host_identity import Identity
from zeroscope.trace import checks
from zeroscope.trace.events import Finished, Kind, Raised
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import Ending, Exit, Run
from zeroscope.trace.streams import clocks, recent
from zeroscope.trace.streams.merge import merge
from zeroscope.trace.streams.stream import SUFFIX, Header, StreamError, StreamReader, fault_text, is_stream

_DEPTH: Final = 3
_STARTS_APART: Final = 600
"""Seconds between the starts of one run's ranks, skew included. Used only for ranks that never met the others."""
_SIGNALS: Final = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


@dataclass
class _Recording:
    """The streams of one run."""

    first: Header
    meeting: str
    streams: dict[int, StreamReader] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.meeting or f"{self.first.about.run_id[:6]}{int(self.first.about.started * 1000) % 16**4:04x}"

    def could_hold(self, header: Header) -> bool:
        ours, theirs = self.first.about, header.about
        same_job = (ours.run_id, ours.world_size) == (theirs.run_id, theirs.world_size)
        return same_job and header.rank not in self.streams and abs(ours.started - theirs.started) < _STARTS_APART

    def __str__(self) -> str:
        started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.first.about.started))
        return f"{self.name} ({started}, {len(self.streams)} of {self.first.about.world_size} ranks)"


def files_under(path: Path, depth: int = 0) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError as error:
        if depth == 0:
            raise TraceError(f"cannot read {path}: {error.strerror or error}") from None
        return
    for entry in entries:
        if entry.is_file() and not entry.name.startswith("._"):
            yield Path(entry.path)
        elif entry.is_dir() and depth < _DEPTH:
            yield from files_under(Path(entry.path), depth + 1)


def _files(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in paths:
        if os.path.isfile(path) and not is_stream(path):
            raise TraceError(f"cannot merge {path}: it is not a rank's stream; a trace file is reported on its own")
        streams = [path] if os.path.isfile(path) else [file for file in files_under(path) if file.name.endswith(SUFFIX)]
        if not streams:
            raise TraceError(
                f"cannot read {path}: it holds no stream (*{SUFFIX}) of `zeroscope record`, "
                "no stacks of `zeroscope attach` and no dump of the flight recorder"
            )
        found += streams
    return list({path.resolve(): path for path in found}.values())


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise StreamError(f"cannot read {path}: it is damaged: {error}") from None


def _read(path: Path) -> StreamReader:
    stream, pages = StreamReader(path), recent.read_pages(path)
    stream.poll()
    stream.rows = recent.with_pages(stream.rows, pages)
    if (header := stream.header) is not None:
        with _blaming(path):
            checks.check_about(header.about)
            if not 0 <= header.rank < header.about.world_size or abs(header.clock_offset) >= 2**62:
                raise TraceError("its rank or its clock is impossible")
    return stream


def _check(stream: StreamReader) -> None:
    with _blaming(stream.path):
        checks.check_catalog(stream.catalog)
        checks.check_records(stream.catalog, stream.shards.values())
        checks.RowChecker(stream.catalog).check(stream.rows)


def _sort_into_runs(streams: list[tuple[Header, StreamReader]]) -> list[_Recording]:
    """Ranks that met carry the word that they agreed on. The others go by launcher, job and time."""
    recordings: list[_Recording] = []
    met: dict[str, _Recording] = {}
    by_folder: dict[Path, _Recording] = {}
    copies: dict[Header, StreamReader] = {}
    for header, stream in sorted(streams, key=lambda pair: (not pair[1].meeting, -len(pair[1].rows))):
        copies.setdefault(header, stream)  # Of two copies of a stream, the longer counts.
    for header, stream in sorted(copies.items(), key=lambda pair: (not pair[1].meeting, pair[0].about.started)):
        if stream.meeting:
            home = met.get(stream.meeting)
            if home and (header.rank in home.streams or header.about.world_size != home.first.about.world_size):
                raise TraceError(f"cannot merge {stream.path}: its run already has a rank {header.rank}")
        else:
            beside = by_folder.get(stream.path.parent)
            candidates = [beside] if beside else recordings
            fitting = [recording for recording in candidates if recording.could_hold(header)]
            home = min(
                fitting, key=lambda recording: abs(recording.first.about.started - header.about.started), default=None
            )
        if home is None:
            home = met[stream.meeting] = _Recording(header, stream.meeting)
            recordings.append(home)
        home.streams[header.rank] = stream
        by_folder[stream.path.parent] = home
    return sorted(recordings, key=lambda recording: recording.first.about.started)


def _choose(recordings: list[_Recording], wanted: str | None) -> _Recording:
    matching = (
        recordings[-1:]
        if wanted == "latest"
        else [recording for recording in recordings if recording.name.startswith(wanted or "")]
    )
    if len(matching) == 1:
        return matching[0]
    listed = "; ".join(map(str, (matching or recordings)[-5:]))
    if not matching:
        raise TraceError(f"no run here has the id {wanted}; there is {listed}")
    raise TraceError(
        f"the streams are from {len(matching)} different runs, which cannot be merged: {listed}. "
        "Choose one with --run ID or --run latest"
    )


def _exit(stream: StreamReader) -> Exit | None:
    fatal = re.search(r"Fatal Python error: (.*)", fault_text(stream.path))
    if fatal and stream.exit is None:
        return Exit(signal=next((name for words, name in _SIGNALS.items() if words in fatal[1]), "SIGABRT"))
    return stream.exit


def _ending(run: Run) -> Ending:
    finished = 0
    for rank in run.ranks:
        facts = [
            run.catalog.details[number] for number in rank.rows["detail"][rank.positions(Kind.FACT)[-100:]].tolist()
        ]
        if any(isinstance(fact, Raised) for fact in facts) or (rank.exit and (rank.exit.signal or rank.exit.status)):
            return Ending.FAILED
        finished += any(isinstance(fact, Finished) for fact in facts)
    return Ending.FINISHED if finished == len(run.ranks) else Ending.UNKNOWN


def _machines(headers: list[Header]) -> list[list[int]]:
    """Ranks by clock. Containers on one host can share a boot and a name and still be told different times."""
    found: dict[object, list[tuple[int, list[int]]]] = {}
    for header in headers:
        clocks_here = found.setdefault((header.clock, header.machine), [])
        ranks = next((ranks for offset, ranks in clocks_here if abs(offset - header.clock_offset) < 2e7), None)
        if ranks is None:
            clocks_here.append((header.clock_offset, ranks := []))
        ranks.append(header.rank)
    return sorted(ranks for clocks_here in found.values() for _, ranks in clocks_here)


def _align(run: Run, headers: list[Header]) -> list[str]:
    machines = _machines(headers)
    moved = clocks.align(run, machines)
    remarks = []
    if shifts := [abs(shift) for shift in moved.values() if shift is not None]:
        remarks.append(
            f"The clocks of {len(shifts) + 1} machines were aligned on matching collectives; "
            f"they were up to {max(shifts):,.3f} s apart."
        )
    if len(shifts) < len(moved):
        remarks.append("Some machines shared no collective with the others, so their times are by their own clocks.")
    return remarks


def read_folders(paths: Sequence[Path], wanted: str | None = None) -> tuple[Run, set[Identity]]:
    """One run from folders of streams, or the streams themselves, and the machines that it ran on."""
    streams = [_read(path) for path in _files(paths)]
    headed = [(stream.header, stream) for stream in streams if stream.header is not None]
    if not headed:
        raise TraceError(f"cannot read {streams[0].path}: it is empty, or cut short before its first event")
    recording = _choose(_sort_into_runs(headed), wanted)
    chosen = [recording.streams[rank] for rank in sorted(recording.streams)]
    for stream in chosen:
        _check(stream)
    headers = [stream.header for stream in chosen if stream.header is not None]
    about = structs.replace(headers[0].about, started=min(header.about.started for header in headers))
    exits = {rank: exit for rank, stream in recording.streams.items() if (exit := _exit(stream))}
    run = merge(chosen, about, exits)
    run.format_version = min(header.version for header in headers)
    remarks = _align(run, headers)
    shards = (shard for shard in run.ranks[0].shards if shard.device != "meta")
    run.about = structs.replace(
        run.about,
        run_id=recording.name,
        device=next((shard.device.partition(":")[0] for shard in shards if shard.device != "cpu"), about.device),
        ending=_ending(run),
        light=recent.light_steps(run) if any(header.about.light for header in headers) else None,
        started=headers[0].about.started,
        seconds=max((int(rank.rows["time"][-1]) for rank in run.ranks if len(rank.rows)), default=0) / 1e6,
        remarks=(*run.about.remarks, *remarks),
    )
    try:
        checks.check_run(run)
    except TraceError as error:
        raise StreamError(f"cannot merge the streams in {paths[0]}: {error}") from None
    return run, {header.machine for header in headers if header.machine}
