"""Why a ZeRO-3 weight was or was not whole when it was read, and how to guard the read."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.advice import expression
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.systems.base import (
    call_the_module,
    direct_forward,
    owner_name,
)
from zeroscope.analysis.systems.zero3 import snippets
from zeroscope.trace.catalog import Frame
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    Access,
    Cause,
    Event,
    Phase,
    Route,
    State,
)
from zeroscope.trace.verdict import Advice


def _direct_forward(context: Context, event: Event) -> Frame | None:
    owners = context.weight(event).owners
    return direct_forward(context, event, {context.catalog.modules[owner].class_name for owner in owners})


def why_no_hook(context: Context, event: Event) -> Why:
    use, weight = uses.use_of(event), context.weight(event)
    owner = owner_name(context, weight)
    running, site = context.module_name(use.module), context.site(event.stack)
    if use.route is Route.EMPTY_ALIAS and use.state is State.GATHERED:
        return because(FindingCause.ALIAS_OF_PLACEHOLDER)
    if _direct_forward(context, event):
        return because(FindingCause.FORWARD_CALLED_DIRECTLY)
    if not use.engine:
        return because(FindingCause.NO_HOOKS_YET, owner=owner)
    if use.state is State.IN_FLIGHT:
        return because(FindingCause.PREFETCH_UNFINISHED, owner=owner)
    if use.engine_forward:
        return because(FindingCause.STORED_REFERENCE, owner=owner)
    if running and use.module in weight.owners:
        return because(FindingCause.HOOKS_DID_NOT_HOLD, running=running)
    if running:
        return because(FindingCause.OTHER_MODULES_WEIGHT, running=running, owner=owner)
    if use.interrupted:
        return because(FindingCause.RELEASED_INSIDE_BLOCK)
    if use.phase is Phase.OPTIMIZER:
        return because(FindingCause.INSIDE_OPTIMIZER_STEP)
    if use.released_by is Cause.CONTEXT:
        return because(FindingCause.BLOCK_ENDED)
    where = (
        f"`{site.function.rpartition('.<locals>')[0] or site.function}`" if site and site.function[:1] != "<" else ""
    )
    return because(FindingCause.OUTSIDE_ENGINE_FORWARD, code=where or "this line", owner=owner)


def how_to_guard(context: Context, evidence: Evidence) -> tuple[Advice, ...]:
    event = evidence.first
    use, weight = uses.use_of(event), context.weight(event)
    spelled = expression(context, evidence) if len(evidence.weights) == 1 else "weight"
    if use.route is Route.EMPTY_ALIAS and use.state is State.GATHERED:
        return (Advice("Take `.data`, `.detach()` or `state_dict()` inside the gather, not before it."),)
    if (caller := _direct_forward(context, event)) is not None:
        return (call_the_module(caller),)
    if use.interrupted:
        return (
            Advice(
                "Call the model outside the gather, and enter the gather anew for this use:",
                snippets.gathered(context, evidence),
            ),
        )
    if use.module >= 0 and use.engine and not use.engine_forward and use.module not in weight.owners:
        return (
            Advice(
                f"Tell DeepSpeed that `{context.module_name(use.module)}` needs this weight, in its `__init__`. "
                "Its hooks then gather it, in backward too:",
                f"deepspeed.zero.register_external_parameter(self, {spelled})",
            ),
            Advice("Or make the call from the model's `forward`, where `module.weight` gathers on access."),
        )
    if use.engine_forward:
        return (
            Advice("Reach the weight as an attribute of its module at the time of use, as in `self.layer.weight`."),
            Advice(
                "Or register it in the `__init__` of the module that uses it:",
                "deepspeed.zero.register_external_parameter(self, weight)",
            ),
        )
    if uses.on_some_ranks(context, evidence):
        gather = Advice(snippets.BRANCH, snippets.gathered_around_branch(context, evidence))
    else:
        lead = "If it needs no gradient, gather" if use.needs_grad else "Gather"
        gather = Advice(f"{lead} the weight for this use, on every rank:", snippets.gathered(context, evidence))
    into_forward = Advice(
        "If this is part of the loss, move it into the model's `forward`. "
        "A gather here would end before backward needs the weight."
    )
    if not (use.needs_grad and use.engine):
        return (gather,)
    # A placeholder's gradient makes backward raise, so a use that led to no exception is likely not in the loss.
    return (into_forward, gather) if event.rank in context.raised or use.repaired else (gather, into_forward)


def why_resident(context: Context, event: Event) -> tuple[Why, str] | None:
    """The setting that kept the weight resident, and when it will not."""
    use, weight = uses.use_of(event), context.weight(event)

    def setting(name: str) -> str:
        value = context.setting(weight.model, name)
        return f"`{name}`" if value is None else f"`{name}` ({value:,})"

    if use.access is Access.WRITE and use.shared:
        return because(FindingCause.SINGLE_RANK), "on 2 ranks or more"
    if weight.persistent:
        limit = context.setting(weight.model, "stage3_param_persistence_threshold") or weight.numel
        return (
            because(FindingCause.PERSISTENT, numel=weight.numel, setting=setting("stage3_param_persistence_threshold")),
            f"if the weight grows past {limit:,} elements, if `stage3_param_persistence_threshold` is set below "
            f"{weight.numel:,}, or if this "
            "line runs before the first optimizer step",
        )
    if use.gathered_by is Cause.PREFETCH:
        return (
            because(FindingCause.PREFETCHED, setting=setting("stage3_prefetch_bucket_size")),
            "if the model outgrows `stage3_prefetch_bucket_size` or `stage3_max_reuse_distance`, or its modules run "
            "in another order",
        )
    if use.gathered_by in (Cause.FORWARD, Cause.BACKWARD):
        return (
            because(FindingCause.WITHIN_REUSE_DISTANCE, setting=setting("stage3_max_reuse_distance")),
            "if more weights than `stage3_max_reuse_distance` allows are used between its forward and its backward, "
            "or if that setting is 0",
        )
    return None


def true_size(context: Context, evidence: Evidence) -> Advice:
    operator = uses.use_of(evidence.first).operator
    weight = expression(context, evidence) if len(evidence.weights) == 1 else "p"
    shape = f'getattr({weight}, "ds_shape", {weight}.shape)'
    if operator in uses.NUMEL_OPERATORS:
        code = f'getattr({weight}, "ds_numel", {weight}.numel())'
    elif operator in uses.NDIM_OPERATORS:
        code = f"len({shape})"
    elif operator.endswith("_like"):
        code = f"{weight}.new_zeros({shape})"
    else:
        code = f"{shape}{'[0]' if operator == '__len__' else ''}"
    return Advice("A size needs no gather. DeepSpeed keeps the true size on the weight:", code)
