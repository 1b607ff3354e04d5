"""A cold start and a warm one agree on the whole table of misuses."""

import pytest

from tests.support.misuses import MISUSES
from tests.support.zero_program import PRELUDE, results

# A cold start costs seconds, so all the misuses share one program. An exception ends only its own.
ONE_OF_MANY = """
begin(3, {case.zero!r}, {case.extra!r})
try:
{code}
except Exception as error:
    tell(type(error).__name__)
"""


@pytest.mark.slow
def test_both_starts_give_the_same_findings_and_numbers(run_program):
    cases = [case for case in MISUSES.values() if case.ranks == 2]
    parts = [ONE_OF_MANY.format(case=case, code=case.wrong.replace("\n", "\n    ")) for case in cases]
    warm, cold = (run_program(PRELUDE + "".join(parts), cold=cold) for cold in (False, True))

    def found(ran):
        return sorted(
            (finding.site.line, finding.kind, finding.severity, finding.parameters, finding.ranks)
            for finding in ran.trace.findings
        )

    assert found(cold) == found(warm)
    assert {case.kind for case in cases} <= {kind for _, kind, *_ in found(cold)}
    assert results(cold) == results(warm) and len(results(cold)) >= len(cases)
