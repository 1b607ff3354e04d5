"""An optimizer that works weight by weight, and was given one flat partition in their place."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.systems.base import Wording
from zeroscope.formatting import counted
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import FlatStep
from zeroscope.trace.verdict import Advice, Place, Severity


def describe(context: Context, evidence: Evidence) -> tuple[Severity, Wording, tuple[Place, ...], frozenset[int]]:
    """The last is the ranks whose exception came out of that optimizer's step."""
    event, step = evidence.first, evidence.first.detail
    assert isinstance(step, FlatStep)
    asker = context.innermost(event.stack)
    raised = frozenset(
        rank
        for rank, (end, error) in context.raised.items()
        if end.step == event.step and not error.out_of_memory and not error.in_collective
        if any((frame.file, frame.function) == (asker.file, asker.function) for frame in context.frames(end.stack))
    )
    need = "needs 2-D weights" if step.by_shape else f"takes the `{step.operator}` of each weight"
    wording = Wording(
        f"`{step.optimizer}` {need}, but was given a flat partition",
        f"`{step.operator}` sees one 1-D buffer in place of {counted(len(evidence.weights), 'weight')}",
        because(FindingCause.FLAT_PARTITION),
        (
            Advice("Use an element-wise optimizer, such as `AdamW`."),
            Advice("Or train with DDP, or with FSDP2, where each weight keeps its shape."),
        ),
    )
    engine = context.engine_of(context.catalog.parameters[next(iter(evidence.weights))].model)
    places = (Place("flattened", "by `deepspeed.initialize`", context.site(engine[0].stack)),) if engine else ()
    return Severity.ERROR if step.by_shape or raised else Severity.WARNING, wording, places, raised
