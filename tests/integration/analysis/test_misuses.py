import pytest

from tests.support.misuses import MISUSES
from tests.support.zero_program import alarms, assert_clean, program, results


@pytest.mark.parametrize("name", MISUSES)
def test_the_misuse_is_the_first_finding(run_program, name):
    case = MISUSES[name]
    ran = run_program(program((3, case.wrong), zero=case.zero, extra=case.extra), ranks=case.ranks)
    report = ran.trace.report("text") + ran.output[-1500:]
    assert len(alarms(ran)) == 1, report
    finding = alarms(ran)[0]
    assert (finding.kind, finding.severity, finding.site.line) == (case.kind, case.severity, ran.line("#!")), report
    assert any(f".{name}".endswith(f".{case.weight}") for name in finding.parameters), report
    assert any(case.advice in advice.text + advice.code for advice in finding.advice), report
    assert ran.trace.verdict.failed == (case.severity == "error")


@pytest.mark.parametrize("name", MISUSES)
def test_the_advice_gives_the_numbers_of_an_unsharded_run(run_program, name):
    case = MISUSES[name]
    ran = run_program(program((0, case.wrong), (3, case.right), zero=case.zero, extra=case.extra), ranks=case.ranks)
    assert_clean(ran)
    unsharded, mended = results(ran)
    assert mended == pytest.approx(unsharded, rel=2e-2 if case.extra else 1e-4)
