"""`empty-save`: placeholders were saved or copied."""

import pytest

from tests.support.builder import Job, advice
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Access, Route


def test_saving_placeholders_is_an_error():
    job = Job()
    job.on(0).save("body.weight", at=40)
    job.on(0).save("head.weight", at=40)
    assert job.found() == [("empty-save", "error", ("body.weight", "head.weight"), (0,), 40)]
    assert "saved empty" in job.finding().title
    assert "save_16bit_model" in advice(job.finding())


@pytest.mark.parametrize(
    ("route", "found"),
    [(Route.ALIAS, []), (Route.EMPTY_ALIAS, [("empty-save", "error", ("head.weight",), (0,), 40)])],
)
def test_a_save_inside_a_gather_is_whole_unless_its_tensors_were_taken_before(route, found):
    job = Job()
    with job.gathered("head.weight", at=39):
        job.on(0).save("head.weight", at=40, route=route)
    assert job.found() == found


def test_a_copy_of_a_placeholder_is_told_from_a_save():
    job = Job()
    job.use(Access.COPY, "head.weight", at=40)
    finding = job.finding()
    assert (finding.kind, finding.parameters, finding.site.line) == ("empty-save", ("head.weight",), 40)
    assert "copied empty" in finding.title
    assert "save_16bit_model" not in advice(finding)


@pytest.mark.parametrize("system", [System.FSDP2, System.DTENSOR])
def test_shards_are_lost_unless_every_rank_saves_its_own(system):
    job = Job(system)
    job.on(0).save("head.weight", at=40)
    assert job.found() == [("empty-save", "error", ("head.weight",), (0,), 40)]
    assert job.finding().label == "saved shape [4, 32]; head.weight is [8, 32]"
    job.on(1).save("head.weight", at=40)
    assert job.found() == []
