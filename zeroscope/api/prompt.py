"""The prompt that a terminal shows while the ranks are paused."""

from __future__ import annotations

import cmd
import re
import sys
from collections.abc import Iterable
from dataclasses import replace

from zeroscope.api.live import Live
from zeroscope.api.peek import parse_index
from zeroscope.api.position import Position
from zeroscope.errors import LiveError
from zeroscope.formatting import ranks_text
from zeroscope.report.pieces.terminal import visible

_SHORT = {
    "c": "resume",
    "continue": "resume",
    "s": "step",
    "w": "where",
    "bt": "where",
    "p": "eval",
    "q": "stop",
    "quit": "stop",
}


def _say(text: object) -> None:
    print("\n".join(map(visible, str(text).splitlines())), flush=True)


def _grouped(texts: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank, text in texts:
        groups.setdefault(text, []).append(rank)
    return groups


def _position_text(position: Position, whole: bool) -> str:
    lines = [f"{position.state} in step {position.step}" + (f": {position.reason}" if position.reason else "")]
    frames = position.stack if whole else filter(None, [position.site])
    for frame in frames:
        lines.append(f"  {'-->' if frame is position.site else '   '} {frame.place}, in {frame.function}")
        lines += [f"        {frame.text.strip()}"] if frame.user and frame.text else []
    return "\n".join(lines)


class Prompt(cmd.Cmd):
    prompt = "(zeroscope) "
    doc_header = "Commands (`help COMMAND` for more). Any other line is evaluated on the ranks."

    def __init__(self, live: Live) -> None:
        super().__init__()
        self._live = live

    def converse(self) -> None:
        """Returns when the program has ended."""
        self._tell(self._live.where())
        while self._live.paused:
            try:
                self.cmdloop()
            except KeyboardInterrupt:
                _say("\n`stop` ends the run.")

    def _tell(self, positions: list[Position], whole: bool = False) -> None:
        if self._live.paused:
            for text, ranks in _grouped(
                (position.rank, _position_text(position, whole)) for position in positions
            ).items():
                _say(f"{ranks_text(ranks)} {text}")

    def precmd(self, line: str) -> str:
        if not sys.stdin.isatty():
            _say(line if line != "EOF" else "finish")
        verb, space, rest = line.strip().partition(" ")
        return "finish" if line == "EOF" else _SHORT.get(verb, verb) + space + rest

    def onecmd(self, line: str) -> bool:
        try:
            super().onecmd(line)
        except LiveError as error:
            _say(f"error: {error}")
            if line == "finish":
                self._live.stop()
        return not self._live.paused

    def default(self, line: str) -> None:
        self.do_eval(line)

    def do_where(self, rest: str) -> None:
        """where [all]: each rank's stack; with `all`, the libraries' frames too."""
        positions = self._live.where()
        if rest != "all":
            positions = [
                replace(position, stack=tuple(frame for frame in position.stack if frame.user))
                for position in positions
            ]
        self._tell(positions, whole=True)

    def do_locals(self, rest: str) -> None:
        """locals [RANK]: the variables of the innermost frame in your code, with tensors summarised."""
        if rest and not rest.isdecimal():
            raise LiveError(f"locals takes the number of a rank, not {rest!r}")
        for name, text in self._live.locals(int(rest or 0)).items():
            _say(f"{name} = {text}")

    def do_eval(self, rest: str) -> None:
        """eval [@RANK,RANK] EXPRESSION: its value on each rank. Ctrl-C interrupts it."""
        chosen = re.match(r"@(\d+(?:,\d+)*)\s+", rest)
        ranks = list(map(int, chosen[1].split(","))) if chosen else None
        for text, group in _grouped(self._live.show(rest[chosen.end() :] if chosen else rest, ranks).items()).items():
            _say(f"{ranks_text(group)}: {text}")

    def do_peek(self, rest: str) -> None:
        """peek NAME[INDEX] [grad|master|exp_avg|...]: a weight's shards; with an index such as [0, :8], its values."""
        found = re.fullmatch(r"([^\s\[]+)\s*(?:\[(.*)\])?\s*(\w*)", rest)
        if found is None:
            raise LiveError("peek takes a weight's name, as in `peek head.weight` or `peek head.weight[0, :8] grad`")
        name, index, part = found[1], found[2], found[3] or "weight"
        _say(self._live.summary(name, part) if index is None else self._live.peek(name, part, parse_index(index)))

    def do_step(self, rest: str) -> None:
        """step [event|module|out|step]: to the next event, into a module, out of it, or to the next training step."""
        self._tell(self._live.step(rest or "event"))

    def do_resume(self, _: str) -> None:
        """resume: go on to the next breakpoint. Ctrl-C pauses the ranks."""
        self._tell(self._live.resume())

    def do_finish(self, _: str) -> None:
        """finish: run to the end, past all breakpoints. The end of the input does the same."""
        self._live.finish()

    def do_stop(self, _: str) -> None:
        """stop: end the ranks here, and report."""
        self._live.stop()
