"""One output of a notebook's cell, which can be redrawn later, from any thread and after the page was reloaded."""

from __future__ import annotations

import uuid
from typing import Any


class CellOutput:
    def __init__(self) -> None:
        self.key = uuid.uuid4().hex
        self._shown = False
        self._content: tuple[dict[str, Any], dict[str, Any], dict[str, Any]] | None = None

    def draw(self, value: object, transient: dict[str, Any] | None = None) -> None:
        """`value` is a MIME bundle or anything that displays itself. `transient` data is never saved."""
        from IPython.core.formatters import format_display_data

        data, metadata = (value, {}) if isinstance(value, dict) else format_display_data(value)
        # A front end forgets display ids with its page. The extension finds the output by this, which is saved.
        mark = {"zeroscope-output": {"key": self.key, "version": uuid.uuid4().hex}}
        self._content = data, metadata | mark, transient or {}
        self.send(update=self._shown)
        self._shown = True

    def send(self, update: bool = True) -> None:
        """Update the output where it is already shown. Without `update`, show it in the running cell too."""
        from IPython.display import display

        if self._content is not None:
            data, metadata, transient = self._content
            display(data, raw=True, metadata=metadata, transient=dict(transient), display_id=self.key, update=update)
