"""`rank-divergence`: ranks issued different collectives, or gathered different weights."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import numpy as np
from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import divergence, synced_logs
from zeroscope.analysis.explain.branching import Story
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.explain.divergence import Action
from zeroscope.analysis.ranks.branching import find_parting
from zeroscope.analysis.ranks.deadlock import stuck_ranks, time_out_is_near
from zeroscope.analysis.ranks.final_state import FinalState
from zeroscope.analysis.ranks.holdup import before_waits_failed
from zeroscope.analysis.ranks.light import comparable
from zeroscope.analysis.ranks.matching import POINT_TO_POINT, Matching, meaning, outline
from zeroscope.analysis.ranks.paths import first_different_call
from zeroscope.analysis.ranks.waits import failed_waits, has_short_timeout
from zeroscope.analysis.root_cause import ENGINES
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import ranks_text, seconds_text
from zeroscope.trace.catalog import NO_STACK, innermost_user_frame
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import REPAIR_GROUP, Collective, Event, Finished, Kind, Purpose, SyncedLog
from zeroscope.trace.outside import Source
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Label, Moment, Place, Severity, Side

_FURTHEST_BACK = 200
_USUAL_TIMEOUT = 600
"""Seconds: the least of torch's own defaults."""


def _precedence(run: Run, rank_sets: list[divergence.RankSet]) -> tuple[bool, float, int]:
    """A repair that failed comes first, then the earliest split. Waits for each other have no earliest."""
    collective = rank_sets[0].collective
    repair = collective is not None and run.catalog.groups[collective.group].name == REPAIR_GROUP
    mutual = any(rank_set.action == Action.WAITS for rank_set in rank_sets)
    time = math.inf if mutual else max(event.time for rank_set in rank_sets for event in rank_set.events.values())
    return not repair, time, rank_sets[0].first.rank


class RankDivergence(Rule):
    doc = KindDoc(
        "rank-divergence",
        "Ranks issued different collectives, or gathered different weights",
        "Ranks match collectives by their order alone. Under ZeRO-3 and FSDP2 every forward, every gather and every "
        "checkpoint issues a series of collectives, so all ranks must call the same modules in the same order. When "
        "they do "
        "not, they hang, or one aborts on a size that does not fit. If the sizes happen to be equal, nothing fails, "
        "and each rank computes with shards of two different weights.\n\n"
        "Run evaluation, gathers and saving on every rank, and branch only on what to print. Give all ranks the same "
        "number of batches, pass `synced_gpus=True` to `generate`, and make a block that routes by data a leaf module."
        "\n\nThe finding stands at the loop or the branch where the ranks parted, with the values that it tested. "
        "Where the branch tests the rank, it stands at the call inside. If several statements could have parted the "
        "ranks, the finding names the likeliest first.",
        wrong="if rank == 0:\n    print(engine(x))\ntorch.distributed.barrier()",
        right="output = engine(x)\nif rank == 0:\n    print(output)\ntorch.distributed.barrier()",
        messages=(
            "Watchdog caught collective operation timeout",
            "Received data size doesn't match expected size",
            "Detected a disagreement on list length between rank0 and rank1",
            "Invalidate trace cache @ step",
            "Connection closed by peer",
        ),
    )
    takes = (SyncedLog,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._logs: list[Event] = []

    def see(self, event: Event) -> bool:
        if isinstance(event.detail, SyncedLog):
            self._logs.append(event)
        return False

    def drafts(self) -> Iterator[Draft]:
        run = self.context.run
        if run is None or len(run.ranks) < 2:
            return
        if run.about.outside and run.about.outside.source is not Source.FLIGHT_RECORDER:
            return  # A log or a stack has no history of collectives to line up.
        run = comparable(run)
        matching, where = Matching(run), self.context.final_states
        stuck = stuck_ranks(run, matching, where)
        if run.about.ending is not Ending.DEADLOCK:  # streams of a job that still runs end at different moments
            undecided = time_out_is_near(where) or any(final_state.failed for final_state in where.values())
            stuck = {rank for rank in stuck if where[rank].stall is not None and not undecided}
        found = self._splits(run, matching, where, stuck)
        if not found and (before := before_waits_failed(run, where)) is not None:
            # A time-out or a kill may have broken a deadlock up.
            earlier = Matching(before.run)
            stuck = stuck_ranks(before.run, earlier, before.where)
            stuck = {rank for rank in stuck if before.timed_out or before.where[rank].stall is not None}
            found = self._splits(before.run, earlier, before.where, stuck) if stuck else []
        given_up = [rank_sets for rank_sets in found if self._given_up(run, matching, rank_sets)]
        if faults := [rank_sets for rank_sets in found if rank_sets not in given_up]:
            rank_sets = min(faults, key=lambda rank_sets: _precedence(run, rank_sets))
            yield self._draft(run, matching, self._rewind(run, matching, rank_sets) or rank_sets, bool(stuck))
        elif (callers := self._refused_order(run, where)) is not None:
            yield self._draft(run, matching, callers, False)
        yield from (self._note(run, matching, rank_sets) for rank_sets in given_up)

    def _splits(
        self, run: Run, matching: Matching, where: dict[int, FinalState], stuck: set[int]
    ) -> list[list[divergence.RankSet]]:
        return list(filter(None, (self._split(run, matching, where, stuck, group) for group in matching.groups)))

    def _given_up(self, run: Run, matching: Matching, rank_sets: list[divergence.RankSet]) -> bool:
        """The program set a short time-out on a collective of its own that some never joined, and caught the error."""
        lead, where = rank_sets[0], self.context.final_states
        collective, number = lead.collective, lead.first.subject
        if (
            collective is None
            or collective.purpose
            or any(rank_set.action == Action.ISSUES for rank_set in rank_sets[1:])
        ):
            return False
        limited = False
        for rank in lead.events:
            ends = [
                end for end in failed_waits(run, run.rank(rank)) if getattr(end.detail, "group", -1) == collective.group
            ]
            unmatched = range(number, matching.last(collective.group, rank) + 1)
            wait, fatal = where[rank].wait, where[rank].fatal_wait
            if not {end.subject for end in ends}.issuperset(unmatched) or (fatal and fatal.end in ends):
                return False
            if wait is not None and getattr(wait.detail, "group", -1) == collective.group:
                return False
            limited = limited or any(
                getattr(end.detail, "own_timeout", False) or has_short_timeout(end) for end in ends
            )
        return limited

    def _note(self, run: Run, matching: Matching, rank_sets: list[divergence.RankSet]) -> Draft:
        draft = self._draft(run, matching, rank_sets, False)
        who, why = ranks_text(rank_sets[0].events), because(FindingCause.TIMEOUT_CAUGHT)
        absent = ranks_text(rank for rank_set in rank_sets[1:] for rank in rank_set.events)
        draft.finding = structs.replace(
            draft.finding,
            severity=Severity.NOTE,
            title=f"{who} gave up on a collective that {absent} never joined, and went on",
            cause=why.cause,
            why=why.text,
            advice=(),
        )
        draft.explains = frozenset()
        return draft

    def _split(
        self, run: Run, matching: Matching, where: dict[int, FinalState], stuck: set[int], group: int
    ) -> list[divergence.RankSet]:
        """The ranks, sorted by what they did at the group's first collective that is not the same on all."""
        members = [rank for rank in run.catalog.groups[group].ranks if rank in where]
        furthest = max((matching.last(group, rank) for rank in members), default=-1)
        none_failed_by_itself = not any(
            final_state.failed and not self._failed_because_of_peer(rank) for rank, final_state in where.items()
        )
        absent = {
            rank: matching.last(group, rank) + 1
            for rank in members
            if (rank in stuck and none_failed_by_itself) or (where[rank].finished and not where[rank].failed)
            if rank not in matching.gaps
        }
        candidates = [number for number in absent.values() if number <= furthest]
        if (difference := matching.first_difference(group)) is not None:
            candidates.append(difference)
        if not candidates:
            return []
        number = min(candidates)
        rank_sets: dict[Hashable, divergence.RankSet] = {}
        for rank in members:
            issued = matching.groups[group].get(rank)
            if issued is not None and (position := issued.position(number)) is not None:
                event = run.event(rank, position)
                assert isinstance(event.detail, Collective)
                rank_sets.setdefault(meaning(event.detail), divergence.RankSet(Action.ISSUES)).events[rank] = event
            elif rank in absent and (last := where[rank].left or where[rank].last) is not None:
                action = Action.WAITS if rank in stuck else Action.FINISHED
                place = last.stack if rank in stuck or where[rank].left else NO_STACK
                rank_sets.setdefault((action, place), divergence.RankSet(action)).events[rank] = last
        ordered = sorted(
            rank_sets.values(),
            key=lambda rank_set: (rank_set.action != Action.ISSUES, len(rank_set.events), min(rank_set.events)),
        )
        first = ordered[0].collective if len(ordered) > 1 else None
        # A receive that was posted as a precaution, and never needed, is no fault.
        idle = first and first.operation in POINT_TO_POINT and all(where[rank].finished for rank in members)
        return [] if first is None or (idle and not any(where[rank].failed for rank in members)) else ordered

    def _rewind(
        self, run: Run, matching: Matching, rank_sets: list[divergence.RankSet]
    ) -> list[divergence.RankSet] | None:
        """An extra collective can pair with a look-alike, and the ranks then run on, one apart. Find the extra one."""
        collective, number = rank_sets[0].collective, rank_sets[0].first.subject
        if collective is None or len(rank_sets) != 2 or rank_sets[1].action == Action.WAITS:
            return None
        issued = matching.groups[collective.group]

        def at(rank: int, number: int) -> Event | None:
            position = issued[rank].position(number) if rank in issued else None
            return None if position is None else run.event(rank, position)

        for ahead, behind in (rank_sets, rank_sets[::-1]):
            start = number
            while number - start < _FURTHEST_BACK:
                ours, before = at(ahead.first.rank, start), at(ahead.first.rank, start - 1)
                theirs = at(behind.first.rank, start - 1)
                if not (ours and theirs and before) or not ours.stack == theirs.stack != before.stack:
                    break
                start -= 1
            if start < number:
                found = [
                    {rank: event for rank in rank_set.events if (event := at(rank, start))}
                    for rank_set in (ahead, behind)
                ]
                return [divergence.RankSet(Action.ISSUES, events) for events in found]
        return None

    def _failed_because_of_peer(self, rank: int) -> bool:
        return rank in self.context.raised and self.context.final_states[rank].cut_off

    def _refused_order(self, run: Run, where: dict[int, FinalState]) -> list[divergence.RankSet] | None:
        """DeepSpeed's own check of the order of modules raised, though every gather had matched."""
        for rank, (event, _) in self.context.raised.items():
            issued = run.rank(rank).positions(Kind.COLLECTIVE)
            last = run.event(rank, int(issued[-1])) if len(issued) else None
            if (
                last is None
                or getattr(last.detail, "purpose", "") is not Purpose.ORDER_CHECK
                or self._failed_because_of_peer(rank)
            ):
                continue
            checker = {frame.function for frame in self.context.frames(last.stack) if not frame.user}
            other = min(set(where) - {rank})
            if self.context.innermost(event.stack).function in checker:
                calls = first_different_call(run, other, len(run.rank(other).rows), rank, event.position)
                return (
                    [divergence.RankSet(Action.CALLS, {call.rank: call}) for call in calls] if len(calls) == 2 else None
                )
        return None

    def _draft(self, run: Run, matching: Matching, rank_sets: list[divergence.RankSet], deadlock: bool) -> Draft:
        context, lead = self.context, rank_sets[0]
        evidence = Evidence()
        for rank_set in rank_sets:
            for event in rank_set.events.values():
                evidence.add(event, divergence.weights_of(context, rank_set))
        sides = tuple(
            Side(
                tuple(rank_set.events),
                divergence.tell(context, rank_set),
                context.frames(rank_set.first.stack)
                if rank_set.action != Action.FINISHED or isinstance(rank_set.first.detail, Finished)
                else (),
                Moment(rank_set.first.rank, rank_set.first.position),
            )
            for rank_set in rank_sets
        )
        issued = [
            rank_set.collective
            for rank_set in rank_sets
            if rank_set.action == Action.ISSUES and rank_set.collective is not None
        ]
        who, rest = ranks_text(lead.events), ranks_text(rank_sets[1].events) if len(rank_sets) == 2 else "the rest"
        if issued and run.catalog.groups[issued[0].group].name == REPAIR_GROUP:
            title = f"`--keep-going` stopped: only {who} reached this use"
            why = because(FindingCause.REPAIR_ON_SOME_RANKS)
        elif len(issued) == len(rank_sets) and len(set(map(meaning, issued))) == 1:
            title = f"{who} issued a collective that {rest} did not"
            why = because(FindingCause.EXTRA_COLLECTIVE)
        elif len(issued) == len(rank_sets) and len(set(map(outline, issued))) == 1:
            title = (
                f"{who} and {rest} tried to {'reduce' if issued[0].purpose is Purpose.GRADIENTS else 'gather'} "
                "different weights"
            )
            why = because(FindingCause.DIFFERENT_WEIGHTS)
        elif len(issued) > 1:
            title = f"{who} and {ranks_text(rank_sets[1].events)} issued different collectives"
            operations = dict.fromkeys(collective.operation for collective in issued)
            pair = " and ".join(operations) if len(operations) > 1 else f"{issued[0].operation} calls that differ"
            why = because(FindingCause.DIFFERENT_COLLECTIVES, pair=pair)
        elif issued:
            title = f"{who} issued a collective that {ranks_text(rank_sets[1].events)} never joined"
            why = because(FindingCause.COLLECTIVE_NOT_JOINED)
        else:
            title = f"{who} and {ranks_text(rank_sets[1].events)} called different modules"
            why = because(FindingCause.DIFFERENT_MODULE_ORDER)
        if divergence.in_one_backward(context, rank_sets):
            why = because(FindingCause.DIFFERENT_BACKWARD_GRAPHS, effect=why.text)
        stack, step, label = lead.first.stack, lead.first.step, f"{who}: {sides[0].text}"
        diverged = divergence.diverging_call(context, rank_sets)
        if diverged is not None and context.line(diverged.stack) != context.line(stack):
            stack, step = diverged.stack, diverged.step
            label = f"the ranks took different paths here: {divergence.call_text(context, diverged)}"
        places = list(self._last_common(run, matching, lead))
        parting = find_parting(context, run, matching, (lead.first, rank_sets[1].first), diverged)
        story, at_branch = Story(context, parting) if parting else None, {}
        if story is not None and not story.picks_ranks:
            step, label, at_branch = story.step, story.label, {"site": story.stack[-1], "stack": story.stack}
        places += story.places(lead.first.step) if story else divergence.earlier_split(context, run, rank_sets)
        if deadlock:
            places.append(Place(Label.LED_TO, "a deadlock"))
        if run.about.ending is Ending.DEADLOCK:
            places += self._time_out_not_awaited()
        module = lead.collective.module if lead.collective else lead.first.subject
        draft = self.make(
            evidence,
            Severity.ERROR,
            title,
            stack,
            label=label,
            why=why,
            sides=sides,
            places=tuple(places),
            advice=divergence.advise(context, rank_sets, story.advice() if story else ()),
            count=1,
            times=1,
            step=step,
            **(
                {"model": run.catalog.models[context.model_of(module)].label}
                if module >= 0 and not evidence.weights
                else {}
            ),
        )
        draft.finding = synced_logs.reword(context, structs.replace(draft.finding, **at_branch), self._logs)
        draft.when = max(event.time for event in evidence.firsts.values())
        draft.explains = frozenset(
            other.rank for other in run.ranks if self._explains_failure(run, other.rank, evidence)
        )
        return draft

    def _time_out_not_awaited(self) -> Iterator[Place]:
        waits = [state.wait for state in self.context.final_states.values() if state.wait is not None]
        timed = [
            (wait.detail.timeout, wait)
            for wait in waits
            if isinstance(wait.detail, Collective) and 0 < wait.detail.timeout < _USUAL_TIMEOUT
        ]
        for seconds, wait in sorted(timed, key=lambda pair: pair[0])[:1]:
            yield Place(
                "time-out",
                f"the run was ended before rank {wait.rank}'s time-out of {seconds_text(seconds)}. "
                "If the program catches that, use `zeroscope record`, which ends no run",
            )

    def _explains_failure(self, run: Run, rank: int, evidence: Evidence) -> bool:
        """After ranks diverge, a backend or an engine fails, and so may a model that was given wrong shards."""
        if rank not in self.context.raised or self._failed_because_of_peer(rank):
            ended = run.rank(rank).exit
            return rank in self.context.raised or ended is None or ended.signal != "SIGKILL" or ended.by_launcher
        event, raised = self.context.raised[rank]
        diverged = evidence.firsts.get(rank, evidence.first)
        if raised.type_name in (getattr(diverged.detail, "handling", ""), "RepairFailed"):
            return True
        in_model = raised.module >= 0 and event.step == diverged.step and raised.type_name == "RuntimeError"
        in_engine = self.context.innermost(event.stack).is_in(*ENGINES, "torch._ops")
        return event.time >= evidence.time and (in_model or in_engine)

    def _last_common(self, run: Run, matching: Matching, lead: divergence.RankSet) -> Iterator[Place]:
        event: Event = lead.first
        if lead.collective is not None:
            issued = matching.groups[lead.collective.group][event.rank]
            if (index := int(np.searchsorted(issued.numbers, event.subject))) > 0:
                before = run.event(event.rank, int(issued.positions[index - 1]))
                frame = innermost_user_frame(self.context.frames(before.stack))
                text = divergence.describe(self.context, before)
                yield Place("last in common", f"the {text}", frame, Moment(before.rank, before.position))
