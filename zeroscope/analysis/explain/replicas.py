"""Why replicas' values came to differ, from what the run recorded."""

from __future__ import annotations

from typing import NamedTuple

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.advice import statement
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import EngineName, Event, Replica
from zeroscope.trace.verdict import Advice, Severity

_OWN_GRADIENTS = "each rank updated these weights with its own gradients"
_ONE_SEED = Advice("Use one seed on all ranks while the model is built, or load the same weights on all.")


class Drift(NamedTuple):
    stack: int
    label: str
    why: Why
    advice: tuple[Advice, ...]
    severity: Severity = Severity.ERROR


def _unreduced(event: Event, is_wrapped: bool) -> Drift:
    if is_wrapped:
        why = because(FindingCause.UNFROZEN_AFTER_WRAPPING)
        advice = "Wrap the model anew after you set `requires_grad`, or wrap it before you freeze anything."
        return Drift(event.stack, _OWN_GRADIENTS, why, (Advice(advice),))
    why = because(FindingCause.OUTSIDE_WRAPPED_MODEL)
    advice = "Make their module a part of the model before it is wrapped, or wrap that module too."
    return Drift(event.stack, _OWN_GRADIENTS, why, (Advice(advice),), Severity.WARNING)


def _beside_a_plan(plan: Event, started_equal: bool) -> Drift:
    label = "the plan does not shard these weights, so each rank has its own copy"
    if not started_equal:
        why = because(FindingCause.TP_REPLICAS_UNSYNCHRONISED)
        advice = (
            "Give all ranks of a tensor-parallel group the same seed, before the model is built, and the same data."
        )
        return Drift(plan.stack, label, why, (Advice(advice),))
    summed = Advice(
        "If these weights act on sharded activations, as between a column-wise and a row-wise layer, sum their "
        "gradients after backward:",
        "torch.distributed.all_reduce(weight.grad, group=mesh.get_group())",
    )
    why = because(FindingCause.TP_GRADIENTS_DIFFER)
    return Drift(
        plan.stack, label, why, (summed, Advice("If not, check that all tensor-parallel ranks get the same data."))
    )


def _under_ddp(context: Context, event: Event, bypass: Event | None, unaveraged: bool) -> Drift:
    if bypass is not None:
        why = because(FindingCause.DDP_WRAPPER_BYPASSED)
        line = statement(context, bypass.stack)
        code = line.replace(".module(", "(") if ".module(" in line else ""
        advice = Advice("Call the wrapper, not the model inside it.", code)
        return Drift(bypass.stack, "this call bypasses the DDP wrapper", why, (advice,))
    if unaveraged:
        advice = Advice("Call the wrapper itself, and run the last backward before each step outside `no_sync()`.")
        why = because(FindingCause.GRADIENTS_NOT_AVERAGED)
        return Drift(event.stack, "each rank stepped with its own gradients", why, (advice,))
    why = because(FindingCause.CHANGED_ON_SOME_RANKS)
    advice = Advice("Use the same learning rate and clipping on every rank, and make each change of weights on all.")
    return Drift(event.stack, "the replicas were no longer equal here", why, (advice,))


def explain(context: Context, event: Event, started_equal: bool, bypass: Event | None, unaveraged: bool) -> Drift:
    replica, engine = event.detail, context.engine_of(context.weight(event).model)
    assert isinstance(replica, Replica)
    name = engine[1].name if engine else None
    plan = next((event for event, other in context.engines if other.name is EngineName.TENSOR_PARALLEL), None)
    by_fsdp = name in (EngineName.FSDP1, EngineName.FSDP2) and context.weight(event).capabilities.manages
    if replica.unreduced:
        return _unreduced(event, engine is not None)
    if engine is not None and context.config(context.weight(event).model).get("shard_group_size") == 1:
        advice = Advice(
            "For plain replication, use `ShardingStrategy.NO_SHARD` with a 1-D mesh of all ranks, or DDP. A hybrid "
            "strategy needs at least 2 ranks in the mesh's last dimension."
        )
        return Drift(engine[0].stack, _OWN_GRADIENTS, because(FindingCause.HYBRID_SHARD_OF_ONE), (advice,))
    if by_fsdp and replica.step == 0:
        why = because(FindingCause.REPLICAS_STARTED_APART)
        return Drift(
            event.stack, "each replica keeps the values that its own ranks had at this call", why, (_ONE_SEED,)
        )
    if name is EngineName.DEEPSPEED:
        why = because(FindingCause.CHANGED_AFTER_INITIALIZE)
        advice = Advice("Make each change of weights before `deepspeed.initialize`, or in the same way on all ranks.")
        return Drift(event.stack, "the ranks computed this step's gradients with different weights", why, (advice,))
    if plan is not None and name is not EngineName.DDP:
        return _beside_a_plan(plan, started_equal)
    return _under_ddp(context, event, bypass, unaveraged)
