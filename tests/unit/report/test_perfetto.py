"""The Perfetto export."""

from tests.support.handmade import VERDICT, make_run
from tests.support.perfetto_rules import checked_tracks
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
