import os
from importlib.util import find_spec

import pytest

from tests.support.advice import follow_advice
from tests.support.misuses import MISUSES
from tests.support.zero_program import alarms, assert_clean, program, results

EDITED = {
    "clamp of a persistent weight", "clones kept for later", "count", "data assignment", "data on three ranks",
    "foreach", "forward called directly", "index", "initialiser", "initialiser that gives up",
    "initialiser that raises", "kept for reuse", "keyword", "len that raises later", "library code",
    "list of tensors", "load_state_dict", "method outside forward", "norm on one rank", "numpy", "only rank 0",
    "other thread", "out", "persistent", "persistent alias", "pickle of moved values", "safetensors",
    "second model", "state_dict value", "state_dict write", "update inside forward", "view of a detached cast",
}  # fmt: skip
"""The faults whose advice is an edit of the source."""


@pytest.fixture(scope="module", params=MISUSES)
def faulty(request, run_program):
    case = MISUSES[request.param]
    return case, run_program(program((3, case.wrong), zero=case.zero, extra=case.extra), ranks=case.ranks)


def test_the_misuse_is_the_first_finding(faulty):
    case, ran = faulty
    report = ran.trace.report("text") + ran.output[-1500:]
    assert len(alarms(ran)) == 1, report
    finding = alarms(ran)[0]
    assert (finding.kind, finding.severity, finding.site.line) == (case.kind, case.severity, ran.line("#!")), report
    assert any(f".{name}".endswith(f".{case.weight}") for name in finding.parameters), report
    assert ran.trace.verdict.failed == (case.severity == "error")


def test_the_advice_gives_the_numbers_of_an_unsharded_run(run_program, faulty):
    case, ran = faulty
    both = run_program(program((0, case.wrong), (3, case.right), zero=case.zero, extra=case.extra), ranks=case.ranks)
    assert_clean(both)
    unsharded, mended = results(both)
    expected = pytest.approx(unsharded, rel=2e-2 if case.extra else 1e-4)
    assert mended == expected
    if edited := follow_advice(run_program, ran, case.advice, case in map(MISUSES.get, EDITED), ranks=case.ranks):
        assert results(edited) == [expected], ran.trace.report("text")


def test_deepspeed_in_a_checkout_is_not_the_users_code(run_program, monkeypatch, tmp_path):
    (tmp_path / "deepspeed").symlink_to(os.path.dirname(find_spec("deepspeed").origin))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    ran = run_program(program((3, MISUSES["never released"].wrong)), cold=True)
    (finding,) = alarms(ran)
    assert finding.site.line == ran.line("#!"), ran.trace.report("text")
    assert finding.stack[-1].is_in("deepspeed") and "site-packages" not in finding.stack[-1].file
