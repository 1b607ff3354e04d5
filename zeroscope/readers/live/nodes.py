"""The files that `attach -o DIR` leaves on each node, and the one run that they make together."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from msgspec import structs

from zeroscope.formatting import seconds_text
from zeroscope.readers.builder import RunBuilder
from zeroscope.trace import file
from zeroscope.trace.events import Blind
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import Run

SUFFIX: Final = ".stacks.zeroscope.json.gz"
_SAME_LOOK: Final = 120
"""Seconds between the starts of the nodes' samples, skew of their clocks included."""


def file_name(run: Run) -> str:
    """It differs between nodes and between looks, so that folders can be shared, or copied into one."""
    started = time.strftime("%Y%m%d-%H%M%S", time.localtime(run.about.started))
    return f"{started}-{run.about.run_id[:6]}-rank{run.ranks[0].rank}{SUFFIX}"


def _of_one_job(runs: list[Run], wanted: str | None) -> list[Run]:
    jobs = list(dict.fromkeys(run.about.run_id for run in reversed(runs)))
    matching = jobs[:1] if wanted == "latest" else [job for job in jobs if job.startswith(wanted or "")]
    if len(matching) != 1:
        problem = "the stacks are from different jobs" if matching else f"no job here has the id {wanted}"
        raise TraceError(f"{problem}; there is {', '.join(jobs[:5])}. Choose one with --run ID or --run latest")
    return [run for run in runs if run.about.run_id == matching[0]]


def merge_nodes(paths: Sequence[Path], wanted: str | None) -> Run:
    """Where a rank was sampled more than once, its latest samples count."""
    runs = sorted((file.load(path)[0] for path in paths), key=lambda run: run.about.started)
    if not all(run.about.outside for run in runs):
        raise TraceError(f"cannot merge the files that end in {SUFFIX}: not all were written by `zeroscope attach`")
    runs, builder = _of_one_job(runs, wanted), RunBuilder()
    latest = {rank.rank: (run, rank) for run in runs for rank in run.ranks}
    for number, (run, rank) in latest.items():
        builder.catalog.sources.update(run.catalog.sources)
        for event in run.events(rank):
            builder.add(number, event.kind, event.detail, run.catalog.stack(event.stack), time=event.time)
        for detail in run.catalog.details:
            if isinstance(detail, Blind):
                builder.detail(detail)
    starts = [run.about.started for run, _ in latest.values()] or [0.0]
    if max(starts) - min(starts) > _SAME_LOOK:
        builder.not_seen(
            f"all ranks at one moment: the nodes were sampled {seconds_text(max(starts) - min(starts))} apart"
        )
    first = latest[min(latest)][0] if latest else runs[0]
    return builder.run(structs.replace(first.about, world_size=max(run.about.world_size for run in runs)))
