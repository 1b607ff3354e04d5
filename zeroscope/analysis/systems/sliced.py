"""DeepSpeed's AutoTP and expert parallelism: a rank's part is a plain tensor, and it computes with that."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.systems.base import Provider
from zeroscope.trace.catalog import Parameter, Shape, System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.verdict import Advice


class AutoTp(Provider):
    system = System.AUTOTP
    described = "sliced by AutoTP"
    shard_saved = FindingCause.AUTOTP_SLICE_SAVED

    def save_advice(self, context: Context, evidence: Evidence, stack: int, saved: bool) -> tuple[Advice, ...]:
        return (
            Advice(
                "Set `gather_16bit_weights_on_model_save` in `zero_optimization`, and call this on every rank:",
                'engine.save_16bit_model(folder, "model.pt")',
            ),
        )

    def in_forward(self, weight: Parameter, shard: Shape, width: int) -> tuple[Shape, bool]:
        return shard, True


class Experts(Provider):
    system = System.EXPERTS
    described = "of experts that differ by rank"
    shard_saved = FindingCause.LOCAL_EXPERTS_SAVED

    def save_advice(self, context: Context, evidence: Evidence, stack: int, saved: bool) -> tuple[Advice, ...]:
        return (Advice("Have the engine save every expert. On every rank:", "engine.save_checkpoint(folder)"),)
