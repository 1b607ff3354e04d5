"""Folds the ranks' output: a line that several print appears once, and a progress bar stays one line."""

from __future__ import annotations

import codecs
import copy
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from zeroscope.privacy.shortening import CONTEXT, remember_secrets_in, shorten, split_point
from zeroscope.trace.output_values import OutputValues
from zeroscope.trace.run import Line

HOLD_SECONDS = 0.75
"""How long a line waits for the other ranks to print it too."""
_FIRST_KEPT, _LAST_KEPT, _CHATTER_KEPT, _LONGEST = 2_000, 8_000, 500, 100_000
_LAST_WORDS, _LINES_BEFORE_LAST_WORDS = 12, 200
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?|.?)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STAMP = re.compile(r"\[\d{4}-\d\d-\d\d [\d:,]+\] ")
_BAR = re.compile(r"(.*\d+%\|.*\| *\S+/\S+|.*\dit) \[\d.*\]")
_INTERRUPTED_BAR = re.compile(r"^.{0,200}?(\| *\S+/\S+|\dit) \[\d[\d:]*[<,][^\]]*\](?= *[^\s\]])")
_CHATTER = re.compile(
    r"\[\d{4}-\d\d-\d\d [\d:,]+\] \[(DEBUG|INFO|WARNING)\] \[\w+\.py:\d+"
    r"|(\[rank\d+\]:)?\[?[IW]\d{3,4} [\d:.]+ "
    r"|\[Gloo\] Rank \d+ is connected"
    r"|\[RANK \d+\] .*[Gg]radient accumulation"
    r"|(DeepSpeedZeRoOffload|Stage 3) initialize |(Before|After) (creating|initializing) .*(partitions|optimizer)"
    r"|Parameter Offload - Persistent parameters|MA [\d.]+ GB .*Max_MA|CPU Virtual Memory:  used"
    r"|initializing deepspeed distributed: |(GPU|TPU|HPU) available: |Enabling DeepSpeed |. Tip: "
)
_LIBRARY_WARNING = re.compile(
    r"\S*/(site|dist)-packages/\S+\.py:\d+: (FutureWarning: |.*[Dd]eprecat|UserWarning: 'pin_memory')"
)


def _visible(text: str) -> str:
    """What a terminal would be left showing, without its escapes."""
    pieces = [_ESCAPE.sub("", piece) for piece in text.split("\r")]
    return next((piece for piece in reversed(pieces) if piece.strip()), "")


@dataclass(eq=False)
class _Entry:
    order: tuple[int, ...]
    ranks: set[int]
    text: str
    error: bool
    chatter: bool
    time: float
    shown: set[int] = field(default_factory=set)

    def line(self, ranks: Iterable[int]) -> Line:
        return Line(tuple(sorted(ranks)), self.text, self.error, self.chatter)


@dataclass
class _Pipe:
    """One rank's standard output or error."""

    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    partial: str = ""
    joined: tuple[int, ...] = (-1,)
    """The position of the last line that another rank printed too."""
    alone: deque[_Entry] = field(default_factory=lambda: deque(maxlen=100))
    """The lines since then, which only this rank has printed."""
    in_warning: bool = False
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=_LINES_BEFORE_LAST_WORDS))


class _FirstAndLast:
    """The first and the last of many lines."""

    def __init__(self, first: int, last: int) -> None:
        self._room, self._count = first, 0
        self._first: list[_Entry] = []
        self._last: deque[_Entry] = deque(maxlen=last)
        self._dropped_values = OutputValues()
        """It knows whether the lines that were dropped end inside an array."""

    def add(self, entry: _Entry) -> None:
        self._count += 1
        if len(self._last) == self._last.maxlen:  # The filter has to see a line before it is dropped.
            oldest = self._last[0]
            remember_secrets_in(oldest.text)
            list(self._dropped_values.hide([oldest.line(oldest.ranks)]))
        (self._first if len(self._first) < self._room else self._last).append(entry)

    def entries(self, ranks: int) -> list[_Entry]:
        kept, values = [*self._first], copy.deepcopy(self._dropped_values)
        for entry in self._last:
            is_rest_of_array = values.is_inside_array
            kept.append(
                replace(entry, text=next(values.hide([entry.line(entry.ranks)])).text) if is_rest_of_array else entry
            )
        if dropped := self._count - len(kept):
            before = max(self._first, key=lambda entry: entry.order)
            text = f"... {dropped:,} lines {'of chatter ' * before.chatter}are left out ..."
            kept.append(_Entry((*before.order, 0), set(range(ranks)), text, False, before.chatter, 0.0))
        return kept


class Output:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._pipes = {(rank, error): _Pipe() for rank in range(ranks) for error in (False, True)}
        self._count = 0
        self._own, self._chatter = _FirstAndLast(_FIRST_KEPT, _LAST_KEPT), _FirstAndLast(_CHATTER_KEPT, _CHATTER_KEPT)
        """Kept apart, because a library that warns in every step would push the program's own lines out."""
        self._held: dict[_Entry, None] = {}
        self._open: dict[tuple[bool, str], deque[_Entry]] = {}
        """Recent lines that some rank has not printed yet."""

    def feed(self, rank: int, error: bool, data: bytes, now: float) -> None:
        pipe = self._pipes[rank, error]
        *lines, rest = (pipe.partial + pipe.decoder.decode(data)).split("\n")
        if "\r" in rest:
            rest = _visible(rest) + ("\r" if rest.endswith("\r") else "")
        while len(rest) > _LONGEST + CONTEXT:
            at = split_point(rest, _LONGEST)
            lines, rest = [*lines, rest[:at]], rest[at:]
        pipe.partial = rest
        for text in lines:
            # What is printed while a bar is drawn lands behind it, and the bar is drawn again below.
            self._add(rank, error, _INTERRUPTED_BAR.sub("", _visible(text)), now)

    def flush(self, now: float) -> None:
        """Take unfinished lines as they are."""
        for (rank, error), pipe in self._pipes.items():
            if text := _visible(pipe.partial):
                self._add(rank, error, text, now)
            pipe.partial = ""

    def _add(self, rank: int, error: bool, text: str, now: float) -> None:
        pipe = self._pipes[rank, error]
        warning = bool(_LIBRARY_WARNING.match(text))
        chatter = warning or (pipe.in_warning and text.startswith("  ")) or bool(_CHATTER.match(text))
        pipe.in_warning = warning
        if not chatter:
            pipe.tail.append(text)
        # Time stamps and a bar's rates differ between ranks that print the same thing.
        bar = _BAR.fullmatch(text) if text.endswith("]") and len(text) < 1000 else None
        key = (error, bar[1] if bar else _STAMP.sub("", text) if chatter else text)
        candidates = self._open.setdefault(key, deque(maxlen=64))
        entry = next((other for other in candidates if rank not in other.ranks and other.order > pipe.joined), None)
        if entry is None:
            entry = self._new({rank}, text, error, chatter, now)
            candidates.append(entry)
            pipe.alone.append(entry)
        else:
            # What this rank printed first belongs before the shared line.
            for earlier in pipe.alone:
                if earlier.order > entry.order and len(earlier.ranks) == 1:
                    earlier.order = (entry.order[0], entry.order[1] - 1, earlier.order[2])
            pipe.alone.clear()
            pipe.joined = entry.order
            entry.ranks.add(rank)
            if entry not in self._held:
                self._held[entry], entry.time = None, now
        if len(entry.ranks) == self._ranks:
            candidates.remove(entry)
        if len(self._open) > 2 * _LAST_KEPT:
            self._open = dict(list(self._open.items())[-_LAST_KEPT:])

    def _new(self, ranks: set[int], text: str, error: bool, chatter: bool, now: float) -> _Entry:
        entry = _Entry((self._count, 0, self._count), ranks, text, error, chatter, now)
        self._count += 1
        (self._chatter if chatter else self._own).add(entry)
        self._held[entry] = None
        return entry

    def add_block(self, ranks: Iterable[int], text: str, chatter: bool, now: float) -> None:
        """Lines that belong together, such as a traceback."""
        for line in text.rstrip("\n").split("\n"):
            self._new(set(ranks), _visible(line), True, chatter, now)

    def release(self, now: float, everything: bool = False) -> list[Line]:
        """The lines that are ready to show. A line is repeated only if a rank printed it after it was shown."""
        lines = []
        for entry in sorted(self._held, key=lambda entry: entry.order):
            if not (everything or len(entry.ranks) == self._ranks or now - entry.time >= HOLD_SECONDS):
                break
            lines.append(entry.line(entry.ranks - entry.shown))
            entry.shown |= entry.ranks
            del self._held[entry]
        return lines

    def unfinished(self) -> list[Line]:
        """Progress bars and other lines that have not ended, from the lowest rank that has one."""
        found: dict[bool, Line] = {}
        for (rank, error), pipe in self._pipes.items():
            if text := _visible(pipe.partial):
                found.setdefault(error, Line((rank,), text, error))
        return list(found.values())

    def lines(self) -> tuple[Line, ...]:
        entries = [*self._own.entries(self._ranks), *self._chatter.entries(self._ranks)]
        return tuple(entry.line(entry.ranks) for entry in sorted(entries, key=lambda entry: entry.order))

    def last_words(self, rank: int) -> str:
        """The end of a rank's standard error. The lines before it tell whether it starts inside an array."""
        tail = (Line((rank,), text, True) for text in self._pipes[rank, True].tail)
        lines = [line.text for line in OutputValues().hide(tail)]
        text = "\n".join(lines[-_LAST_WORDS:])
        return shorten(text, 2000, start=len(text))
