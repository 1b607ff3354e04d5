"""Compares across ranks the weights that an optimizer steps beside a wrapped model, and that no system holds."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist

from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import WHOLE, Weight
from zeroscope.capture.model.replicas import Digests
from zeroscope.capture.training.updates import Updates
from zeroscope.trace.events import Collective, Engine, EngineName

_EXCHANGES = ("all_gather", "all_to_all", "reduce_scatter", "send", "recv")


def compare_unwrapped(context: Context, updates: Updates, collectives: Collectives) -> None:
    compared: weakref.WeakKeyDictionary[Any, Digests] = weakref.WeakKeyDictionary()

    def after_step(optimizer: Any, steps: int, weights: list[Weight]) -> None:
        if weights := [weight for weight in weights if weight.layout is WHOLE]:
            managed = {weight.model for weight in context.models.all_weights() if weight.layout is not WHOLE}
            if (apart := [weight for weight in weights if weight.model not in managed]) and _is_only_data_parallel(
                context
            ):
                compared[optimizer] = Digests(context, collectives.group(dist.group.WORLD), apart.copy)
                compared[optimizer].is_unreduced = lambda _: True
        if (digests := compared.get(optimizer)) is not None:
            digests.record_if_due(steps)

    updates.after_step.append(after_step)


def _is_only_data_parallel(context: Context) -> bool:
    """A system averages gradients over all ranks, and no activations pass between them, as for a split classifier."""
    catalog, world = context.recorder.catalog, dist.get_world_size() if dist.is_initialized() else 1
    engines = {detail.name for detail in catalog.details if isinstance(detail, Engine)}
    if (
        not engines
        or EngineName.TENSOR_PARALLEL in engines
        or {len(group.ranks) for group in catalog.groups} - {1} != {world}
    ):
        return False
    exchanges = [
        detail
        for detail in catalog.details
        if isinstance(detail, Collective) and detail.operation in _EXCHANGES and not detail.purpose
    ]
    # Outside any module, DeepSpeed exchanges its own partitions.
    return not any(exchange.module >= 0 or EngineName.DEEPSPEED not in engines for exchange in exchanges)
