"""Compares across ranks the weights that an optimizer steps beside a wrapped model, and that no system holds."""

from __future__ import annotations

import torch.distributed as dist

from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.model.replicas import Digests
from zeroscope.capture.training.updates import Updates
from zeroscope.trace.events import Collective, Purpose


def compare_unwrapped(context: Context, updates: Updates, collectives: Collectives) -> None:
    def after_first_step() -> None:
        context.after_step.remove(after_first_step)
        if (weights := updates.outside_any_system()) and _is_only_data_parallel(context):
            digests = Digests(context, collectives.group(dist.group.WORLD), weights.copy).after_each_step()
            digests.is_unreduced = lambda _: True
            digests.record_if_due(context.recorder.step)

    context.after_step.append(after_first_step)


def _is_only_data_parallel(context: Context) -> bool:
    """A system averages gradients over all ranks, and no activations pass between them, as for a split classifier."""
    if not dist.is_initialized() or dist.get_world_size() < 2:
        return False
    catalog = context.recorder.catalog
    issued = [detail for detail in catalog.details if isinstance(detail, Collective)]
    sizes = {len(catalog.groups[one.group].ranks) for one in issued if one.purpose is Purpose.GRADIENTS}
    exchanges = ("all_gather", "all_to_all", "reduce_scatter", "send", "recv")
    return sizes == {dist.get_world_size()} and not any(
        one.operation in exchanges and not one.purpose for one in issued
    )
