"""The panel's buttons and rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets


def button(label: str, icon: str, tip: str, click: Callable[[], object]) -> Any:
    made = widgets.Button(description=label, icon=icon, tooltip=tip, layout={"width": "auto"})
    made.on_click(lambda _: click())
    return made


def styled(widget: Any, style_class: str) -> Any:
    widget.add_class(style_class)
    return widget


def on_enter(box: Any, action: Any) -> None:
    """Enter in the text box presses the button."""
    # Updates for each key are throttled, so Enter would overtake the last ones. `presence.js` sends the text first.
    box.continuous_update = False
    box.on_msg(lambda _, content, __: content.get("event") == "submit" and action.click())


def row(*children: Any) -> Any:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def close(widget: Any) -> None:
    """Closing a box leaves its children open, in the kernel and in every browser."""
    for child in getattr(widget, "children", ()):
        close(child)
    for part in (widget.layout, getattr(widget, "style", None), widget):
        if part is not None:
            part.close()
