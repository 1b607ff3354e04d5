"""Whether a collective outside autograd lost a gradient, and the words for it."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.systems.base import Wording
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import CutGradient, EngineName
from zeroscope.trace.verdict import Advice

_IN_PLACE = ("all_reduce", "reduce", "broadcast")
_WITH_BACKWARD = {
    "all_gather": "parts = with_grad.all_gather(tensor)  # one tensor for each rank",
    "all_reduce": "tensor = with_grad.all_reduce(tensor)",
    "reduce": "tensor = with_grad.reduce(tensor, dst)",
    "broadcast": "tensor = with_grad.broadcast(tensor, src)",
    "all_to_all": "output = with_grad.all_to_all_single(output, tensor)  # or all_to_all, for lists",
    "reduce_scatter": "output = with_grad.reduce_scatter(output, tensors)",
    "gather": "parts = with_grad.gather(tensor, dst)",
}
_DETACH = Advice("If the result is meant to be a constant, send `tensor.detach()`.")
_LOG_A_COPY = Advice("If this is the loss, call backward on this rank's own, and send only `loss.detach().clone()`.")


def _averaging_engine(context: Context, fact: CutGradient) -> str:
    """The system that averages gradients over the ranks of this collective."""
    names = [engine.name for _, engine in context.engines]
    is_world = len(context.catalog.groups[fact.group].ranks) == context.about.world_size
    return str(names[0]) if names and is_world and EngineName.TENSOR_PARALLEL not in names else ""


def _advice(fact: CutGradient) -> tuple[Advice, ...]:
    if fact.raised and fact.use_stack >= 0:
        return (_LOG_A_COPY,)
    call = _WITH_BACKWARD.get(fact.operation, "")
    call = call.replace("(tensor)", "(tensor, torch.distributed.ReduceOp.AVG)") if fact.reduction == "avg" else call
    text = "Use the collective that has a backward, on every rank, and compute with what it returns:"
    with_backward = Advice(text, f"import torch.distributed.nn.functional as with_grad\n{call}")
    return (with_backward, _LOG_A_COPY if fact.operation in _IN_PLACE and fact.reduction else _DETACH)


def wording(context: Context, evidence: Evidence) -> Wording | None:
    """None where the gradient is right all the same."""
    facts = [event.detail for event in evidence.firsts.values() if isinstance(event.detail, CutGradient)]
    fact, operation = facts[0], facts[0].operation
    title, label = (
        f"the loss depends on the result of `{operation}`, which carries no gradient",
        "the gradient ends here",
    )
    why = because(FindingCause.COLLECTIVE_CUTS_GRADIENT, operation=operation)
    if fact.use_stack < 0 and fact.raised:
        title, label = (
            f"`{operation}` was given a tensor that needs a gradient, and carries none",
            "gloo raises for that",
        )
    if operation in _IN_PLACE:
        digests = {own.digest for own in facts}
        if fact.reduction in ("max", "min"):  # as a softmax over ranks subtracts, to no effect on the gradient
            return None
        label, why = "backward skips this", because(FindingCause.REDUCTION_HAS_NO_BACKWARD, operation=operation)
        if len(digests) == 1 and (fact.operation != "broadcast" or len(facts) > 1 or not fact.digest):
            # All ranks go on to the same loss. The local gradient is then right for a mean, and for a model's slices.
            if fact.reduction != "sum" or not (engine := _averaging_engine(context, fact)):
                return None
            if fact.digest:
                title = f"the gradient through `{operation}` is 1/{context.about.world_size} of what the loss has"
                why = because(FindingCause.SUM_OVER_RANKS_THEN_AVERAGED, operation=operation, engine=engine)
    return Wording(title, label, why, _advice(fact))
