"""From the rules' drafts to a verdict: folding, order, `--strict` and `--ignore`."""

import pytest

from tests.support.builder import Job, briefs, line
from zeroscope.trace.catalog import System
from zeroscope.trace.run import Ending


def test_faults_of_one_line_fold_into_the_gravest_and_earliest():
    job = Job()
    job.size("body.weight", at=12)
    job.write("head.weight", at=12)
    job.read("head.weight", at=12)
    assert job.found() == [("lost-write", "error", ("head.weight", "body.weight"), (0, 1), 12)]
    assert job.finding().count == 6


def test_another_model_or_another_file_is_not_folded_in():
    job = Job()
    job.weight("encoder.weight", (8, 8), model="Teacher")
    job.read("head.weight", at=12)
    job.write("encoder.weight", at=12)
    job.write("head.weight", at=line(12, file="model.py"))
    found = [(finding.model, finding.site.file) for finding in job.verdict().findings]
    assert found == [("Net", "train.py"), ("Teacher", "train.py"), ("Net", "model.py")]


def test_findings_are_in_order_of_severity_then_time_with_a_crash_after_the_other_errors():
    job = Job()
    job.weight("table.weight", (100, 100), persistent=True)
    job.size("head.weight", at=10)
    job.on(1).raises("KeyError", at=11)
    job.on(0).write("head.weight", at=13)
    job.on(0).read("head.weight", at=12)
    assert [(finding.kind, finding.severity) for finding in job.verdict().findings] == [
        ("lost-write", "error"),
        ("unguarded-read", "error"),
        ("crash", "error"),
        ("placeholder-shape", "warning"),
        ("not-sharded", "note"),
    ]


@pytest.mark.parametrize(("strict", "expected"), [(False, [False, False, True]), (True, [False, True, True])])
def test_an_error_fails_the_run_a_warning_only_if_strict_and_a_note_never(strict, expected):
    job = Job(strict=strict)
    job.weight("table.weight", (100, 100), persistent=True)
    with_note = job.verdict()
    job.size("head.weight", at=10)
    with_warning = job.verdict()
    job.read("head.weight", at=11)
    verdicts = [with_note, with_warning, job.verdict()]
    assert [verdict.findings[0].severity for verdict in verdicts] == ["note", "warning", "error"]
    assert [verdict.failed for verdict in verdicts] == expected


def test_a_strict_run_fails_if_it_finishes_with_nothing_to_check():
    strict, lenient = Job(System.PLAIN, strict=True), Job(System.PLAIN)
    verdicts = [strict.verdict(), strict.verdict(Ending.PAUSED), lenient.verdict()]
    assert [verdict.failed for verdict in verdicts] == [True, False, False]


def test_only_a_finished_or_paused_run_can_pass():
    assert [ending for ending in Ending if not Job().verdict(ending).failed] == ["finished", "paused"]


def test_an_ignored_finding_is_kept_apart_and_fails_nothing():
    job = Job(ignore=("unguarded-read:head.weight",))
    job.read("head.weight", at=12)
    verdict = job.verdict()
    assert (verdict.findings, verdict.failed) == ((), False)
    assert briefs(verdict.ignored) == [("unguarded-read", "error", ("head.weight",), (0, 1), 12)]


def test_an_ignored_finding_hides_neither_another_kind_at_its_line_nor_its_exception():
    job = Job(ignore=("unguarded-read",))
    job.write("body.weight", at=12)
    job.read("head.weight", at=12)
    job.read("head.weight", at=13)
    job.raises("TypeError", at=13)
    assert job.found() == [("lost-write", "error", ("body.weight",), (0, 1), 12), ("crash", "error", (), (0, 1), 13)]


def test_an_allowed_use_does_not_cover_one_at_the_same_line_that_is_not():
    job = Job()
    job.read("body.weight", at=12, allowed=True)
    job.read("head.weight", at=12)
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 12)]
    assert briefs(job.verdict().ignored) == [("unguarded-read", "error", ("body.weight",), (0, 1), 12)]


def test_a_folded_finding_has_the_ranks_of_all_its_parts():
    job = Job(ranks=3)
    job.on(2).write("head.weight", at=12)
    job.on(0).read("head.weight", at=12)
    assert job.found() == [("lost-write", "error", ("head.weight",), (0, 2), 12)]
    assert [moment.rank for moment in job.finding().moments] == [2, 0]
