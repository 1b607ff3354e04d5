"""A dry run's memory over time."""

import numpy as np
import pytest

from tests.support.builder import Job
from zeroscope.analysis.memory.curve import curve
from zeroscope.trace.events import Footprint, Kind, Phase, Sample
from zeroscope.trace.memory import Dry, Parts

FINE = dict(enumerate([1, 5, 9, 7, 3, 2]))


def levels(*steps, operations=("all_gather", "all_gather")):
    """Each step is its bytes after some of its six collectives. Gives the curve in the same terms."""
    job = Job(engine=False, dry=Dry())
    job.fact(Footprint(0, ()))  # The set-up's.
    for step, operation in enumerate(operations, 1):
        job.phase(Phase.FORWARD)
        for _ in range(6):
            job.collective(operation, 10)
        job.fact(Footprint(step, ()))
    run = job.run()
    rank, details = run.ranks[0], run.catalog.details
    rank.rows["time"] = np.arange(len(rank.rows)) ** 2 * 10  # Each step is slower than the last.
    times = rank.rows["time"][rank.positions(Kind.COLLECTIVE)]
    footprints = [code for code, detail in enumerate(details) if isinstance(detail, Footprint)]
    for step, (code, sizes) in enumerate(zip(footprints[1:], steps, strict=True)):
        samples = (Sample(int(times[6 * step + at]), Phase.FORWARD, Parts(size), Parts()) for at, size in sizes.items())
        details[code] = Footprint(step, tuple(samples))
    found = {times.tolist().index(sample.time): sample.device.total for sample in curve(run)}
    return [{at % 6: size for at, size in found.items() if at // 6 == step} for step in range(len(steps))]


def test_a_step_that_repeats_an_earlier_one_reads_the_same_at_each_event():
    assert levels(FINE, {2: 9, 5: 2}) == [FINE, FINE]


@pytest.mark.parametrize("later", [{2: 10, 5: 2}, {2: 2, 5: 9}], ids=["other bytes", "another order"])
def test_a_step_with_other_samples_keeps_its_own(later):
    assert levels(FINE, later) == [FINE, later]


def test_a_step_with_other_events_keeps_its_own():
    assert levels(FINE, {2: 9, 5: 2}, operations=("all_gather", "broadcast")) == [FINE, {2: 9, 5: 2}]
