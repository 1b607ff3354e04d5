"""What `Trace.compare` returns."""

from __future__ import annotations

from msgspec import structs

from zeroscope.analysis.compare import Differences, compare
from zeroscope.report import comparison
from zeroscope.report.pieces import summary
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Verdict


class Comparison(Differences, frozen=True):
    """How run B differs from run A: `settings`, findings `gone`, `new` and `kept`, and the first `divergence`."""

    sides: tuple[str, str]
    """One line of description for each run."""

    @classmethod
    def of(cls, first: tuple[Run, Verdict], second: tuple[Run, Verdict]) -> Comparison:
        a, b = (
            "\n".join(
                filter(None, (run.about.command, f"{summary.tally(verdict)}; {summary.setting(run)}", *verdict.unseen))
            )
            for run, verdict in (first, second)
        )
        return cls(**structs.asdict(compare(*first, *second)), sides=(a, b))

    def report(self, format: str = "text", *, color: bool = False, width: int = 100) -> str:
        if format not in ("text", "json"):
            raise ValueError(f"unknown format {format!r}; choose text or json")
        return comparison.render_json(self) if format == "json" else comparison.render(self, self.sides, color, width)

    def __repr__(self) -> str:
        return self.report()
