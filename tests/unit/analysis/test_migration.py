"""A run of format 1 gets, from its stored source, the facts that later releases record."""

from dataclasses import replace

import pytest

import zeroscope
from tests.support.builder import Job, briefs
from zeroscope.analysis.migration import migrate
from zeroscope.trace import file
from zeroscope.trace.catalog import Frame
from zeroscope.trace.document import VERSION
from zeroscope.trace.events import Kind, Reading, Route

SOURCE = """\
rows = weight.shape[0]
table = torch.zeros(rows)
print(weight.shape)
kept = weight.clone()
cast = weight.float()
total = kept.sum() + cast.sum()
"""
UNRECORDED = {"reading": Reading.UNKNOWN, "reaches": (), "copied_by": ""}


def at(number, expression):
    text = SOURCE.splitlines()[number - 1]
    start = text.index(expression)
    return Frame("train.py", number, "<module>", True, text, start, start + len(expression))


def old_job():
    job = Job()
    job.catalog.sources["train.py"] = SOURCE
    return job


def migrated_uses(job, version=1):
    run = migrate(replace(job.run(), format_version=version))
    return [event.detail for event in run.events(run.ranks[1], run.ranks[1].positions(Kind.USE))]


def test_lines_that_shared_one_detail_each_get_their_own_reading():
    job = old_job()
    job.size("head.weight", at(1, "weight.shape"), **UNRECORDED)
    job.size("head.weight", at(3, "weight.shape"), **UNRECORDED)
    used, printed = migrated_uses(job)
    assert (used.reading, used.reaches, printed.reading) == (Reading.TAKEN, (1, 2), Reading.SHOWN)


def test_a_copy_that_is_kept_is_told_from_a_cast():
    job = old_job()
    for origin in (at(4, "weight.clone()"), at(5, "weight.float()")):
        job.read("head.weight", at(6, "kept.sum()"), route=Route.EMPTY_COPY, origin=origin, **UNRECORDED)
    assert [use.copied_by for use in migrated_uses(job)] == ["clone", ""]


def test_a_later_format_is_taken_as_it_was_recorded():
    job = old_job()
    job.size("head.weight", at(3, "weight.shape"), **UNRECORDED)
    assert migrated_uses(job, version=2)[0].reading is Reading.UNKNOWN


@pytest.mark.parametrize("has_uses", [True, False])
def test_loading_migrates_and_saving_keeps_the_result(tmp_path, has_uses):
    job, path = old_job(), tmp_path / "old.zeroscope.json"
    if has_uses:
        job.size("head.weight", at(3, "weight.shape"), **UNRECORDED)
    path.write_bytes(file.encode(job.run(), job.verdict()).replace(b'"version":%d' % VERSION, b'"version":1'))
    trace = zeroscope.load(path)
    assert briefs(trace.findings) == [("placeholder-shape", "note", ("head.weight",), (0, 1), 3)] * has_uses
    assert zeroscope.load(trace.save(tmp_path / "new.zeroscope.json")).findings == trace.findings
