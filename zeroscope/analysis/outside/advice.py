"""What to do about ranks that stand apart, as far as their stacks tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from zeroscope.analysis.explain import divergence
from zeroscope.analysis.outside.activities import GATHERED_PARAMETERS, Occasion
from zeroscope.analysis.outside.parting import Parting, Way
from zeroscope.analysis.outside.positions import Position
from zeroscope.trace.verdict import Advice

_SAME_ITERATIONS: Final = Advice(
    "Give every rank the same number of iterations: as many batches, and after a resume the same first step. "
    "Make a decision to stop early on all ranks together."
)
_SAME_BRANCH: Final = Advice(
    "The calls in this branch issue collectives, so all ranks must take it in the same step. Make those calls on "
    "every rank, and branch only on what to do with the result."
)
_SAME_MODULES: Final = Advice("Call the same modules in the same order, and as often, on every rank.")
_ANY: Final = Advice(
    "Every rank must issue the same collectives in the same order, with the same sizes. Look before this point for a "
    "test of the rank or of the data, and for ranks with fewer batches."
)
_SAVE_OR_GENERATE: Final = (
    Advice("If only some ranks save or load here, make that call on every rank: it is a collective."),
    Advice(
        "If all do, some ranks have left `generate` before the others. Keep them in step:",
        divergence.GENERATE_ON_EVERY_RANK.code,
    ),
)
_SAME_SIZES: Final = Advice("If the ranks make this call on the same line, pad their tensors to one size first.")
SILENT: Final = Advice(
    "Look at what the silent rank last printed, and at its node's `dmesg` for a kill or a GPU error. While the job "
    "still hangs, `zeroscope attach` shows where each rank stands."
)
SAME_COLLECTIVE: Final = Advice(
    "Check each node's `dmesg` for GPU errors, and run with NCCL_DEBUG=INFO for the network's. "
    "A record shows whether the ranks' collectives had differed before."
)
HANG_UP: Final = Advice(
    "A closed terminal sends SIGHUP, and torchrun heeds it even under `nohup`. Use `tmux` or `setsid`."
)


def for_divergence(positions: Sequence[Position], parted: Parting | None) -> tuple[Advice, ...]:
    """`positions` are those of the two sides that `parted` is about."""
    occasions, way = [position.activity.occasion for position in positions], parted.way if parted else None
    if way is Way.LOOP:
        return (_SAME_ITERATIONS,)
    if occasions.count(Occasion.GENERATE) == 1:
        if not {Occasion.SAVE, Occasion.LOAD}.intersection(occasions):
            return (divergence.GENERATE_ON_EVERY_RANK,)
        if parted is not None and way is Way.BRANCH:
            generates = occasions[parted.side] is Occasion.GENERATE
            return (divergence.GENERATE_ON_EVERY_RANK if generates else divergence.SAVE_ON_EVERY_RANK,)
        return _SAVE_OR_GENERATE
    if parted is not None and way is Way.BRANCH:
        inside = positions[parted.side].activity
        if inside.occasion in (Occasion.SAVE, Occasion.LOAD):
            return (divergence.SAVE_ON_EVERY_RANK,)
        if inside.what == GATHERED_PARAMETERS:
            return (Advice("Enter the gather on every rank, with the same weights, and put the branch inside it."),)
        return (_SAME_BRANCH,)
    if way is Way.INSIDE_CALL and occasions == [Occasion.BACKWARD] * 2:
        return _SAME_MODULES, divergence.SAME_LOSS_GRAPH
    if occasions == [Occasion.FORWARD] * 2:
        return (_SAME_MODULES,)
    waits = [position.wait for position in positions if position.wait]
    only_sizes_differ = (
        len(waits) == 2 and len({(wait.subject, getattr(wait.detail, "operation", "")) for wait in waits}) == 1
    )
    return (_ANY, _SAME_SIZES) if only_sizes_differ else (_ANY,)
