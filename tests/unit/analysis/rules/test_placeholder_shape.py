"""`placeholder-shape`: the size of a placeholder was taken for the weight's."""

import pytest

from tests.support.builder import Job, advice, library, places
from zeroscope.trace.events import Access, Reading


@pytest.mark.parametrize(
    ("operator", "seen", "cure"),
    [
        ("shape", "saw shape [0]", 'getattr(model.head.weight, "ds_shape", model.head.weight.shape)'),
        ("numel", "head.weight has 256", 'getattr(model.head.weight, "ds_numel", model.head.weight.numel())'),
        ("ndim", "1 dimension", 'len(getattr(model.head.weight, "ds_shape", model.head.weight.shape))'),
    ],
)
def test_a_size_read_from_a_placeholder_is_a_warning_that_names_the_true_one(operator, seen, cure):
    job = Job()
    job.size("head.weight", at=12, operator=operator)
    assert job.found() == [("placeholder-shape", "warning", ("head.weight",), (0, 1), 12)]
    assert seen in job.finding().label
    assert cure in advice(job.finding())


@pytest.mark.parametrize(
    ("asked", "found"),
    [("head.weight", []), ("body.weight", [("placeholder-shape", "warning", ("head.weight",), (0, 1), 12)])],
)
def test_a_reader_that_goes_on_to_ask_for_that_weights_true_size_knows_better(asked, found):
    job = Job()
    job.size("head.weight", at=12, reading=Reading.PAIRED)
    job.use(Access.ASK, asked, at=12, operator="ds_shape")
    assert job.found() == found


@pytest.mark.parametrize(("reading", "severities"), [(Reading.TAKEN, ["warning"]), (Reading.UNKNOWN, [])])
def test_asking_for_the_true_size_excuses_no_read_that_is_known_to_be_used(reading, severities):
    job = Job()
    job.size("head.weight", at=12, reading=reading)
    job.use(Access.ASK, "head.weight", at=12, operator="ds_shape")
    assert [finding.severity for finding in job.verdict().findings] == severities


def test_a_size_read_inside_a_gather_is_right():
    job = Job()
    with job.gathered("head.weight", at=11):
        job.size("head.weight", at=12)
    assert job.found() == []


def test_a_read_inside_a_library_is_a_note_until_it_raises():
    job, where = Job(), (12, library("resize"))
    job.size("head.weight", at=where)
    assert job.found() == [("placeholder-shape", "note", ("head.weight",), (0, 1), 12)]
    job.raises("RuntimeError", at=where)
    assert job.found() == [("placeholder-shape", "error", ("head.weight",), (0, 1), 12)]
    assert places(job.finding())["led to"] == 12
