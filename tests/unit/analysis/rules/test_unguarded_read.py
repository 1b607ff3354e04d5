"""`unguarded-read`: the values of a partitioned weight were computed with."""

from tests.support.builder import Job, advice, library, places
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Access, Cause, Route, State


def test_a_read_of_a_placeholder_is_an_error_at_the_users_line():
    job = Job()
    job.read("head.weight", at=(12, library("norm")))
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 12)]
    assert job.finding().label == "saw shape [0]; head.weight is [8, 32], sharded over 2 ranks"
    assert places(job.finding()) == {"partitioned": 1, "last gathered": None}


def test_a_read_is_guarded_inside_a_gather_block_and_not_after_it():
    job = Job()
    with job.gathered("head.weight", at=10):
        job.read("head.weight", at=11)
    assert job.found() == []
    job.read("head.weight", at=12)
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 12)]
    assert places(job.finding()) == {"released": 10, "last gathered": 10}
    assert "block had ended" in job.finding().why


def test_a_weight_in_flight_has_no_values_yet():
    job = Job()
    job.change("head.weight", State.IN_FLIGHT, Cause.PREFETCH, at=10)
    job.read("head.weight", at=12)
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 12)]
    assert "prefetch" in job.finding().why


def test_an_alias_of_the_placeholder_stays_empty_inside_a_gather():
    job = Job()
    with job.gathered("head.weight", at=10):
        job.read("head.weight", at=11, route=Route.EMPTY_ALIAS, origin=9)
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 11)]
    assert places(job.finding())["alias taken"] == 9


def test_one_line_is_one_finding_over_all_weights_and_steps():
    job = Job()
    for _ in range(3):
        job.step()
        job.read("body.weight", at=12)
        job.read("head.weight", at=12)
    assert job.found() == [("unguarded-read", "error", ("body.weight", "head.weight"), (0, 1), 12)]
    assert (job.finding().count, job.finding().step) == (12, 1)


def test_a_read_on_one_rank_is_told_to_put_its_branch_inside_the_gather():
    job = Job()
    job.on(1).read("head.weight", at=12)
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (1,), 12)]
    assert "get_rank() == 1" in advice(job.finding())


def test_a_module_that_reads_anothers_weight_is_told_to_register_it():
    job = Job()
    job.read("head.weight", at=12, module="body")
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 12)]
    assert "register_external_parameter" in advice(job.finding())


def test_an_fsdp2_shard_that_meets_a_plain_tensor_was_not_gathered():
    job = Job(System.FSDP2, ranks=4)
    job.use(Access.MIX, "head.weight", at=12)
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1, 2, 3), 12)]
    assert "1/4 of the weight" in job.finding().label


def test_a_module_that_reads_its_own_weight_is_not_told_that_another_owns_it():
    own, other = Job(), Job()
    own.read("head.weight", at=12, module="head")
    other.read("head.weight", at=12, module="body")
    assert own.finding().why.startswith("`head` was running, but its hooks had not gathered this weight")
    assert other.finding().why.endswith("belongs to `head`")
