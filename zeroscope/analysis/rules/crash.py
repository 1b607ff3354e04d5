"""`crash`: an exception, a signal or a time-out that no other finding explains."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import structs

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import divergence, uses
from zeroscope.analysis.explain.event_text import tell
from zeroscope.analysis.explain.formatting import bytes_text, counted, ranks_text
from zeroscope.analysis.ranks.final_state import FinalState
from zeroscope.analysis.root_cause import headline
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.systems.registry import providers_in
from zeroscope.trace.catalog import Frame, innermost_user_frame
from zeroscope.trace.events import Call, Cause, Change, Collective, Event, GatherContext, Kind, State, Unrepaired
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Finding, Label, Moment, Place, Severity, Side

_LOST_PEER = re.compile(
    r"(closed|reset) by peer|Broken pipe|Read error|remote process exited|Failed to recv|gloo::", re.I
)


class Crash(Rule):
    doc = KindDoc(
        "crash",
        "An exception, signal or time-out that none of the other kinds explains",
        "When one rank fails, the others fail after it with closed connections or time-outs, and their errors bury "
        "the one that matters. This finding names the rank that failed first, with its exception or signal, its last "
        "events and the weights that it had gathered. The peers' errors are listed as its consequences.\n\n"
        "A SIGKILL that nobody sent is most often the kernel's answer to running out of memory.",
        wrong='if rank == 1:\n    batch = {}["tokens"]  # the other ranks report a closed connection\nengine(x)',
        right='batch = {"tokens": x}["tokens"]\nengine(batch)',
        messages=("Connection closed by peer", "exitcode: -9", "Segmentation fault", "CUDA out of memory"),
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
        if run.about.ending is Ending.UNKNOWN and failed and all(self._lost_a_peer(run, rank) for rank in failed):
            failed += [
                rank for rank, final_state in where.items() if not final_state.gone and final_state.stall is None
            ]
        roots = [rank for rank in failed if rank not in explained and not self._lost_a_peer(run, rank)]
        if not roots and not explained:
            roots = failed
        alike: dict[object, list[int]] = {}
        for rank in roots:
            raised, ended = self.context.raised.get(rank), run.rank(rank).exit
            key = (raised[1].type_name, self.context.line(raised[0].stack)) if raised else ended and ended.signal
            alike.setdefault(key, []).append(rank)
        peers = [rank for rank in failed if rank not in roots and self._lost_a_peer(run, rank)]
        for ranks in alike.values():
            yield self._failure(run, where, ranks, peers)
        stopped = any(rank.exit is not None and rank.exit.signal == "SIGSTOP" for rank in run.ranks)
        hung = run.about.ending in (Ending.TIMEOUT, Ending.HANG, Ending.DEADLOCK)
        if stopped or (hung and not roots and not explained):
            yield self._hang(run, where)

    def _interrupted(self, run: Run, rank: int) -> bool:
        raised = self.context.raised.get(rank)
        return (
            raised is not None and raised[1].type_name == "KeyboardInterrupt" and run.about.ending is not Ending.FAILED
        )

    def _lost_a_peer(self, run: Run, rank: int) -> bool:
        if rank in self.context.raised:
            raised = self.context.raised[rank][1]
            return raised.in_collective or bool(_LOST_PEER.search(raised.message))
        ended = run.rank(rank).exit
        return ended is not None and ended.signal == "SIGABRT" and bool(_LOST_PEER.search(ended.last_words))

    def _failure(self, run: Run, where: dict[int, FinalState], ranks: list[int], peers: list[int]) -> Draft:
        context, rank, who = self.context, run.rank(ranks[0]), ranks_text(ranks)
        last, ended, advice = where[rank.rank].last, rank.exit, []
        frames, why = rank.fault, ""
        less_memory = [advice for provider in providers_in(run.catalog) for advice in provider.less_memory]
        if rank.rank in context.raised:
            event, raised = context.raised[rank.rank]
            frames, title, label = context.frames(event.stack), f"{who} raised {headline(raised)}", raised.type_name
            if last is not None and isinstance(last.detail, Unrepaired):
                title, why = f"`--keep-going` could not repair a use on {who}", last.detail.why
            elif raised.out_of_memory:
                title, why, advice = f"{who} ran out of memory", headline(raised), less_memory
        elif ended is not None and ended.signal:
            title, label = f"{who} died of {ended.signal}", ended.signal
            if ended.signal == "SIGKILL":
                why, advice = "unless somebody sent it, the system ended the rank for lack of memory", less_memory
            else:
                why = "".join(line for line in ended.last_words.strip().splitlines()[-1:])
        elif ended is not None:
            title, label = f"{who} exited with status {ended.status}", ""
        else:
            title, label, why = (
                f"{who} vanished",
                "",
                "its stream stops short, and its peers lost their connections to it",
            )
        places = [*self._last_events(run, last), *self._resident(run, rank.rank)]
        if peers:
            places.append(Place(Label.LED_TO, f"lost connections on {ranks_text(peers)}"))
        events = [context.raised[one][0] if one in context.raised else where[one].last for one in ranks]
        weights = self._gathered(run, rank.rank) if advice is less_memory else {}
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
        alike: dict[tuple[str, int], list[Event]] = {}
        for rank in alive:
            wait, event = where[rank].wait, where[rank].stall or where[rank].last
            text = (
                f"waits in the {divergence.describe(context, wait)}"
                if wait and isinstance(wait.detail, Collective)
                else "runs"
            )
            if event is not None:
                alike.setdefault(("was stopped by a signal" if rank in stopped else text, event.stack), []).append(
                    event
                )
        sides = tuple(
            Side(tuple(event.rank for event in events), text, context.frames(stack), Moment(*events[0][:2]))
            for (text, stack), events in alike.items()
        )
        option = "`--timeout`" if run.about.ending is Ending.TIMEOUT else "`--hang-after`"
        ended = "in a deadlock" if run.about.ending is Ending.DEADLOCK else f"by {option}"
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
            label="it stood here",
            why="no deadlock was proven: given time, the run may have gone on" if busy and not stopped else "",
            sides=sides if len(sides) > 1 else (),
        )

    def _make(
        self,
        ranks: list[int],
        events: list[Event | None],
        title: str,
        frames: tuple[Frame, ...],
        weights: list[int],
        **more: Any,
    ) -> Draft:
        evidence = Evidence()
        for event in filter(None, events):
            evidence.add(event, weights)
        if not evidence.firsts:
            return Draft(Finding("crash", Severity.ERROR, title, tuple(ranks)), evidence)
        draft = self.make(
            evidence, Severity.ERROR, title, ranks=tuple(ranks), site=innermost_user_frame(frames), **more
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
