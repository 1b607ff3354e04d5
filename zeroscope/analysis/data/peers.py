"""Which ranks should have different batches, which may share one, and which must. Their collectives tell."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.trace.catalog import Parameter, System
from zeroscope.trace.events import Collective, EngineName, Event, Kind, Phase, PhaseChange, Purpose

Ranks = tuple[int, ...]
_MOST_METRICS = 8
"""A collective of no more numbers is taken for a loss or a count."""
_REDUCTIONS = ("all_reduce", "reduce_scatter")
_LOOKAHEAD = 20_000
"""Events after a model's call, among which its first sliced layer is looked for."""


def _joined(groups: Iterable[Iterable[int]]) -> list[Ranks]:
    """Groups that have a rank in common become one."""
    sets: list[set[int]] = []
    for group in map(set, groups):
        sets = [
            *(other for other in sets if not other & group),
            group.union(*(other for other in sets if other & group)),
        ]
    return sorted(tuple(sorted(ranks)) for ranks in sets if ranks)


def _is_sliced(weight: Parameter) -> bool:
    return weight.gathered_shards > 1 or (weight.system is System.DTENSOR and weight.shards > 1)


class Peers:
    def __init__(self, context: Context) -> None:
        self._context, self._catalog = context, context.catalog
        self._everyone = range(context.about.processes)
        self._collectives = [detail for detail in self._catalog.details if isinstance(detail, Collective)]

    def _ranks(self, collective: Collective) -> Ranks:
        return self._catalog.groups[collective.group].ranks

    def _passes_activations(self, collective: Collective) -> bool:
        if collective.operation in ("send", "recv"):
            return True
        if collective.purpose or collective.module < 0 or 0 <= collective.numel <= _MOST_METRICS:
            return False
        return self._catalog.modules[collective.module].class_name != "SyncBatchNorm"

    @cached_property
    def auto_tp(self) -> list[Ranks]:
        """DeepSpeed's tensor-parallel groups, which are of neighbouring ranks."""
        for _, engine in self._context.engines:
            section = self._context.config(self._context.model_of(engine.module)).get("tensor_parallel")
            size = section.get("autotp_size") if isinstance(section, dict) else None
            if type(size) is int and size > 1:
                return [tuple(self._everyone[start : start + size]) for start in self._everyone[::size]]
        return []

    @cached_property
    def sharing(self) -> list[Ranks]:
        """Ranks that pass activations to each other, as under tensor, sequence, expert or pipeline parallelism."""
        exchanges = filter(self._passes_activations, self._collectives)
        groups = {self._ranks(exchange) for exchange in exchanges if exchange.operation != "broadcast"}
        return [ranks for ranks in _joined([*groups, *self.auto_tp]) if len(ranks) > 1]

    def _averaging(self) -> set[Ranks]:
        systems = (Purpose.GRADIENTS, Purpose.WEIGHTS)
        if groups := {self._ranks(collective) for collective in self._collectives if collective.purpose in systems}:
            return groups
        if any(engine.name is not EngineName.TENSOR_PARALLEL for _, engine in self._context.engines):
            return {tuple(self._everyone)}
        sizes = [weight.numel for weight in self._catalog.parameters if weight.trainable]
        sizes = [size for size in (*sizes, sum(sizes)) if size > _MOST_METRICS]
        by_hand = (
            collective for collective in self._collectives if collective.module < 0 and collective.numel in sizes
        )
        return {self._ranks(collective) for collective in by_hand if collective.operation in _REDUCTIONS}

    @cached_property
    def data_parallel(self) -> list[Ranks]:
        """Sets of ranks that average their gradients, of which no two may share a batch."""
        if not self.sharing and any(map(_is_sliced, self._catalog.parameters)):
            groups = [ranks for ranks in _joined(self._averaging()) if len(ranks) < len(self._everyone)]
        else:
            groups = _joined(self._averaging())
        team = {rank: ranks[0] for ranks in self.sharing for rank in ranks}
        leaders = (sorted({team.get(rank, rank): rank for rank in reversed(ranks)}.values()) for ranks in groups)
        return [tuple(ranks) for ranks in leaders if len(ranks) > 1]

    def needing_one_batch(self, call: Event) -> Iterator[Ranks]:
        """The groups of the rank that add up slices of the results of this call of a model.

        Their first exchange is a sum, and their first sliced layer takes its input whole. Ranks that each bring a
        part of the batch begin with a gather or an all-to-all.
        """
        yield from (ranks for ranks in self.auto_tp if call.rank in ranks)
        run, sliced = self._context.run, [weight for weight in self._catalog.parameters if _is_sliced(weight)]
        if run is None or not sliced:
            return
        owners: dict[int, Parameter] = {
            owner: weight for weight in sliced for owner in weight.owners if len(weight.shape) > 1
        }
        rank, met, has_begun = run.rank(call.rank), set[Ranks](), False
        kinds = rank.rows["kind"][call.position : call.position + _LOOKAHEAD]
        ahead = np.flatnonzero(np.isin(kinds, (Kind.ENTER, Kind.COLLECTIVE, Kind.PHASE)))
        for event in run.events(rank, call.position + ahead):
            detail = event.detail
            if detail == PhaseChange(Phase.BACKWARD):  # Later layers work on another batch, or are another model's.
                return
            if event.kind is Kind.ENTER and not has_begun and event.subject in owners:
                has_begun = True
                is_row_wise = [placement.dim for placement in owners[event.subject].placements[-1:]] == [1]
                if is_row_wise and self._catalog.modules[event.subject].class_name != "Embedding":
                    return
            elif isinstance(detail, Collective) and not detail.purpose and detail.module >= 0:
                if self._ranks(detail) not in met and detail.module in owners and detail.operation in _REDUCTIONS:
                    yield self._ranks(detail)
                    return
                met.add(self._ranks(detail))
