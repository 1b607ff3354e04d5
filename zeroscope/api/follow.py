"""Shows a run on a screen until its ranks pause or end."""

from __future__ import annotations

from collections.abc import Callable

from zeroscope.api import shell
from zeroscope.api.display.screen import Screen
from zeroscope.api.program_secrets import remember_secrets_of
from zeroscope.launch.supervisor.supervisor import Supervisor


def follow(supervisor: Supervisor, screen: Screen, on_interrupt: Callable[[], None] | None = None) -> None:
    """Show a run until its ranks pause or end. Ctrl-C ends the ranks, and keeps what they recorded."""
    remember_secrets_of(supervisor.plan.program)
    screen.watch(supervisor)
    while True:
        try:
            at_rest = supervisor.wait(0.1)
            screen.update(*supervisor.news())
            if at_rest:
                screen.rest(supervisor.output())
                return
        except KeyboardInterrupt:
            (on_interrupt or supervisor.interrupt)()
            on_interrupt = None
            shell.cancel_queued_cells()
        except BaseException:
            supervisor.interrupt()
            raise


def follow_to_end(supervisor: Supervisor, screen: Screen) -> None:
    """Follow a run to its end. After an interrupt, even one that comes as the ranks finish, raise it again."""
    interrupted = False

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        supervisor.interrupt()

    try:
        follow(supervisor, screen, interrupt)
    finally:
        supervisor.stop()
    if interrupted:
        raise KeyboardInterrupt
