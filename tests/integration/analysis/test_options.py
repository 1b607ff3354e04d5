"""`allow`, `--ignore`, `--strict` and `--keep-going`."""

import pytest

from tests.support.misuses import DEFAULTS, MISUSES
from tests.support.zero_program import alarms, assert_clean, program, results
from zeroscope.analysis import ignore

TWO_READS = """
    initialize(Net())
    with zeroscope.allow():
        model.body.weight.sum()
    model.head.weight.sum()  # the second
"""


def test_allowed_uses_are_counted_and_do_not_fail(run_program):
    ran = run_program(program((3, TWO_READS)))
    assert [finding.parameters for finding in ran.trace.findings] == [("head.weight",)]
    assert [(finding.parameters, finding.count) for finding in ran.trace.verdict.ignored] == [(("body.weight",), 2)]


@pytest.mark.parametrize(
    ("spec", "hidden"),
    [("unguarded-read", True), ("unguarded-read:head.*", True), ("unguarded-read:train.py", True),
     ("unguarded-read:body.*", False), ("lost-write", False)],
)  # fmt: skip
def test_ignore_by_kind_and_pattern(run_program, spec, hidden):
    verdict = run_program(program((3, TWO_READS)), ranks=1, ignore=[spec]).trace.verdict
    assert (len(verdict.ignored), verdict.failed) == (1 + hidden, not hidden)


@pytest.mark.parametrize(("spec", "message"), [("lost-writ", "did you mean lost-write"), ("crash:", "no pattern")])
def test_a_bad_ignore_is_named(spec, message):
    with pytest.raises(ValueError, match=message):
        ignore.check(spec)


def test_strict_fails_on_luck_and_says_what_kept_the_weight(run_program):
    verdict = run_program(program((3, MISUSES["persistent"].wrong), zero=DEFAULTS), strict=True).trace.verdict
    assert verdict.failed and "stage3_param_persistence_threshold` (100,000)" in verdict.findings[0].why
    assert any(place.label == "will fail" and "160" in place.text for place in verdict.findings[0].places)


THREE_FAULTS = """
    with partitioning():
        model = Net()
    classes = model.head.weight.shape[0]
    with torch.no_grad():
        model.body.weight.data.mul_(2)
    initialize(model)
    train(2)
    with torch.no_grad():
        scores = torch.ones(classes) @ model.head.weight.detach()
    tell(train() + scores.sum().item())
"""


def test_keep_going_shows_three_faults_and_gets_the_right_numbers(run_program):
    ran = run_program(program((0, THREE_FAULTS), (3, THREE_FAULTS)), keep_going=True)
    assert sorted(finding.kind for finding in alarms(ran)) == ["lost-write", "placeholder-shape", "unguarded-read"]
    assert all(finding.repaired for finding in alarms(ran))
    assert any("repaired" in sentence for sentence in ran.trace.verdict.unseen)
    unsharded, repaired = results(ran)
    assert repaired == pytest.approx(unsharded, rel=1e-4)


@pytest.mark.parametrize(
    "name",
    ["index", "library code", "second model", "penalty outside forward", "side loss stored on a module",
     "clones kept for later", "pickle of moved values", "initialiser", "method outside forward"],
)  # fmt: skip
def test_keep_going_is_sound_or_stops(run_program, name):
    case = MISUSES[name]
    ran = run_program(program((0, case.wrong), (3, case.wrong)), keep_going=True)
    assert alarms(ran)[0].kind == case.kind
    if len(results(ran)) == 2:
        assert results(ran)[1] == pytest.approx(results(ran)[0], rel=1e-4)
    else:
        assert "could not repair" in alarms(ran)[-1].title, ran.trace.report("text") + ran.output[-1500:]
        assert name == "clones kept for later"


def test_keep_going_stops_when_ranks_disagree(run_program):
    ran = run_program(program((3, MISUSES["only rank 0"].wrong)), keep_going=True)
    assert [finding.kind for finding in alarms(ran)] == ["unguarded-read", "rank-divergence"]
    assert "only rank 0" in alarms(ran)[1].title
    assert not alarms(ran)[0].repaired and not ran.trace.verdict.unseen


def test_keep_going_leaves_correct_code_alone(run_program):
    ran = run_program(program((3, MISUSES["count"].right)), keep_going=True)
    assert_clean(ran)
    assert not ran.trace.verdict.unseen
