"""A dry run's memory over time, for its charts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from zeroscope.trace.events import Footprint, Kind, Sample
from zeroscope.trace.run import Run

_MOST_SAMPLES: Final = 2500


class _Stretch(NamedTuple):
    """A footprint, with what the rank did since the footprint before it."""

    samples: tuple[Sample, ...]
    times: NDArray[np.int64]
    events: bytes


def _stretches(run: Run) -> Iterator[_Stretch]:
    rank, start = run.ranks[0], 0
    for event in run.events(rank, rank.positions(Kind.FACT)):
        if isinstance(event.detail, Footprint):
            rows, start = rank.rows[start : event.position], event.position
            rows = rows[rows["kind"] != Kind.FACT]
            yield _Stretch(event.detail.samples, rows["time"], rows["kind"].tobytes() + rows["detail"].tobytes())


def _repeats(stretch: _Stretch, earlier: _Stretch) -> bool:
    """Of two with the same events: each of its samples is one of the earlier's, in order."""
    known = ((sample.phase, sample.device, sample.host) for sample in earlier.samples)
    return all((sample.phase, sample.device, sample.host) in known for sample in stretch.samples)


def _at_times_of(stretch: _Stretch, earlier: _Stretch) -> list[Sample]:
    """The earlier's samples, each after the same event as there."""
    times = np.interp([sample.time for sample in earlier.samples], earlier.times, stretch.times)
    return [structs.replace(sample, time=int(time)) for sample, time in zip(earlier.samples, times, strict=True)]


def _thinned(samples: Sequence[Sample], most: int) -> Iterator[Sample]:
    width = max(-(-len(samples) // most), 1)
    for start in range(0, len(samples), width):
        yield max(samples[start : start + width], key=lambda sample: sample.device.total)


def curve(run: Run) -> tuple[Sample, ...]:
    """A rank keeps few samples of its later steps. A step that repeats an earlier one gets that step's curve."""
    stretches = list(_stretches(run))
    most = max(_MOST_SAMPLES // max(len(stretches), 1), 1)
    finest: dict[bytes, _Stretch] = {}
    found: list[Sample] = []
    for stretch in stretches:
        earlier, samples = finest.get(stretch.events), list(stretch.samples)
        if earlier is None or len(samples) * 2 > len(earlier.samples):
            finest[stretch.events] = stretch
        elif stretch.events and _repeats(stretch, earlier):
            samples = _at_times_of(stretch, earlier)
        found += _thinned(samples, most)
    return tuple(found)
