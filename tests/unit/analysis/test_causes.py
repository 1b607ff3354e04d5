"""A finding's cause is a value, from which its sentence is made."""

import json

import pytest

from tests.support.builder import Job
from zeroscope.analysis.explain.causes import SENTENCES
from zeroscope.report import json as json_report
from zeroscope.trace import file
from zeroscope.trace.causes import FindingCause


def test_every_cause_has_a_sentence():
    assert set(SENTENCES) == set(FindingCause)


def test_one_kind_tells_its_causes_apart():
    job = Job()
    job.read("body.weight", at=10)
    with job.gathered("head.weight", at=11):
        pass
    job.read("head.weight", at=12)
    assert [(finding.kind, finding.cause) for finding in job.verdict().findings] == [
        ("unguarded-read", FindingCause.OUTSIDE_ENGINE_FORWARD),
        ("unguarded-read", FindingCause.BLOCK_ENDED),
    ]


@pytest.mark.parametrize(("modifier_rank", "cause"), [(None, "no_modifier_rank"), (0, "writer_is_not_modifier_rank")])
def test_scripts_get_the_cause_by_name(modifier_rank, cause):
    job = Job()
    with job.gathered("head.weight", at=10, modifier_rank=modifier_rank):
        job.on(1).write("head.weight", at=11)
    assert json.loads(json_report.render(job.run(), job.verdict()))["findings"][0]["cause"] == cause


def test_a_cause_that_this_release_does_not_know_is_kept():
    job = Job()
    job.read("head.weight", at=10)
    text = file.encode(job.run(), job.verdict()).replace(b"outside_engine_forward", b"of_a_later_release")
    assert file.decode(text)[1].findings[0].cause == "of_a_later_release"
