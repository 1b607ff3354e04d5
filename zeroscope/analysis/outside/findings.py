"""The finding for ranks that wait for each other or for a late one, in a job that was seen only from outside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.outside import advice
from zeroscope.analysis.outside.activities import Waits
from zeroscope.analysis.outside.parting import Parting, Way, parting
from zeroscope.analysis.outside.positions import Alike, Position, Status, positions_of, sets_of, still_for
from zeroscope.analysis.ranks.matching import POINT_TO_POINT
from zeroscope.analysis.root_cause import headline
from zeroscope.analysis.rules.base import Draft
from zeroscope.formatting import ranks_text
from zeroscope.trace.catalog import innermost_user_frame
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Collective
from zeroscope.trace.outside import Outside, Source
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Finding, Label, Moment, Place, Severity, Side

_CRASH, _DIVERGENCE = "crash", "rank-divergence"


def _verb(ranks: Sequence[int], singular: str, plural: str) -> str:
    return f"{ranks_text(ranks)} {singular if len(ranks) == 1 else plural}"


def _mismatch(sets: Sequence[Alike]) -> list[Alike]:
    """The sets that have different collectives under the lowest number of one group."""
    by_number: dict[tuple[int, int], list[Alike]] = {}
    for members in sets:
        wait = members.position.wait
        if (
            wait
            and wait.subject
            and isinstance(wait.detail, Collective)
            and wait.detail.operation not in POINT_TO_POINT
        ):
            by_number.setdefault((wait.subject, wait.detail.group), []).append(members)
    return next((found for _, found in sorted(by_number.items()) if len(found) > 1), [])


class _Standstill:
    def __init__(self, context: Context, run: Run, outside: Outside) -> None:
        self.context, self.run, self.outside = context, run, outside
        self.positions = positions_of(context, run, outside.source)
        self.joined = [position for position in self.positions.values() if position.status.joined]
        self.elsewhere = [position for position in self.positions.values() if not position.status.joined]
        self.missing = [rank for rank in range(run.about.world_size) if rank not in self.positions]
        self.failed = run.about.ending is Ending.FAILED
        self.severity = Severity.ERROR if self.failed else Severity.WARNING

    def has_own_failure(self) -> bool:
        """A rank raised or died, and not because a collective had failed. The `crash` rule tells of that."""
        timed_out = any(position.status is Status.TIMED_OUT for position in self.joined)
        for rank in self.run.ranks:
            if rank.rank in self.context.raised:
                if not self.context.raised[rank.rank][1].in_collective:
                    return True
            elif rank.exit is not None and not rank.exit.by_launcher and rank.rank in self.positions:
                # The watchdog aborts a rank, and a log may lack the traceback of a rank that exited.
                follows = timed_out and rank.exit.signal in ("SIGABRT", "")
                if not follows and self.positions[rank.rank].wait is None:
                    return True
        return False

    def finding(self) -> Finding | None:
        if self.outside.ended_by:
            return self._ended_from_outside()
        # A rank that only lost its connection went where it would have, had the others not gone.
        sets = sets_of(position for position in self.joined if position.frames or position.wait)
        if mismatched := _mismatch(sets):
            return self._mismatch(mismatched)
        if not self.joined:
            return self._nobody_waits()
        if self.elsewhere:
            return self._late()
        silent = self.missing if self.failed or self.outside.source is Source.FLIGHT_RECORDER else []
        differ = len(sets) > 1 and any(position.status is not Status.CUT_OFF for position in self.joined)
        if silent and not (differ and len(silent) > len(self.joined)):
            return self._silent(silent)
        return self._apart(sets) if differ else self._together()

    def _make(self, kind: str, title: str, ranks: Sequence[int], why: Why, **more: Any) -> Finding:
        shown = more.pop("at", None)
        stack = shown.frames if shown else ()
        sides = [
            Side(members.ranks, members.position.text, members.position.frames, Moment(*members.position.event[:2]))
            for members in sets_of(self.positions.values(), by_text=True)
        ]
        sides.sort(key=lambda side: side.ranks[0] not in ranks)
        fields: dict[str, Any] = {
            "severity": self.severity,
            "site": innermost_user_frame(stack),
            "stack": stack,
            "sides": tuple(sides),
            "moments": tuple(Moment(*self.positions[rank].event[:2]) for rank in ranks if rank in self.positions),
        }
        fields["places"] = (*more.pop("places", ()), *self._first_error())
        return Finding(kind, title=title, ranks=tuple(ranks), cause=why.cause, why=why.text, **(fields | more))

    def _first_error(self) -> list[Place]:
        raised = sorted(self.context.raised.values(), key=lambda pair: pair[0].time)[:1]
        return [
            Place(Label.LED_TO, f"on rank {event.rank}, {headline(error)}", moment=Moment(*event[:2]))
            for event, error in raised
        ]

    def _parting(self, first: Alike, other: Alike) -> Parting | None:
        stacks = (first.position.frames, other.position.frames)
        return parting(stacks, (first.ranks, other.ranks), self.run.catalog.sources)

    def _ended_from_outside(self) -> Finding:
        by, why = self.outside.ended_by, because(FindingCause.ENDED_FROM_OUTSIDE)
        told = (advice.HANG_UP,) if by == "SIGHUP" else ()
        return self._make(_CRASH, f"the job was ended from outside, by {by}", (), why, advice=told)

    def _divergence(self, sets: Sequence[Alike], title: str, why: Why, severity: Severity) -> Finding:
        """The smallest set is the odd one, and is compared with the largest."""
        pair = (sets[0].position, sets[-1].position)
        parted = self._parting(sets[0], sets[-1])
        ranks = sorted(rank for members in sets for rank in members.ranks)
        where = {"site": parted.site, "label": parted.text} if parted else {}
        at = pair[parted.side] if parted else max(pair, key=lambda position: bool(position.frames))
        told = advice.for_divergence(pair, parted)
        return self._make(_DIVERGENCE, title, ranks, why, at=at, severity=severity, advice=told, **where)

    def _mismatch(self, sets: Sequence[Alike]) -> Finding:
        waits = [members.position.wait for members in sets if members.position.wait]
        operations = list(dict.fromkeys(getattr(wait.detail, "operation", "") for wait in waits))
        pair = " and ".join(operations) if len(operations) > 1 else f"{operations[0]} calls that differ"
        title = f"{self._two_sides(sets)} issued different collectives as number {waits[0].subject:,}"
        return self._divergence(sets, title, because(FindingCause.DIFFERENT_COLLECTIVES, pair=pair), Severity.ERROR)

    def _two_sides(self, sets: Sequence[Alike]) -> str:
        odd = [rank for members in sets[:-1] for rank in members.ranks]
        return f"{ranks_text(odd)} and {ranks_text(sets[-1].ranks)}"

    def _apart(self, sets: Sequence[Alike]) -> Finding:
        sure = all(position.status is not Status.MAY_BE_WAITING for position in self.joined)
        sampled = all(position.sighting.seconds or position.wait for position in self.joined)
        if self.failed:
            title, wait = f"{self._two_sides(sets)} failed in different collectives", "were"
        elif sure:
            title, wait = f"{self._two_sides(sets)} wait in different collectives", "wait"
        else:
            title, wait = f"{self._two_sides(sets)} stand in different places", "may be waiting"
        if seconds := still_for(self.joined):
            title += f", and have not moved{seconds}"
        severity = Severity.ERROR if sure and sampled and not self.missing else self.severity
        return self._divergence(sets, title, because(FindingCause.WAITING_IN_DIFFERENT_PLACES, wait=wait), severity)

    def _late(self) -> Finding | None:
        if not any(
            position.status is not Status.MAY_BE_WAITING or position.sighting.seconds for position in self.joined
        ):
            return self._nobody_waits()
        # Where a job is wedged and some rank is still at work, that rank is the lesser suspect.
        late = sets_of(sorted(self.elsewhere, key=lambda position: position.sighting.moved))
        ranks = sorted(position.event.rank for position in self.elsewhere)
        waiting, first = [position.event.rank for position in self.joined], late[0].position
        parted = self._parting(late[0], sets_of(self.joined)[-1])
        is_news = parted is not None and parted.way in (Way.BRANCH, Way.LOOP)
        places = [Place("paths part", parted.text, parted.site)] if parted and is_news else []
        title = f"{_verb(ranks, 'keeps', 'keep')} {ranks_text(waiting)} waiting{still_for(self.joined)}"
        cause = FindingCause.STOPPED_BY_SIGNAL if first.sighting.stopped else FindingCause.RANK_SLOW
        if self.failed:
            title, cause = f"{ranks_text(ranks)} kept {ranks_text(waiting)} waiting", FindingCause.LATE_FOR_TIMEOUT
        return self._make(_CRASH, title, ranks, because(cause), at=first, places=places)

    def _silent(self, silent: Sequence[int]) -> Finding:
        most = sets_of(self.joined, by_text=True)[-1]
        others = ranks_text(position.event.rank for position in self.joined)
        if self.outside.source is Source.FLIGHT_RECORDER:
            title = f"{ranks_text(silent)} left no dump, while {others} waited"
        else:
            timed_out = any(position.status is Status.TIMED_OUT for position in self.joined)
            title = f"{_verb(silent, 'is', 'are')} silent, while {others} {'timed out' if timed_out else 'lost a peer'}"
        why, label = because(FindingCause.SILENT_WHILE_OTHERS_WAIT), f"{ranks_text(most.ranks)} waited here"
        label = label if most.position.frames else ""
        moments = (Moment(*most.position.event[:2]),)
        return self._make(
            _CRASH, title, silent, why, at=most.position, label=label, advice=(advice.SILENT,), moments=moments
        )

    def _together(self) -> Finding:
        ranks, first = [position.event.rank for position in self.joined], self.joined[0]
        if not any(position.status in (Status.WAITING, Status.TIMED_OUT) for position in self.joined):
            title = f"{ranks_text(ranks)} lost a peer that the log does not name"
            if self.failed:
                why = because(FindingCause.SILENT_WHILE_OTHERS_WAIT)
                return self._make(_CRASH, title, ranks, why, at=first, advice=(advice.SILENT,))
            return self._in_one_place(self.joined)
        what = "timed out" if self.failed else "waits" if len(ranks) == 1 else "wait"
        title = (
            f"{ranks_text(ranks)} {what} in {'a' if len(ranks) == 1 else 'the same'} collective{still_for(self.joined)}"
        )
        told = () if self.missing else (advice.SAME_COLLECTIVE,)
        return self._make(_CRASH, title, ranks, because(FindingCause.ALL_IN_ONE_COLLECTIVE), at=first, advice=told)

    def _in_one_place(self, positions: Sequence[Position]) -> Finding:
        ranks, first = [position.event.rank for position in positions], sets_of(positions)[0].position
        title = (
            f"no rank is seen to wait for another, and {_verb(ranks, 'has', 'have')} not moved{still_for(positions)}"
        )
        if not first.sighting.seconds:
            title = "no rank is seen to wait for another"
        # A thread that runs can be anywhere in a loop whose variables do not show from outside.
        is_stuck = first.sighting.stopped or first.activity.waits is Waits.ALONE or not first.sighting.ran
        severity = self.severity if is_stuck or first.status.joined else Severity.NOTE
        title += "" if severity is not Severity.NOTE else " from this line, though the processor is at work"
        return self._make(_CRASH, title, ranks, because(FindingCause.RANK_SLOW), at=first, severity=severity)

    def _nobody_waits(self) -> Finding | None:
        still = [position for position in self.positions.values() if not position.sighting.moved]
        return self._in_one_place(still) if still and self.outside.source is not Source.FLIGHT_RECORDER else None


def with_outside_findings(context: Context, drafts: list[Draft]) -> list[Draft]:
    """The rules need a history. Where there is none, or it shows no fault, the ranks' last positions may."""
    run = context.run
    if run is None or run.about.outside is None or drafts:
        return drafts
    standstill = _Standstill(context, run, run.about.outside)
    if not run.about.outside.ended_by and standstill.has_own_failure():
        return drafts
    if (finding := standstill.finding()) is None:
        return drafts
    return [Draft(finding, Evidence(), explains=frozenset(range(run.about.world_size)))]


def without_step(finding: Finding) -> Finding:
    return structs.replace(finding, step=-1)
