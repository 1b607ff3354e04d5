"""`wrong-data` on built traces."""

import pytest

from tests.support.builder import Job, advice, library
from zeroscope.trace.catalog import System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.data import Source, Split
from zeroscope.trace.events import Epoch, Inputs

SAMPLER, LOOP, CALL = 10, 12, 13


def epoch(job, rank, indices, number=0, size=16, made=SAMPLER, fed=True, **fields):
    """A pass in batches of two. Each batch's digest is made of its indices."""
    digests = [1000 + 100 * one + other for one, other in zip(indices[::2], indices[1::2], strict=False)]
    for turn, digest in enumerate(digests if fed else ()):
        job.on(rank).fact(Inputs(100 * number + turn, (digest,), (2, 8)), at=CALL)
    known = {
        "source": Source(size, digest=5),
        "batch_size": 2,
        "indices": tuple(indices),
        "batches": tuple((digest,) for digest in digests),
        "fetched": len(digests),
        "backwards": len(digests),
        "ended": True,
        "sampler_stack": job.stack(made),
        "loader_stack": job.stack(made),
    }
    job.on(rank).fact(Epoch(number, **known | fields), at=LOOP)


def split(rank, seed=1, parts=2):
    return (Split("DistributedSampler", parts, rank, seed),)


def causes(job):
    job.step()
    return [(finding.cause, finding.site.line) for finding in job.verdict().findings if finding.kind == "wrong-data"]


def same_batches(job, **fields):
    for rank in range(job.about.world_size):
        epoch(job, rank, range(16), **fields)
    return job


def test_the_same_batches_are_a_warning_at_the_loader():
    job = same_batches(Job(System.REPLICATED))
    job.step()
    assert job.found() == [("wrong-data", "warning", (), (0, 1), SAMPLER)]
    assert "The first samples of 1 epoch were compared across ranks." in job.verdict().watched


def test_gradients_with_no_step_train_nothing():
    assert same_batches(Job(System.REPLICATED)).found() == []


def test_an_allowed_loop_is_set_aside():
    job = same_batches(Job(System.REPLICATED), allowed=True)
    assert causes(job) == [] and [finding.kind for finding in job.verdict().ignored] == ["wrong-data"]


@pytest.mark.parametrize(("numel", "expected"), [(64, []), (1, [(FindingCause.LOADER_NOT_SPLIT, SAMPLER)])])
def test_ranks_that_pass_activations_may_share_a_batch_but_a_metric_is_no_activation(numel, expected):
    job = same_batches(Job(System.REPLICATED))
    job.collective("all_reduce", at=CALL, numel=numel, module="Net")
    assert causes(job) == expected
    assert any("may share a batch" in line for line in job.verdict().watched) == (not expected)


def test_the_report_says_when_no_inputs_were_found_to_compare():
    job = same_batches(Job(System.REPLICATED), fed=False)
    assert causes(job) == []
    assert any("whether the ranks train on the same batches" in line for line in job.verdict().unseen)


def test_different_seeds_are_found_in_a_data_set_too_large_for_any_overlap_to_show():
    job = Job(System.REPLICATED)
    for rank in range(2):
        epoch(job, rank, range(rank, 16, 2), size=10**8, splits=split(rank, seed=7 + rank), ended=False)
    assert causes(job) == [(FindingCause.SAMPLER_SEEDS_DIFFER, SAMPLER)]


@pytest.mark.parametrize(
    ("second", "size", "expected"),
    [
        ([8, 9, 10, 11, 12, 0, 1, 2], 13, []),
        ([8, 9, 10, 11, 12, 0, 1, 2], 16, [(FindingCause.PARTS_OVERLAP, SAMPLER)]),
    ],
)
def test_samples_that_come_twice_are_padding_unless_others_are_left_out(second, size, expected):
    job = Job(System.REPLICATED)
    for rank, indices in enumerate([range(8), second]):
        epoch(job, rank, indices, size=size, splits=split(rank, seed=0))
    assert causes(job) == expected


def test_a_sampler_may_deal_out_each_sample_several_times_in_a_row():
    job, repeated = Job(System.REPLICATED, ranks=4), [index for index in range(16) for _ in range(3)]
    for rank in range(4):
        epoch(job, rank, repeated[rank::4][:8], size=32, splits=split(rank, seed=0, parts=4), fed=False)
    assert causes(job) == []


@pytest.mark.parametrize(("seeds", "is_found"), [((1, 1), True), ((1, 2), False), ((1, 1, 2), False)])
def test_an_order_is_repeated_if_the_last_two_epochs_have_it(seeds, is_found):
    job = Job(System.REPLICATED)
    for number, seed in enumerate(seeds):
        for rank in range(2):
            epoch(job, rank, range(rank, 16, 2), number, splits=split(rank, seed), shuffled=True)
    assert causes(job) == [(FindingCause.EPOCH_NOT_SET, LOOP)] * is_found


def test_the_advice_names_the_sampler_that_deepspeed_made():
    job, made = Job(), (SAMPLER, library("__init__", "deepspeed/runtime/dataloader.py"))
    for number in range(2):
        for rank in range(2):
            epoch(job, rank, range(rank, 16, 2), number, made=made, splits=split(rank), shuffled=True)
    assert causes(job) == [(FindingCause.EPOCH_NOT_SET, LOOP)]
    assert "loader.data_sampler.set_epoch(epoch)" in advice(job.verdict().findings[0])


@pytest.mark.parametrize(("patterned", "expected"), [(True, [(FindingCause.BATCH_NOT_CUT, CALL)]), (False, [])])
def test_equal_inputs_with_no_loader_count_only_if_they_are_not_made_up(patterned, expected):
    job = Job(System.REPLICATED)
    for turn in range(4):
        job.fact(Inputs(turn, (turn + 1,), (2, 8), patterned=patterned), at=CALL)
    assert causes(job) == expected
