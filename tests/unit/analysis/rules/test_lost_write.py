"""`lost-write`: a write went into a placeholder, or into a gather that drops it."""

import pytest

from tests.support.builder import Job, advice, places
from zeroscope.trace.catalog import System
from zeroscope.trace.events import FOREIGN_STEP, Cause, Fate, Guard, Route

LOST = [("lost-write", "error", ("head.weight",), (0, 1), 11)]


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({}, "into the empty placeholder"),
        ({"route": Route.RELEASED_ALIAS}, "into a released copy"),
        ({"operator": FOREIGN_STEP}, "an optimizer that the engine does not know"),
    ],
)
def test_a_write_to_a_partitioned_weight_is_lost(how, words):
    job = Job()
    job.write("head.weight", at=11, **how)
    assert job.found() == LOST
    assert words in job.finding().title


def test_a_block_with_no_modifier_rank_drops_the_write():
    job = Job()
    with job.gathered("head.weight", at=10):
        job.write("head.weight", at=11)
    assert job.found() == LOST
    assert places(job.finding())["dropped"] == 10
    assert "modifier_rank=0" in advice(job.finding())


@pytest.mark.parametrize(
    ("writers", "found"), [((0,), []), ((0, 1), []), ((1,), [("lost-write", "error", ("head.weight",), (1,), 11)])]
)
def test_a_write_lasts_only_if_the_modifier_rank_makes_it(writers, found):
    job = Job()
    with job.gathered("head.weight", at=10, modifier_rank=0):
        job.on(*writers).write("head.weight", at=11)
    assert job.found() == found


@pytest.mark.parametrize(("whole", "found"), [(True, []), (False, LOST)])
def test_a_later_kept_write_makes_up_for_it_only_by_setting_every_element(whole, found):
    job = Job()
    job.write("head.weight", at=11)
    with job.gathered("head.weight", at=20, modifier_rank=0):
        job.write("head.weight", at=21, whole=whole)
    assert job.found() == found


@pytest.mark.parametrize(("steps", "found"), [(0, []), (1, LOST)])
def test_a_checkpoint_makes_up_for_it_only_before_the_next_step(steps, found):
    job = Job()
    job.write("head.weight", at=11)
    for _ in range(steps):
        job.step()
    job.fate("head.weight", Fate.LOADED, at=20)
    assert job.found() == found


def test_the_optimizers_master_copy_undoes_what_the_modifier_rank_wrote():
    job = Job()
    with job.gathered("head.weight", at=10, modifier_rank=0):
        job.write("head.weight", at=11, whole=True)
    job.fate("head.weight", Fate.OVERWRITTEN, at=30, cause=Cause.STEP)
    assert job.found() == [("lost-write", "error", ("head.weight",), (0,), 11)]
    assert places(job.finding())["undone"] == 30


def test_a_dropped_write_that_was_used_first_is_a_note_until_the_weight_is_gathered_again():
    job = Job()
    with job.gathered("head.weight", at=10):
        job.write("head.weight", at=11)
        job.fate("head.weight", Fate.USED)
    assert job.found() == [("lost-write", "note", ("head.weight",), (0, 1), 11)]
    job.fate("head.weight", Fate.REGATHERED, at=20)
    assert job.found() == LOST


@pytest.mark.parametrize(("system", "cause"), [(System.ZERO3, "a hook gathers"), (System.FSDP2, "resharding")])
def test_a_write_inside_forward_is_dropped_by_the_release(system, cause):
    job = Job(system)
    job.gather("head.weight", at=10, guard=Guard.HOOK)
    job.write("head.weight", at=11, module="head")
    job.release("head.weight", at=10)
    assert job.found() == LOST
    assert cause in job.finding().why
