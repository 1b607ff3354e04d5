"""Samples the stacks of a job's ranks on this machine for a while, and makes a run of them."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

import psutil
from msgspec import structs

from zeroscope.errors import LaunchError
from zeroscope.privacy.host_identity import is_secret_variable, remember
from zeroscope.readers.builder import RunBuilder, record_command
from zeroscope.readers.frames import frames_of
from zeroscope.readers.live.processes import RankProcess, recording_command
from zeroscope.readers.live.py_spy import Sample, UnreadableProcess, take_sample
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Kind, Sighting
from zeroscope.trace.outside import Outside, Source
from zeroscope.trace.run import About, Run

_MOST_SAMPLES: Final = 11
_FEWEST_SAMPLES: Final = 4
_LONGEST_SOURCE: Final = 1_000_000


class _Watched:
    def __init__(self, member: RankProcess) -> None:
        self.member = member
        self.samples: list[Sample] = []
        self.switches: set[object] = set()
        self.stopped = False
        self.failure = ""

    def sample(self) -> None:
        process = self.member.process
        try:
            self.samples.append(take_sample(process.pid))
            self.switches.add(process.num_ctx_switches())  # those of the main thread
            self.stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except UnreadableProcess as error:
            self.failure = str(error)
        except psutil.NoSuchProcess:
            self.failure = "it ended"

    @property
    def moved(self) -> bool:
        return len({sample.fingerprint for sample in self.samples}) > 1

    @property
    def keeps_moving(self) -> bool:
        return len({sample.fingerprint for sample in self.samples[-_FEWEST_SAMPLES:]}) >= _FEWEST_SAMPLES - 1


def _watch(ranks: Sequence[_Watched], seconds: float) -> float:
    """Returns the seconds that it took. A job whose ranks all get on needs no long look."""
    began = time.monotonic()
    with ThreadPoolExecutor(8) as threads:
        for number in range(_MOST_SAMPLES):
            time.sleep(max(began + number * seconds / (_MOST_SAMPLES - 1) - time.monotonic(), 0))
            list(threads.map(_Watched.sample, ranks))
            enough = number + 1 >= _FEWEST_SAMPLES
            if enough and (time.monotonic() - began > seconds or all(rank.keeps_moving for rank in ranks)):
                break
    return round(time.monotonic() - began, 1)


def _uses_gpu(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return any(os.readlink(file).startswith(("/dev/nvidia", "/dev/kfd")) for file in _descriptors(process))
    return False


def _descriptors(process: psutil.Process) -> list[Path]:
    return [file for file in Path(f"/proc/{process.pid}/fd").iterdir() if file.is_symlink()]


class _Sources:
    """The user's files that the ranks are running, as the ranks see the file system."""

    def __init__(self, builder: RunBuilder) -> None:
        self._builder = builder
        self._sources = builder.catalog.sources

    def with_text(self, frame: Frame, process: psutil.Process) -> Frame:
        if not frame.user:
            return frame
        with contextlib.suppress(OSError, psutil.Error):
            folder = process.cwd()
            path = os.path.normpath(os.path.join(folder, frame.file))
            frame = structs.replace(frame, file=path.removeprefix(folder.rstrip("/") + "/"))
            if frame.file not in self._sources and path.endswith(".py"):
                self._read(frame.file, Path(f"/proc/{process.pid}/root{path}"), process)
        lines = self._sources.get(frame.file, "").split("\n")
        return structs.replace(frame, text="".join(lines[frame.line - 1 : frame.line]).rstrip())

    def _read(self, name: str, file: Path, process: psutil.Process) -> None:
        if file.stat().st_mtime > process.create_time() + 1:  # The start is known to within a second.
            self._builder.not_seen(f"the text of {name}, which was changed after the job had started")
        elif file.is_file() and file.stat().st_size <= _LONGEST_SOURCE:
            self._sources[name] = file.read_text("utf-8-sig", "replace")


def sample_job(members: Sequence[RankProcess], seconds: float) -> Run:
    started, builder, ranks = time.time(), RunBuilder(), [_Watched(member) for member in members]
    for member in members:
        remember(value for name, value in member.environment.items() if is_secret_variable(name, value))
    took = _watch(ranks, seconds)
    if not any(rank.samples for rank in ranks):
        raise LaunchError(f"cannot read the stack of process {members[0].process.pid}: {ranks[0].failure}")
    told = [rank.member.rank for rank in ranks]
    if None in told:
        told = [rank.samples[-1].spawn_index if rank.samples else None for rank in ranks]
    free = (number for number in itertools.count() if number not in told)
    numbers = [next(free) if number is None else number for number in told]
    sources, stacks = _Sources(builder), []
    for number, rank in zip(numbers, ranks, strict=True):
        if not rank.samples or not rank.member.process.is_running():
            builder.not_seen(f"the stack of rank {number}: {rank.failure or 'it ended'}")
            continue
        last, recent = rank.samples[-1], rank.samples[len(rank.samples) // 2 :]
        stacks.append([sources.with_text(frame, rank.member.process) for frame in frames_of(last.stack)])
        # A rank that came to a halt during the samples has stood still for the later half of them only.
        moved = len({sample.fingerprint for sample in recent}) > 1
        still_for = took / 2 if rank.moved and not moved else took
        sighting = Sighting(last.module_class, still_for, moved, len(rank.switches) > 1, rank.stopped)
        builder.add(number, Kind.FACT, sighting, stacks[-1], time=round(took * 1e6))
    unnumbered = tuple(number for number, given in zip(numbers, told, strict=True) if given is None)
    return builder.run(
        About(
            members[0].job,
            max(members[0].world_size, max(numbers) + 1),
            command=recording_command(members[0]) or record_command(stacks),
            device="cuda" if any(_uses_gpu(member.process) for member in members) else "cpu",
            started=started,
            seconds=took,
            outside=Outside(Source.STACKS, unnumbered),
        )
    )
