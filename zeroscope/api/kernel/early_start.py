"""Starts the fork server early, so that the first run in a notebook need not wait for imports."""

from __future__ import annotations

from typing import Any


def start_after_each_cell(shell: Any) -> None:
    """Check again after each cell until the first run: a cell may change the environment that the ranks inherit."""

    def start(_: object) -> None:
        from zeroscope.launch.forkserver.early import start_early

        if not start_early():
            shell.events.unregister("post_run_cell", start)

    shell.events.register("post_run_cell", start)
