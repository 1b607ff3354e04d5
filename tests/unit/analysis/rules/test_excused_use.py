"""A use of a shard whose result the program treated as a shard's is recorded, and is no finding."""

import pytest

from tests.support.builder import Job
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Excuse


@pytest.mark.parametrize("excuse", [*Excuse, Excuse("from a later release")])
def test_only_a_known_excuse_keeps_a_use_from_being_a_finding(excuse):
    job = Job(System.FSDP1)
    job.read("head.weight", at=12, operator="norm", excuse=excuse)
    is_excused = excuse in ("combined", "fitted", "compared", "asserted")
    assert [found[0] for found in job.found()] == ([] if is_excused else ["unguarded-read"])
