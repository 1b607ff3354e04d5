"""Registers `%%zeroscope` and `%zeroscope`. What they need is imported when one of them first runs."""

from __future__ import annotations

from typing import Any

from IPython.core.magic import no_var_expand

from zeroscope.api.kernel.early_start import start_after_each_cell


def register(shell: Any) -> None:
    def cell_magic(line: str, body: str) -> None:
        """Run this cell on several ranks, and report what went wrong.

            %%zeroscope [-n N] [-o FILE] [--as NAME] [--session NAME] [--break SPEC] [more options] [-- ARGS]

        The cell sees the imports, functions, classes and values of earlier cells.
        `%zeroscope --help` lists every option.
        """
        from zeroscope.notebook.cell import run_cell

        run_cell(shell, line, body)

    @no_var_expand
    def line_magic(line: str) -> object:
        """Manage sessions and paused runs.

        %zeroscope list
        %zeroscope show NAME
        %zeroscope stop NAME
        %zeroscope pull NAME EXPRESSION
        """
        from zeroscope.notebook.cell import run_line

        return run_line(shell, line)

    shell.register_magic_function(cell_magic, "cell", "zeroscope")
    shell.register_magic_function(line_magic, "line", "zeroscope")
    start_after_each_cell(shell)
