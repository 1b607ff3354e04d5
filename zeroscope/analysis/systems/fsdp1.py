"""FSDP1: each unit's weights are one flat parameter, which its wrapper gathers for the forward and the backward."""

from __future__ import annotations

import math
from collections.abc import Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.advice import statement
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.systems.base import Provider, Wording
from zeroscope.analysis.tracking.writes import Loss, LostWrites
from zeroscope.formatting import names_text, shape_text
from zeroscope.trace.catalog import Parameter, Shape, System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    SET_ON_WRAPPER,
    Access,
    Cause,
    Collective,
    EngineName,
    Event,
    GradientUse,
    Guard,
    Intent,
    Phase,
    Replacement,
    Route,
)
from zeroscope.trace.verdict import Advice, Severity

_SUMMON = "with FSDP.summon_full_params"
_WRAPPER = "`FullyShardedDataParallel`"
_FULL_STATE = Advice(
    "Call `state_dict()` of the wrapper on every rank, and save on one:",
    "config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)\n"
    "with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):\n"
    "    weights = model.state_dict()",
)


def _inside(context: Context, event: Event, function: str) -> bool:
    """The event's stack passes through this function of torch's."""
    return any(frame.function == function and not frame.user for frame in context.frames(event.stack))


def _in_wrapper(context: Context, event: Event) -> bool:
    """Some unit is running, and torch refuses a summon then."""
    recomputes = uses.use_of(event).phase is Phase.BACKWARD and uses.use_of(event).module >= 0
    return recomputes or _inside(context, event, "FullyShardedDataParallel.forward")


def _in_own_unit(context: Context, event: Event) -> bool:
    return _in_wrapper(context, event) and context.weight(event).unit in context.lineage(uses.use_of(event).module)


def _unit(context: Context, event: Event) -> str:
    return f"`{context.module_name(context.weight(event).unit)}`"


def _is_view(context: Context, event: Event) -> bool:
    """Without `use_orig_params` a module keeps a view of the gathered memory, with the weight's shape."""
    weight = context.weight(event)
    return not context.config(weight.model).get("use_orig_params") and uses.use_of(event).seen == weight.shape


def _summoned_elsewhere(context: Context, event: Event) -> bool:
    """`rank0_only=True` has released the unit on this rank, and the block is still open."""
    return uses.use_of(event).interrupted


def _summon(context: Context, evidence: Evidence) -> str:
    """Inner units gather themselves when they are called, and must not be summoned as well."""
    units = {context.catalog.parameters[weight].unit for weight in evidence.weights}
    path, target = context.catalog.modules[min(units)].path if min(units) >= 0 else "", "model"
    if len(units) == 1 and uses.use_of(evidence.first).module >= 0:
        target = f'model.get_submodule("{path}"), recurse=False' if path else "model, recurse=False"
    # A summon gives the weights in full precision, and the inner units go on computing in the lower one.
    dtype = context.config(context.weight(evidence.first).model).get("param_dtype", "None")
    casts = dtype in ("torch.bfloat16", "torch.float16") and uses.use_of(evidence.first).module >= 0
    autocast = f", torch.autocast(model.compute_device.type, {dtype})" * casts
    return f"{_SUMMON}({target}, writeback=False){autocast}:"


def _in_forward_advice(context: Context, event: Event) -> Advice:
    if _in_own_unit(context, event):
        return Advice("Take the weight from its module at each use, as `module.weight`, and keep no reference to it.")
    return Advice(
        f"Change the `auto_wrap_policy`, or your own wrapping, so that {_unit(context, event)} is no unit of its own "
        "and a unit around both gathers the weight. Or move this line into the `forward` of that module."
    )


def _router(context: Context, issued: Sequence[Event]) -> str:
    """The class of the module whose forward went on to different units. A unit is gathered before its call starts."""
    lineages = [context.lineage(getattr(event.detail, "module", -1)) for event in issued]
    if len(lineages) < 2 or not all(lineages) or not all(_inside(context, event, "_pre_forward") for event in issued):
        return ""
    units, modules = {lineage[0] for lineage in lineages}, context.catalog.modules
    shared = [module for module in lineages[0] if all(module in lineage for lineage in lineages)]
    if len(units) < 2 or units.intersection(shared):
        return ""
    classes = (modules[module].class_name for module in shared)
    return next((name for name in classes if name not in ("ModuleList", "ModuleDict", "Sequential")), "")


class Fsdp1(Provider):
    system = System.FSDP1
    engine = EngineName.FSDP1
    described = "sharded by FSDP1"
    less_memory = (Advice("Give FSDP1 an `auto_wrap_policy` that makes each block a unit, and use `FULL_SHARD`."),)

    def gradient_advice(self, context: Context, use: GradientUse) -> tuple[Advice, ...]:
        if use.intent is Intent.CLIP:
            limit = use.limit if use.limit >= 0 else "max_norm"
            return (
                Advice("Use the FSDP wrapper's own clipping, on every rank:", f"norm = model.clip_grad_norm_({limit})"),
            )
        return (
            Advice(
                "The wrapper gives the norm of all gradients, and with this limit changes none. On every rank:",
                'norm = model.clip_grad_norm_(float("inf"))',
            ),
            Advice("For any other figure, add up the ranks' parts with `torch.distributed.all_reduce`."),
        )

    def seen(self, context: Context, event: Event) -> str:
        use, weight = uses.use_of(event), context.weight(event)
        whole = f"{weight.name} is {shape_text(weight.shape)}, in a unit that is sharded over {weight.shards} ranks"
        if use.access is Access.BACKWARD or _is_view(context, event):
            return f"found the memory of the gathered unit freed; {whole}"
        return f"saw a flat piece of {math.prod(use.seen):,} elements; {whole}"

    def why_ungathered(self, context: Context, event: Event) -> Why:
        use = uses.use_of(event)
        if _summoned_elsewhere(context, event):
            return because(FindingCause.SUMMONED_ON_RANK_0_ONLY)
        if _in_own_unit(context, event):
            return because(FindingCause.STORED_FSDP1_PARAMETER)
        if use.route is not Route.DIRECT and context.line(use.origin_stack) != context.line(event.stack):
            return because(FindingCause.MADE_FROM_SHARD)
        if _in_wrapper(context, event):
            return because(FindingCause.OTHER_FSDP1_UNIT, unit=_unit(context, event))
        return because(FindingCause.OUTSIDE_FSDP1_WRAPPER, unit=_unit(context, event))

    def why_resident(self, context: Context, event: Event) -> tuple[Why, str]:
        if uses.use_of(event).gathered_by is Cause.PREFETCH:
            return super().why_resident(context, event)
        why = because(FindingCause.KEPT_BY_SHARDING_STRATEGY, unit=_unit(context, event))
        return why, "under `FULL_SHARD`, or once a backward has freed the unit"

    def read_advice(self, context: Context, evidence: Evidence) -> tuple[Advice, ...]:
        event, use = evidence.first, uses.use_of(evidence.first)
        if _summoned_elsewhere(context, event):
            return (Advice("Put this line under `if rank == 0:` inside the block, or leave `rank0_only` out."),)
        if _in_wrapper(context, event):
            return (_in_forward_advice(context, event),)
        summon = Advice(
            "If no gradient is needed, gather the weights around the whole computation, on every rank:",
            f"{_summon(context, evidence)}\n    ...",
        )
        through = Advice("If it is part of the loss, move it into the model's `forward`, and call the wrapper itself.")
        if use.module < 0:
            through = Advice("If it is part of the loss, compute it in the `forward` of a module in the weight's unit.")
        if not use.needs_grad:
            return (summon,)
        return (through, summon) if use.module >= 0 else (summon, through)

    def size_wording(self, context: Context, event: Event) -> tuple[str, Why]:
        return "this rank's flat piece", because(FindingCause.SIZE_OF_FLAT_SHARD)

    def size_advice(self, context: Context, evidence: Evidence, library: str = "") -> Advice:
        event = evidence.first
        if _in_wrapper(context, event):
            return Advice("Take the size in the constructor, or from an attribute such as `out_features`.")
        if uses.use_of(event).operator in uses.NDIM_OPERATORS and library:
            return Advice(
                f"Give `{library}` whole weights, before wrapping or in `summon_full_params`. An optimizer that needs "
                "matrices cannot step FSDP1's flat pieces: use `ShardingStrategy.NO_SHARD` with `use_orig_params=True`."
            )
        if uses.use_of(event).operator in uses.NDIM_OPERATORS:
            return Advice(
                "Sort the weights before wrapping, and wrap with `use_orig_params=True`, "
                "which keeps the parameter objects that you sorted."
            )
        if uses.use_of(event).operator in uses.NUMEL_OPERATORS and not library:
            return Advice("Count before wrapping, or add up the ranks' counts with `dist.all_reduce`.")
        return Advice(
            f"{f'Call `{library}`' if library else 'Take the size'} before wrapping, or on every rank in this block:",
            f"{_SUMMON}(model, writeback=False):\n    ...",
        )

    def write_advice(self, context: Context, evidence: Evidence) -> Advice:
        if _in_wrapper(context, evidence.first):
            return Advice(
                "Keep state that a forward changes in a buffer, or write between steps, inside `summon_full_params`."
            )
        return Advice(
            "Make the same write on every rank, in a block that stores it, and take the weight inside the block:",
            f"{_SUMMON}(model), torch.no_grad():\n    {statement(context, evidence.first.stack)}",
        )

    def lost_write(self, context: Context, lost: LostWrites) -> Wording:
        event, advice = lost.evidence.first, (self.write_advice(context, lost.evidence),)
        use, has_originals = uses.use_of(event), context.config(context.weight(event).model).get("use_orig_params")
        if (
            use.operator == ".data ="
            and use.operands == (use.seen,)
            and not (has_originals or _is_view(context, event))
        ):
            why = because(FindingCause.FLAT_PARAMETER_REPOINTED)
            in_place = Advice("Write in place, with `parameter.data.copy_(...)` for `parameter.data = ...`.")
            return Wording("was undone by a reshard", "this gives the flat parameter other memory", why, (in_place,))
        if lost.loss is Loss.PLACEHOLDER:
            title = (
                "went into freed memory"
                if _is_view(context, event)
                else "went into this rank's piece only, not the whole weight"
            )
            return Wording(title, self.seen(context, event), self.why_ungathered(context, event), advice)
        if lost.loss is Loss.OLD_GATHER:
            why = because(FindingCause.GATHERED_MEMORY_FREED, system="FSDP1")
            return Wording("went into an alias of an earlier gather", "this tensor has no memory", why, advice)
        label = "this changes a gathered copy only"
        if lost.loss is Loss.OTHER_RANK:
            why = because(FindingCause.SUMMON_WRITTEN_ON_SOME_RANKS)
            return Wording("was made on some ranks only, so the others' shards lack it", label, why, advice)
        if uses.use_of(event).guard is not Guard.CONTEXT:
            why = because(FindingCause.RESHARD_STORES_NOTHING, system="FSDP1")
            return Wording("was dropped when the weight was released", label, why, advice)
        why = because(FindingCause.NO_WRITEBACK)
        title = "was used inside its block, and then dropped" if lost.loss is Loss.SCRATCH else "was dropped"
        return Wording(title, label, why, advice)

    def save_advice(self, context: Context, evidence: Evidence, stack: int, saved: bool) -> tuple[Advice, ...]:
        if saved:
            return (_FULL_STATE,)
        return (
            Advice(
                "Copy the model before wrapping it, and wrap the copy too. For a later copy, build a new model and "
                "load the wrapper's `state_dict()` into it, on every rank."
            ),
        )

    def kept_shards(self, context: Context, evidence: Evidence) -> tuple[Severity, Wording] | None:
        event, saved = evidence.first, uses.use_of(evidence.first).access is Access.SAVE
        subject = uses.subject([context.catalog.parameters[weight].name for weight in evidence.weights])
        label, advice = self.seen(context, event), self.save_advice(context, evidence, event.stack, saved)
        if not saved:
            why = because(FindingCause.COPY_GATHERS_NOTHING)
            return Severity.WARNING, Wording(f"{subject} copied while sharded", label, why, advice)
        if not (uses.on_some_ranks(context, evidence) or _is_view(context, event)):
            return None
        why = because(FindingCause.SAVED_WITHOUT_FSDP1_WRAPPER)
        return Severity.ERROR, Wording(f"{subject} saved as one rank's shard only", label, why, advice)

    def replaced(self, swap: Replacement, names: Sequence[str]) -> Wording | None:
        subject, before = uses.subject(names), f"Make this change before wrapping the model in {_WRAPPER}."
        if swap.by == Cause.FSDP1 and swap.untied:
            return Wording(
                f"{subject} untied by wrapping",
                "the two modules that share it fall into different units here",
                because(FindingCause.TIE_SPLIT_ACROSS_UNITS),
                (Advice("Change the `auto_wrap_policy`, or your own wrapping, so that one unit has both modules."),),
            )
        if swap.by == Cause.FSDP1:
            return Wording(
                f"{subject} replaced after the `{swap.holder}` optimizer was given the model",
                f"{_WRAPPER} puts new parameters in the model",
                because(FindingCause.OPTIMIZER_HOLDS_OLD, holder=f"the `{swap.holder}` optimizer"),
                (Advice("Build the optimizer after wrapping, from the wrapper's `parameters()`."),),
            )
        if swap.holder != self.engine:
            return None
        if swap.by == SET_ON_WRAPPER:
            return Wording(
                f"the module that was to replace {names_text(names)} was set on the wrapper",
                "the model inside still has the old one",
                because(FindingCause.SET_ON_WRAPPER),
                (Advice(before),),
            )
        return Wording(
            f"{subject} {'added' if swap.added else 'replaced'} after FSDP1 wrapped the model",
            "the model has a new parameter from here on",
            because(FindingCause.ADDED_AFTER_WRAPPING),
            (Advice(before),),
        )

    def stale_alias(self, event: Event) -> tuple[str, str, Why]:
        why = because(FindingCause.GATHERED_MEMORY_FREED, system="FSDP1")
        return "after its memory was freed", "this tensor keeps its shape, but its memory is freed", why

    def divergence_advice(self, context: Context, issued: Sequence[Event]) -> tuple[Advice, ...]:
        for event in issued:
            carried = event.detail.parameters if isinstance(event.detail, Collective) else ()
            if not any(context.catalog.parameters[weight].system is self.system for weight in carried):
                continue
            if _inside(context, event, "_pre_state_dict_hook"):
                return (_FULL_STATE,)
            if _inside(context, event, "_pre_load_state_dict_hook"):
                return (Advice("The wrapper's `load_state_dict` gathers each unit. Call it on every rank."),)
            if _inside(context, event, "_unshard_params_for_summon"):
                return (
                    Advice(
                        "Enter `summon_full_params` on every rank, and test the rank inside it:",
                        f"{_SUMMON}(model, writeback=False):\n    if rank == 0:\n        ...",
                    ),
                )
        if not (router := _router(context, issued)):
            return ()
        same = f"Have `{router}` call all its units in the same order on every rank, with an empty batch if need be."
        return (Advice(same), *self.routing_advice(context, router))

    def routing_advice(self, context: Context, router: str) -> tuple[Advice, ...]:
        modules = context.catalog.modules
        units = {weight.unit for weight in context.catalog.parameters if weight.system is self.system}
        if not any(modules[above].class_name == router for unit in units for above in context.lineage(unit)[1:]):
            return ()
        return (Advice(f"Or change the `auto_wrap_policy` so that no module inside `{router}` is a unit of its own."),)

    def in_forward(self, weight: Parameter, shard: Shape, width: int) -> tuple[Shape, bool]:
        return weight.shape, False
