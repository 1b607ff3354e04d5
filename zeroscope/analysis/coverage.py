"""Says what was watched and what was not, since not seen is not clean."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from zeroscope.analysis import parting
from zeroscope.analysis.scene import Scene
from zeroscope.analysis.words import bytes_text, counted, ranks_text
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Blind, Collective, Kind, Skipped
from zeroscope.trace.run import Ending, Run

_HOW = {
    System.ZERO3: "partitioned by ZeRO-3",
    System.FSDP2: "sharded by FSDP2",
    System.DTENSOR: "laid out as DTensors",
    System.REPLICATED: "replicated",
    System.PLAIN: "whole",
}


def watched(scene: Scene, run: Run) -> Iterator[str]:
    weights = [weight for weight in run.catalog.parameters if not weight.replaced]
    counts = Counter((weight.model, weight.system) for weight in weights)
    sizes: Counter[tuple[int, System]] = Counter()
    for weight in weights:
        sizes[weight.model, weight.system] += weight.nbytes
    for model in list(dict.fromkeys(model for model, _ in counts))[:8]:
        parts = [
            f"{counted(count, 'weight')} ({bytes_text(sizes[owner, system])}) {_HOW[system]}"
            for (owner, system), count in counts.items()
            if owner == model
        ]
        found = scene.engine_of(model)
        under = ""
        if found and (model, System.REPLICATED) in counts:
            under = f" under ZeRO stage {found[1].stage}" if found[1].stage >= 0 else f" under {found[1].name}"
        yield f"{run.catalog.models[model].label}: {', '.join(parts)}{under}."
    if run.ranks:
        rank = run.ranks[0]
        phases = rank.rows["subject"][rank.positions(Kind.PHASE)]
        steps, collectives = int(phases.max(initial=0)), len(rank.positions(Kind.COLLECTIVE))
        compared = f"{counted(collectives, 'collective')} compared across {counted(len(run.ranks), 'rank')}"
        compared = compared if len(run.ranks) > 1 else "one rank, so none to compare with"
        yield f"{counted(steps, 'optimizer step')} checked; {compared}."


def unseen(scene: Scene, run: Run) -> Iterator[str]:
    about, details = run.about, run.catalog.details
    present = {rank.rank for rank in run.ranks}
    if missing := [rank for rank in range(about.world_size) if rank not in present]:
        yield f"There is no record of {ranks_text(missing)}."
    if about.ending is Ending.INTERRUPTED:
        yield "The run was interrupted; this is the report so far."
    elif about.ending is Ending.UNKNOWN:
        yield from _cut_short(scene)
    if not any(weight.system in (System.ZERO3, System.FSDP2, System.DTENSOR) for weight in run.catalog.parameters):
        yield "No weight was partitioned, so no use of a weight could be unguarded."
    for what in dict.fromkeys(detail.what for detail in details if isinstance(detail, Blind)):
        yield f"Not seen: {what}."
    if about.keep_going and any(map(scene.was_repaired, details)):
        yield "This run was repaired: `--keep-going` gathered weights that the program did not, so its results differ."
    if gaps := {(detail.first_step, detail.last_step) for detail in details if isinstance(detail, Skipped)}:
        steps = sum(last - first + 1 for first, last in gaps)
        yield f"{counted(steps, 'steady step')} were checked and then left out of this trace."


def _cut_short(scene: Scene) -> Iterator[str]:
    alike: dict[str, list[int]] = {}
    for rank, standing in scene.standings.items():
        if not standing.gone:
            event = standing.stall or standing.last
            site = scene.site(event.stack) if event else None
            waiting = standing.wait is not None and isinstance(standing.wait.detail, Collective)
            doing = f", waiting in the {parting.describe(scene, standing.wait)}" if waiting and standing.wait else ""
            alike.setdefault(f"{f' at {site.place}' if site else ''}{doing}", []).append(rank)
    for text, ranks in list(alike.items())[:4]:
        yield f"The record of {ranks_text(ranks)} ends{text or ' early'}: still running, or killed."
