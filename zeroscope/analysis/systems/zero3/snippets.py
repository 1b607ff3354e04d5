"""Sketches of a `GatheredParameters` block, for advice where no edit of the user's source can be made."""

from __future__ import annotations

import textwrap

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.advice import expression
from zeroscope.trace.catalog import Parameter

GATHER = "deepspeed.zero.GatheredParameters"
SET_MASTER = "deepspeed.utils.safe_set_local_fp32_param"
"""Given the shard. The setter of the whole weight raises where the ranks do not divide its size."""

BRANCH = (
    "Only some ranks run this line, and a gather that only they enter hangs. "
    "Gather on every rank, in the caller if the branch is there, and put the branch inside:"
)
_USES = "...  # every line that uses it"


def has_master(context: Context, weight: Parameter) -> bool:
    zero = context.config(weight.model).get("zero_optimization")
    return weight.trainable and (weight.itemsize < 4 or (isinstance(zero, dict) and "offload_optimizer" in zero))


def gathered(
    context: Context, evidence: Evidence, arguments: str = "", stack: int | None = None, body: str = _USES
) -> str:
    """Several weights are gathered one at a time."""
    weights, body = expression(context, evidence, stack), textwrap.indent(body, "    ")
    if len(evidence.weights) == 1:
        return f"with {GATHER}({weights}{arguments}):\n{body}"
    return f"for weight in {weights}:\n" + textwrap.indent(f"with {GATHER}(weight{arguments}):\n{body}", "    ")


def gathered_around_branch(context: Context, evidence: Evidence, arguments: str = "") -> str:
    body = f"if torch.distributed.get_rank() == {min(evidence.firsts)}:\n    {_USES}"
    return gathered(context, evidence, arguments, body=body)
