"""The panel's pins: weights and expressions that are read again at every pause."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ipywidgets as widgets

from zeroscope.api.live import Live
from zeroscope.notebook import controls
from zeroscope.notebook.questions import Questions
from zeroscope.notebook.readings import Pin

_KEPT: dict[str, list[Pin]] = {}
"""The pins of each cell or session, for its next run."""


class Pins:
    def __init__(
        self, owner: str, live: Live, questions: Questions, follow: Callable[[str], None], pinned: Callable[[], None]
    ) -> None:
        """`follow` is given the weight that the timeline is to keep in view. `pinned` is told of each new pin."""
        self._pinned = pinned
        self._owner, self._live, self._questions, self._follow = owner, live, questions, follow
        self._rows: dict[Pin, Any] = {}
        self._followed: Pin | None = None
        self._list = widgets.VBox()
        self._list.add_class("zs-pins")
        self._entry = widgets.Combobox(
            placeholder="Pin a weight or expression, to see it at every pause", layout={"flex": "1 1 260px"}
        )
        pin = controls.button("Pin", "thumb-tack", "Show it at every pause", self._entered)
        controls.on_enter(self._entry, pin)
        self._interrupt = controls.button("Interrupt", "", "Give up on the pin that is being read", live.give_up.set)
        self.box = widgets.VBox([controls.row(self._entry, pin, self._interrupt), self._list])
        for earlier in _KEPT.get(owner, ()):
            if not earlier.halted:
                self._add(earlier.text)

    def __len__(self) -> int:
        return len(self._rows)

    def enable(self, paused: bool) -> None:
        self._interrupt.disabled = not self._questions.busy
        (self._list.remove_class if paused else self._list.add_class)("zs-stale")

    def show(self, weight_names: Sequence[str]) -> None:
        self._entry.options = weight_names
        for pin in list(self._rows):
            self._read(pin)

    def _entered(self) -> None:
        text, self._entry.value = self._entry.value.strip(), ""
        if text:
            for same in [pin for pin in self._rows if pin.text == text]:
                self._remove(same)
            self._followed = pin = self._add(text)
            self._pinned()
            if self._live.paused:
                self._read(pin)

    def _add(self, text: str) -> Pin:
        pin = Pin(text)
        name = controls.button(text, "", text, partial(self._choose, pin))
        remove = controls.button("", "times", f"Unpin {text}", partial(self._remove, pin))
        row = widgets.HBox([remove, name, widgets.HTML()])
        for widget, style_class in ((remove, "zs-unpin"), (name, "zs-pin-name"), (row, "zs-pin")):
            widget.add_class(style_class)
        self._set_rows(self._rows | {pin: row})
        return pin

    def _remove(self, pin: Pin) -> None:
        if (row := self._rows.get(pin)) is not None:
            self._set_rows({other: kept for other, kept in self._rows.items() if other is not pin})
            controls.close(row)
            self._choose(None if pin is self._followed else self._followed)

    def _set_rows(self, rows: dict[Pin, Any]) -> None:
        self._rows, self._list.children = rows, list(rows.values())
        _KEPT[self._owner] = list(rows)

    def _choose(self, wanted: Pin | None) -> None:
        """If `wanted` is no weight, the first pin that is one."""
        self._followed = wanted
        chosen = next((pin for pin in (wanted, *self._rows) if pin is not None and pin.weight), None)
        for pin, row in self._rows.items():
            (row.add_class if pin is chosen else row.remove_class)("zs-followed")
        self._follow(chosen.weight if chosen else "")

    def _read(self, pin: Pin) -> None:
        def show(text: str) -> None:
            if (row := self._rows.get(pin)) is not None:
                row.children[-1].value = text
                self._choose(self._followed)

        self._questions.ask(partial(pin.read, self._live), show, hold=True)
