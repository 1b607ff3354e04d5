"""The Perfetto export."""

import numpy as np

from tests.support.handmade import VERDICT, make_run
from tests.support.perfetto_rules import checked_tracks
from tests.support.synthetic import shortened
from zeroscope.report.perfetto import render
from zeroscope.trace.events import Call, Kind
from zeroscope.trace.verdict import Verdict


def spans(track):
    return [(event["name"], event["ts"], event.get("dur")) for event in track]


def test_each_rank_is_a_process_and_each_weight_a_track():
    tracks = checked_tracks(render(make_run(steps=1), VERDICT))
    weight = [("in flight", 400, 400), ("gathered", 800, 300), ("read: pow", 1500, None)]
    assert spans(tracks["rank 1", "Quantizer: embedding.weight"]) == weight
    assert spans(tracks["rank 0", "forward"]) == [("Quantizer", 300, 900), ("embedding", 900, 100)]
    assert spans(tracks["rank 0", "collectives"]) == [("all_gather", 500, 200)]
    assert spans(tracks["rank 0", "findings"]) == [("error[unguarded-read]", 1500, None)]


def test_backward_calls_that_overlap_get_lanes_of_their_own():
    calls = [(kind, module, Call(backward=True), -1) for kind in (Kind.ENTER, Kind.EXIT) for module in (0, 1)]
    tracks = checked_tracks(render(make_run(steps=1, extra=lambda step: calls), VERDICT))
    assert len({event["tid"] for event in tracks["rank 0", "backward"]}) == 2


def test_a_wait_that_never_ends_lasts_to_the_end_of_the_run():
    run = make_run()
    run.ranks[1].rows = run.ranks[1].rows[: run.ranks[1].positions(Kind.WAIT)[0] + 1]
    tracks = checked_tracks(render(run, Verdict("0.1.0")))
    assert spans(tracks["rank 1", "waits"]) == [("wait for all_gather", 600, 2300)]


def test_no_slice_lasts_through_steps_that_were_left_out():
    run, verdict = shortened()
    for rank in run.ranks:  # One weight stays gathered, from before the gap until after it.
        own = np.flatnonzero((rank.rows["kind"] == Kind.STATE) & (rank.rows["subject"] == 0))
        rank.rows["subject"][own[3:]] = 1
    tracks = checked_tracks(render(run, verdict))
    (gap,) = [span for span in tracks["rank 0", "steps"] if span["name"] == "steps 5 to 53 left out"]
    start, end = gap["ts"], gap["ts"] + gap["dur"]
    assert gap["dur"] == np.diff(run.ranks[0].rows["time"]).max()
    own = [span for (rank, _), track in tracks.items() if rank == "rank 0" for span in track]
    assert [span for span in own if span["ts"] < end and span["ts"] + span.get("dur", 0) > start] == [gap]
    before, after = [span for span in tracks["rank 0", "Net: blocks.0.up.weight"] if span["name"] == "gathered"]
    assert (before["ts"] + before["dur"], after["ts"]) == (start, end)
