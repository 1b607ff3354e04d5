"""`never-trained` stands until an update proves it wrong."""

from tests.support.builder import Job
from zeroscope.trace.events import Obstacle, Untrained, Update


def test_a_later_update_clears_only_its_own_weights():
    job = Job()
    job.fact(Untrained((0, 1), Obstacle.FROZEN), 10)
    job.fact(Update((1,)))
    assert job.found() == [("never-trained", "error", ("body.weight",), (0, 1), 10)]


def test_an_earlier_update_clears_nothing():
    job = Job()
    job.fact(Update((0,)))
    job.fact(Untrained((0,), Obstacle.TEMPORARY), 10)
    assert job.finding().kind == "never-trained"


def test_an_idle_optimizer_is_no_fault_beside_one_that_works():
    job = Job()
    job.fact(Untrained((0,), Obstacle.NO_GRADIENTS), 10)
    assert job.finding().kind == "never-trained"
    job.fact(Update((1,)))
    assert job.found() == []
