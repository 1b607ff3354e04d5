"""What a dry run recorded of its memory, gathered from its events."""

from __future__ import annotations

from typing import NamedTuple

from zeroscope.analysis.context import Context
from zeroscope.trace.events import Asked, Event, Footprint, Halted, Kind, LargeTensors, Peak, Sample
from zeroscope.trace.memory import Reserved


class PeakFacts(NamedTuple):
    event: Event
    peak: Peak
    largest: list[tuple[Event, LargeTensors]]


class MemoryFacts:
    def __init__(self, context: Context) -> None:
        self.footprints: list[Footprint] = []
        self.highest: PeakFacts | None = None
        self.failing: PeakFacts | None = None
        self.asked: list[tuple[Event, Asked]] = []
        self.halted: tuple[Event, Halted] | None = None
        run, latest = context.run, None
        if run is None or run.about.dry is None:
            return
        for rank in run.ranks[:1]:
            for event in run.events(rank, rank.positions(Kind.FACT)):
                detail = event.detail
                if isinstance(detail, Footprint):
                    self.footprints.append(detail)
                elif isinstance(detail, Peak):
                    latest = PeakFacts(event, detail, [])
                    self.failing, self.highest = (latest, self.highest) if detail.fails else (self.failing, latest)
                elif isinstance(detail, LargeTensors) and latest is not None:
                    latest.largest.append((event, detail))
                elif isinstance(detail, Asked):
                    self.asked.append((event, detail))
                elif isinstance(detail, Halted):
                    self.halted = event, detail

    @property
    def samples(self) -> list[Sample]:
        return [sample for footprint in self.footprints for sample in footprint.samples]

    @property
    def reserved(self) -> Reserved | None:
        return self.footprints[-1].reserved if self.footprints else None

    @property
    def growth(self) -> int:
        """Bytes by which each step outgrew the one before."""
        in_rehearsal = self.footprints[-1].step_growth if self.footprints else 0
        return self._if_large(max(self.halted[1].growth if self.halted else 0, in_rehearsal))

    @property
    def call_growth(self) -> int:
        """The same for the batches of a rehearsal's evaluation."""
        return self._if_large(self.footprints[-1].call_growth if self.footprints else 0)

    def _if_large(self, growth: int) -> int:
        """More than a list of losses would take."""
        return growth if self.highest and growth * 10_000 > self.highest.peak.sample.device.total else 0
