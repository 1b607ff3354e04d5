"""Events and weights as sequences and as data frames."""

import pytest
from msgspec import structs

from tests.support.synthetic import synthetic
from zeroscope.report.dataframes import Events, Parameters

RUN, VERDICT = synthetic(blocks=2, odd=(1,))


def test_events_index_across_ranks():
    events, first = Events(RUN), len(RUN.ranks[0].rows)
    assert len(events) == 2 * first - 1 == len(list(events))
    assert [event[:2] for event in events[first - 1 : first + 1]] == [(0, first - 1), (1, 0)]
    assert events.tell(-1) == "rank 1 reaches the end of the program"
    with pytest.raises(IndexError, match="has no event"):
        events[len(events)]


def test_the_frame_of_events_names_what_each_is_about():
    frame = Events(RUN).to_pandas()
    use = frame.iloc[VERDICT.findings[0].moments[0].position]
    assert list(use[["kind", "parameter", "operator", "state", "step", "site"]]) == [
        "use", "blocks.1.up.weight", "norm", "partitioned", 1, "train.py, line 5",
    ]  # fmt: skip
    gathers = frame.query("rank == 0 and kind == 'collective' and operation == 'all_gather'")
    assert gathers.nbytes.sum() == 6 * sum(weight.nbytes for weight in RUN.catalog.parameters)


def test_a_run_with_no_rank_gives_an_empty_frame():
    run, _ = synthetic(blocks=1)
    run.ranks.clear()
    assert Events(run).to_pandas().empty


def test_weights_are_found_by_name_and_convert():
    weights = Parameters(RUN)
    assert weights["blocks.1.down.bias"] is weights["Net:blocks.1.down.bias"] is weights[-1]
    assert list(weights.to_pandas().loc[0, ["name", "shape", "nbytes"]]) == ["blocks.0.up.weight", (256, 64), 65536]
    with pytest.raises(KeyError, match="no weight named lm_head"):
        weights["lm_head"]


def test_ids_keep_their_meaning_when_a_replaced_weight_is_left_out():
    run, verdict = synthetic(blocks=2)
    run.catalog.parameters[0] = structs.replace(run.catalog.parameters[0], replaced=True)
    weights, finding = Parameters(run), verdict.findings[0]
    assert len(weights) == len(list(weights)) == 7 and "blocks.0.up.weight" not in weights
    (number,) = finding.parameter_ids
    assert weights[number].name == weights.to_pandas().loc[number, "name"] == finding.parameters[0]
