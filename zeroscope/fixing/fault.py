"""A finding with the events behind it: what each fix is made from."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from zeroscope.analysis.analyze import serious_drafts
from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.fixing.edits.branches import branches_of
from zeroscope.fixing.edits.callers import is_from_library
from zeroscope.fixing.edits.project import Project
from zeroscope.fixing.edits.source import Unfit
from zeroscope.fixing.edits.spots import Spot, spots
from zeroscope.formatting import bytes_text
from zeroscope.trace.catalog import Parameter
from zeroscope.trace.events import Access, Event, Kind, Route, Use
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Finding

T = TypeVar("T")


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise Unfit(reason)


def given(value: T | None) -> T:
    if value is None:
        raise Unfit
    return value


@dataclass
class Fault:
    context: Context
    finding: Finding
    evidence: Evidence

    @property
    def event(self) -> Event:
        require(self.evidence.firsts)
        return self.evidence.first

    def detail(self, kind: type[T]) -> T:
        if not isinstance(self.event.detail, kind):
            raise Unfit
        return self.event.detail

    @property
    def use(self) -> Use:
        return self.detail(Use)

    @property
    def weights(self) -> list[Parameter]:
        require(self.finding.parameter_ids)
        return [self.context.catalog.parameters[number] for number in self.finding.parameter_ids]

    @property
    def weight(self) -> Parameter:
        return self.weights[0]

    @cached_property
    def stack(self) -> list[Spot]:
        """Of the finding's site."""
        return spots(self.context, self.finding.stack)

    @cached_property
    def origin(self) -> list[Spot]:
        """Where the tensor that was misused was taken from the weight."""
        if uses.taken_earlier(self.context, self.use):
            return spots(self.context, self.use.taken_stack)
        taken = self.use.route in (Route.EMPTY_ALIAS, Route.EMPTY_COPY) and self.use.origin_stack >= 0
        return spots(self.context, self.use.origin_stack) if taken else self.stack

    def cost(self, nbytes: int) -> str:
        """Of gathering that much."""
        shrunk = self.context.about.rehearsal.shrunk if self.context.about.rehearsal else ()
        times = max((model.true_numel // max(model.numel, 1) for model in shrunk), default=1)
        true = f", and the true model is {times:,} times as large" if times > 1 else ""
        return f"{bytes_text(nbytes)} on each rank here{true}"

    @property
    def on_some_ranks(self) -> bool:
        return uses.on_some_ranks(self.context, self.evidence)

    @property
    def ended_early(self) -> bool:
        """Lines after the site may misuse weights too, and have not run."""
        return bool(self.context.raised)

    @cached_property
    def writes(self) -> bool:
        """The site's line wrote to a weight, whatever it did first."""
        context, rank = self.context, given(self.context.run).rank(self.event.rank)
        rows = rank.rows[rank.positions(Kind.USE)]
        writing = [
            at for at, detail in enumerate(context.catalog.details) if getattr(detail, "access", "") is Access.WRITE
        ]
        lines = {context.line(stack) for stack in np.unique(rows["stack"][np.isin(rows["detail"], writing)]).tolist()}
        return self.finding.kind == "lost-write" or (
            self.use.route is not Route.EMPTY_COPY and context.line(self.event.stack) in lines
        )


def faults_of(run: Run, other_sources: Mapping[str, str]) -> list[Fault]:
    """The run's errors and warnings, the root cause first. `other_sources` are files that may call the run's."""
    context, drafts = serious_drafts(run)
    texts = context.tracker(Project.of).texts
    texts.update({**other_sources, **texts})
    return [Fault(context, draft.finding, draft.evidence) for draft in drafts]


def require_always_sharded(fault: Fault) -> None:
    """For an edit whose code works only on a model that is sharded or wrapped as this one was."""
    event, _ = given(fault.context.engine_of(fault.weight.model))
    stack = spots(fault.context, event.stack)
    why = "line {} decides whether the model is sharded this way, and the edit would break the program where it is not"
    require(is_from_library(stack[0].source, stack[0].call.func), why.format(stack[0].frame.line))
    at_fault = {statement for spot in fault.stack for statement in spot.enclosing}
    for level, spot in enumerate(stack):
        for above in spot.source.tree.above(spot.node or spot.statement):
            require(not isinstance(above, ast.IfExp | ast.BoolOp), why.format(spot.frame.line))
        for guard in branches_of(spot, level):
            # A branch that keeps a run from the fault as well does no harm.
            behind = spot.source.tree.block(guard.branch) if len(guard.region) > 1 else guard.region
            require(not at_fault.isdisjoint(behind), why.format(guard.branch.lineno))
