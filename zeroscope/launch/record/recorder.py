"""Records one rank of a job that another launcher started. It reports, and never ends or changes the job."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
from msgspec import structs

from zeroscope.analysis.online import OnlineAnalysis
from zeroscope.capture.process.secret_variables import watch_secret_variables
from zeroscope.capture.session import Capture
from zeroscope.errors import LaunchError
from zeroscope.launch.options import Options
from zeroscope.launch.record import launcher_env, meeting
from zeroscope.patching.patches import Patches
from zeroscope.simulate.cuda.limits import missing_for
from zeroscope.trace.events import Event, Kind
from zeroscope.trace.light import Light
from zeroscope.trace.run import About, Exit
from zeroscope.trace.streams.stream import Definition, StreamReader, stream_path
from zeroscope.trace.verdict import Finding

Announce = Callable[[int, Finding, dict[str, str]], None]
"""Tells the user of a rank's finding, given the sources that the rank knows."""

_blocks = itertools.count()
_meetings = itertools.count()
_recording: set[int] = set()
"""The processes that are being recorded. A forked child inherits the set, and is not in it."""


def _open(directory: Path, rank: int, about: About) -> tuple[Capture, Path]:
    while True:
        folder = launcher_env.claim_folder(directory, about.run_id, rank)
        with contextlib.suppress(FileExistsError):  # A sibling with no rank of its own yet was quicker.
            return Capture(folder, rank, about, supervised=False), stream_path(folder, rank)


class _RecordedRank:
    def __init__(self, directory: Path, words: str, options: Options, light: bool, announce: Announce) -> None:
        self.rank, size = launcher_env.own_rank(os.environ)
        self.about = About(
            launcher_env.job_id(os.environ, next(_blocks)),
            size,
            command=f"zeroscope run {options.words(size)} {words}",
            started=time.time(),
            strict=options.strict,
            ignore=options.ignore,
            checksums=options.checksums,
            light=Light() if light else None,
        )
        self.capture, self.path = _open(directory, self.rank, self.about)
        self.patches = Patches()
        self._announce = announce
        self._analysis: OnlineAnalysis | None = OnlineAnalysis(self.capture.recorder.catalog, self.about)
        self._met = False
        self._emulates = options.emulate_cuda

    def start(self, text: bytes) -> None:
        if self._emulates:
            from zeroscope.simulate.cuda.install import Installer

            Installer(self.patches, self.capture.recorder, always=True).read(text)
        self.capture.recorder.listen(self._see, (Kind.USE, Kind.FACT))
        watch_secret_variables(self.patches)
        self.capture.start()
        self.patches.when_imported("torch.distributed.distributed_c10d", self._meet_when_grouped)

    def _see(self, event: Event) -> None:
        recorder = self.capture.recorder
        try:
            if self._analysis is not None and (finding := self._analysis.see(event)):
                self._analysis = None
                with self.capture.inspecting():
                    self._announce(self.rank, finding, recorder.catalog.sources)
        except Exception as error:
            # This runs inside the program's own operator, and no fault of a rule may end a cluster's job.
            self._analysis = None
            recorder.remark(f"A rank stopped looking for its first finding after {type(error).__name__}: {error}")

    def _meet_when_grouped(self, c10d: ModuleType) -> None:
        def replace(original: Callable[..., Any]) -> Callable[..., Any]:
            def update_default_group(group: object) -> Any:
                result = original(group)
                if group is not None:
                    self._meet(c10d)
                return result

            return update_default_group

        # `init_process_group` is often imported by name before a patch could reach it; this last step of it is not.
        self.patches.wrap(c10d, "_update_default_pg", replace, optional=True)
        if c10d.is_initialized():
            self._meet(c10d)

    def _meet(self, c10d: ModuleType) -> None:
        if self._met:
            return
        self._met = True
        try:
            rank, size = c10d.get_rank(), c10d.get_world_size()
            restarts, started = launcher_env.restarts(os.environ), psutil.Process().create_time()
            word = meeting.agree(c10d._get_default_store(), next(_meetings), rank, size, restarts, started)
        except Exception:
            return  # MPI groups have no store. The report then matches streams by job and time.
        if (rank, size) != (self.rank, self.about.world_size):
            self._renumber(rank, size)
        self.capture.recorder.define(Definition(meeting=word))

    def _renumber(self, rank: int, size: int) -> None:
        """Ranks from `multiprocessing.spawn` learn their number only from the process group."""
        reader = StreamReader(self.path)
        reader.poll()
        if reader.header is not None:
            command = self.about.command.replace(f"-n {self.about.world_size}", f"-n {size}", 1)
            about = structs.replace(self.about, world_size=size, command=command)
            self.capture.recorder.define(Definition(header=structs.replace(reader.header, rank=rank, about=about)))
            self.rank = rank

    def finish(self, error: BaseException | None) -> None:
        clean = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        if error is not None and not clean:
            self.capture.raised(error, missing_for(error) if self._emulates else "")
            code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
            self.capture.recorder.define(Definition(exit=Exit(code & 0xFF)))
        elif isinstance(error, SystemExit):
            self.capture.exited(error)
        self.capture.finish()
        self.patches.undo()


@contextlib.contextmanager
def recording(
    directory: Path, words: str, options: Options, light: bool, announce: Announce, text: bytes = b""
) -> Iterator[None]:
    """Watch this process until the block ends. `words` are the program and its arguments, as they are typed."""
    if light and options.checksums:
        raise LaunchError("--checksums measures every module in every step, so it cannot go with --light")
    pid = os.getpid()
    if pid in _recording or "zeroscope.launch.worker.main" in sys.modules:
        print(f"zeroscope: this rank is already watched, so nothing is recorded in {directory}", file=sys.stderr)
        yield
        return
    try:
        recorded = _RecordedRank(directory.expanduser().absolute(), words, options, light, announce)
    except OSError as refusal:
        if refusal.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print(f"zeroscope: this rank runs unwatched: cannot record in {directory}: {refusal.strerror}", file=sys.stderr)
        recorded = None
    if recorded is None:
        yield
        return
    _recording.add(pid)
    error: BaseException | None = None
    try:
        recorded.start(text)
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        _recording.discard(pid)
        if os.getpid() == pid:
            recorded.finish(error)
