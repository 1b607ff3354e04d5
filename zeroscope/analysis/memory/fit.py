"""Whether a dry run's job fits its GPU, in a word and in one line."""

from __future__ import annotations

from zeroscope.analysis.coverage import steps_of
from zeroscope.analysis.memory.batches import Batches
from zeroscope.analysis.memory.facts import MemoryFacts
from zeroscope.formatting import bytes_text, counted, shape_text
from zeroscope.trace.events import Halt, Phase, PhaseChange
from zeroscope.trace.memory import Dry, Fit, Reserved
from zeroscope.trace.rehearsal import GENERATED_TOKENS, LOADER_ROWS
from zeroscope.trace.run import Ending, Run

_SAFE_MARGIN = 0.05
"""Of the card. With less to spare, the error of the count could decide."""
_SAFE_MARGIN_WHEN_FULL = 0.2
"""Once the cache fills the card, what is free depends on the order of the allocations, which varies."""


def died_in_setup(run: Run) -> bool:
    return run.about.ending is Ending.FAILED and PhaseChange(Phase.FORWARD) not in run.catalog.details


def card_text(dry: Dry) -> str:
    """Such as `84.9 GB (H100)`."""
    name = f"a card sold as {dry.card}" if dry.card[:1].isdigit() else dry.card
    return bytes_text(dry.gpu_memory) + (f" ({name})" if name else "")


def _why_more_may_be_needed(run: Run, facts: MemoryFacts, batches: Batches) -> str:
    """Why the job may need more than the run showed."""
    steps = steps_of(run.ranks[0])
    if run.about.ending is not Ending.FINISHED and steps < 2:
        return "the run ended before its second step was over, so the job may need more"
    if facts.halted and facts.halted[1].why is Halt.CALLS:
        return "the run was ended among repeated calls of the model, so the job may need more"
    if steps == 1 or (facts.halted and steps < 2):
        return "the second step, which starts with the optimizer's state, may need more"
    if not steps and PhaseChange(Phase.BACKWARD) in run.catalog.details:
        return "no optimizer stepped, and its state would need more"
    if facts.growth:
        return f"each step keeps {bytes_text(facts.growth)} more than the one before"
    cuts = {cut.what: cut for cut in run.about.rehearsal.cuts} if run.about.rehearsal else {}
    if tokens := cuts.get(GENERATED_TOKENS):
        return f"generation was cut from {tokens.true:,} tokens to {tokens.used}, and its cache grows with each"
    if facts.call_growth and LOADER_ROWS in cuts:
        return f"the evaluation was shortened, and each of its batches keeps {bytes_text(facts.call_growth)} more"
    is_whole = run.about.ending is Ending.FINISHED and not facts.halted and run.about.rehearsal is None
    return "" if is_whole else batches.doubt()


def _needs(run: Run, batches: Batches, peak: int, reserved: Reserved | None) -> str:
    ranks = run.about.world_size
    who = "the one rank" if ranks == 1 else f"each of {counted(ranks, 'rank')}"
    longest = " with the data's longest rows" if batches.has_longest_rows else ""
    batch = f"on batches of {shape_text(batches.largest)}{longest}, " if batches.largest else ""
    if reserved is None:
        return f"{batch}{who} needs {bytes_text(peak)}"
    total = reserved.by_allocator + reserved.overhead
    return (
        f"{batch}{who} takes {bytes_text(total)} ({bytes_text(peak)} allocated, {bytes_text(reserved.by_allocator)} "
        f"reserved, {bytes_text(reserved.overhead)} outside torch)"
    )


def judge(run: Run, facts: MemoryFacts, batches: Batches, peak: int) -> tuple[Fit, str]:
    """`peak` is the bytes of the tensors."""
    assert run.about.dry is not None
    limit, card, reserved = run.about.dry.gpu_memory, card_text(run.about.dry), facts.reserved
    needs, doubt = _needs(run, batches, peak, reserved), _why_more_may_be_needed(run, facts, batches)
    least, most = (peak + reserved.overhead, reserved.by_allocator + reserved.overhead) if reserved else (peak, peak)
    if limit and least > limit:
        return Fit.DOES_NOT_FIT, f"does not fit, by {bytes_text(least - limit)} or more: {needs} and has {card}"
    if limit and facts.failing is not None:
        by = bytes_text(max(most - limit, 0))
        return Fit.DOES_NOT_FIT, f"does not fit, by up to {by}, as its memory is fragmented: {needs} and has {card}"
    if died_in_setup(run):
        return Fit.UNKNOWN, "not measured, because the program failed before its first forward pass"
    if not limit:
        return Fit.UNKNOWN, f"{needs} of GPU memory at its peak{f'; {doubt}' if doubt else ''}"
    if facts.growth:
        doubt += f", which fills the GPU in about {counted((limit - least) // facts.growth + 1, 'more step')}"
    if doubt:
        return Fit.UNKNOWN, f"no verdict, as {doubt}. So far, {needs} of {card}"
    if reserved and reserved.when_full:
        spare = limit - max(least, reserved.when_full + reserved.overhead)
        outcome = Fit.TIGHT if spare < _SAFE_MARGIN_WHEN_FULL * limit else Fit.FITS
        return outcome, f"{outcome}, with {bytes_text(spare)} to spare once torch empties its cache: {needs} of {card}"
    outcome = Fit.TIGHT if reserved and limit - most < _SAFE_MARGIN * limit else Fit.FITS
    return outcome, f"{outcome}, with {bytes_text(limit - most)} to spare: {needs} of {card}"
