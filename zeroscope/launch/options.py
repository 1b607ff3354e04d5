"""How a run is to be made: the options that the command line, the magic and `zeroscope.run` share."""

from __future__ import annotations

import math
import os
import shlex
from dataclasses import dataclass

DEVICES = ("auto", "cpu", "cuda")


class LaunchError(ValueError):
    """A run cannot start as it was asked for. The message is one line."""


class LiveError(RuntimeError):
    """Running ranks cannot do what they were asked to."""


@dataclass(frozen=True)
class Options:
    ranks: int | None = None
    device: str = "auto"
    timeout: float | None = None
    hang_after: float | None = None
    keep_going: bool = False
    strict: bool = False
    ignore: tuple[str, ...] = ()
    checksums: bool = False
    breaks: tuple[str, ...] = ()
    cold: bool = False
    config_file: str | None = None
    emulate_cuda: bool = False

    def __post_init__(self) -> None:
        from zeroscope.launch.debug.breakpoints import parse

        if self.ranks is not None and (type(self.ranks) is not int or self.ranks < 1):
            raise LaunchError(f"the number of ranks must be a whole number from 1, not {self.ranks!r}")
        if self.device not in DEVICES:
            raise LaunchError(f"the device must be auto, cpu or cuda, not {self.device!r}")
        for name, seconds in (("--timeout", self.timeout), ("--hang-after", self.hang_after)):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
                raise LaunchError(f"{name} takes a number of seconds above 0, not {seconds!r}")
        try:
            for spec in self.breaks:
                parse(spec)
            for spec in self.ignore:
                from zeroscope.analysis.ignore import check

                check(spec)
        except ValueError as error:
            raise LaunchError(str(error)) from None

    def words(self, ranks: int) -> str:
        """The options that bear on the verdict, as they are typed."""
        words = ["-n", str(ranks), *(["--device", self.device] if self.device != "auto" else [])]
        for name, seconds in (("--timeout", self.timeout), ("--hang-after", self.hang_after)):
            words += [name, f"{seconds:g}"] if seconds else []
        flags = {"--keep-going": self.keep_going, "--strict": self.strict, "--checksums": self.checksums}
        words += [name for name, given in (flags | {"--cold": self.cold}).items() if given]
        words += ["--emulate-cuda"] if self.emulate_cuda else []
        words += ["--config-file", os.fspath(self.config_file)] if self.config_file else []
        return shlex.join([*words, *(word for spec in self.ignore for word in ("--ignore", spec))])
