"""Makes a run of a job's log: what each rank last said, in the order of the log."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import IO, Final

from msgspec import structs

from zeroscope.privacy.shortening import shorten
from zeroscope.readers.builder import RunBuilder, record_command
from zeroscope.readers.frames import frames_of, library_module
from zeroscope.readers.log import launchers, stack_dumps, tracebacks, watchdog
from zeroscope.readers.log.lines import LogFiles
from zeroscope.readers.log.tracebacks import Traceback
from zeroscope.readers.operations import collective_of
from zeroscope.trace import limits
from zeroscope.trace.events import Collective, Kind, Raised, Sighting
from zeroscope.trace.limits import TraceError
from zeroscope.trace.outside import Outside, Source
from zeroscope.trace.run import About, Ending, Exit, Run

_MARKERS: Final = tuple({*tracebacks.MARKERS, *watchdog.MARKERS, *launchers.MARKERS, *stack_dumps.MARKERS})
_BECAUSE_OF_PEER: Final = re.compile(
    r"Connection (?:closed|reset) by|Connection was likely closed|Timed out (?:waiting|after)|Socket Timeout|"
    r"wait timeout|Broken pipe|communicator was aborted|remote process exited|ncclRemoteError|Watchdog caught|"
    r"monitoredBarrier|Read error|Application timeout|connectFullMesh|failed to recv|Timed out initializing",
    re.IGNORECASE,
)
_COMMUNICATION_ERROR: Final = re.compile(r"RuntimeError|Dist\w*Error")
_LAUNCHERS: Final = (
    *("torch.distributed.run", "torch.distributed.launch", "torch.distributed.elastic.agent"),
    *("accelerate.commands", "deepspeed.launcher"),
)
_LAUNCHERS_ERRORS: Final = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException")
_FAR: Final = 1_000
"""Lines. A job that wrote so many after a traceback, and only then failed, had survived it."""
_MOST_KEPT: Final = 4_096
_LONGEST_MESSAGE: Final = 4_000


def _is_because_of_peer(type_name: str, message: str) -> bool:
    return bool(_COMMUNICATION_ERROR.fullmatch(type_name) and _BECAUSE_OF_PEER.search(message))


def _telling(last: Traceback) -> Traceback:
    """Of a chain of exceptions: a failed collective that began it, or else the last that is the rank's own."""
    chain = [last]
    while chain[-1].earlier is not None:
        chain.append(chain[-1].earlier)
    own = [link for link in chain if not _is_because_of_peer(link.type_name, link.message)]
    return own[0] if any(link is chain[-1] for link in own) else chain[-1]


def _is_a_launchers(traceback: Traceback) -> bool:
    modules = (library_module(frame.path) for frame in traceback.frames)
    return traceback.type_name in _LAUNCHERS_ERRORS or any(module.startswith(_LAUNCHERS) for module in modules)


class _Log:
    def __init__(self, files: LogFiles) -> None:
        self.ranked: dict[int, Traceback] = {}
        """Each rank's first."""
        self.unranked: list[Traceback] = []
        self.passed_over = 0
        self.watchdog, self.launchers = watchdog.Watchdog(), launchers.Launchers()
        self.dumps, parser = stack_dumps.StackDumps(), tracebacks.Tracebacks(self._found)
        for line in files.picked_lines(
            _MARKERS, lambda: parser.wants_more or self.dumps.wants_more or self.watchdog.wants_more
        ):
            parser.see(line)
            self.watchdog.see(line)
            if line.rank is None:
                self.launchers.see(line)
                self.dumps.see(line)
        self.line_count = files.line_count
        parser.finish()
        self.watchdog.finish()
        self.unranked.sort(key=lambda traceback: traceback.number)

    def _found(self, traceback: Traceback) -> None:
        if traceback.survived or _is_a_launchers(traceback):
            return
        if traceback.rank is None:
            self.unranked.append(_telling(traceback))
            self.passed_over += len(self.unranked[:-_MOST_KEPT])
            del self.unranked[:-_MOST_KEPT]
        elif traceback.rank in self.ranked:
            self.passed_over += 1
        else:
            self.ranked[traceback.rank] = _telling(traceback)

    def fatal_unranked(self) -> list[Traceback]:
        """With no rank before it, a traceback may be one that the program caught and printed."""
        exits = [end for end in self.launchers.exits if not end.exit.by_launcher]
        ends = [
            *(traceback.number for traceback in self.ranked.values()),
            *(timeout.line for timeout in self.watchdog.timeouts.values()),
            *(end.line for end in exits),
            *(self.launchers.ended_by or ())[:1],
        ]
        edge = min(ends, default=self.line_count)
        near = []
        for traceback in reversed(self.unranked):
            if traceback.number >= edge - _FAR:
                near.append(traceback)
                edge = min(edge, traceback.number)
        # A launcher that names a failed rank gives the status 1 for an exception.
        unexplained = any(end.exit.status and end.rank not in self.ranked for end in exits)
        raised = unexplained or not (exits or self.ranked or self.launchers.ended_by)
        near = near or (self.unranked[-1:] if unexplained else [])
        kept = [traceback for traceback in reversed(near) if raised or traceback.signal]
        self.passed_over += len(self.unranked) - len(kept)
        return kept


class _Ranks:
    """Gives each piece of the log to a rank."""

    def __init__(self, log: _Log) -> None:
        self.log, self.builder = log, RunBuilder()
        self.unnumbered: list[int] = []
        self.exits = {end.rank: end for end in log.launchers.exits if end.rank is not None}
        self.tracebacks = dict(log.ranked)
        dumped = [dump.rank for dump in log.dumps.dumps if dump.rank is not None]
        said = {*log.ranked, *log.watchdog.timeouts, *log.watchdog.idle, *log.watchdog.errors, *self.exits, *dumped}
        self._free = (number for number in itertools.count() if number not in said)
        self._place_tracebacks()
        self._place_exits()

    def free_number(self) -> int:
        self.unnumbered.append(next(self._free))
        return self.unnumbered[-1]

    def _place_tracebacks(self) -> None:
        """A launcher's summary has the ranks that failed. It says which is which only if they all failed alike."""
        unranked = self.log.fatal_unranked()
        for signal in dict.fromkeys(traceback.signal for traceback in unranked):
            of_kind = [traceback for traceback in unranked if traceback.signal == signal]
            failed = [
                rank
                for rank, end in self.exits.items()
                if rank not in self.tracebacks and end.exit.signal == signal and end.exit.status != 0
            ]
            if failed and len({(one.type_name, *one.frames[-1:]) for one in of_kind}) == 1:
                self.tracebacks |= dict.fromkeys(failed, of_kind[0])
                continue
            for rank in failed:  # Each is one of the tracebacks, and not a further failure.
                del self.exits[rank]
            numbers = itertools.chain(sorted(failed), iter(lambda: next(self._free), None))
            placed = dict(zip(numbers, of_kind, strict=False))
            self.tracebacks |= placed
            self.unnumbered += placed

    def _place_exits(self) -> None:
        """DeepSpeed's launcher names no rank. Its line is news only if no rank has told of such an end."""
        for end in self.log.launchers.exits:
            signals = {traceback.signal for traceback in self.tracebacks.values()}
            aborted = {"SIGABRT"} if self.log.watchdog.timeouts or self.log.watchdog.errors else set()
            if end.rank is None and not end.exit.by_launcher and end.exit.signal not in signals | aborted:
                self.exits[self.free_number()] = end

    def _groups(self) -> Iterator[tuple[int, str]]:
        """A time-out's line names no group. Where no later line does, ranks of one group are taken to share one."""
        timeouts = self.log.watchdog.timeouts
        named = {
            (rank - timeout.rank_in_group, timeout.number): timeout.group
            for rank, timeout in timeouts.items()
            if timeout.group
        }
        for rank, timeout in timeouts.items():
            start = rank - timeout.rank_in_group
            yield rank, timeout.group or named.get((start, timeout.number)) or f"from rank {start}"

    def add_watchdog(self) -> None:
        builder, names, timeouts = self.builder, dict(self._groups()), self.log.watchdog.timeouts
        groups = {
            name: builder.group(name, (rank for rank in names if names[rank] == name)) for name in set(names.values())
        }
        for rank, timeout in timeouts.items():
            collective = collective_of(groups[names[rank]], timeout.operation, timeout.numel)
            for kind in (Kind.COLLECTIVE, Kind.WAIT):
                detail = structs.replace(collective, timeout=timeout.seconds)
                builder.add(rank, kind, detail, subject=timeout.number, time=timeout.line)
        for rank, (line, number) in self.log.watchdog.idle.items():
            if rank not in timeouts:
                builder.add(rank, Kind.DONE, Collective(builder.group("", ()), ""), subject=max(number, 0), time=line)

    def add_exceptions(self) -> None:
        bare = {
            rank: Traceback(line, rank, "", type_name=type_name, message=message)
            for rank, (line, type_name, message) in self.log.watchdog.errors.items()
        }
        for rank, traceback in (bare | self.tracebacks).items():
            frames, timeout = frames_of(traceback.frames), self.log.watchdog.timeouts.get(rank)
            if traceback.signal:
                self.builder.exits[rank], self.builder.faults[rank] = Exit(signal=traceback.signal), frames
            if traceback.signal or traceback.type_name == "KeyboardInterrupt":
                self.builder.add(rank, Kind.FACT, Sighting(), frames, time=traceback.number)
                continue
            after_timeout = timeout is not None and timeout.line < traceback.number
            raised = Raised(
                traceback.type_name,
                shorten(traceback.message, _LONGEST_MESSAGE),
                in_collective=after_timeout or _is_because_of_peer(traceback.type_name, traceback.message),
                out_of_memory=traceback.type_name.endswith("MemoryError") or "out of memory" in traceback.message[:200],
            )
            self.builder.add(rank, Kind.FACT, raised, frames, time=traceback.number)

    def add_stack_dumps(self) -> None:
        taken: set[int] = set()
        for dump in self.log.dumps.dumps:
            if not any(library_module(frame.path).startswith(_LAUNCHERS) for frame in dump.main):
                rank = self.free_number() if dump.rank is None or dump.rank in taken else dump.rank
                taken.add(rank)
                self.builder.add(rank, Kind.FACT, Sighting(), frames_of(dump.stack), time=dump.line)

    def add_exits(self) -> None:
        for rank, end in self.exits.items():
            words = shorten(self.log.watchdog.last_words, _LONGEST_MESSAGE) if end.exit.signal == "SIGABRT" else ""
            if rank not in self.builder.rows and not end.exit.by_launcher:
                self.builder.add(rank, Kind.FACT, Sighting(), time=end.line)
            self.builder.exits.setdefault(rank, structs.replace(end.exit, last_words=words))

    def ended_by(self) -> str:
        """What ended the job from outside, unless a rank had failed or timed out before."""
        terminated = [(end.line, "SIGTERM") for end in self.log.launchers.exits if end.exit.by_launcher]
        failures = [int(rows["time"][0]) for rows in self.builder.rows.values()]
        if self.log.launchers.ended_by is None:
            return terminated[0][1] if terminated and not failures else ""
        line, what = self.log.launchers.ended_by
        return what if line < min(failures, default=line + 1) and what != "SIGINT" else ""


def _run_of(log: _Log) -> Run | None:
    ranks = _Ranks(log)
    builder = ranks.builder
    ranks.add_watchdog()
    ranks.add_exceptions()
    ranks.add_stack_dumps()
    ranks.add_exits()
    if not (ended_by := ranks.ended_by()) and not builder.rows:
        return None
    highest = max((*builder.rows, *ranks.exits, 0))
    world_size = max(highest + 1, log.launchers.fewest_ranks, log.watchdog.fewest_ranks)
    if world_size > limits.RANKS:
        raise TraceError(f"it tells of more than the limit of {limits.RANKS:,} ranks")
    if log.passed_over:
        builder.not_seen(f"{log.passed_over:,} more of the log's tracebacks, which did not seem to end a rank first")
    raised = any(isinstance(detail, Raised) for detail in builder.catalog.details)
    failed = bool(ended_by or builder.exits or log.watchdog.timeouts or raised)
    return builder.run(
        About(
            "log",
            world_size,
            Ending.FAILED if failed else Ending.UNKNOWN,
            record_command(map(builder.catalog.stack, range(len(builder.catalog.stacks)))),
            device="cuda" if log.watchdog.timeouts else "",
            outside=Outside(Source.LOG, tuple(sorted(ranks.unnumbered)), ended_by),
        )
    )


def read_log(files: Sequence[IO[bytes]]) -> tuple[Run | None, str]:
    """The run, or None for a text that tells of no failure and holds no stack; and the end of the text."""
    source = LogFiles(files)
    return _run_of(_Log(source)), source.end.decode(errors="replace")
