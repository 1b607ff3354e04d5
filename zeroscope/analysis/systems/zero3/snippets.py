"""The user's statement inside a `GatheredParameters` block."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.advice import expression, statement

GATHER = "deepspeed.zero.GatheredParameters"


BRANCH = (
    "Only some ranks run this line, and a gather that only they enter hangs. "
    "Gather on every rank, and put the branch inside:"
)


def gathered(context: Context, evidence: Evidence, arguments: str = "", stack: int | None = None) -> str:
    """The user's statement inside a gather of the weights that it needs."""
    stack = evidence.first.stack if stack is None else stack
    return f"with {GATHER}({expression(context, evidence, stack)}{arguments}):\n    {statement(context, stack)}"


def gathered_around_branch(context: Context, evidence: Evidence, arguments: str = "") -> str:
    test = f"if torch.distributed.get_rank() == {min(evidence.firsts)}:"
    head, _, body = gathered(context, evidence, arguments).partition("\n")
    return f"{head}\n    {test}\n    {body}"
