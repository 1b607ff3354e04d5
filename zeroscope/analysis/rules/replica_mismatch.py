"""`replica-mismatch`: replicas of a weight differ across ranks, in shape or in value."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.advice import statement
from zeroscope.analysis.explain.formatting import ranks_text, shape_text
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.trace.events import Bypass, Collective, EngineName, Event, Phase, PhaseChange, Purpose, Replica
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
        "Values are compared after each of the first 20 steps, and then after every hundredth.",
        wrong="ddp = DistributedDataParallel(Net())\noptimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)\n"
        "ddp.module(x).sum().backward()\noptimizer.step()",
        right="ddp = DistributedDataParallel(Net())\noptimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)\n"
        "ddp(x).sum().backward()\noptimizer.step()",
        messages=(
            "appears not to match sizes of the same param in process 0",
            "DDP expects same model across all ranks",
        ),
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._copies: dict[tuple[int, int, int], dict[int, Event]] = {}
        """For a group, a step and a weight: each rank's account of it."""
        self._bypasses: dict[int, list[Event]] = {}

    def see(self, event: Event) -> bool:
        if isinstance(event.detail, Replica):
            self._copies.setdefault((event.detail.group, event.detail.step, event.subject), {})[event.rank] = event
        elif isinstance(event.detail, Bypass):
            self._bypasses.setdefault(self.context.model_of(event.detail.module), []).append(event)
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
        yield from map(self._of_values, values.values())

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
            why="DDP averages gradients element by element, so every rank must have the same weights",
            advice=(Advice(advice),),
            ranks=tuple(sorted(ranks)),
            count=1,
        )
        draft.explains = frozenset(ranks)
        return draft

    def _of_values(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        step, model = _replica(event).step, context.weight(event).model
        bypass = next((one for one in self._bypasses.get(model, ()) if one.step < step), None)
        places = [
            Place(
                "first differed",
                f"after {step} optimizer step{'s' * (step != 1)}" if step else "before any optimizer step",
                context.site(event.stack),
                Moment(*event[:2]),
            )
        ]
        plan = next((one for one, engine in context.engines if engine.name is EngineName.TENSOR_PARALLEL), None)
        engine, severity = context.engine_of(model), Severity.ERROR
        name = engine[1].name if engine else None
        by_fsdp = name in (EngineName.FSDP1, EngineName.FSDP2)
        if _replica(event).unreduced and engine is not None:
            stack, label = event.stack, "each rank stepped these with its own gradients"
            why = "they were frozen when DDP wrapped the model, and it averages only the gradients that it knew of then"
            advice = Advice("Wrap the model anew after you set `requires_grad`, or wrap it before you freeze anything.")
        elif _replica(event).unreduced:
            stack, label, severity = event.stack, "each rank stepped these with its own gradients", Severity.WARNING
            why = "the optimizer has them, but they are outside the wrapped model, so nothing averages their gradients"
            advice = Advice("Make their module a part of the model before it is wrapped, or wrap that module too.")
        elif by_fsdp and step == 0:
            stack, label = event.stack, "each replica keeps the values that its own ranks had here"
            why = "unlike DDP, FSDP broadcasts nothing by default, and the replicas differed before the first step"
            advice = Advice("Use one seed on all ranks while the model is built, or load the same weights on all.")
        elif name is EngineName.DEEPSPEED:
            stack, label = event.stack, "the ranks computed this step's gradients with different weights"
            why = "`deepspeed.initialize` made them equal, and no later change on one rank is sent to the others"
            advice = Advice(
                "Make each change of weights before `deepspeed.initialize`, or in the same way on all ranks."
            )
        elif plan is not None and self.provider(event).engine is not EngineName.DDP and not by_fsdp:
            stack, label = plan.stack, "the plan leaves these whole, so each rank of the group computes with its own"
            why = "tensor parallelism never synchronises them: they start equal and get equal gradients, or they drift"
            advice = Advice(
                "Give all ranks of a tensor-parallel group the same seed, before the model is built, and the same data."
            )
        elif bypass is not None:
            stack, label = bypass.stack, "this call goes around the DDP wrapper"
            why = "DDP averages gradients only for a forward that went through it, so each rank stepped on its own"
            advice = Advice(
                "Call the wrapper, not the model inside it.", statement(context, stack).replace(".module(", "(")
            )
            advice = advice if ".module(" in statement(context, stack) else Advice(advice.text)
        elif (unreduced := self._unreduced_step(event)) is not None:
            stack, label = event.stack, "each rank stepped with its own gradients"
            if unreduced.step != step - 1:
                moment = Moment(*unreduced[:2])
                places.append(Place("not averaged", f"in step {unreduced.step}", context.site(unreduced.stack), moment))
            why = "no backward before this step averaged the gradients"
            advice = Advice(
                "Call the DDP wrapper itself, and run the last backward before each step outside `no_sync()`."
            )
        else:
            stack, label = event.stack, "the replicas were no longer equal here"
            why = "the gradients were averaged, so some rank changed its weights, gradients or optimizer in its own way"
            advice = Advice(
                "Use the same learning rate and clipping on every rank, and make each change of weights on all."
            )
        if engine is not None and name is EngineName.DDP:
            places.append(Place("wrapped", "in DDP", context.site(engine[0].stack)))
            stack = stack if stack >= 0 else engine[0].stack
        return self.make(
            evidence,
            severity,
            f"{uses.subject(self.names(evidence), 'has' if step else 'differs')}{' drifted apart' * bool(step)} "
            "across ranks",
            stack,
            label=label,
            why=why,
            places=tuple(places),
            advice=(advice,),
            count=1,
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
            code for code in seen if isinstance(one := details[code], Collective) and one.purpose is Purpose.GRADIENTS
        ]
        steps = start + np.flatnonzero(np.isin(codes, stepping))
        reduced = rank.steps(start + np.flatnonzero(np.isin(codes, reducing)))
        return next(run.events(rank, steps[~np.isin(rank.steps(steps), reduced)][:1]), None)
