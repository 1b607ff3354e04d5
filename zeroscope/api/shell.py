"""What the IPython shell around this process knows, if there is one."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

_CELLS: dict[str, dict[str, int]] = {}


def current_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return getattr(current_shell(), "kernel", None) is not None


def editor_cell() -> tuple[str, str]:
    """The running cell's id, which stays the same when it is run again, and the id of this execution request."""
    request = current_shell().get_parent() if in_notebook() else {}
    identity = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code", "")
    return str(identity), str(request.get("header", {}).get("msg_id", ""))


def cells_have_ids() -> bool:
    return in_notebook() and "cellId" in current_shell().get_parent().get("metadata", {})


def on_each(event: str, callback: Callable[[Any], None]) -> None:
    """Have the shell call back at each such event. Asking again changes nothing."""
    if callback not in (events := current_shell().events).callbacks[event]:
        events.register(event, callback)


def cancel_queued_cells() -> None:
    """Have the running cell count as interrupted when it ends, though the interrupt was handled."""
    shell, interrupted = current_shell(), editor_cell()

    def fail(result: Any) -> None:
        shell.events.unregister("post_run_cell", fail)
        if editor_cell() == interrupted:  # A report's button asks outside any cell.
            result.error_in_exec = result.error_in_exec or KeyboardInterrupt()

    if in_notebook():
        shell.events.register("post_run_cell", fail)


def when_interrupted_idle(callback: Callable[[], None]) -> None:
    """Handle interrupts between cells, which a kernel ignores, by replacing the handler that it restores."""
    current_shell().kernel.saved_sigint_handler = lambda *_: callback()


def _number(file: str) -> str | None:
    shell = current_shell()
    labels = shell.compile.format_code_name(file) if shell is not None else None
    found = re.search(r"\d+", labels[1]) if labels else None
    return found[0] if found else None


def _name(number: str, identity: str) -> str:
    """Cells that run outside the history share one number, but each needs its own name for its source lines."""
    known = _CELLS.setdefault(number, {})
    order = known.setdefault(identity, len(known) + 1)
    return f"<cell {number}>" if order == 1 else f"<cell {number}.{order}>"


def cell_name(file: str) -> str | None:
    """`<cell N>` for the file name that the shell compiled cell N under."""
    number = _number(file)
    return None if number is None else _name(number, file)


def running_number() -> str:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    numbers = (_number(code.co_filename) for code in codes if code.co_name == "<module>")
    return next(filter(None, numbers), "0")


def running_cell(body: str) -> str:
    """The name for the body of the magic that is running."""
    return _name(running_number(), body)
