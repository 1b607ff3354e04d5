"""What torchrun, DeepSpeed's launcher, `spawn`, Open MPI and Slurm write about how processes ended."""

from __future__ import annotations

import re
import signal
from typing import Final, NamedTuple

from zeroscope.readers.log.lines import LogLine
from zeroscope.trace.run import Exit

MARKERS: Final = (
    *(b"exitcode", b"(local_rank: ", b" signal", b"return code", b"terminated with", b" error: "),
    *(b"_world_size=", b" nranks "),
)
_FAILED: Final = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")
_SUMMARY_RANK: Final = re.compile(r"\brank +: (\d{1,6}) \(local_rank: ")
_SUMMARY_EXIT: Final = re.compile(r"\bexitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_CLOSING: Final = re.compile(r"Sending process (\d{1,9}) closing signal (\w{1,12})")
_DEEPSPEED: Final = re.compile(r"exits with return code = (-?\d{1,3})")
"""The command before it is that of the last rank that was started, whichever rank failed."""
_SPAWN: Final = re.compile(r"process (\d{1,5}) terminated with (?:signal (SIG[A-Z]{1,9})|exit code (\d{1,3}))")
_MPI: Final = re.compile(r"process rank (\d{1,6}) with PID \d+ on node \S+ exited on signal (\d{1,2})")
_SRUN: Final = re.compile(r"srun: error: \S+ tasks? (\d{1,6})\S*: (Killed|Out Of Memory|Segmentation fault|Bus error)")
_SRUN_SIGNALS: Final = {"Segmentation fault": "SIGSEGV", "Bus error": "SIGBUS"}
_CANCELLED: Final = re.compile(
    r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT (?:.*?DUE TO ([A-Z ]{1,40}?))?[^A-Z]*\*\*\*"
)
_SIGNALLED: Final = re.compile(r"Received (?:Signals\.)?(\w{1,12}) death signal|Process \d+ got signal: (\d{1,2})")
_WORLD_SIZE: Final = re.compile(r"\b(?:dist_world_size=|global_world_size=|nranks )(\d{1,5})\b")


class ProcessExit(NamedTuple):
    line: int
    rank: int | None
    exit: Exit


def _signal_name(number: str) -> str:
    known = number.isdecimal() and int(number) in set(signal.Signals)
    return signal.Signals(int(number)).name if known else number if number.startswith("SIG") else f"signal {number}"


def _exit(code: str) -> Exit:
    """SIGTERM is how a launcher ends the ranks that are left."""
    if not code.startswith(("-", "SIG")):
        return Exit(int(code))
    name = _signal_name(code.removeprefix("-"))
    return Exit(signal=name, by_launcher=name == "SIGTERM")


class Launchers:
    def __init__(self) -> None:
        self.ended_by: tuple[int, str] | None = None
        """The line at which something outside the job ended it, and what."""
        self.world_size = 0
        self._exits: dict[object, ProcessExit] = {}
        self._tasks: dict[int, ProcessExit] = {}
        self._summary_ranks: dict[str, int] = {}
        """By the prefix of the launcher that is listing its failures."""
        self._closed: set[str] = set()
        self._first_failed: set[str] = set()

    @property
    def exits(self) -> list[ProcessExit]:
        """A Slurm task is a rank only if no other launcher stands between them."""
        return list((self._exits or self._tasks).values())

    @property
    def fewest_ranks(self) -> int:
        return self.world_size or len(self._closed | self._first_failed)

    def see(self, line: LogLine) -> None:
        text, number = line.text, line.number
        if found := _SUMMARY_RANK.search(text):
            self._summary_ranks[text[: found.start()].strip()] = int(found[1])
        elif found := _SUMMARY_EXIT.search(text):
            if (rank := self._summary_ranks.pop(text[: found.start()].strip(), None)) is not None:
                first = self._exits.pop(found[2], None)
                self._exits.setdefault(rank, ProcessExit(first.line if first else number, rank, _exit(found[1])))
        elif found := _FAILED.search(text):
            self._first_failed = self._first_failed or {found[3]}
            self._exits.setdefault(found[3], ProcessExit(number, int(found[2]), _exit(found[1])))
        elif found := _CLOSING.search(text):
            if not self._first_failed:  # A restart has other processes for the same ranks.
                self._closed.add(found[1])
            if found[2] != "SIGTERM":  # It passes on the signal that it got.
                self.ended_by = self.ended_by or (number, found[2])
        elif found := _DEEPSPEED.search(text):
            self._exits.setdefault(("deepspeed", found[1]), ProcessExit(number, None, _exit(found[1])))
        elif found := _SPAWN.search(text):
            self._exits.setdefault(int(found[1]), ProcessExit(number, int(found[1]), _exit(found[2] or found[3])))
        elif found := _MPI.search(text):
            self._exits.setdefault(int(found[1]), ProcessExit(number, int(found[1]), _exit(f"-{found[2]}")))
        elif found := _SRUN.search(text):
            killed = Exit(signal=_SRUN_SIGNALS.get(found[2], "SIGKILL"))
            self._tasks.setdefault(int(found[1]), ProcessExit(number, int(found[1]), killed))
        elif found := _CANCELLED.search(text):
            self.ended_by = self.ended_by or (number, f"Slurm ({(found[1] or 'cancelled').strip().lower()})")
        elif found := _SIGNALLED.search(text):
            self.ended_by = self.ended_by or (number, _signal_name(found[1] or found[2]))
        elif found := _WORLD_SIZE.search(text):
            self.world_size = max(self.world_size, int(found[1]))
