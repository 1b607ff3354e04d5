"""`never-trained`: a weight that is meant to train gets no update."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.tracking.schedules import Schedules
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    AnyDetail,
    EngineName,
    Event,
    Obstacle,
    Replacement,
    SchedulerStep,
    StepSize,
    Untrained,
    Update,
)
from zeroscope.trace.verdict import Advice, Place, Severity

_WORDS = {
    Obstacle.FROZEN: (
        "no optimizer has these weights",
        because(FindingCause.FROZEN_WHEN_OPTIMIZER_BUILT),
        Advice(
            "Build the optimizer from all weights; it skips those that have no gradient. Or add them now:",
            'optimizer.add_param_group({"params": weights})',
        ),
    ),
    Obstacle.TEMPORARY: (
        "the optimizer holds tensors that get no gradient",
        because(FindingCause.OPTIMIZER_HOLDS_GATHERED_COPIES),
        Advice("Build the optimizer before the first forward, or reshard just before it:", "model.reshard()"),
    ),
    Obstacle.OTHER_TENSORS: (
        "none of this optimizer's tensors has a gradient",
        because(FindingCause.OPTIMIZER_HOLDS_OTHER_TENSORS),
        Advice("Build the optimizer last, from the `parameters()` of the very model that you call."),
    ),
    Obstacle.NO_GRADIENTS: (
        "none of this optimizer's weights has a gradient",
        because(FindingCause.NO_GRADIENTS_AT_STEP),
        Advice("Call `zero_grad()` after the step, and see that nothing detaches the loss from these weights."),
    ),
    Obstacle.CLIENT_STEPPED: (
        "this optimizer has no gradients to apply",
        because(FindingCause.CLIENT_OPTIMIZER_STEPPED),
        Advice("Step the engine, which also clears the gradients and steps its scheduler:", "engine.step()"),
    ),
    Obstacle.NO_STEP: (
        "no step of this engine follows",
        because(FindingCause.ENGINE_NEVER_STEPPED),
        Advice("Call `step()` on the engine whose `backward` this is."),
    ),
    Obstacle.NO_BOUNDARY: (
        "no update follows",
        because(FindingCause.ACCUMULATION_NEVER_ENDED),
        Advice("Call `engine.step()` after every `engine.backward`. It knows when to update."),
    ),
}
_FROZEN_IN_ENGINE = (
    "the engine has no optimizer state for these weights",
    because(FindingCause.FROZEN_AT_INITIALIZE),
    Advice(
        "Leave these weights trainable from the start, in their own parameter group with a learning rate of 0, and "
        "raise that rate later:",
        'engine.optimizer.param_groups[0]["lr"] = rate',
    ),
)
_NEED_THE_WHOLE_RUN = (Obstacle.CLIENT_STEPPED, Obstacle.OTHER_TENSORS, Obstacle.NO_GRADIENTS)
"""One idle step is no fault, if another step updates the weight."""


class NeverTrained(Rule):
    doc = KindDoc(
        "never-trained",
        "A weight that is meant to train gets no update",
        "An optimizer steps the tensors that it was given, and says nothing when those are the wrong ones. DeepSpeed "
        "takes only the weights that are trainable at `deepspeed.initialize`, so one that is unfrozen later never "
        "trains. It puts its own copies into the optimizer that it is given, so stepping that optimizer does nothing. "
        "An optimizer that is built while FSDP2 has weights gathered holds temporaries.\n\n"
        "A scheduler that leaves every rate at 0 for the last third of the run or more is a warning.\n\n"
        "A weight that merely gets no gradient, as a rarely used expert does, is not reported, and neither is one "
        "group's learning rate of 0 or a weight that you left out of the optimizer from the start.",
        wrong="model = Net()\nmodel.body.requires_grad_(False)\nengine = initialize(model)\n"
        "model.body.requires_grad_(True)\ntrain_one_step()",
        right="model = Net()\nengine = initialize(model)\ntrain_one_step()",
    )
    takes = (Update, Replacement, Untrained, StepSize, SchedulerStep)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._updates: dict[tuple[int, ...], int] = {}
        """For each set of weights that was updated together, the last time."""
        self._replaced: set[int] = set()
        self._schedules = Schedules(context)

    def minds_order(self, detail: AnyDetail) -> bool:
        return not isinstance(detail, Update)

    def see(self, event: Event) -> bool:
        detail = event.detail
        if isinstance(detail, Update):
            self._updates[detail.parameters] = max(event.time, self._updates.get(detail.parameters, 0))
        elif isinstance(detail, Replacement):
            self._replaced.add(event.subject)
        elif isinstance(detail, Untrained) and detail.parameters:
            self.by_cause[detail.obstacle, detail.built_stack, detail.allowed].add(event, detail.parameters)
        else:
            self._schedules.see(event)
        return False

    def drafts(self) -> Iterator[Draft]:
        if (idle := self._schedules.idle()) is not None:
            moves = Evidence()
            for event in idle.events:
                moves.add(event, ())
            yield self.worded(moves, Severity.WARNING, idle.wording, step=idle.step, times=1)
        for evidence in self.by_cause.values():
            fact = evidence.first.detail
            assert isinstance(fact, Untrained)
            idle_step = fact.obstacle in _NEED_THE_WHOLE_RUN
            # An optimizer for a part that this run never uses is idle too, but not the only one.
            if idle_step and (
                self.context.run is None or (self._updates and fact.obstacle is not Obstacle.CLIENT_STEPPED)
            ):
                continue
            since = -1 if idle_step else evidence.time
            updated = {weight for weights, time in self._updates.items() if time > since for weight in weights}
            # A swapped weight is `replaced-parameter`'s.
            if left := [
                weight for weight in evidence.weights if weight not in updated and weight not in self._replaced
            ]:
                yield self._draft(replace(evidence, weights=dict.fromkeys(left)), fact)

    def _draft(self, evidence: Evidence, fact: Untrained) -> Draft:
        context = self.context
        engine = context.engine_of(context.catalog.parameters[next(iter(evidence.weights))].model)
        in_engine = engine is not None and engine[1].name is EngineName.DEEPSPEED
        label, why, advice = _WORDS.get(
            fact.obstacle, ("", because(FindingCause.UNKNOWN), Advice("Give these weights to the optimizer."))
        )
        if fact.obstacle is Obstacle.FROZEN and in_engine:
            label, why, advice = _FROZEN_IN_ENGINE
        built = Place("engine created" if in_engine else "optimizer built", "", context.site(fact.built_stack))
        return self.make(
            evidence,
            Severity.WARNING if fact.obstacle in (Obstacle.NO_STEP, Obstacle.NO_BOUNDARY) else Severity.ERROR,
            f"{uses.subject(self.names(evidence))} never updated, although trainable",
            label=label,
            why=why,
            places=(built,) if built.frame else (),
            advice=(advice,),
        )
