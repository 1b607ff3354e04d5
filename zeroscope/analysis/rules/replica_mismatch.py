"""`replica-mismatch`: replicas of a weight differ across ranks, in shape or in value."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable
from zeroscope.analysis.explain import replicas, uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.ranks.buffers import drifting_buffers
from zeroscope.analysis.ranks.loads import UnevenLoad, is_called_again, uneven_loads
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import counted, ranks_text, shape_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    BeforeSharding,
    Bypass,
    Collective,
    EngineName,
    Event,
    Gradient,
    GradientUse,
    LoadedValues,
    Phase,
    PhaseChange,
    Purpose,
    Replica,
    RunningBuffer,
    Unwritten,
)
from zeroscope.trace.verdict import Advice, Moment, Place, Severity, Side


def _replica(event: Event) -> Replica:
    assert isinstance(event.detail, Replica)
    return event.detail


class ReplicaMismatch(Rule):
    doc = KindDoc(
        "replica-mismatch",
        "Replicas differ across ranks in shape or value",
        "DDP averages gradients and nothing else. It relies on every rank having the same model and making the same "
        "update. A shape that depends on a rank's own data, such as a vocabulary, fails DDP's first check with an "
        "error that names no weight. A forward that goes around the wrapper, or an update that only some ranks make, "
        "fails nothing: the replicas drift apart, and the checkpoint is one rank's private model.\n\n"
        "Values are compared after each of the first 20 steps, and then after every hundredth. Replicas that step "
        "under `no_sync` and are made equal again, as in local SGD, are no finding.\n\n"
        "A buffer is compared in the first steps if it accumulates over batches and the loss depends on it, as with "
        "a codebook's moving average. Batch norm's statistics, and buffers that DDP broadcasts, are no finding.\n\n"
        "Values are also compared at the first forward after a load. A load on some ranks only is reported once the "
        "others call the same model and the ranks train or join their results. It is no finding if a broadcast or a "
        "wrapper sends the values first, or if one rank goes on alone, as to export the model.",
        wrong="ddp = DistributedDataParallel(Net())\noptimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)\n"
        "ddp.module(x).sum().backward()\noptimizer.step()",
        right="ddp = DistributedDataParallel(Net())\noptimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)\n"
        "ddp(x).sum().backward()\noptimizer.step()",
        messages=(
            "appears not to match sizes of the same param in process 0",
            "DDP expects same model across all ranks",
        ),
    )
    takes = (Replica, Bypass, BeforeSharding, RunningBuffer, LoadedValues, GradientUse)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._copies: dict[tuple[int, int, int], dict[int, Event]] = {}
        """For a group, a step and a weight: each rank's account of it."""
        self._bypasses: dict[int, list[Event]] = {}
        self._before_sharding: dict[tuple[int, int], list[Event]] = {}
        self._loads: list[Event] = []
        self._buffers: list[Event] = []
        self._unfinished: set[int] = set()
        """Models whose averaging DDP never finished. That is a finding of its own, and their drift follows."""

    def see(self, event: Event) -> bool:
        if isinstance(event.detail, Replica):
            self._copies.setdefault((event.detail.group, event.detail.step, event.subject), {})[event.rank] = event
        elif isinstance(event.detail, Bypass):
            self._bypasses.setdefault(self.context.model_of(event.detail.module), []).append(event)
        elif isinstance(event.detail, BeforeSharding):
            self._before_sharding.setdefault((event.detail.group, event.subject), []).append(event)
        elif isinstance(event.detail, RunningBuffer):
            self._buffers.append(event)
        elif isinstance(event.detail, LoadedValues):
            self._loads.append(event)
        elif isinstance(event.detail, GradientUse) and event.detail.state is Gradient.UNREDUCED:
            self._unfinished.update(self.context.catalog.parameters[weight].model for weight in event.detail.parameters)
        return False

    def drafts(self) -> Iterator[Draft]:
        context, shapes, values = self.context, EvidenceTable(), EvidenceTable()
        wrapping: dict[tuple[int, int], set[int]] = {}
        for (group, step, weight), events in self._copies.items():
            if step < 0:
                wrapping.setdefault((group, context.catalog.parameters[weight].model), set()).update(events)
        earliest: dict[int, int] = {}
        for (group, step, weight), events in sorted(self._copies.items(), key=lambda item: item[0][1]):
            model = context.catalog.parameters[weight].model
            accounts = {(_replica(event).shape, _replica(event).digest) for event in events.values()}
            absent = step < 0 and set(events) != wrapping[group, model]
            if (len(accounts) > 1 or absent) and earliest.setdefault(model, step) == step:
                for event in events.values():
                    (shapes[model, group] if step < 0 else values[model]).add(event)
        for key, evidence in shapes.items():
            assert isinstance(key, tuple)
            yield self._of_shapes(evidence, wrapping[key[1], key[0]])
        loaded: set[int] = set()
        for found in self._uneven_loads():
            model = context.catalog.parameters[found.weights[0]].model
            drift = values.get(model)
            matters = found.use is not None or (drift is not None and self._follows(drift, found))
            if model not in loaded and matters and self._is_first(drift, found):
                loaded.add(model)
                # A model that is done with is still hashed while another trains.
                if context.run is not None and is_called_again(context.run, found):
                    yield self._of_uneven_load(found)
        for key, evidence in values.items():
            if key not in self._unfinished | loaded and not self._is_local_sgd(evidence):
                yield self._of_values(evidence)
        yield from self._of_loads()
        if context.run is not None and not values:  # Weights that have drifted take such buffers with them.
            yield from islice(map(self._of_buffer, drifting_buffers(context, self._buffers)), 1)

    def _of_buffer(self, events: list[Event]) -> Draft:
        context, evidence, fact = self.context, Evidence(), events[0].detail
        assert isinstance(fact, RunningBuffer)
        for event in events:
            evidence.add(event, ())
        advice = Advice(
            "Add up or average the batch's statistics over the ranks, before they go into the buffer:",
            "torch.distributed.all_reduce(statistics)",
        )
        return self.make(
            evidence,
            Severity.WARNING,
            f"the buffer {fact.name} has drifted apart across ranks",
            label="each rank updates its own copy",
            why=because(FindingCause.BUFFER_FROM_OWN_BATCHES),
            model=context.catalog.models[context.model_of(fact.module)].label,
            parameters=(fact.name,),
            places=(Place("used", "on the way to the loss", context.site(fact.use_stack)),),
            advice=(advice,),
        )

    def _uneven_loads(self) -> list[UnevenLoad]:
        context, groups = self.context, dict[int, list[int]]()
        if context.run is None or not self._loads:
            return []
        for model, group in {(context.catalog.parameters[weight].model, group) for group, _, weight in self._copies}:
            groups.setdefault(model, []).append(group)
        found = uneven_loads(context.run, self._loads, groups)
        unwritten = self._unwritten()
        written = [one for one in found if context.catalog.parameters[one.weights[0]].model not in unwritten]
        return sorted(written, key=lambda one: one.load.step)

    def _is_first(self, drift: Evidence | None, found: UnevenLoad) -> bool:
        """Replicas that had drifted before the load are a finding of their own."""
        if drift is None or _replica(drift.first).step == 0:
            return True
        return drift.firsts.get(found.load.rank, drift.first).position > found.load.position

    def _follows(self, drift: Evidence, found: UnevenLoad) -> bool:
        """The first comparison after the load is the first that failed."""
        step = _replica(drift.first).step
        compared = (at for _, at, weight in self._copies if weight in drift.weights)
        is_next = found.load.step <= step and not any(found.load.step < at < step for at in compared)
        return is_next and not drift.weights.keys().isdisjoint(found.weights)

    def _of_uneven_load(self, found: UnevenLoad) -> Draft:
        context, evidence, others = self.context, Evidence(), ranks_text(found.others)
        for load in self._loads:
            if (load.stack, load.step) == (found.load.stack, found.load.step):
                evidence.add(load, found.weights)
        subject = uses.subject(self.names(evidence))
        if found.others_loaded:
            title = f"{subject} loaded with different values across ranks"
            label = f"rank {found.load.rank} and {others} did not get the same values"
            why, first = because(FindingCause.LOADED_DIFFERENT_VALUES), "Load the same checkpoint on every rank."
        else:
            title = f"{subject} loaded on {ranks_text(evidence.firsts)} alone"
            label = f"{others} kept the values from before"
            why, first = because(FindingCause.LOAD_NOT_SENT), "Load the checkpoint on every rank."
        advice = [Advice(first)]
        engine = context.engine_of(context.catalog.parameters[found.weights[0]].model)
        if engine is None or engine[1].name is EngineName.DDP:  # Other systems keep copies, or hand copies out.
            code = f"for tensor in model.state_dict().values():\n    dist.broadcast(tensor, src={found.load.rank})"
            advice.append(Advice("Or send the loaded values afterwards. On every rank:", code))
        use = found.use
        places = [Place("then called", f"on {others} too", context.site(use.stack), Moment(*use[:2]))] if use else []
        return self.make(
            evidence,
            Severity.ERROR,
            title,
            label=label,
            why=why,
            places=tuple(places),
            advice=tuple(advice),
            count=1,
            times=1,
        )

    def _unwritten(self) -> set[int]:
        """The models in which some rank used memory that was never written. That is the finding then."""
        details = self.context.catalog.details
        return {self.context.model_of(detail.module) for detail in details if isinstance(detail, Unwritten)}

    def _is_local_sgd(self, evidence: Evidence) -> bool:
        """The replicas drifted in steps that averaged no gradients, and were later made equal again."""
        first, is_equal = _replica(evidence.first), dict[int, bool]()
        for (group, step, weight), events in self._copies.items():
            if group == first.group and step > first.step and weight in evidence.weights:
                is_same = len(events) > 1 and len({_replica(event).digest for event in events.values()}) == 1
                is_equal[step] = is_equal.get(step, True) and is_same
        return any(is_equal.values()) and self._unreduced_step(evidence.first) is not None

    def _of_shapes(self, evidence: Evidence, ranks: set[int]) -> Draft:
        context, weight = self.context, next(iter(evidence.weights))
        events = self._copies[_replica(evidence.first).group, -1, weight]
        alike: dict[tuple[int, ...], list[Event]] = {}
        for event in events.values():
            alike.setdefault(_replica(event).shape, []).append(event)
        sides = [
            Side(
                tuple(event.rank for event in same),
                f"has shape {shape_text(shape)}",
                context.frames(same[0].stack),
                Moment(*same[0][:2]),
            )
            for shape, same in alike.items()
        ]
        if lacking := sorted(ranks - set(events)):
            sides.append(Side(tuple(lacking), "does not train this weight"))
        # A rank that changed the shape later than the others made theirs is the one to point at.
        lead = max(events.values(), key=lambda event: (getattr(context.site(event.stack), "line", 0), -event.rank))
        advice = "Build the same model on every rank: take sizes from the whole data set, not from one rank's share."
        if any(
            context.passes_through(event.stack, "resize_token_embeddings", of="transformers")
            for event in events.values()
        ):
            advice = "Add the same tokens on every rank, in the same order, before `resize_token_embeddings`."
        draft = self.make(
            evidence,
            Severity.ERROR,
            f"{uses.subject(self.names(evidence), 'differs')} in shape across ranks",
            lead.stack,
            label="; ".join(f"{ranks_text(side.ranks)} {side.text}" for side in sides[:3]),
            sides=tuple(sides),
            why=because(FindingCause.SHAPES_DIFFER),
            advice=(Advice(advice),),
            ranks=tuple(sorted(ranks)),
            count=1,
            times=1,
        )
        draft.explains = frozenset(ranks)
        return draft

    def _of_values(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        step, model = _replica(event).step, context.weight(event).model
        bypass = next((call for call in self._bypasses.get(model, ()) if call.step < step), None)
        places = [
            Place(
                "first differed",
                f"after {counted(step, 'optimizer step')}" if step else "before any optimizer step",
                context.site(event.stack),
                Moment(*event[:2]),
            )
        ]
        unreduced, engine = self._unreduced_step(event), context.engine_of(model)
        started_equal = step > 0 and len(self._copies.get((_replica(event).group, 0, event.subject), ())) > 1
        drift = replicas.explain(context, event, started_equal, bypass, unreduced is not None)
        stack = drift.stack
        if engine is not None and engine[1].name is EngineName.DDP:
            if unreduced is not None and bypass is None and unreduced.step != step - 1:
                moment = Moment(*unreduced[:2])
                places.append(Place("not averaged", f"in step {unreduced.step}", context.site(unreduced.stack), moment))
            places.append(Place("wrapped", "in DDP", context.site(engine[0].stack)))
            stack = stack if stack >= 0 else engine[0].stack
        names = self.names(evidence)
        title = f"{uses.subject(names, 'has')} drifted apart" if step else uses.subject(names, "differs")
        return self.make(
            evidence,
            drift.severity,
            f"{title} across ranks",
            stack,
            label=drift.label,
            why=drift.why,
            places=tuple(places),
            advice=drift.advice,
            count=1,
            times=1,
        )

    def _of_loads(self) -> Iterator[Draft]:
        """Weights that differ as they are cut are a mixture of random ones, and no fault, unless some were loaded."""
        context, by_line, unwritten = self.context, EvidenceTable(), self._unwritten()
        for events in self._before_sharding.values():
            loaded = [event for event in events if event.stack >= 0 and context.weight(event).model not in unwritten]
            if len(loaded) < len(events) and len({event.detail for event in events}) > 1:
                for event in loaded:
                    by_line[self.context.weight(event).model, self.context.line(event.stack)].add(event)
        for evidence in by_line.values():
            engine = self.context.engine_of(self.context.weight(evidence.first).model)
            advice = [Advice("Load the checkpoint on every rank.")]
            if engine is not None and engine[1].name is EngineName.FSDP1:
                advice.append(Advice("Or have FSDP1 send rank 0's values to all:", "sync_module_states=True"))
            yield self.make(
                evidence,
                Severity.ERROR,
                f"{uses.subject(self.names(evidence))} loaded on {ranks_text(evidence.firsts)} alone, and then sharded",
                label="the other ranks keep the values that they had",
                why=because(FindingCause.LOADED_ON_SOME_RANKS),
                places=(Place("sharded", "", self.context.site(engine[0].stack)),) if engine else (),
                advice=tuple(advice),
            )

    def _unreduced_step(self, event: Event) -> Event | None:
        """The first optimizer step, since the replicas were last seen equal, for which no gradients were averaged."""
        run, replica = self.context.run, _replica(event)
        if run is None:
            return None
        rank, details = run.rank(event.rank), run.catalog.details
        compared = (
            copies[event.rank].position
            for (group, step, weight), copies in self._copies.items()
            if (group, weight) == (replica.group, event.subject) and step < replica.step and event.rank in copies
        )
        start = max(compared, default=0)
        codes = rank.rows["detail"][start : event.position]
        seen = np.unique(codes).tolist()
        stepping = [code for code in seen if details[code] == PhaseChange(Phase.OPTIMIZER)]
        reducing = [
            code
            for code in seen
            if isinstance(detail := details[code], Collective) and detail.purpose is Purpose.GRADIENTS
        ]
        steps = start + np.flatnonzero(np.isin(codes, stepping))
        reduced = rank.steps(start + np.flatnonzero(np.isin(codes, reducing)))
        return next(run.events(rank, steps[~np.isin(rank.steps(steps), reduced)][:1]), None)
