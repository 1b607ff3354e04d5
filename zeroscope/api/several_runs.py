"""The options that run a program more than once, and so without a pause."""

from __future__ import annotations

from zeroscope.api.display.screen import Screen
from zeroscope.api.trace import Trace
from zeroscope.launch.plan import Plan


def run_several(plan: Plan, screen: Screen) -> Trace:
    """For a plan whose options have `runs_several`."""
    if plan.options.rehearse:
        from zeroscope.api.rehearse import rehearse

        return rehearse(plan, screen)
    from zeroscope.api.verify import verify

    return verify(plan, screen)
