"""Showing the repeats of a long run as one event gives the verdict that showing each would."""

from tests.support.builder import Job
from zeroscope.analysis import rule_set
from zeroscope.analysis.analyze import analyze


def test_repeats_are_counted_without_being_shown(monkeypatch):
    job = Job()
    for step in range(60):
        job.read("head.weight", at=12)
        job.on(step % 2).read("body.weight", at=13)
        job.save("head.weight", at=14)
        with job.gathered("head.weight", at=15):
            job.write("head.weight", at=16)
        job.step()
    run, shown, see = job.run(), [], rule_set.RuleSet.see
    one_by_one = analyze(run)
    monkeypatch.setattr(rule_set, "_BATCH", 16)
    monkeypatch.setattr(rule_set.RuleSet, "see", lambda rules, event: shown.append(event) or see(rules, event))
    assert analyze(run) == one_by_one
    assert {finding.site.line: finding.count for finding in one_by_one.findings} == {12: 120, 13: 60, 14: 120, 16: 120}
    reads = [event for event in shown if event.stack == job.stack(12)]
    assert len(reads) < 12 and reads[-1].step == 59
