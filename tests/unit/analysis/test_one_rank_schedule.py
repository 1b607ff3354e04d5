"""Which schedules of the learning rate have another shape on one rank."""

import math

import pytest

from zeroscope.analysis.one_rank.schedule import compare_schedules
from zeroscope.trace.step_notes import StepNotes


def linear(total, warmup=0, floor=0.0):
    return lambda at: at / warmup if at < warmup else max(floor, 1 - (at - warmup) / (total - warmup))


def cosine(total):
    return lambda at: (1 + math.cos(math.pi * at / total)) / 2


def notes(rate, steps, pace=1, scale=1.0, epoch=1):
    """The scheduler moves `pace` times after every `epoch` steps."""
    rates = [scale * rate(step // epoch * pace) for step in range(steps)]
    return StepNotes(rates=[rates], scheduler_moves=steps // epoch * pace)


def halving(at):
    return 0.5**at


def inverse_root(at):
    return (at + 1) ** -0.5


FAULTS = {
    "prepared by accelerate": (notes(linear(8), 8, pace=2), notes(linear(8), 8), "scheduler_moves_for_each_rank"),
    "a cosine that comes back": (
        notes(cosine(50), 50, pace=2),
        notes(cosine(100), 100),
        "scheduler_moves_for_each_rank",
    ),
    "once in each epoch": (
        notes(halving, 40, pace=2, epoch=10),
        notes(halving, 80, epoch=20),
        "scheduler_moves_for_each_rank",
    ),
    "divided by the ranks twice": (notes(linear(25), 50), notes(linear(100), 100), "schedule_too_short"),
    "sized by the data set": (notes(linear(100, 10), 50), notes(linear(100, 10), 100), "schedule_too_long"),
}
SAME = {
    "a scaled rate": (notes(cosine(50), 50, scale=2), notes(cosine(100), 100)),
    "a warm-up in steps": (notes(linear(50, 10), 50), notes(linear(100, 10), 100)),
    "sized before prepare": (notes(linear(100, 20), 50, pace=2), notes(linear(100, 10), 100)),
    "sized for all processes": (notes(linear(16), 8, pace=2), notes(linear(8), 8)),
    "with no end": (notes(inverse_root, 50), notes(inverse_root, 100)),
    "by the epoch": (notes(halving, 40, epoch=10), notes(halving, 80, epoch=20)),
    "constant": (notes(lambda _: 1, 50), notes(lambda _: 1, 16)),
}
BY_DESIGN = {
    "left early": (notes(linear(50), 25), notes(linear(100), 25)),
    "left early, and sized before prepare": (notes(linear(100), 25, pace=2), notes(linear(100), 25)),
    "a warm-up to a scaled rate": (notes(lambda at: min(1 + at / 10, 2), 50), notes(lambda _: 1, 100)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_schedule_that_ends_at_another_time_is_a_fault(name):
    ranks, alone, cause = FAULTS[name]
    assert compare_schedules([ranks], alone).difference.cause == cause


@pytest.mark.parametrize("name", SAME)
def test_the_same_shape(name):
    outcome = compare_schedules([SAME[name][0]], SAME[name][1])
    assert outcome.is_equal and outcome.difference is None


@pytest.mark.parametrize("name", BY_DESIGN)
def test_a_difference_that_can_be_meant_is_no_fault(name):
    assert compare_schedules([BY_DESIGN[name][0]], BY_DESIGN[name][1]).difference is None
