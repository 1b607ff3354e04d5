"""How a run is to be made: the options that the command line, the magic and `zeroscope.run` share."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from zeroscope.errors import LaunchError
from zeroscope.launch.cards import CARDS, card_for

DEVICES = ("auto", "cpu", "cuda")
_NEED_VALUES = ("verify", "keep_going", "checksums", "breaks")
_MOST_DRY_RANKS = 65_536


def size_in_bytes(size: str | int) -> int:
    """`80GB` or `80GiB`. In Python, a whole number is in bytes."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?)b?|b)", str(size).strip().lower())
    count = size if type(size) is int else 0
    if found is not None:
        count = round(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if not 1000 <= int(count) < 2**60:
        cards = ", ".join(card.name for card in CARDS)
        raise LaunchError(f"--gpu-memory takes a size with its unit, such as 80GB, or a card, not {size!r}: {cards}")
    return int(count)


class Flag(NamedTuple):
    """How an option is spelt and where it applies. The CLI, the magic, the API and the pytest mark all use this."""

    spellings: str
    help: str
    metavar: str = ""
    """Empty for a switch."""
    read: Callable[[str], Any] = str
    at_start: bool = False
    """It is settled when the ranks start, so a session's later cells cannot change it."""
    in_record: bool = False

    @property
    def name(self) -> str:
        return self.spellings.split()[0]


def _option(default: Any, *flag: Any, **scope: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(*flag, **scope)})


@dataclass(frozen=True)
class Options:
    """An option whose default is `()` can be given several times."""

    ranks: int | None = _option(
        None, "-n --ranks", "the number of ranks (default: one for each GPU, at least 2)", "N", int, at_start=True
    )
    device: str = _option(
        "auto", "--device", "auto: GPUs when there is one for each rank", "|".join(DEVICES), at_start=True
    )
    timeout: float | None = _option(None, "--timeout", "end the run after S seconds", "S", float)
    hang_after: float | None = _option(
        None, "--hang-after", "end the run when no rank has made progress for S seconds", "S", float
    )
    keep_going: bool = _option(
        False, "--keep-going", "gather a partitioned weight that is read, if safe, to find later faults", at_start=True
    )
    strict: bool = _option(False, "--strict", "fail on a warning too, and if nothing was checked", in_record=True)
    ignore: tuple[str, ...] = _option(
        (),
        "--ignore",
        "ignore a kind of finding, or those of that kind whose line, model or weights match PATTERN (repeatable)",
        "KIND[:PATTERN]",
        in_record=True,
    )
    checksums: bool = _option(
        False,
        "--checksums",
        "record sums of weights, outputs and gradients, for `compare`",
        at_start=True,
        in_record=True,
    )
    verify: bool = _option(
        False,
        "--verify",
        "also run the program unsharded and on one rank, and name the first value that differs",
        at_start=True,
    )
    rehearse: bool = _option(
        False,
        "--rehearse",
        "run the job's whole life with a small model and a short schedule, and resume it; it changes no file",
        at_start=True,
    )
    resume_args: str | None = _option(
        None,
        "--resume-args",
        "with --rehearse: the arguments that make the job resume; {checkpoint} stands for its checkpoint",
        "ARGS",
        at_start=True,
    )
    breaks: tuple[str, ...] = _option(
        (),
        "--break",
        "pause at finding, exception, module:PATTERN, gather:PATTERN, release:PATTERN, step:N or line:N (repeatable)",
        "SPEC",
    )
    cold: bool = _option(False, "--cold", "start each rank as a new interpreter, with no shared imports", at_start=True)
    config_file: str | None = _option(
        None,
        "--config-file --config_file",
        "accelerate's config file; -n overrides its num_processes",
        "YAML",
        at_start=True,
    )
    emulate_cuda: bool = _option(
        False,
        "--emulate-cuda",
        "use the CPU, and tell the program that it has a GPU for each rank",
        at_start=True,
        in_record=True,
    )
    dry: bool = _option(
        False, "--dry", "simulate rank 0 at full size, with no values, and count its memory", at_start=True
    )
    steps: int | None = _option(
        None,
        "--steps",
        "stop training after N optimizer steps",
        "N",
        int,
        at_start=True,
    )
    gpu_memory: str | int | None = _option(
        None,
        "--gpu-memory",
        "with --dry: check the peak against this GPU, such as 80GB or H100",
        "SIZE",
        at_start=True,
    )

    @classmethod
    def of(cls, given: Mapping[str, Any], allowed: Collection[str]) -> Options:
        """Build from keyword arguments. A repeatable option takes one string or a list of them."""
        if unknown := sorted(given.keys() - allowed):
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(allowed)}")
        lists = {name: specs for name, specs in given.items() if DEFAULTS[name] == ()}
        return cls(
            **{**given, **{name: (specs,) if isinstance(specs, str) else tuple(specs) for name, specs in lists.items()}}
        )

    def __post_init__(self) -> None:
        from zeroscope.launch.breakpoints import parse

        if self.ranks is not None and (type(self.ranks) is not int or self.ranks < 1):
            raise LaunchError(f"the number of ranks must be a whole number from 1, not {self.ranks!r}")
        if self.device not in DEVICES:
            raise LaunchError(f"the device must be auto, cpu or cuda, not {self.device!r}")
        for name, seconds in (("--timeout", self.timeout), ("--hang-after", self.hang_after)):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
                raise LaunchError(f"{name} takes a number of seconds above 0, not {seconds!r}")
        self._check_dry()
        self._check_resume_args()
        if self.steps is not None and (type(self.steps) is not int or self.steps < 1):
            raise LaunchError(f"--steps takes a whole number from 1, not {self.steps!r}")
        if self.runs_several and self.breaks:
            raise LaunchError(
                f"{self.runs_several} runs the program twice without a pause, so it cannot go with --break"
            )
        try:
            for spec in self.breaks:
                parse(spec)
            for spec in self.ignore:
                from zeroscope.analysis.ignore import check

                check(spec)
        except ValueError as error:
            raise LaunchError(str(error)) from None

    @property
    def runs_several(self) -> str:
        """The option that runs the program more than once, if there is one."""
        return "--rehearse" if self.rehearse else "--verify" if self.verify else ""

    def _check_resume_args(self) -> None:
        if self.resume_args is None:
            return
        if not self.rehearse or self.dry:
            raise LaunchError("--resume-args goes with --rehearse, and not with --dry, which resumes nothing")
        try:
            shlex.split(self.resume_args)
        except (ValueError, AttributeError):
            raise LaunchError(f"--resume-args takes words as a shell does, not {self.resume_args!r}") from None

    def _check_dry(self) -> None:
        if not self.dry:
            if self.gpu_memory is not None:
                raise LaunchError("--gpu-memory goes with --dry")
            return
        for name in _NEED_VALUES:
            if getattr(self, name):
                raise LaunchError(f"{FLAGS[name].name} needs real values and ranks, so it cannot go with --dry")
        if self.device == "cuda":
            raise LaunchError("--dry counts what a GPU would hold without using one, so leave --device cuda out")
        if (self.ranks or 0) > _MOST_DRY_RANKS:
            raise LaunchError(f"--dry simulates at most {_MOST_DRY_RANKS:,} ranks")
        if self.gpu_memory is not None and card_for(self.gpu_memory) is None:
            size_in_bytes(self.gpu_memory)

    def words(self, ranks: int) -> str:
        """The options that bear on the verdict, as they are typed."""
        words = []
        for name, value in (vars(self) | {"ranks": ranks, "breaks": ()}).items():
            if value == DEFAULTS[name]:
                continue
            items = value if isinstance(value, tuple) else (value,)
            for item in items:
                text = f"{item:g}" if isinstance(item, float) else str(item)
                if text.startswith("-") and " " not in text:  # It would be taken for an option.
                    words.append(f"{FLAGS[name].name}={text}")
                else:
                    words += [FLAGS[name].name, text] if FLAGS[name].metavar else [FLAGS[name].name]
        return shlex.join(words)


FLAGS: dict[str, Flag] = {option.name: option.metadata["flag"] for option in fields(Options)}
DEFAULTS: dict[str, Any] = {option.name: option.default for option in fields(Options)}
RECORD_OPTIONS = tuple(name for name, flag in FLAGS.items() if flag.in_record)
