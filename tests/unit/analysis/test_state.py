"""The state of a rank's weights at a moment."""

import pytest
from msgspec import structs

from tests.support.synthetic import synthetic
from zeroscope.analysis.state import resident_bytes, state_at
from zeroscope.trace.catalog import Model
from zeroscope.trace.events import Kind, Phase, State

RUN, VERDICT = synthetic(blocks=2)
WHOLE = sum(weight.nbytes for weight in RUN.catalog.parameters)


def test_the_state_is_the_one_just_after_the_event():
    gathered = VERDICT.findings[0].places[1].moment.position
    before, after = (state_at(RUN, 1, position) for position in (gathered - 1, gathered))
    assert (before["blocks.1.up.weight"], after["blocks.1.up.weight"]) == (State.IN_FLIGHT, State.GATHERED)
    assert (after.step, after.phase, after["blocks.0.up.weight"]) == (1, Phase.BACKWARD, State.PARTITIONED)
    assert after.resident_bytes == WHOLE // 2 + (256 * 64 + 256) * 4


def test_a_weight_is_absent_before_its_first_event():
    assert list(state_at(RUN, 0, 0).weights) == ["blocks.0.up.weight"]
    assert (state_at(RUN, time=-1).weights, state_at(RUN, time=-1).position) == ({}, -1)


def test_a_moment_is_given_by_position_time_or_step():
    last = len(RUN.ranks[0].rows) - 1
    assert state_at(RUN).position == state_at(RUN, 0, -1).position == state_at(RUN, step=2).position == last
    assert state_at(RUN, time=int(RUN.ranks[0].rows["time"][50])).position == 50
    assert RUN.event(0, state_at(RUN, step=0).position + 1).step == 1


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({"rank": 2}, "no rank 2"),
        ({"position": 10**6}, "no event 1000000"),
        ({"step": 3}, "no event in step 3"),
        ({"step": 0, "time": 0}, "only one"),
    ],
)
def test_a_moment_that_does_not_exist_is_named(asked, complaint):
    with pytest.raises((LookupError, ValueError), match=complaint):
        state_at(RUN, **asked)


def test_ties_are_listed_and_shared_names_get_their_model():
    run, _ = synthetic(blocks=1)
    weights = run.catalog.parameters
    run.catalog.models.append(Model("Copy"))
    weights[0] = structs.replace(weights[0], names=("a", "tied"))
    weights[1] = structs.replace(weights[1], names=("a",), model=1)
    assert list(state_at(run).weights)[:3] == ["Net:a", "tied", "Copy:a"]


def test_resident_bytes_follow_every_change():
    positions, sizes = resident_bytes(RUN, RUN.ranks[0])
    assert positions.tolist() == RUN.ranks[0].positions(Kind.STATE).tolist()
    assert sizes.tolist() == [state_at(RUN, 0, position).resident_bytes for position in positions.tolist()]
    assert sizes[-1] == WHOLE // 2


def test_a_replaced_weight_gives_up_its_name_and_its_bytes():
    run, _ = synthetic(blocks=2)
    weights = run.catalog.parameters
    weights[0] = structs.replace(weights[0], names=weights[1].names, replaced=True)
    state = state_at(run)
    assert list(state.weights) == [weight.name for weight in weights[1:]]
    assert state.resident_bytes == (WHOLE - weights[0].nbytes) // 2


def test_a_gather_does_not_undo_tensor_parallelism():
    run, verdict = synthetic(blocks=2)
    position = verdict.findings[0].places[1].moment.position
    run.catalog.parameters[4] = structs.replace(run.catalog.parameters[4], gathered_shards=2)
    assert state_at(RUN, 0, position).resident_bytes - state_at(run, 0, position).resident_bytes == 256 * 64 * 4 // 2
