"""The output of `py-spy dump`, pasted into a log."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Final

from zeroscope.readers.frames import DEEPEST, PrintedFrame, main_stack
from zeroscope.readers.log.lines import LogLine

MARKERS: Final = (b"MainThread", b"Process ")
_PROCESS: Final = re.compile(r"\bProcess (\d{1,9}): (.*)")
_THREAD: Final = re.compile(r'\bThread (?:0x)?[0-9A-Fa-f]{1,16}(?: \([\w+]+\))?(?:: "(.*)")?$')
_FRAME: Final = re.compile(r"(\S{1,200}) \(((?:<[^<>]{1,80}>)|[^()\s]{1,600}\.py):(\d{1,9})\)$")
_RANK: Final = re.compile(r"(?<![a-z])rank[ =_:#-]{0,3}(\d{1,5})\b", re.IGNORECASE)
_PATIENCE: Final = 60
"""Lines with no frame, as those of `--locals` are."""
_MOST_THREADS: Final = 200


@dataclass
class StackDump:
    line: int
    rank: int | None
    pid: str = ""
    main: list[PrintedFrame] = field(default_factory=list)
    others: list[list[PrintedFrame]] = field(default_factory=list)

    @property
    def stack(self) -> list[PrintedFrame]:
        return main_stack(self.main[::-1], [frames[::-1] for frames in self.others])


class StackDumps:
    def __init__(self) -> None:
        self._dumps: dict[object, StackDump] = {}
        self._current: StackDump | None = None
        self._thread: list[PrintedFrame] | None = None
        self._number = self._last_line = 0

    @property
    def wants_more(self) -> bool:
        return self._current is not None and self._number - self._last_line < _PATIENCE

    @property
    def dumps(self) -> list[StackDump]:
        """Each process's last."""
        return [dump for dump in self._dumps.values() if dump.main]

    def see(self, line: LogLine) -> None:
        self._number = line.number
        if found := _PROCESS.search(line.text):
            self._begin(line, found[1], found[2])
        elif found := _THREAD.search(line.text):
            if self._current is None or not self.wants_more or (found[1] == "MainThread" and self._current.main):
                self._begin(line, "", "")
            assert self._current is not None
            self._thread = self._current.main if found[1] == "MainThread" or not self._current.main else []
            if self._thread is not self._current.main and len(self._current.others) < _MOST_THREADS:
                self._current.others.append(self._thread)
        elif self._thread is not None and self.wants_more and (found := _FRAME.search(line.text)):
            if len(self._thread) < DEEPEST:
                self._thread.append(PrintedFrame(found[2], int(found[3]), found[1]))
        else:
            return
        self._last_line = line.number

    def _begin(self, line: LogLine, pid: str, command: str) -> None:
        """The rank is in the command where the launcher passes `--local_rank`, or in a heading that someone typed."""
        told = re.search(r"--local[_-]rank[= ](\d{1,4})", command) or _RANK.search(line.before)
        self._current = StackDump(line.number, int(told[1]) if told else line.rank, pid)
        self._dumps[(pid, self._current.rank) if pid else line.number] = self._current
        self._thread = None
