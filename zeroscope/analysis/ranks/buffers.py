"""Finds the running buffers that differ between data-parallel ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.data.peers import Peers
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Event, RunningBuffer


def _is_sent_anyway(context: Context, model: int) -> bool:
    """DDP gives every rank rank 0's buffers before each forward, unless it is told not to."""
    return context.config(model).get("broadcast_buffers") is True


def drifting_buffers(context: Context, events: Sequence[Event]) -> Iterator[list[Event]]:
    """For each such buffer, its `RunningBuffer` fact on each rank."""
    by_name: dict[tuple[int, str], dict[int, tuple[Event, str]]] = {}
    for event in events:
        if isinstance(fact := event.detail, RunningBuffer):
            by_name.setdefault((context.model_of(fact.module), fact.name), {})[event.rank] = event, fact.digest
    with_experts = {weight.model for weight in context.catalog.parameters if weight.system is System.EXPERTS}
    for (model, _), by_rank in by_name.items():
        if model in with_experts or _is_sent_anyway(context, model):
            continue
        for ranks in context.tracker(Peers).data_parallel:
            facts = [by_rank[rank] for rank in ranks if rank in by_rank]
            if len({digest for _, digest in facts}) > 1:
                yield [event for event, _ in facts]
                break
