"""Checks a finding's advice as its reader would use it."""

from tests.support.fixable import apply_printed
from tests.support.zero_program import alarms, assert_clean


def follow_advice(run_program, ran, words, has_edit, **options):
    """An edit is applied as it is printed, and the clean run is returned. Advice with no edit must hold `words`."""
    advice, report = alarms(ran)[0].advice, ran.trace.report("text")
    assert any(one.hunks for one in advice) == has_edit, report
    if not has_edit:
        assert advice, report
        assert words in " ".join(f"{one.text} {one.code}" for one in advice), report
        return None
    mended = run_program(apply_printed(report, ran.source), **options)
    assert not alarms(mended), f"{report}\n{mended.trace}"
    assert_clean(mended)
    return mended
