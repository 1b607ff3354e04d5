"""Shows each event to the rules that take its type of detail. The repeats in a long run are shown as one event."""

from __future__ import annotations

from typing import Final

import numpy as np
from numpy.typing import NDArray

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain import reparametrizing, transformers
from zeroscope.analysis.ignore import is_ignored
from zeroscope.analysis.rules.base import Draft, Rule
from zeroscope.analysis.rules.registry import RULES
from zeroscope.analysis.sorts import sorts_of
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Event, Kind
from zeroscope.trace.run import Rank, Run

_BATCH: Final = 1024
"""Events. A sort of event is shown one by one until the end of the batch in which it first comes."""
_FOLLOWS_FROM: Final = {FindingCause.TP_GRADIENTS_DIFFER: FindingCause.SLICES_NEED_ONE_BATCH}
"""A finding of the first cause is left out beside one of the second."""


def _without_consequences(drafts: list[Draft]) -> list[Draft]:
    causes = {draft.finding.cause for draft in drafts}
    return [draft for draft in drafts if _FOLLOWS_FROM.get(draft.finding.cause) not in causes]


class RuleSet:
    """The rules of one run, or of one running rank."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.rules: list[Rule] = [rule(context) for rule in RULES]
        self._takers: dict[type, list[Rule]] = {kind: [] for kind in context.takes}
        for rule in self.rules:
            for kind in rule.takes:
                self._takers.setdefault(kind, []).append(rule)

    def see(self, event: Event) -> bool:
        """True if the rules need each repeat of this event in its place."""
        self.context.see(event)
        minds_order = isinstance(event.detail, self.context.takes)
        for rule in self._takers.get(type(event.detail), ()):
            minds_order = minds_order or rule.minds_order(event.detail)
            if rule.see(event):
                break
        return minds_order

    def see_run(self, run: Run) -> None:
        is_taken = np.array([type(detail) in self._takers for detail in run.catalog.details], bool)
        for rank in run.ranks:
            positions = rank.positions(Kind.USE, Kind.FACT)
            self._see_rank(run, rank, positions[is_taken[rank.rows["detail"][positions]]])

    def _see_rank(self, run: Run, rank: Rank, positions: NDArray[np.intp]) -> None:
        rows = rank.rows[positions]
        firsts, sorts = sorts_of(rows["detail"], rows["subject"], rows["stack"])
        in_order, is_shown = np.ones(len(firsts), bool), np.zeros(len(positions), bool)
        for start in range(0, len(positions), _BATCH):
            shown = start + np.flatnonzero(in_order[sorts[start : start + _BATCH]])
            is_shown[shown] = True
            in_order[sorts[shown]] = [self.see(event) for event in run.events(rank, positions[shown])]
        _, lasts, counts = np.unique(sorts[~is_shown][::-1], return_index=True, return_counts=True)
        for event, count in zip(run.events(rank, positions[~is_shown][::-1][lasts]), counts.tolist(), strict=True):
            self.context.repeats = count
            self.see(event)
        self.context.repeats = 1

    def drafts(self) -> list[Draft]:
        drafts = (reparametrizing.reword(self.context, draft) for rule in self.rules for draft in rule.drafts())
        return _without_consequences([transformers.reword(self.context, draft) for draft in drafts])

    def sets_aside(self, draft: Draft) -> bool:
        names = [self.context.catalog.parameters[weight].names for weight in draft.finding.parameter_ids]
        weights = {name for tied in names for name in tied}
        names += [(name,) for name in draft.finding.parameters if name not in weights]  # buffers
        return draft.allowed or is_ignored(draft.finding, names, self.context.about.ignore)
