"""`stale-alias`: a view or cached tensor was read after its weight changed or its memory was freed."""

import pytest

from tests.support.builder import Job, places
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Route


@pytest.mark.parametrize(
    ("system", "module", "severity", "when"),
    [
        (System.ZERO3, None, "warning", "after the weight changed"),
        (System.ZERO3, "head", "error", "after the weight changed"),
        (System.FSDP2, None, "error", "after its memory was freed"),
    ],
)
def test_a_stale_alias_is_an_error_where_it_cannot_be_meant_as_a_snapshot(system, module, severity, when):
    job = Job(system)
    job.read("head.weight", at=20, route=Route.STALE_ALIAS, origin=10, module=module)
    assert job.found() == [("stale-alias", severity, ("head.weight",), (0, 1), 20)]
    assert when in job.finding().title
    assert places(job.finding())["alias taken"] == 10


def test_reads_are_counted_by_the_line_that_took_the_alias():
    job = Job()
    for at, origin in [(20, 10), (21, 10), (22, 11)]:
        job.read("head.weight", at=at, route=Route.STALE_ALIAS, origin=origin)
    assert [(finding.site.line, finding.count) for finding in job.verdict().findings] == [(20, 4), (22, 2)]


def test_an_alias_that_shares_the_shards_memory_follows_the_weight():
    job = Job(ranks=1)
    job.read("head.weight", at=20, route=Route.STALE_ALIAS, origin=10, shared=True)
    assert job.found() == []


def test_a_write_through_a_stale_alias_is_a_lost_write():
    job = Job()
    job.write("head.weight", at=20, route=Route.STALE_ALIAS, origin=10)
    assert job.found() == [("lost-write", "error", ("head.weight",), (0, 1), 20)]
