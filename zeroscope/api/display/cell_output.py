"""One output of a notebook's cell, which can be redrawn later, from any thread and after the page was reloaded."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from typing import Any

from zeroscope.api import shell


class CellOutput:
    def __init__(self) -> None:
        self.key, self.version = uuid.uuid4().hex, ""
        self.unfinished = False
        """It shows a run that is under way."""
        self._content: tuple[dict[str, Any], dict[str, Any], dict[str, Any]] | None = None

    def draw(self, value: object, transient: dict[str, Any] | None = None, unfinished: bool = False) -> None:
        """`value` is a MIME bundle or anything that displays itself. `transient` data is never saved."""
        from IPython.core.formatters import format_display_data

        data, metadata = (value, {}) if isinstance(value, dict) else format_display_data(value)
        shown, self.version, self.unfinished = bool(self.version), uuid.uuid4().hex, unfinished
        # A front end forgets display ids with its page. The extension finds the output by this, which is saved.
        mark = {"key": self.key, "version": self.version} | ({"unfinished": True} if unfinished else {})
        self._content = data, metadata | {"zeroscope-output": mark}, transient or {}
        self.send(update=shown)

    def send(self, update: bool = True) -> None:
        """Update the output where it is already shown. Without `update`, show it in the running cell too."""
        from IPython.display import display

        if self._content is None:
            return
        if not update and (running := _running_execution()) is not None:
            running.outputs.append(self)
        data, metadata, transient = self._content
        places = [execution.place() for execution in list(_latest.values()) if self in execution.outputs]
        transient = transient | {"zeroscope-places": places}
        display(data, raw=True, metadata=metadata, transient=transient, display_id=self.key, update=update)


@dataclass
class _Execution:
    cell: str
    request: str
    count: int
    outputs: list[CellOutput] = field(default_factory=list)

    def place(self) -> dict[str, object]:
        return {"cell": self.cell, "count": self.count, "keys": [output.key for output in self.outputs]}


_latest: dict[str, _Execution] = {}
"""By cell, where its latest execution has such outputs."""


def _forget_earlier(_: object) -> None:
    cell, request = shell.editor_cell()
    if cell in _latest and _latest[cell].request != request:
        del _latest[cell]


def _running_execution() -> _Execution | None:
    if not shell.cells_have_ids():
        return None
    shell.on_each("pre_run_cell", _forget_earlier)
    cell, request = shell.editor_cell()
    return _latest.setdefault(cell, _Execution(cell, request, int(shell.running_number())))


def restore(marks: str) -> str:
    """For `labextension/src/lab/lostOutputs.ts`: send again what a page that was just opened may have missed.

    `marks` are those of its outputs, as `KEY=VERSION.KEY=VERSION`. Returns the keys among them that are not known here.
    """
    shown = dict(mark.partition("=")[::2] for mark in marks.split(".") if mark)
    for execution in list(_latest.values()):
        versions = [shown.get(output.key) for output in execution.outputs]
        # Outputs that are finished and all gone were cleared on purpose.
        is_behind = any(versions) and versions != [output.version for output in execution.outputs]
        if is_behind or any(output.unfinished for output in execution.outputs):
            for output in execution.outputs:
                output.send()
    return ".".join(shown.keys() - {output.key for execution in _latest.values() for output in execution.outputs})
