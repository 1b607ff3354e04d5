"""What the IPython shell around this process knows, if there is one."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

_CELLS: dict[str, dict[str, int]] = {}


def current_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return getattr(current_shell(), "kernel", None) is not None


def _number(file: str) -> str | None:
    shell = current_shell()
    labels = shell.compile.format_code_name(file) if shell is not None else None
    found = re.search(r"\d+", labels[1]) if labels else None
    return found[0] if found else None


def _name(number: str, identity: str) -> str:
    """Cells that run outside the history share one number, and must not share their source lines."""
    known = _CELLS.setdefault(number, {})
    order = known.setdefault(identity, len(known) + 1)
    return f"<cell {number}>" if order == 1 else f"<cell {number}.{order}>"


def cell_name(file: str) -> str | None:
    """`<cell N>` for the file name that the shell compiled cell N under."""
    number = _number(file)
    return None if number is None else _name(number, file)


def running_cell(body: str) -> str:
    """The name for the body of the magic that is running."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    numbers = (_number(code.co_filename) for code in codes if code.co_name == "<module>")
    return _name(next(filter(None, numbers), "0"), body)
