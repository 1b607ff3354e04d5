"""The part of a long run that goes into a notebook."""

import numpy as np

from tests.support.synthetic import synthetic
from zeroscope.analysis.reduce.excerpt import excerpt
from zeroscope.analysis.state import state_at
from zeroscope.trace import file
from zeroscope.trace.events import Skipped

RUN, VERDICT = synthetic(ranks=4, blocks=10, steps=40)


def gist(run, moment):
    event = run.event(moment.rank, moment.position)
    return event.time, event.subject, event.detail, event.step, run.catalog.stack(event.stack)


def test_findings_point_at_the_same_events_and_the_result_is_a_sound_trace():
    before = file.encode(RUN, VERDICT)
    part, verdict = file.decode(file.encode(*excerpt(RUN, VERDICT, 8000)))
    assert sum(len(rank.rows) for rank in part.ranks) < 9000
    assert [rank.rank for rank in part.ranks] == [0, 1]
    for short, whole in zip(verdict.findings, VERDICT.findings, strict=True):
        assert [gist(part, moment) for moment in short.moments] == [gist(RUN, moment) for moment in whole.moments[:2]]
        assert [gist(part, place.moment) for place in short.places] == [
            gist(RUN, place.moment) for place in whole.places
        ]
    assert file.encode(RUN, VERDICT) == before


def test_the_state_after_a_gap_is_the_true_one():
    part, _ = excerpt(RUN, VERDICT, 3001)
    rank = part.ranks[0]
    gaps = [event for event in part.events(rank) if isinstance(event.detail, Skipped)]
    assert len(gaps) >= 2
    for gap in gaps:
        times = rank.rows["time"]
        time = int(times[np.searchsorted(times, times[gap.position + 1], side="right")])
        short, whole = state_at(part, time=time), state_at(RUN, time=time)
        assert (short.weights, short.step, short.phase) == (whole.weights, whole.step, whole.phase)


def test_a_run_that_fits_keeps_every_event():
    run, verdict = synthetic()
    part, same = excerpt(run, verdict, 100_000)
    assert same == verdict
    assert list(part.events(part.ranks[1])) == list(run.events(run.ranks[1]))
