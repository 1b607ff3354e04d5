"""Words for what each set of ranks did where the ranks diverged, and the advice that fits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from zeroscope.analysis.context import Context
from zeroscope.analysis.ranks.paths import backwards_before, diverging_calls, was_made_by
from zeroscope.analysis.systems.registry import PROVIDERS
from zeroscope.formatting import bytes_text, counted, names_text
from zeroscope.trace.catalog import System
from zeroscope.trace.events import REPAIR_GROUP, Collective, Event, Finished, Kind, Purpose
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Advice, Moment, Place

_SAVES = ("save_checkpoint", "save_16bit_model", "load_checkpoint", "save_model", "save_state", "full_tensor")
GENERATE_ON_EVERY_RANK = Advice(
    "Call `generate` on every rank, and keep ranks that have finished in step with the rest:",
    "model.generate(..., synced_gpus=True)",
)
SAVE_ON_EVERY_RANK = Advice(
    "Saving and loading are collectives. Make this call on every rank, with no test of the rank around it."
)
SAME_LOSS_GRAPH = Advice(
    "Have the loss depend on the same module calls on every rank. Keep an output that is only padding, "
    "or is not needed, in the loss with a factor of 0:",
    "loss = loss + 0.0 * unused_output.sum()",
)


class Action(StrEnum):
    ISSUES = "issues"
    WAITS = "waits"
    """In another group's collective."""
    FINISHED = "finished"
    CALLS = "calls"


@dataclass
class RankSet:
    """Ranks that did the same thing."""

    action: Action
    events: dict[int, Event] = field(default_factory=dict)

    @property
    def first(self) -> Event:
        return self.events[min(self.events)]

    @property
    def collective(self) -> Collective | None:
        detail = self.first.detail
        return detail if isinstance(detail, Collective) and self.action != Action.FINISHED else None


def weights_of(context: Context, rank_set: RankSet) -> list[int]:
    if rank_set.action == Action.CALLS:
        return [
            number
            for number, weight in enumerate(context.catalog.parameters)
            if rank_set.first.subject in weight.owners
        ]
    return list(rank_set.collective.parameters) if rank_set.collective else []


def describe(context: Context, event: Event) -> str:
    collective = event.detail
    assert isinstance(collective, Collective)
    names = names_text([context.catalog.parameters[weight].name for weight in collective.parameters])
    if context.catalog.groups[collective.group].name == REPAIR_GROUP:
        return f"repair of {names}"
    if collective.purpose is Purpose.ORDER_CHECK:
        return f"{collective.operation} for DeepSpeed's check of the order of modules"
    if collective.purpose is Purpose.UNIT_CHECK:
        return f"{collective.operation} for FSDP1's check that every rank is about to gather {names or 'the same unit'}"
    size = f" ({bytes_text(collective.nbytes)})" if collective.nbytes else ""
    if collective.purpose is Purpose.GRADIENTS:
        return f"{collective.operation} of the gradients{f' of {names}' if names else ''}{size}"
    sends = collective.operation in ("broadcast", "scatter") and collective.root >= 0
    root = f" from rank {collective.root}" if sends else ""
    elements = counted(collective.numel, f"{collective.dtype} element".lstrip())
    what = f" of {names}" if names else f" of {elements}" if collective.numel > 0 else ""
    return f"{collective.operation}{what}{root}{size if names else ''}"


def tell(context: Context, rank_set: RankSet) -> str:
    if rank_set.action == Action.FINISHED:
        return (
            "exited without it"
            if isinstance(rank_set.first.detail, Finished)
            else "finished the program without joining"
        )
    if rank_set.collective is None:
        return f"calls `{context.module_name(rank_set.first.subject)}`"
    text = describe(context, rank_set.first)
    if rank_set.collective.module >= 0:
        text += f" in `{context.module_name(rank_set.collective.module)}`"
    if rank_set.collective.handling:
        text += f", while handling a `{rank_set.collective.handling}`"
    if rank_set.action == Action.WAITS:
        return f"waits in another group's {text}"
    when = f"number {rank_set.first.subject:,}" if context.about.outside else f"step {rank_set.first.step}"
    return f"{text}, {when}"


def _calls(context: Context, rank_sets: list[RankSet]) -> list[Event]:
    assert context.run is not None
    return diverging_calls(context.run, rank_sets[0].first, rank_sets[1].first)


def diverging_call(context: Context, rank_sets: list[RankSet]) -> Event | None:
    """The call at which the paths diverged, if the collectives that do not match follow from module calls."""
    assert context.run is not None
    lead, calls = rank_sets[0], _calls(context, rank_sets)
    for_modules = [rank_set for rank_set in rank_sets if _is_for_a_module(rank_set)]
    repairs = lead.collective is not None and context.catalog.groups[lead.collective.group].name == REPAIR_GROUP
    if not calls or not for_modules or repairs:
        return None
    ranks = {lead.first.rank, rank_sets[1].first.rank}
    unusual = [call for call in calls if not was_made_by(context.run, min(ranks - {call.rank}), call)]
    if lead not in for_modules and len(calls) == 1:
        return None  # The collective is itself the first difference, and the others only went on.
    here = context.line(lead.first.stack)
    return min(unusual or calls, key=lambda call: (context.line(call.stack) != here, call.rank != lead.first.rank))


def _is_for_a_module(rank_set: RankSet) -> bool:
    collective = rank_set.collective
    of_a_pass = collective is not None and collective.purpose in (Purpose.GRADIENTS, Purpose.ORDER_CHECK)
    return of_a_pass or (collective is not None and collective.module >= 0)


def call_text(context: Context, call: Event) -> str:
    verb = "ran the backward of" if getattr(call.detail, "backward", False) else "called"
    return f"rank {call.rank} {verb} `{context.module_name(call.subject)}`"


def earlier_split(context: Context, run: Run, rank_sets: list[RankSet]) -> Iterator[Place]:
    """Resident weights need no gather, so the ranks' paths can diverge well before their collectives do."""
    calls = _calls(context, rank_sets)
    if calls and context.line(calls[0].stack) not in [context.line(rank_set.first.stack) for rank_set in rank_sets]:
        text = " while ".join(call_text(context, call) for call in calls)
        moment = Moment(calls[0].rank, calls[0].position)
        yield Place(
            "paths diverged",
            f"in step {calls[0].step}: {text}{', and no other rank did' if len(calls) == 1 else ''}",
            context.site(calls[0].stack),
            moment,
        )


def in_one_backward(context: Context, rank_sets: list[RankSet]) -> bool:
    """The ranks started the same backward, with no difference seen before it, and diverged inside it."""
    assert context.run is not None
    run, ends = context.run, [rank_set.first for rank_set in rank_sets[:2]]
    calls = _calls(context, rank_sets)
    if calls and not any(getattr(call.detail, "backward", False) for call in calls):
        return False
    at = {event.rank: event for event in (*ends, *calls)}
    started, inside = zip(*(backwards_before(run, event) for event in at.values()), strict=True)
    for_modules = [_is_for_a_module(rank_set) for rank_set in rank_sets]
    return len(set(started)) == 1 and (any(inside) and any(for_modules) if calls else all(inside) and all(for_modules))


def _directions(calls: list[Event]) -> int:
    """2 if the calls include both a forward and a backward."""
    return len({getattr(call.detail, "backward", False) for call in calls})


def _router(context: Context, calls: list[Event]) -> str:
    """The class of the module in which ranks chose different children."""
    modules, containers = context.catalog.modules, ("ModuleList", "ModuleDict")
    lineages = [
        [above for above in context.lineage(call.subject)[1:] if modules[above].class_name not in containers]
        for call in calls
    ]
    # One rank in its backward and one in its next forward chose no child: the second skipped a step.
    if len(calls) < 2 or not all(lineages) or _directions(calls) > 1:
        return ""
    # Where one rank went on to the next block and the other to one more expert, the deeper call names the router.
    return modules[max(lineages, key=len)[0]].class_name


def _systems(context: Context, rank_set: RankSet) -> set[System]:
    """The systems that may be behind what these ranks did. Before any system holds a weight, it can be any."""
    weights = context.catalog.parameters
    carried = {weights[number].system for number in weights_of(context, rank_set)}
    return carried or {weight.system for weight in weights if weight.capabilities.manages} or set(System)


def _generates(context: Context, event: Event) -> bool:
    """Its rank is in `generate`, or has only just left it. If not, the others only went on to it from a save."""
    assert context.run is not None
    rank = context.run.rank(event.rank)
    issued = rank.positions(Kind.COLLECTIVE)
    stacks = [event.stack, *rank.rows["stack"][issued[issued < event.position][-1:]].tolist()]
    return any(context.passes_through(stack, "generate", of="transformers") for stack in stacks)


def advise(context: Context, rank_sets: list[RankSet], for_branch: tuple[Advice, ...]) -> tuple[Advice, ...]:
    """`for_branch` is the advice for the branch or the loop at which the ranks parted, if that is known."""
    active = [rank_set for rank_set in rank_sets if rank_set.action != Action.FINISHED]
    collectives = [rank_set.collective for rank_set in active if rank_set.collective is not None]

    def passes_through(*functions: str, of: str = "") -> bool:
        """A library's function, and not one that the user has named alike."""
        frames = (frame for rank_set in active for frame in context.frames(rank_set.first.stack))
        return any(
            frame.name in functions and (frame.is_in(of) if of else frame.module or not frame.user) for frame in frames
        )

    def is_in_training_loop(rank_set: RankSet) -> bool:
        assert context.run is not None
        rank = context.run.rank(rank_set.first.rank)
        starts = rank.positions(Kind.PHASE)
        earlier = rank.rows["stack"][starts[starts < rank_set.first.position]].tolist()
        return (
            rank_set.first.step > 0
            and bool(earlier)
            and earlier.count(earlier[-1]) > 1
            and earlier.count(earlier[-1]) >= rank_set.first.step
        )

    if any(context.catalog.groups[collective.group].name == REPAIR_GROUP for collective in collectives):
        return (Advice("Fix the use on this line first, and run again to find the rest."),)
    if handling := next((collective.handling for collective in collectives if collective.handling), ""):
        return (
            Advice(
                f"A rank caught a `{handling}` and went on to a collective. Fix that exception first: a rank cannot "
                "skip a batch or clean up without the others."
            ),
        )
    calls = _calls(context, rank_sets)
    if for_branch and not _router(context, calls):
        return for_branch
    saves = passes_through(*_SAVES)
    if passes_through("generate", of="transformers") and (not saves or _generates(context, rank_sets[0].first)):
        return (GENERATE_ON_EVERY_RANK,)
    if saves:
        return (SAVE_ON_EVERY_RANK,)
    for system, provider in PROVIDERS.items():
        issued = [rank_set.first for rank_set in active if system in _systems(context, rank_set)]
        if advice := provider.divergence_advice(context, issued):
            return advice
    if any(collective.operation == "new_group" for collective in collectives):
        return (Advice("Every rank must make every group, in the same order, even a group that it is not in."),)
    if in_one_backward(context, rank_sets):
        return (SAME_LOSS_GRAPH,)
    if router := _router(context, calls):
        same = Advice(
            f"Have `{router}` call all its children in the same order on every rank, with an empty batch if need be."
        )
        models = {context.model_of(call.subject) for call in calls}
        holders = dict.fromkeys(
            PROVIDERS[weight.system] for weight in context.catalog.parameters if weight.model in models
        )
        return (same, *(advice for provider in holders for advice in provider.routing_advice(context, router)))
    for_modules = [
        rank_set
        for rank_set in active
        if rank_set.collective is not None and (rank_set.collective.module >= 0 or rank_set.collective.purpose)
    ]
    if _directions(calls) > 1 or (
        for_modules and len(for_modules) < len(rank_sets) and all(map(is_in_training_loop, for_modules))
    ):
        return (
            Advice(
                "Give every rank the same number of batches, as `DistributedSampler` does, "
                "and make a decision to skip or stop on all ranks together."
            ),
        )
    if for_modules and len(for_modules) == len(rank_sets):
        return (Advice("Call the same modules in the same order, and as often, on every rank."),)
    if for_modules:
        return (
            Advice(
                "A forward or backward of a sharded model issues collectives. "
                "Make the call on every rank, and branch only on what to do with the result."
            ),
        )
    return (Advice("Issue the same collectives in the same order, with the same sizes, on every rank of the group."),)
