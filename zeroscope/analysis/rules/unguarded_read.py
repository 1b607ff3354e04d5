"""`unguarded-read`: the values of a partitioned weight were computed with."""

from __future__ import annotations

from itertools import pairwise

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain import uses
from zeroscope.analysis.rules.base import Draft, Evidence, KindDoc, Rule
from zeroscope.trace.catalog import Frame, System
from zeroscope.trace.events import Access, Cause, Event, Phase, Route, State, Use
from zeroscope.trace.verdict import Advice, Severity


def direct_forward(context: Context, event: Event) -> Frame | None:
    """The user's line that called `.forward()` on the module whose hooks would have gathered the weight."""
    frames, weight, modules = context.frames(event.stack), context.weight(event), context.catalog.modules
    classes = {modules[owner].class_name for owner in weight.owners}
    if weight.system is System.FSDP2:  # the unit may be any module above
        classes = {module.class_name for module in modules if module.model == weight.model}
    for caller, callee in reversed(list(pairwise(frames))):
        call = caller.text[caller.column : caller.end_column or None]
        owns = callee.function.removesuffix(".forward").rpartition(".")[2] in classes
        if (
            caller.user
            and ".forward(" in call
            and "super(" not in call
            and (owns or caller == context.site(event.stack))
        ):
            return caller
    return None


def why_no_hook(context: Context, event: Event) -> str:
    use, weight = uses.use_of(event), context.weight(event)
    owner = f"`{context.module_name(weight.owners[0])}`" if weight.owners else "its module"
    running, site = context.module_name(use.module), context.site(event.stack)
    if use.route is Route.EMPTY_ALIAS and use.state is State.GATHERED:
        return "the tensor was taken from the placeholder before the gather, and a gather does not fill it"
    if direct_forward(context, event):
        return "calling `.forward()` skips the module's hooks, which gather its weights"
    if weight.system is System.FSDP2:
        return f"FSDP2 gathers a unit only while it is being called, and the unit of {owner} was not"
    if not use.engine:
        return f"no engine has put hooks on {owner} yet, so nothing gathers it"
    if use.state is State.IN_FLIGHT:
        return f"a prefetch had started its gather, and only the hook of {owner} waits for that to end"
    if use.engine_forward:
        return (
            f"{owner} was not being called, and the weight came from `parameters()` or a stored reference; "
            "inside forward, only `module.weight` gathers on access"
        )
    if running:
        return (
            f"`{running}` was called outside the engine's forward. Its hooks gather its own weights only, "
            f"and this one belongs to {owner}"
        )
    if use.interrupted:
        return "a forward or a step inside the `GatheredParameters` block released it, though the block had not ended"
    if use.phase is Phase.OPTIMIZER:
        return "the optimizer step works on shards, with every weight released"
    if use.released_by is Cause.CONTEXT:
        return "the `GatheredParameters` block had ended, and its end released the weight"
    where = (
        f"`{site.function.rpartition('.<locals>')[0] or site.function}`" if site and site.function[:1] != "<" else ""
    )
    return f"{where or 'this line'} ran outside the engine's forward, and only a call of {owner} gathers its weights"


def how_to_guard(context: Context, evidence: Evidence) -> tuple[Advice, ...]:
    event = evidence.first
    use, weight = uses.use_of(event), context.weight(event)
    spelled = uses.expression(context, evidence) if len(evidence.weights) == 1 else "weight"
    if use.route is Route.EMPTY_ALIAS and use.state is State.GATHERED:
        return (Advice("Take `.data`, `.detach()` or `state_dict()` inside the gather, not before it."),)
    if (caller := direct_forward(context, event)) is not None:
        return (
            Advice("Call the module itself, so that its hooks run:", caller.text.strip().replace(".forward(", "(")),
        )
    if use.interrupted:
        return (
            Advice(
                "Call the model outside the gather, and enter the gather anew for this use:",
                uses.gathered(context, evidence),
            ),
        )
    if weight.system is System.FSDP2:
        return (
            Advice(
                "Leave this module out of `fully_shard`, so that the enclosing unit gathers it, or call the module."
            ),
            Advice("Outside forward, take the whole value on every rank:", f"{spelled}.full_tensor()"),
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
        gather = Advice(uses.BRANCH, uses.gathered_around_branch(context, evidence))
    else:
        lead = "If it needs no gradient, gather" if use.needs_grad else "Gather"
        gather = Advice(f"{lead} the weight for this use, on every rank:", uses.gathered(context, evidence))
    into_forward = Advice(
        "If this is part of the loss, move it into the model's `forward`. "
        "A gather here would end before backward needs the weight."
    )
    if not (use.needs_grad and use.engine):
        return (gather,)
    # A placeholder's gradient makes backward raise, so a use that led to no exception is likely not in the loss.
    return (into_forward, gather) if event.rank in context.raised or use.repaired else (gather, into_forward)


class UnguardedRead(Rule):
    doc = KindDoc(
        "unguarded-read",
        "Values of a partitioned weight were computed with",
        "ZeRO-3 keeps one slice of each weight on each rank and leaves an empty placeholder in the module. A hook "
        "gathers the weight when its module is called and releases it afterwards. At any other moment the weight has "
        "shape [0]. Some operators then raise; sums, norms and loops just see nothing and give a wrong number.\n\n"
        "A use that needs no gradient can gather the weight itself, on every rank. A use that is part of the loss "
        "belongs in the model's `forward`, since backward needs the weight again.",
        wrong="norm = model.head.weight.norm()  # 0.0: the placeholder's",
        right="with deepspeed.zero.GatheredParameters(model.head.weight):\n    norm = model.head.weight.norm()",
        messages=(
            "mat2 must be a matrix",
            "'weight' must be 2-D",
            "Dimension out of range (expected to be in range of [-1, 0], but got 1)",
            "The size of tensor a (16) must match the size of tensor b (0)",
            "returned an invalid gradient at index 0",
            "got mixed torch.Tensor and DTensor",
        ),
    )

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use):
            return False
        mixed = use.access is Access.MIX and self.context.weight(event).system is System.FSDP2
        return (mixed or (use.access is Access.READ and uses.is_empty(use))) and self.count(event)

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        label = uses.seen(context, event)
        if uses.use_of(event).access is Access.MIX:
            label = f"a plain tensor met this rank's shard, 1/{context.weight(event).shards} of the weight"
        return self.make(
            evidence,
            Severity.ERROR,
            f"{uses.subject(self.names(evidence))} used while partitioned",
            label=label,
            why=why_no_hook(context, event),
            places=uses.places(context, event),
            advice=how_to_guard(context, evidence),
        )
