"""Linking each rank's exception to the finding that led to it."""

import pytest

from tests.support.builder import Job, library, places
from zeroscope.analysis.root_cause import headline
from zeroscope.trace.events import Access, Raised, Reading


def ends(job):
    """Each finding's kind and line, and the line of what it led to."""
    return [(finding.kind, finding.site.line, places(finding).get("led to")) for finding in job.verdict().findings]


def test_the_misuse_that_raised_takes_the_exception_from_an_earlier_one():
    job = Job()
    job.read("body.weight", at=10)
    job.read("head.weight", at=12)
    job.raises("RuntimeError", at=(12, library("linear")), message="no matrix")
    assert ends(job) == [("unguarded-read", 10, None), ("unguarded-read", 12, 12)]
    assert [place.text for place in job.verdict().findings[1].places[2:]] == ["RuntimeError: no matrix"]


def test_an_unrelated_exception_is_a_crash_of_its_own():
    job = Job()
    job.read("head.weight", at=12)
    job.raises("FileNotFoundError", at=20)
    assert ends(job) == [("unguarded-read", 12, None), ("crash", 20, None)]


def test_a_misuse_explains_neither_a_later_step_nor_another_rank():
    job = Job()
    job.on(0).read("head.weight", at=12)
    job.on(0).step()
    job.raises("RuntimeError", at=12)
    assert ends(job) == [("unguarded-read", 12, None), ("crash", 12, None)]


def test_running_out_of_memory_at_the_line_of_a_misuse_does_not_follow_from_it():
    job = Job()
    job.read("head.weight", at=12)
    job.raises("RuntimeError", at=12, out_of_memory=True)
    assert ends(job) == [("unguarded-read", 12, None), ("crash", 12, None)]


def test_a_lucky_use_worked_and_so_explains_nothing():
    job = Job()
    job.gather("head.weight", at=10)
    job.read("head.weight", at=12)
    job.raises("RuntimeError", at=12)
    assert ends(job) == [("crash", 12, None), ("lucky-use", 12, None)]


def test_a_weight_that_backward_needed_explains_an_error_from_the_call_of_backward():
    job = Job()
    job.use(Access.BACKWARD, "head.weight", at=11, origin=15)
    job.raises("RuntimeError", at=15)
    assert ends(job) == [("released-before-backward", 11, 15)]


@pytest.mark.parametrize("recorded", [{"reaches": (12, 40)}, {"reading": Reading.UNKNOWN, "reaches": ()}])
def test_a_warning_becomes_an_error_when_its_size_of_zero_is_divided_by_steps_later(recorded):
    job = Job()
    job.size("head.weight", at=12, operator="numel", **recorded)
    job.step()
    job.raises("ZeroDivisionError", at=40)
    assert job.found() == [("placeholder-shape", "error", ("head.weight",), (0, 1), 12)]
    assert places(job.finding())["led to"] == 40


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(12, [("unguarded-read", 12, 12)]), (13, [("unguarded-read", 12, None), ("crash", 13, None)])],
)
def test_a_fatal_signal_follows_from_a_misuse_only_at_its_very_line(fault, expected):
    job = Job()
    job.read("head.weight", at=12)
    job.exit(signal="SIGSEGV", fault=fault)
    assert ends(job) == expected


def test_a_headline_is_the_first_line_that_says_something():
    messages = ["", "first\nsecond", "in loading:\n  second\nthird", "x" * 241]
    expected = ["Error", "Error: first", "Error: in loading: second", f"Error: {'x' * 240}..."]
    assert [headline(Raised("Error", message)) for message in messages] == expected
