"""Has a shell's first run find its imports made."""

from __future__ import annotations

from typing import Any


def start_after_each_cell(shell: Any) -> None:
    """Until the first run, as a cell may change the environment that the ranks will inherit."""

    def start(_: object) -> None:
        from zeroscope.launch.forkserver.early import start_early

        if not start_early():
            shell.events.unregister("post_run_cell", start)

    shell.events.register("post_run_cell", start)
