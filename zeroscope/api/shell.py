"""What the IPython shell around this process knows, if there is one."""

from __future__ import annotations

import re
import sys
from typing import Any


def current_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return getattr(current_shell(), "kernel", None) is not None


def cell_name(file: str) -> str | None:
    """`<cell N>` for the file name that the shell compiled cell N under."""
    shell = current_shell()
    labels = shell.compile.format_code_name(file) if shell is not None else None
    number = re.search(r"\d+", labels[1]) if labels else None
    return f"<cell {number[0]}>" if number else None
