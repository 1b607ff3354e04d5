"""Says how the sharded run and its twin ended, when one of them did not finish."""

from __future__ import annotations

from typing import NamedTuple

from zeroscope.analysis.root_cause import headline
from zeroscope.trace.catalog import innermost_user_frame
from zeroscope.trace.events import Engine, EngineName, Kind, Raised
from zeroscope.trace.run import Ending, Run

_WRAPPERS = {
    EngineName.DEEPSPEED: "DeepSpeed's engine",
    EngineName.DDP: "DDP's wrapper",
    EngineName.FSDP1: "FSDP's wrapper",
    EngineName.FSDP2: "the classes and the mixed precision of `fully_shard`",
}
"""What stays around a model when its sharding is switched off."""
_WITHOUT_EXCEPTION = {Ending.DEADLOCK: "hangs", Ending.HANG: "hangs", Ending.TIMEOUT: "runs out of time"}


class Failure(NamedTuple):
    what: str
    """Such as `raises KeyError`, or `hangs`."""
    raised: Raised | None = None
    place: str = ""
    line: str = ""
    """The text of the user's line, which is the same in a program that was edited elsewhere."""

    @property
    def is_in_collective(self) -> bool:
        return self.raised is not None and self.raised.in_collective

    def __str__(self) -> str:
        return f"raises {headline(self.raised).rstrip('.')} ({self.place})" if self.raised else self.what


def failure_of(run: Run) -> Failure:
    """An exception out of a collective is often only a consequence of another rank's, so those come last."""
    failures = []
    for rank in run.ranks:
        for event in run.events(rank, rank.positions(Kind.FACT)):
            if isinstance(raised := event.detail, Raised):
                frame = innermost_user_frame(run.catalog.stack(event.stack))
                place, line = (frame.place, frame.text.strip()) if frame else ("at an unknown line", "")
                failures.append(Failure(f"raises {raised.type_name}", raised, place, line))
    first = next((failure for failure in failures if not failure.is_in_collective), None)
    if first is None and len(failures) == run.about.processes and run.about.ending is Ending.FAILED:
        first = failures[0]
    return first or Failure(_WITHOUT_EXCEPTION.get(run.about.ending, "fails"))


def why_nothing_is_shown(own_run: Run, other_run: Run, how: str = "unsharded") -> str:
    """For a reference that did not finish. It never blames the program, as a reference is not the program alone."""
    other = failure_of(other_run)
    if other.raised and other.raised.is_limit:
        cause = other.raised.stopped_by_trial
        limit = f"zeroscope held back {cause}" if cause else f"it needs {other.raised.needs_gpu}"
        return f"{how}, the program stopped ({other.place}), as {limit}"
    if own_run.about.ending is Ending.FINISHED:
        return f"{how}, the program did not finish: it {other}"
    own = failure_of(own_run)
    if (own.what, own.line) != (other.what, other.line):
        return f"the two runs fail in different ways: the program {own}; {how} it {other}"
    engines = (detail.name for detail in own_run.catalog.details if isinstance(detail, Engine))
    wrappers = " and ".join(dict.fromkeys(_WRAPPERS[name] for name in engines if name in _WRAPPERS))
    caveat = f". That run still has {wrappers}, which can be the cause" if wrappers else ""
    return f"{how} too, the program {other}{caveat}"
