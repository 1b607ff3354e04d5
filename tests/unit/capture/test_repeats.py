"""A light call takes an event for a repeat only where its stack would be the same."""

import copy
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from zeroscope.capture.light.repeats import Repeats
from zeroscope.capture.recorder import Local


class Model:
    """It stands for the patch and for the light call around it. An event's stack is its number among the new ones."""

    def __init__(self):
        self.local = Local()
        self.repeats = Repeats(self.local)
        self.new = 0

    def issue(self, what="gather", *_):
        if (event := self.repeats.recall(what)) is not None:
            return event[1]
        self.new += 1
        self.repeats.remember(what, 0, self.new)
        return self.new

    def call(self, forward, *args, line=0):
        self.repeats.begin_call(line)
        self.local.anchor = sys._getframe()
        return forward(self, *args)


def branching(model, left, what="gather"):
    if left:
        return model.issue(what)
    return model.issue(what)


def first_expert(model):
    return model.issue()


def second_expert(model):
    return model.issue()


def through_a_carrier(model, depth):
    """`copy` acts for its caller, as torch does, so only the number of its frames counts."""
    nested = SimpleNamespace(__deepcopy__=partial(model.issue, "gather"))
    for _ in range(depth):
        nested = [nested]
    copy.deepcopy(nested)
    return model.new


def test_the_same_events_are_repeats():
    model = Model()

    def forward(model):
        return [branching(model, True), branching(model, False), first_expert(model)]

    assert [model.call(forward) for _ in range(3)] == [[1, 2, 3]] * 3


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((branching, True), (branching, False)),
        ((branching, True), (branching, True, "reduce")),
        ((first_expert,), (second_expert,)),
        ((through_a_carrier, 1), (through_a_carrier, 2)),
        ((through_a_carrier, 200), (through_a_carrier, 0)),
    ],
    ids=["another line", "another collective", "another function of the same shape", "deeper", "less deep"],
)
def test_an_event_that_differs_is_new_once(before, after):
    model = Model()
    assert [model.call(*call) for call in (before, after, after)] == [1, 2, 2]


def test_calls_from_two_lines_are_kept_apart():
    model = Model()
    assert [model.call(first_expert, line=line) for line in (0, 1, 0, 1)] == [1, 2, 1, 2]
