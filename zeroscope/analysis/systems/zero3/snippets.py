"""Sketches of a `GatheredParameters` block, for advice where no edit of the user's source can be made."""

from __future__ import annotations

import textwrap

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.advice import all_weights, expression
from zeroscope.trace.catalog import Parameter

GATHER = "deepspeed.zero.GatheredParameters"
SET_MASTER = "deepspeed.utils.safe_set_local_fp32_param"
"""Given the shard. The setter of the whole weight raises where the ranks do not divide its size."""

BRANCH = (
    "Only some ranks run this line, and a gather that only they enter hangs. "
    "Gather on every rank, in the caller if the branch is there, and put the branch inside:"
)


def has_master(context: Context, weight: Parameter) -> bool:
    zero = context.config(weight.model).get("zero_optimization")
    return weight.trainable and (weight.itemsize < 4 or (isinstance(zero, dict) and "offload_optimizer" in zero))


def _is_named(context: Context, evidence: Evidence, stack: int | None) -> bool:
    """The line spells the one weight. Otherwise it may use others too, which the run did not get to."""
    site = context.site(evidence.first.stack if stack is None else stack)
    return len(evidence.weights) == 1 and site is not None and expression(context, evidence, stack) in site.text


def gathered(
    context: Context, evidence: Evidence, arguments: str = "", stack: int | None = None, branch: str = ""
) -> str:
    """A line such as `torch.save(model.state_dict(), file)` needs all of its weights at once."""
    if _is_named(context, evidence, stack):
        weights, body, remark = expression(context, evidence, stack), "...  # every line that uses it", ""
    else:
        weights, body = all_weights(context, evidence, stack), "...  # every line that uses them"
        remark = "# To need less memory in a loop over weights, gather each inside the loop.\n"
    body = f"{branch}\n    {body}" if branch else body
    return f"{remark}with {GATHER}({weights}{arguments}):\n{textwrap.indent(body, '    ')}"


def gathered_around_branch(context: Context, evidence: Evidence, arguments: str = "") -> str:
    return gathered(context, evidence, arguments, branch=f"if torch.distributed.get_rank() == {min(evidence.firsts)}:")
