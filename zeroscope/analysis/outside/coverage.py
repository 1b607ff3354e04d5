"""Says what the evidence on a job that was not recorded is, and what it cannot show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from zeroscope.formatting import counted, ranks_text, seconds_text
from zeroscope.trace.events import Blind, Kind, Sighting
from zeroscope.trace.outside import Outside, Source
from zeroscope.trace.run import Run

_LIMITS: Final = {
    Source.STACKS: "Stacks show where ranks are now: not which weights they gather, nor what they did before.",
    Source.LOG: "A log shows how ranks ended: not which weights were involved, nor what the ranks did before.",
    Source.FLIGHT_RECORDER: (
        "The flight recorder keeps the latest collectives only, and names no weight. "
        "Gathers of different weights with one size look alike in it."
    ),
}
_MISSING: Final = {
    Source.STACKS: (
        "There is no stack of {ranks}. For the whole job, run `zeroscope attach -o stacks` on every node at once, "
        "with `srun --overlap` or `pdsh`, and then `zeroscope report stacks`."
    ),
    Source.LOG: (
        "The log has no error from {ranks}. A launcher can end a rank before it prints one. "
        "If each node has a log of its own, give them all: `zeroscope explain LOG ...`."
    ),
    Source.FLIGHT_RECORDER: "There is no dump of {ranks}.",
}


def _outside(run: Run) -> Outside:
    assert run.about.outside is not None
    return run.about.outside


def setting(run: Run) -> str:
    """`2 of 16 ranks, sampled for 10 s`."""
    seen, size, source = len(run.ranks), run.about.world_size, _outside(run).source
    ranks = counted(size, "rank") if seen == size else f"{seen:,} of {counted(size, 'rank')}"
    if source is not Source.STACKS:
        return f"{ranks} seen in the {source}"
    sightings = [detail for detail in run.catalog.details if isinstance(detail, Sighting)]
    moving = ", all getting on" if sightings and all(sighting.moved for sighting in sightings) else ""
    return f"{ranks} sampled for {seconds_text(run.about.seconds)}{moving}"


def watched(run: Run) -> str:
    collectives = max((len(rank.positions(Kind.COLLECTIVE)) for rank in run.ranks), default=0)
    compared = f"; up to {counted(collectives, 'collective')} of each compared" if collectives > 1 else ""
    return f"{setting(run)}{compared}."


def unseen(run: Run) -> Iterator[str]:
    outside, present = _outside(run), {rank.rank for rank in run.ranks}
    yield f"{_LIMITS[outside.source]} For that, record the job."
    if present and (missing := [rank for rank in range(run.about.world_size) if rank not in present]):
        yield _MISSING[outside.source].format(ranks=ranks_text(missing))
    if outside.unnumbered:
        source = "log does" if outside.source is Source.LOG else "processes do"
        yield f"Which rank is which: the {source} not tell, so {ranks_text(outside.unnumbered)} may be any."
    if outside.source is Source.STACKS and run.about.device == "cuda":
        yield "What each GPU waits for. A rank's Python runs ahead of a stuck collective, to a line that needs a value."
    yield from (f"Not seen: {detail.what}." for detail in run.catalog.details if isinstance(detail, Blind))
