"""Moves a divergence in Lightning's reduction of metrics to the line that logged one on some ranks only."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.formatting import ranks_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Event
from zeroscope.trace.verdict import Advice, Finding

_RESULTS = tuple(
    f"{package}.trainer.connectors.logger_connector" for package in ("lightning.pytorch", "pytorch_lightning")
)
_ADVICE = (
    Advice("Log it on every rank, with that rank's own value. `sync_dist=True` then gives their mean."),
    Advice("Or, for a value that only rank 0 has, have nothing reduced:", "self.log(name, value, rank_zero_only=True)"),
)


def reword(context: Context, finding: Finding, logs: Sequence[Event]) -> Finding:
    """For a `rank-divergence`. `logs` are the run's `SyncedLog` facts."""
    if not any(frame.is_in(*_RESULTS) for side in finding.sides for frame in side.stack):
        return finding
    for log in logs:
        ranks = {other.rank for other in logs if other.detail == log.detail}
        if not ranks.issuperset(finding.ranks):
            why = because(FindingCause.METRIC_ON_SOME_RANKS)
            return structs.replace(
                finding,
                site=context.site(log.stack),
                stack=context.frames(log.stack),
                label=f"only {ranks_text(ranks)} logged this metric",
                cause=why.cause,
                why=why.text,
                advice=_ADVICE,
            )
    return finding
