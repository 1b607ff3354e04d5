"""`released-before-backward`: backward needed a weight that nothing gathered again."""

import pytest

from tests.support.builder import Job, places
from zeroscope.trace.events import Access, Cause, Guard, Phase

RELEASED = [("released-before-backward", "error", ("head.weight",), (0, 1), 11)]


def test_a_loss_term_from_a_block_that_has_ended_is_blamed_on_its_forward_line():
    job = Job()
    with job.gathered("head.weight", at=10):
        job.read("head.weight", at=11, needs_grad=True)
    job.phase(Phase.BACKWARD, at=15)
    job.use(Access.BACKWARD, "head.weight", at=11, origin=15)
    assert job.found() == RELEASED
    assert places(job.finding()) == {"needed": 15, "released": 10, "last gathered": 10}
    assert "block that gathered it" in job.finding().why


@pytest.mark.parametrize(("opaque", "cause"), [("Output", "`head` returns a `Output`"), ("", "`head` did not return")])
def test_a_gradient_that_goes_around_a_modules_hook_names_the_module(opaque, cause):
    job = Job()
    job.phase(Phase.BACKWARD, at=15)
    job.use(Access.BACKWARD, "head.weight", at=11, origin=15, module="head", opaque=opaque)
    assert job.found() == RELEASED
    assert cause in job.finding().why


def test_a_weight_that_its_backward_hook_gathered_is_in_time():
    job = Job()
    job.phase(Phase.BACKWARD, at=15)
    job.gather("head.weight", at=15, cause=Cause.BACKWARD, guard=Guard.HOOK)
    job.use(Access.BACKWARD, "head.weight", at=11, origin=15, module="head")
    assert job.found() == []


def test_a_plain_read_during_backward_is_an_unguarded_read():
    job = Job()
    job.phase(Phase.BACKWARD, at=15)
    job.read("head.weight", at=(15, 11))
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 11)]
