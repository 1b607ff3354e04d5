"""DTensor weights, as tensor parallelism makes them."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.systems.base import Provider
from zeroscope.trace.catalog import System
from zeroscope.trace.events import (
    EngineName,
    GradientUse,
)
from zeroscope.trace.verdict import Advice


class DTensors(Provider):
    system = System.DTENSOR
    engine = EngineName.TENSOR_PARALLEL
    described = "laid out as DTensors"

    def gradient_advice(self, context: Context, use: GradientUse) -> tuple[Advice, ...]:
        return (Advice("Reduce the value before it becomes a number, on every rank:", ".full_tensor().item()"),)

    def save_advice(self, context: Context, evidence: Evidence, stack: int, saved: bool) -> tuple[Advice, ...]:
        return (
            Advice(
                "Take the whole weights on every rank with `torch.distributed.checkpoint.state_dict`, "
                "then save them on one:",
                "options = StateDictOptions(full_state_dict=True)\n"
                "weights = get_model_state_dict(model, options=options)",
            ),
        )
