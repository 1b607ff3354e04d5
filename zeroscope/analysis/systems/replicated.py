"""DDP, and ZeRO's stages 0 to 2: every rank keeps every weight."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.systems.base import Provider, Wording
from zeroscope.analysis.tracking.writes import Loss, LostWrites
from zeroscope.trace.catalog import System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    EngineName,
    GradientUse,
)
from zeroscope.trace.verdict import Advice


class Replicated(Provider):
    system = System.REPLICATED
    engine = EngineName.DDP
    described = "replicated"

    def gradient_advice(self, context: Context, use: GradientUse) -> tuple[Advice, ...]:
        return (
            Advice("If the loss never uses these weights, remove or freeze them before the model is wrapped."),
            Advice(
                "If it uses them only at times, tell DDP:",
                "DistributedDataParallel(model, find_unused_parameters=True)",
            ),
        )

    def lost_write(self, context: Context, lost: LostWrites) -> Wording:
        if lost.loss is not Loss.MASTER:
            return super().lost_write(context, lost)
        return Wording(
            "was undone by the next optimizer step",
            "this changes the weight, but not the optimizer's copy",
            because(FindingCause.OVERWRITTEN_BY_MASTER_COPY),
            (
                Advice("Make this write before `deepspeed.initialize`."),
                Advice(
                    "Or have the optimizer take its copy anew after the write, on every rank:",
                    "engine.optimizer.refresh_fp32_params()",
                ),
            ),
        )
