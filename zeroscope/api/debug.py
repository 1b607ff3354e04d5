"""`zeroscope.debug`: starts a run and returns it at its first pause."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from zeroscope.api import shell
from zeroscope.api.follow import follow
from zeroscope.api.kernel.held import HELD
from zeroscope.api.live import Live
from zeroscope.api.run import Target, plan_for, screen_here
from zeroscope.launch.supervisor.supervisor import Supervisor


def debug(
    target: Target,
    ranks: int | None = None,
    breaks: str | Iterable[str] = ("finding", "exception"),
    *,
    args: Sequence[str] = (),
    quiet: bool = False,
    **options: Any,
) -> Live:
    """Start a function or a script as `run` does, and return at its first pause, or at its end if it has none."""
    HELD.release_earlier_runs()
    supervisor, screen = Supervisor(plan_for(target, ranks, args, breaks, options), attended=True), screen_here(quiet)
    follow(supervisor, screen)
    supervisor.raise_error()
    live = Live(supervisor, screen)
    if live.paused and shell.in_notebook():
        HELD.add(live)
    return live
