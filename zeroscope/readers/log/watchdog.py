"""The lines that NCCL's watchdog and torch's other C++ code write when a collective fails."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Final

from zeroscope.readers.log.lines import LogLine

MARKERS: Final = (b"Watchdog", b"NCCL work", b"terminated with", b"what():", b"Error: ")
_TIMEOUT: Final = re.compile(
    r"\[Rank (\d{1,6})\] Watchdog caught collective operation timeout: WorkNCCL\((?:SeqNum=(\d{1,9}), )?"
    r"OpType=(\w{1,60})(?:, NumelIn=(\d{1,15}), NumelOut=(\d{1,15}))?(?:.{0,80}?Timeout\(ms\)=(\d{1,12}))?"
)
_WHOLE: Final = re.compile(r"Timeout\(ms\)=\d+\)")
_GROUP: Final = re.compile(r"\[PG (?:ID )?(\w{1,40}) ?(?:PG GUID (\w{1,64}))?(?:\([^)]{0,80}\))? ?Rank (\d{1,6})\]")
_PROGRESS: Final = re.compile(r"ast enqueued NCCL work: (-?\d{1,9}), last completed NCCL work: (-?\d{1,9})")
_TERMINATED: Final = re.compile(r"watchdog thread terminated with exception: (.*)")
_WHAT: Final = re.compile(r"what\(\): +(.*)")
_BARE_ERROR: Final = re.compile(r"(?:[\w.]{1,200}\.)?(\w{0,80}Error): (.*)")


@dataclass
class Timeout:
    line: int
    rank_in_group: int
    number: int
    """Among the collectives of its group; 0 in releases that do not tell it."""
    operation: str
    numel: int
    seconds: float
    group: str = ""


class Watchdog:
    def __init__(self) -> None:
        self.timeouts: dict[int, Timeout] = {}
        """Each rank's first."""
        self.idle: dict[int, tuple[int, int]] = {}
        """For ranks that said that all their collectives had ended: the line, and the number of the last."""
        self.errors: dict[int, tuple[int, str, str]] = {}
        """The line, class and message of each rank's first error that came with no traceback."""
        self.last_words = ""
        """What C++ wrote before it first aborted a process."""
        self.fewest_ranks = 0
        self._told: set[tuple[int, int]] = set()
        self._cut: LogLine | None = None
        """A time-out's line that a terminal has wrapped before its end."""

    @property
    def wants_more(self) -> bool:
        return self._cut is not None

    def see(self, line: LogLine) -> None:
        cut, self._cut = self._cut, None
        if cut is not None:
            goes_on = line.rank is None and "Watchdog" not in line.text
            self._see_whole(cut._replace(text=cut.text + line.text * goes_on))
        if "Watchdog" in line.text and not _WHOLE.search(line.text):
            self._cut = line
        else:
            self._see_whole(line)

    def finish(self) -> None:
        self.see(LogLine(0, None, ""))

    def _see_whole(self, line: LogLine) -> None:
        text = line.text
        if "WorkNCCL(" in text:
            for found in _TIMEOUT.finditer(text):
                self._add_timeout(line, found)
        group = _GROUP.search(text) if "[PG " in text else None
        if group is not None:
            self._see_group(line, group)
        if found_what := _WHAT.search(text):
            self.last_words = self.last_words or found_what[1]
        rank = line.rank if line.rank is not None else int(group[3]) if group else None
        if rank is None or "WorkNCCL(" in text:
            return
        if terminated := _TERMINATED.search(text):
            self.errors.setdefault(rank, (line.number, "DistBackendError", terminated[1]))
        elif line.rank is not None and (error := _BARE_ERROR.match(text)):
            self.errors.setdefault(rank, (line.number, error[1], error[2]))

    def _add_timeout(self, line: LogLine, found: re.Match[str]) -> None:
        rank_in_group, number, numel_in, numel_out, limit = (int(found[at] or 0) for at in (1, 2, 4, 5, 6))
        if line.rank is None and (rank_in_group, number) in self._told:
            return  # The abort repeats the message, with the rank in the group alone.
        self._told.add((rank_in_group, number))
        timeout = Timeout(line.number, rank_in_group, number, found[3], numel_in, limit / 1000)
        self.timeouts.setdefault(rank_in_group if line.rank is None else line.rank, timeout)
        small, large = sorted((numel_in, numel_out))
        if found[3] in ("_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE") and small and not large % small:
            self.fewest_ranks = max(self.fewest_ranks, large // small)

    def _see_group(self, line: LogLine, group: re.Match[str]) -> None:
        rank_in_group = int(group[3])
        rank = rank_in_group if line.rank is None else line.rank
        timeout, progress = self.timeouts.get(rank), _PROGRESS.search(line.text)
        if (
            timeout is not None
            and not timeout.group
            and re.search(rf"(?:work:?|id:|SeqNum=) ?{timeout.number}\b", line.text)
        ):
            # Only the GUID is unique in the job. Groups that share an ID differ in the rank at which they start.
            timeout.group = group[2] or f"{group[1]} from rank {rank - rank_in_group}"
        elif timeout is None and progress and progress[1] == progress[2]:
            self.idle.setdefault(rank, (line.number, int(progress[1])))
