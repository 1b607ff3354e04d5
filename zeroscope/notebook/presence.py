"""Keeps a panel and the browsers that show it aware of each other."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anywidget import AnyWidget

_BEAT_SECONDS = 1.5


class Presence(AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    def __init__(self, changed: Callable[[bool], None]) -> None:
        """`changed` is told when a browser starts to show the panel, and when one stops."""
        super().__init__()
        self.reveal = False
        """The next browser to show the panel scrolls to it."""
        self.silenced = threading.Event()
        self._changed = changed
        self.on_msg(self._hear)
        threading.Thread(target=self._beat, name="zeroscope presence", daemon=True).start()

    def _hear(self, _: object, content: dict[str, Any], __: object) -> None:
        if (shown := bool(content.get("shown"))) and self.reveal:
            self.reveal = False
            self.send({"reveal": True})
        self._changed(shown)

    def show_answer(self, style_class: str) -> None:
        self.send({"answer": style_class})

    def show_pins(self) -> None:
        self.send({"pinned": True})

    def _beat(self) -> None:
        while not self.silenced.wait(_BEAT_SECONDS):
            self.send({})
