"""`rank-divergence`: ranks issued different collectives, or gathered different weights."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import numpy as np

from zeroscope.analysis import parting
from zeroscope.analysis.deadlock import stuck_ranks
from zeroscope.analysis.matching import POINT_TO_POINT, Matching, meaning, outline
from zeroscope.analysis.parting import Doing
from zeroscope.analysis.rule import Claim, Evidence, Lesson, Rule
from zeroscope.analysis.standing import Standing
from zeroscope.analysis.words import ranks_text
from zeroscope.trace.catalog import innermost_user_frame
from zeroscope.trace.events import REPAIR_GROUP, Collective, Event, Kind
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Moment, Place, Severity, Side

_FURTHEST_BACK = 200


def _precedence(run: Run, lots: list[parting.Lot]) -> tuple[bool, float, int]:
    """A repair that failed comes first, then the earliest split. Waits for each other have no earliest."""
    collective = lots[0].collective
    repair = collective is not None and run.catalog.groups[collective.group].name == REPAIR_GROUP
    mutual = any(lot.doing == Doing.WAITS for lot in lots)
    time = math.inf if mutual else max(event.time for lot in lots for event in lot.events.values())
    return not repair, time, lots[0].first.rank


class RankDivergence(Rule):
    lesson = Lesson(
        "rank-divergence",
        "Ranks issued different collectives, or gathered different weights",
        "Collectives pair up by their order alone. Under ZeRO-3 and FSDP2 every forward, every gather and every "
        "checkpoint is a run of collectives, so all ranks must call the same modules in the same order. When they do "
        "not, they hang, or one aborts on a size that does not fit. If the sizes happen to be equal, nothing fails, "
        "and each rank computes with shards of two different weights.\n\n"
        "Run evaluation, gathers and saving on every rank, and branch only on what to print. Give all ranks the same "
        "number of batches, pass `synced_gpus=True` to `generate`, and make a block that routes by data a leaf module.",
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

    def claims(self) -> Iterator[Claim]:
        run = self.scene.run
        if run is None or len(run.ranks) < 2:
            return
        matching, where = Matching(run), self.scene.standings
        stuck = stuck_ranks(run, matching, where)
        if run.about.ending is not Ending.DEADLOCK:  # streams of a job that still runs end at different moments
            stuck = {rank for rank in stuck if where[rank].stall is not None}
        if any(standing.failed for standing in where.values()) and run.about.ending is not Ending.DEADLOCK:
            stuck = set()
        found = [lots for group in matching.groups if (lots := self._split(run, matching, where, stuck, group))]
        if found:
            lots = min(found, key=lambda lots: _precedence(run, lots))
            yield self._claim(run, matching, self._rewind(run, matching, lots) or lots, bool(stuck))
        elif (callers := self._refused_order(run, where)) is not None:
            yield self._claim(run, matching, callers, False)

    def _split(
        self, run: Run, matching: Matching, where: dict[int, Standing], stuck: set[int], group: int
    ) -> list[parting.Lot]:
        """The ranks, sorted by what they did at the group's first collective that is not the same on all."""
        members = [rank for rank in run.catalog.groups[group].ranks if rank in where]
        furthest = max((matching.last(group, rank) for rank in members), default=-1)
        own_end = not any(standing.failed and not self._by_peer(rank) for rank, standing in where.items())
        absent = {
            rank: matching.last(group, rank) + 1
            for rank in members
            if (rank in stuck and own_end) or (where[rank].finished and not where[rank].failed)
        }
        candidates = [number for number in absent.values() if number <= furthest]
        if (difference := matching.first_difference(group)) is not None:
            candidates.append(difference)
        if not candidates:
            return []
        number = min(candidates)
        lots: dict[Hashable, parting.Lot] = {}
        for rank in members:
            issued = matching.groups[group].get(rank)
            if issued is not None and (position := issued.position(number)) is not None:
                event = run.event(rank, position)
                assert isinstance(event.detail, Collective)
                lots.setdefault(meaning(event.detail), parting.Lot(Doing.ISSUES)).events[rank] = event
            elif rank in absent and (last := where[rank].last) is not None:
                doing = Doing.WAITS if rank in stuck else Doing.FINISHED
                lots.setdefault((doing, last.stack if rank in stuck else 0), parting.Lot(doing)).events[rank] = last
        ordered = sorted(lots.values(), key=lambda lot: (lot.doing != Doing.ISSUES, len(lot.events), min(lot.events)))
        first = ordered[0].collective if len(ordered) > 1 else None
        # A receive that was posted in case and never needed is no fault.
        idle = first and first.operation in POINT_TO_POINT and all(where[rank].finished for rank in members)
        return [] if first is None or (idle and not any(where[rank].failed for rank in members)) else ordered

    def _rewind(self, run: Run, matching: Matching, lots: list[parting.Lot]) -> list[parting.Lot] | None:
        """An extra collective can pair with a look-alike, and the ranks then run on, one apart. Find the extra one."""
        collective, number = lots[0].collective, lots[0].first.subject
        if collective is None or len(lots) != 2 or lots[1].doing == Doing.WAITS:
            return None
        issued = matching.groups[collective.group]

        def at(rank: int, number: int) -> Event | None:
            position = issued[rank].position(number) if rank in issued else None
            return None if position is None else run.event(rank, position)

        for ahead, behind in (lots, lots[::-1]):
            start = number
            while number - start < _FURTHEST_BACK:
                ours, before = at(ahead.first.rank, start), at(ahead.first.rank, start - 1)
                theirs = at(behind.first.rank, start - 1)
                if not (ours and theirs and before) or not ours.stack == theirs.stack != before.stack:
                    break
                start -= 1
            if start < number:
                found = [{rank: event for rank in lot.events if (event := at(rank, start))} for lot in (ahead, behind)]
                return [parting.Lot(Doing.ISSUES, events) for events in found]
        return None

    def _by_peer(self, rank: int) -> bool:
        return rank in self.scene.raised and self.scene.raised[rank][1].in_collective

    def _refused_order(self, run: Run, where: dict[int, Standing]) -> list[parting.Lot] | None:
        """DeepSpeed's own check of the order of modules raised, though every gather had matched."""
        for rank, (event, _) in self.scene.raised.items():
            issued = run.rank(rank).positions(Kind.COLLECTIVE)
            last = run.event(rank, int(issued[-1])) if len(issued) else None
            if last is None or getattr(last.detail, "purpose", "") != "order check" or self._by_peer(rank):
                continue
            checker = {frame.function for frame in self.scene.frames(last.stack) if not frame.user}
            other = min(set(where) - {rank})
            if self.scene.innermost(event.stack).function in checker:
                calls = parting.first_different_call(run, other, len(run.rank(other).rows), rank, event.position)
                return [parting.Lot(Doing.CALLS, {call.rank: call}) for call in calls] if len(calls) == 2 else None
        return None

    def _claim(self, run: Run, matching: Matching, lots: list[parting.Lot], deadlock: bool) -> Claim:
        scene, lead = self.scene, lots[0]
        evidence = Evidence()
        for lot in lots:
            for event in lot.events.values():
                evidence.add(event, parting.weights_of(scene, lot))
        sides = tuple(
            Side(
                tuple(lot.events),
                parting.tell(scene, lot),
                () if lot.doing == Doing.FINISHED else scene.frames(lot.first.stack),
                Moment(lot.first.rank, lot.first.position),
            )
            for lot in lots
        )
        issued = [lot.collective for lot in lots if lot.doing == Doing.ISSUES and lot.collective is not None]
        who, rest = ranks_text(lead.events), ranks_text(lots[1].events) if len(lots) == 2 else "the rest"
        if issued and run.catalog.groups[issued[0].group].name == REPAIR_GROUP:
            title = f"`--keep-going` stopped: only {who} stood at this use"
            why = "a repair is a gather, which every rank must enter at the same use"
        elif len(issued) == len(lots) and len(set(map(meaning, issued))) == 1:
            title = f"{who} issued a collective that {rest} did not"
            why = "collectives pair up by order, so it took the place of the next one, and the ranks ran on one apart"
        elif len(issued) == len(lots) and len(set(map(outline, issued))) == 1:
            title = f"{who} {'reduced' if issued[0].purpose == 'gradients' else 'gathered'} other weights than {rest}"
            why = "collectives pair up by order, and these are equal in size, so shards of different weights were mixed"
        elif len(issued) > 1:
            title = f"{who} and {ranks_text(lots[1].events)} issued different collectives"
            why = "collectives pair up by order, and these two cannot match"
        elif issued:
            title = f"{who} issued a collective that {ranks_text(lots[1].events)} never joined"
            why = "a collective ends only when every rank of its group has issued it"
        else:
            title = f"{who} and {ranks_text(lots[1].events)} called different modules"
            why = "ZeRO-3 prefetches by the order of modules, and checks that it is the same on all ranks"
        places = [*self._last_common(run, matching, lead), *parting.earlier_parting(scene, run, lots)]
        if deadlock:
            places.append(Place("led to", "a deadlock"))
        module = lead.collective.module if lead.collective else lead.first.subject
        claim = self.make(
            evidence,
            Severity.ERROR,
            title,
            lead.first.stack,
            label=f"{who}: {sides[0].text}",
            why=why,
            sides=sides,
            places=tuple(places),
            advice=parting.advise(scene, lots),
            count=1,
            step=lead.first.step,
            **(
                {"model": run.catalog.models[scene.model_of(module)].label}
                if module >= 0 and not evidence.weights
                else {}
            ),
        )
        claim.when = max(event.time for event in evidence.firsts.values())
        claim.explains = frozenset(one.rank for one in run.ranks if self._follows(run, one.rank, evidence))
        return claim

    def _follows(self, run: Run, rank: int, evidence: Evidence) -> bool:
        """After ranks part, a backend's error or abort follows, and so may garbage in the same step."""
        if rank not in self.scene.raised or self._by_peer(rank):
            ended = run.rank(rank).exit
            return rank in self.scene.raised or ended is None or ended.signal != "SIGKILL" or ended.by_launcher
        event, raised = self.scene.raised[rank]
        return event.time >= evidence.time and raised.type_name not in ("NameError", "KeyError", "TypeError", "OSError")

    def _last_common(self, run: Run, matching: Matching, lead: parting.Lot) -> Iterator[Place]:
        event: Event = lead.first
        if lead.collective is not None:
            issued = matching.groups[lead.collective.group][event.rank]
            if (index := int(np.searchsorted(issued.numbers, event.subject))) > 0:
                before = run.event(event.rank, int(issued.positions[index - 1]))
                frame = innermost_user_frame(self.scene.frames(before.stack))
                text = parting.describe(self.scene, before)
                yield Place("last agreed", f"on the {text}", frame, Moment(before.rank, before.position))
