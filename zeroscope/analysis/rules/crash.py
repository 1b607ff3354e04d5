"""`crash`: an exception, a signal or a time-out that no other finding explains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import structs

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import ddp_errors, divergence, refusals, uses
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.explain.event_text import tell
from zeroscope.analysis.explain.refusals import Refusals
from zeroscope.analysis.ranks.final_state import FinalState
from zeroscope.analysis.ranks.holdup import before_waits_failed, find_holdup
from zeroscope.analysis.root_cause import headline
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.systems.registry import providers_in
from zeroscope.formatting import bytes_text, counted, ranks_text, seconds_text
from zeroscope.trace.catalog import Frame, innermost_user_frame
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    Call,
    Cause,
    Change,
    Collective,
    Event,
    GatherContext,
    Held,
    HiddenAttribute,
    Kind,
    State,
    Unrepaired,
)
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Advice, Finding, Label, Moment, Place, Severity, Side

_BACKEND_ERRORS = ("DistBackendError", "DistNetworkError", "DistStoreError")
_COMMUNICATING = ("torch.distributed.distributed_c10d", "torch.distributed.utils", "torch.distributed.rendezvous",
                  "torch.distributed._functional_collectives", "torch.nn.parallel", "torch._ops")  # fmt: skip
"""Torch's modules that talk to other ranks from C++, where capture does not see every wait."""


class Crash(Rule):
    doc = KindDoc(
        "crash",
        "An exception, signal or time-out that none of the other kinds explains",
        "When one rank fails, the others fail after it with closed connections or time-outs, and their errors bury "
        "the error that matters. This finding names the rank that failed first, with its exception or signal. If "
        "there is no traceback it adds the rank's last events, and if memory ran out, the weights that were "
        "gathered. The other ranks' errors are listed as consequences.\n\n"
        "In a recorded job it also names a rank that keeps the others waiting, with its line and for how long. That "
        "is a warning while the rank may only be slow, and an error once a wait has failed.\n\n"
        "These exceptions get their cause: an attribute that DDP's wrapper hides, an input of another dtype than a "
        "layer's weights, and an FSDP unit whose weights differ in dtype or in being frozen. So do the common "
        "errors with which DeepSpeed, DDP, FSDP, tensor parallelism, accelerate, the Trainer and Lightning refuse a "
        "setting or a call, such as batch sizes that do not fit the number of ranks.\n\n"
        "A SIGKILL that nobody sent most often means that the machine ran out of memory.",
        wrong='if rank == 1:\n    batch = {}["tokens"]  # the other ranks report a closed connection\nengine(x)',
        right='batch = {"tokens": x}["tokens"]\nengine(batch)',
        messages=(
            "Connection closed by peer",
            "exitcode: -9",
            "Segmentation fault",
            "CUDA out of memory",
            "'DistributedDataParallel' object has no attribute",
        ),
    )

    def failures(self, explained: set[int]) -> Iterator[Draft]:
        """What is left once the other findings have explained the ranks in `explained`."""
        run = self.context.run
        if run is None:
            return
        where = self.context.final_states
        failed = [
            rank for rank, final_state in where.items() if final_state.failed and not self._interrupted(run, rank)
        ]
        if not explained and (holdup := self._holdup(run, where, failed)) is not None:
            yield holdup
            return
        if failed and all(self._lost_a_peer(run, rank) for rank in failed):
            failed += self._vanished(run, where, failed)
        roots = [rank for rank in failed if rank not in explained and not self._lost_a_peer(run, rank)]
        if not roots and not explained:
            roots = failed
        alike: dict[object, list[int]] = {}
        for rank in roots:
            raised, ended = self.context.raised.get(rank), run.rank(rank).exit
            left = where[rank].left
            exit_key = ended and (ended.signal, ended.status, left and self.context.line(left.stack))
            key = (raised[1].type_name, self.context.line(raised[0].stack)) if raised else exit_key
            alike.setdefault(key, []).append(rank)
        peers = [rank for rank in failed if rank not in roots and self._lost_a_peer(run, rank)]
        for ranks in alike.values():
            yield self._failure(run, where, ranks, peers)
        stopped = any(rank.exit is not None and rank.exit.signal == "SIGSTOP" for rank in run.ranks)
        # `--timeout` is the user's own limit, and says nothing of the program.
        hung = run.about.ending in (Ending.HANG, Ending.DEADLOCK)
        if stopped or (hung and not roots and not explained):
            yield self._hang(run, where)

    def _vanished(self, run: Run, where: dict[int, FinalState], failed: list[int]) -> list[int]:
        """The ranks whose record has no end and stops before the first failure. A launcher ends the others later."""
        raised = [self.context.raised[rank][0] for rank in failed if rank in self.context.raised]
        fatal = [wait for rank in failed if (wait := where[rank].fatal_wait)]
        if not raised or any(wait.timed_out for wait in fatal):
            return []
        failure = min(event.time for event in (*raised, *(wait.end for wait in fatal)))
        unended = [rank for rank in run.ranks if rank.exit is None and not where[rank.rank].gone]
        silent = [rank.rank for rank in unended if not len(rank.rows) or rank.rows["time"][-1] <= failure]
        return [rank for rank in silent if where[rank].wait is None] or silent

    def _holdup(self, run: Run, where: dict[int, FinalState], failed: list[int]) -> Draft | None:
        """For ranks that keep the others waiting, in a job that nobody of ours ended."""
        before = before_waits_failed(run, where) if failed else None
        if before is not None:
            holdup = find_holdup(before.run, before.where, before.time, before.timed_out)
        else:
            holdup = find_holdup(run, where) if run.about.ending is Ending.UNKNOWN and not failed else None
        if holdup is None:
            return None
        context, late, first = self.context, list(holdup.late), next(iter(holdup.late.values()))
        events = [state.stall or state.last for state in holdup.late.values()]
        if first.stall is not None:
            label = f"rank {late[0]} was here, with no event for {seconds_text(first.quiet)}"
        else:
            label = f"rank {late[0]} was last seen here"
        places: list[Place] = []
        if before is None:
            why = because(FindingCause.RANK_SLOW if first.stall else FindingCause.RANK_SILENT)
        else:
            raised = next((context.raised[rank] for rank in failed if rank in context.raised), None)
            end = headline(raised[1]) if raised else "SIGABRT"
            places.append(Place(Label.LED_TO, f"on {ranks_text(failed)}, {end}"))
            why = because(FindingCause.LATE_FOR_TIMEOUT if before.timed_out else FindingCause.LATE_FOR_FAILURE)
        draft = self._make(
            late,
            events,
            f"{ranks_text(late)} kept {ranks_text(holdup.waits)} waiting for {seconds_text(holdup.seconds)}",
            context.frames(events[0].stack) if events[0] else (),
            [],
            label=label,
            why=why,
            sides=self._sides(before.where if before else where, [*late, *holdup.waits], []),
            places=tuple(places),
        )
        draft.finding = structs.replace(draft.finding, severity=Severity.ERROR if before else Severity.WARNING)
        return draft

    def _interrupted(self, run: Run, rank: int) -> bool:
        raised = self.context.raised.get(rank)
        return (
            raised is not None and raised[1].type_name == "KeyboardInterrupt" and run.about.ending is not Ending.FAILED
        )

    def _lost_a_peer(self, run: Run, rank: int) -> bool:
        """It failed in a collective, or while it talked to other ranks after one of them had ended."""
        where = self.context.final_states
        if where[rank].cut_off or not self._was_communicating(run, rank):
            return where[rank].cut_off
        others = [other for other in run.ranks if other.rank != rank and not where[other.rank].cut_off]
        ended = [other for other in others if where[other.rank].gone or other.exit is None]
        return any(not self._was_communicating(run, other.rank) for other in ended)

    def _was_communicating(self, run: Run, rank: int) -> bool:
        context = self.context
        if rank in context.tracker(Refusals).fatal:
            return False
        if rank in context.raised:
            event, raised = context.raised[rank]
            # A `raise` of torch's own is a complaint about this rank's arguments, and has no operator.
            native = raised.type_name == "RuntimeError" and (bool(raised.operator) or raised.held is Held.UNKNOWN)
            native = native and context.innermost(event.stack).is_in(*_COMMUNICATING)
            return native or raised.type_name in _BACKEND_ERRORS
        ended, last = run.rank(rank).exit, context.final_states[rank].last
        aborted = ended is not None and ended.signal == "SIGABRT"
        return aborted and last is not None and last.kind in (Kind.COLLECTIVE, Kind.WAIT)

    def _failure(self, run: Run, where: dict[int, FinalState], ranks: list[int], peers: list[int]) -> Draft:
        context, rank, who = self.context, run.rank(ranks[0]), ranks_text(ranks)
        last, ended, advice = where[rank.rank].last, rank.exit, list[Advice]()
        frames, printed, hidden = rank.fault, "", None
        less_memory = [advice for provider in providers_in(run.catalog) for advice in provider.less_memory]
        if rank.rank in context.raised:
            event, raised = context.raised[rank.rank]
            frames, title, label = context.frames(event.stack), f"{who} raised {headline(raised)}", raised.type_name
            why = because(FindingCause.EXCEPTION)
            if last is not None and isinstance(last.detail, Unrepaired):
                title = f"`--keep-going` could not repair a use on {who}"
                why = because(FindingCause.REPAIR_FAILED, reason=last.detail.why)
            elif (refusal := context.tracker(Refusals).fatal.get(rank.rank)) is not None:
                title, label, why, advice = refusals.wording(refusal)
            elif (hidden := self._hidden_attribute(rank.rank)) is not None:
                title, label, why, cures = ddp_errors.hidden_attribute(context, hidden)
                advice = list(cures)
            elif raised.out_of_memory:
                title, advice = f"{who} ran out of memory", less_memory
                why = because(FindingCause.OUT_OF_MEMORY, error=headline(raised))
        elif ended is not None and ended.signal:
            title, label, why = f"{who} died of {ended.signal}", ended.signal, because(FindingCause.FATAL_SIGNAL)
            if ended.signal == "SIGKILL":
                why, advice = because(FindingCause.KILLED), less_memory
            elif ended.signal == "SIGABRT":  # C++ prints its reason before it aborts, if it has one
                printed = "".join(ended.last_words.strip().splitlines()[-1:])
        elif ended is not None:
            title, label, why = f"{who} exited with status {ended.status}", "", because(FindingCause.EXIT_STATUS)
            if (left := where[rank.rank].left) is not None:
                frames, label = context.frames(left.stack), "the process ended here"
            if not ended.status:
                title += ", while other ranks still needed " + ("it" if len(ranks) == 1 else "them")
                why = because(FindingCause.EXITED_EARLY)
        else:
            title, label = f"{who} vanished", ""
            why = because(FindingCause.VANISHED)
        lacks_memory = why.cause in (FindingCause.OUT_OF_MEMORY, FindingCause.KILLED)
        # A traceback says more than the last events do.
        places = [] if rank.rank in context.raised else list(self._last_events(run, last))
        if hidden is not None:
            places += ddp_errors.wrapping(context, hidden.module)
        if hidden is not None or rank.rank in context.tracker(Refusals).fatal:
            places.append(Place("raised", headline(context.raised[rank.rank][1])))
        if lacks_memory:
            places += self._resident(run, rank.rank)
        if printed:
            places.append(Place("last on stderr", printed))
        if peers:
            # With no cause on record, the peers' own error is the best evidence.
            told = context.raised.get(peers[0]) if ended is None and rank.rank not in context.raised else None
            on = f"on {ranks_text(peers)}"
            places.append(Place(Label.LED_TO, f"{on}, {headline(told[1])}" if told else f"lost connections {on}"))
        events = [context.raised[number][0] if number in context.raised else where[number].last for number in ranks]
        weights = self._gathered(run, rank.rank) if lacks_memory else {}
        return self._make(
            ranks,
            events,
            title,
            frames,
            list(weights),
            label=label,
            why=why,
            places=tuple(places),
            advice=tuple(advice),
        )

    def _hidden_attribute(self, rank: int) -> HiddenAttribute | None:
        return next((fact for fact in self.context.behind_exception(rank) if isinstance(fact, HiddenAttribute)), None)

    def _hang(self, run: Run, where: dict[int, FinalState]) -> Draft:
        context = self.context
        stopped = [rank.rank for rank in run.ranks if rank.exit is not None and rank.exit.signal == "SIGSTOP"]
        alive = [rank for rank, final_state in where.items() if not final_state.finished]
        busy = [rank for rank in alive if where[rank].wait is None]
        ranks = (
            stopped
            or [rank for rank in busy if where[rank].stall]
            or busy
            or alive
            or list(range(run.about.world_size))
        )
        sides = self._sides(where, alive, stopped)
        cause = FindingCause.ENDED_WHILE_BUSY if busy else FindingCause.HANG
        ended = "in a deadlock" if run.about.ending is Ending.DEADLOCK else "by `--hang-after`"
        title = (
            f"the run was ended {ended}, with {ranks_text(ranks)} {'still at work' if busy or not alive else 'waiting'}"
        )
        events = [where[rank].stall or where[rank].last for rank in ranks if rank in where]
        return self._make(
            ranks,
            events,
            f"{ranks_text(ranks)} {'was' if len(ranks) == 1 else 'were'} stopped by a signal" if stopped else title,
            context.frames(events[0].stack) if events and events[0] else (),
            [],
            label="the rank was here",
            why=because(FindingCause.STOPPED_BY_SIGNAL if stopped else cause),
            sides=sides if len(sides) > 1 else (),
        )

    def _sides(self, where: dict[int, FinalState], ranks: list[int], stopped: list[int]) -> tuple[Side, ...]:
        context = self.context
        alike: dict[tuple[str, int], list[Event]] = {}
        for rank in ranks:
            wait, event = where[rank].wait, where[rank].stall or where[rank].last
            if rank in stopped:
                text = "stopped by a signal"
            elif wait is not None and isinstance(wait.detail, Collective):
                text = f"waiting in the {divergence.describe(context, wait)}"
            else:
                text = "in no collective"
            if event is not None:
                alike.setdefault((text, event.stack), []).append(event)
        return tuple(
            Side(tuple(event.rank for event in events), text, context.frames(stack), Moment(*events[0][:2]))
            for (text, stack), events in alike.items()
        )

    def _make(
        self,
        ranks: list[int],
        events: list[Event | None],
        title: str,
        frames: tuple[Frame, ...],
        weights: list[int],
        why: Why,
        **more: Any,
    ) -> Draft:
        evidence = Evidence()
        for event in filter(None, events):
            evidence.add(event, weights)
        if not evidence.firsts:
            return Draft(Finding("crash", Severity.ERROR, title, tuple(ranks), cause=why.cause), evidence)
        draft = self.make(
            evidence, Severity.ERROR, title, why=why, ranks=tuple(ranks), site=innermost_user_frame(frames), **more
        )
        draft.finding = structs.replace(draft.finding, stack=frames)
        return draft

    def _last_events(self, run: Run, last: Event | None) -> Iterator[Place]:
        if last is None:
            return
        rank = run.rank(last.rank)
        chosen = rank.positions(Kind.ENTER, Kind.COLLECTIVE, Kind.USE)
        chosen = chosen[chosen < self._before_unwinding(run, last.rank)][-2:]
        for label, event in zip(("last event", "before that"), run.events(rank, chosen[::-1]), strict=False):
            yield Place(label, tell(run, event), self.context.site(event.stack), Moment(*event[:2]))

    def _before_unwinding(self, run: Run, number: int) -> int:
        """On its way out, an exception ends each `GatheredParameters` block, which releases the evidence."""
        rank = run.rank(number)
        end = len(rank.rows)
        for event in run.events(rank, rank.positions(Kind.FACT, Kind.ENTER)[:-200:-1]):
            if isinstance(event.detail, GatherContext) and event.detail.raised:
                end = event.position
            elif isinstance(event.detail, (GatherContext, Call)):
                break
        return end

    def _gathered(self, run: Run, number: int) -> dict[int, Cause]:
        """The sharded weights that are not partitioned at a rank's end, largest first, with what gathered each."""
        rank, weights = run.rank(number), run.catalog.parameters
        changed = rank.positions(Kind.STATE)
        rows = rank.rows[changed[changed < self._before_unwinding(run, number)]][::-1]
        subjects, index = np.unique(rows["subject"], return_index=True)
        changes = zip(subjects.tolist(), (run.catalog.details[detail] for detail in rows["detail"][index]), strict=True)
        resident = {
            weight: change.cause
            for weight, change in changes
            if isinstance(change, Change) and change.state is not State.PARTITIONED and weights[weight].shards > 1
        }
        return dict(sorted(resident.items(), key=lambda item: -weights[item[0]].nbytes))

    def _resident(self, run: Run, rank: int) -> Iterator[Place]:
        weights, resident = run.catalog.parameters, self._gathered(run, rank)
        sizes: Counter[str] = Counter()
        for weight, cause in resident.items():
            sizes["as persistent" if weights[weight].persistent else uses.cause_text(cause).replace("its", "a")] += (
                weights[weight].nbytes
            )
        if resident:
            parts = ", ".join(f"{bytes_text(size)} {reason}" for reason, size in sizes.most_common())
            yield Place(
                "resident",
                f"{counted(len(resident), 'weight')}: {parts}; the largest is {weights[next(iter(resident))].name}",
            )
        elif any(weight.shards > 1 for weight in weights):
            yield Place("resident", "no weight was gathered")
