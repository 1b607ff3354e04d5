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


def why_twin_says_nothing(sharded_run: Run, twin_run: Run) -> str:
    """For a twin that did not finish. It never blames the program, as the twin is not the program alone."""
    twin = failure_of(twin_run)
    if twin.raised and twin.raised.is_limit:
        cause = twin.raised.stopped_by_trial
        limit = f"zeroscope held back {cause}" if cause else f"it needs {twin.raised.needs_gpu}"
        return f"the unsharded run stopped ({twin.place}), as {limit}"
    if sharded_run.about.ending is Ending.FINISHED:
        return f"the unsharded run did not finish: it {twin}"
    sharded = failure_of(sharded_run)
    if (sharded.what, sharded.line) != (twin.what, twin.line):
        return f"the two runs fail in different ways: the program {sharded}; unsharded it {twin}"
    engines = (detail.name for detail in sharded_run.catalog.details if isinstance(detail, Engine))
    wrappers = " and ".join(dict.fromkeys(_WRAPPERS[name] for name in engines if name in _WRAPPERS))
    caveat = f". That run still has {wrappers}, which can be the cause" if wrappers else ""
    return f"unsharded too, the program {twin}{caveat}"
