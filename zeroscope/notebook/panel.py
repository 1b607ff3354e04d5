"""The panel for a paused run: buttons that move it, each rank's stack and locals, eval and peek, and the viewer.

No callback waits for the ranks. Threads do, so the kernel stays free for other cells.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from zeroscope.api.display.output_filter import OutputFilter
from zeroscope.api.display.screen import Screen, status_lines
from zeroscope.api.errors import LiveError
from zeroscope.api.live import Live, Position, Stage
from zeroscope.api.peek import parse_index
from zeroscope.api.trace import update_widget
from zeroscope.notebook import cards

_MOVES = {
    "continue": ("Continue", "play", "Run to the next breakpoint"),
    "event": ("Next event", "step-forward", "Run to the next recorded event"),
    "module": ("Next module", "sign-in", "Run until a module's forward or backward starts"),
    "out": ("Step out", "sign-out", "Run until this module returns"),
    "step": ("Next step", "fast-forward", "Run until the next training step starts"),
    "finish": ("Finish", "flag-checkered", "Run to the end, past all breakpoints"),
}
_PARTS = ("weight", "grad", "master", "exp_avg", "exp_avg_sq", "momentum_buffer")
_GROW_SECONDS = 1.0
Show = Callable[[object], object]


def _button(label: str, icon: str, tip: str, click: Callable[[], object], style: str = "") -> Any:
    button = widgets.Button(description=label, icon=icon, tooltip=tip, button_style=style, layout={"width": "auto"})
    button.on_click(lambda _: click())
    return button


def _row(*children: Any) -> Any:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


class Panel:
    def __init__(self, live: Live, screen: Screen, conclude: Callable[[Show], None]) -> None:
        """`conclude` is called when the program has ended, with a function that shows its report in the cell."""
        self._live, self._screen, self._conclude = live, screen, conclude
        self._worker = ThreadPoolExecutor(1, "zeroscope panel")
        self._positions: list[Position] = []
        self._filling = False
        supervisor, ranks = live.supervisor, range(live.supervisor.about.world_size)
        # Some hosts save the state of widgets, so what the panel shows unasked is filtered.
        self._filter = OutputFilter()
        self._filter.watch(supervisor)

        self._moves = [_button(*look, partial(self._move, how)) for how, look in _MOVES.items()]
        self._moves[0].button_style = "primary"
        self._pause = _button("Pause", "pause", "Pause every rank at its next event", supervisor.pause)
        stop = _button("Stop", "stop", "End the ranks here, and report", self._stop)
        self._status, self._ranks = widgets.HTML(), widgets.HTML()

        self._frame = widgets.Dropdown(description="Frame", layout={"width": "auto", "max_width": "100%"})
        self._frame.observe(self._frame_chosen, "value")

        self._expression = widgets.Text(placeholder="An expression, such as x.shape", layout={"flex": "1 1 260px"})
        self._chosen = widgets.TagsInput(value=list(map(str, ranks)), allowed_tags=list(map(str, ranks)))
        self._chosen.allow_duplicates = False
        self._answers = widgets.HTML()
        evaluate = _button("Evaluate", "", "", lambda: self._submit(self._answers, self._evaluate))
        self._interrupt = _button("Interrupt", "", "Give up on this expression", live.give_up.set, "warning")
        self._interrupt.layout.display = "none"

        self._name = widgets.Combobox(placeholder="A weight's name", layout={"flex": "1 1 260px"})
        self._part = widgets.Dropdown(options=_PARTS, layout={"width": "140px"})
        self._index = widgets.Text(placeholder="Slice, such as :8, 16:32", layout={"width": "170px"})
        self._peeked = widgets.HTML()
        peek = _button("Peek", "", "", lambda: self._submit(self._peeked, self._peek))
        for box, button in ((self._expression, evaluate), (self._name, peek), (self._index, peek)):
            box.on_msg(lambda _, content, __, button=button: content.get("event") == "submit" and button.click())

        self._looks = [evaluate, peek, self._frame]
        self._viewer = live.trace.widget()
        self.widget = widgets.VBox(
            [
                widgets.HTML(cards.STYLE, layout={"display": "none"}),
                _row(*self._moves, self._pause, stop),
                self._status,
                self._ranks,
                self._frame,
                _row(self._expression, widgets.Label("on ranks"), self._chosen, evaluate, self._interrupt),
                self._answers,
                _row(self._name, self._part, self._index, peek),
                self._peeked,
                self._viewer,
            ]
        )
        self.widget.add_class("zeroscope-panel")

    def open(self) -> None:
        seen = self._live.supervisor.changes
        self._refresh()
        self._handle = display(self.widget, display_id=True)
        threading.Thread(target=self._watch, args=(seen,), name="zeroscope panel", daemon=True).start()

    def _move(self, how: str) -> None:
        try:
            self._live.release(how)
            self._enable(False)
        except LiveError as error:
            self._status.value = cards.problem(str(error))

    def _frame_chosen(self, _: object) -> None:
        if not self._filling:
            self._submit(self._ranks, self._rank_cards)

    def _stop(self) -> None:
        self._live.give_up.set()
        self._live.supervisor.interrupt()

    def _enable(self, paused: bool) -> None:
        for control in (*self._moves, *self._looks):
            control.disabled = not paused
        self._pause.disabled = paused

    def _submit(self, target: Any, make: Callable[[], str]) -> None:
        def fill() -> None:
            try:
                target.value = make()
            except LiveError as error:
                target.value = cards.problem(str(error))

        self._worker.submit(fill)

    def _watch(self, seen: int) -> None:
        """Follows the run however it is moved: by the buttons, or by `live.step()` in another cell."""
        supervisor, grow_at = self._live.supervisor, 0.0
        while supervisor.stage not in (Stage.OVER, Stage.IDLE):
            with supervisor.changed:
                supervisor.changed.wait(0.2)
                stage, changes = supervisor.stage, supervisor.changes
            lines, unfinished, status = supervisor.news()
            if stage is Stage.RUNNING:
                self._enable(False)
                self._screen.update(lines, unfinished, status)
                self._status.value = cards.status("Running:", self._filter.text("\n".join(status_lines(status))))
                if changes == seen and (began := time.monotonic()) >= grow_at:
                    self._grow()
                    # A long run takes long to redraw, and the ranks need the cores more.
                    grow_at = time.monotonic() + max(_GROW_SECONDS, 10 * (time.monotonic() - began))
            elif stage is Stage.PAUSED and (changes != seen or lines):
                self._screen.update(lines, unfinished, status)
                self._screen.rest(supervisor.output())
                if changes != seen:
                    self._refresh()
            seen = changes
        self._screen.rest(supervisor.output())
        self._worker.shutdown(wait=False, cancel_futures=True)
        # The report takes the panel's place, as a saved notebook keeps no widget.
        self._conclude(self._handle.update)
        self._viewer.close()
        self.widget.close()

    def _grow(self) -> None:
        update_widget(self._viewer, self._live.trace)

    def _refresh(self) -> None:
        try:
            self._positions = self._live.where()
            weights = self._live.weights()
        except LiveError as error:
            self._status.value = cards.problem(str(error)) if self._live.paused else ""
            self._enable(self._live.paused)
            return
        first = next((one for one in self._positions if one.state == "paused"), self._positions[0])
        first, _ = self._filter.paused_rank(first, {})
        several = len({model for model, _ in weights}) > 1
        self._name.options = [f"{model}:{one.name}" if several else one.name for model, one in weights]
        self._filling = True
        frames = [(f"{one.function}: {one.place}", at) for at, one in enumerate(first.stack)]
        self._frame.options = [("the innermost in your code", None), *reversed(frames)]
        self._frame.index = 0
        self._filling = False
        self._ranks.value = self._rank_cards()
        self._status.value = cards.status(f"Paused in step {first.step}:", first.reason)
        self._answers.value = self._peeked.value = ""
        self._enable(True)
        self._grow()

    def _rank_cards(self) -> str:
        made = []
        for position in self._positions[: cards.MOST]:
            frame = self._frame.value if (self._frame.value or 0) < len(position.stack) else None
            try:
                variables = self._live.locals(position.rank, frame) if position.stack else {}
            except LiveError:
                variables = {}
            made.append(cards.rank(*self._filter.paused_rank(position, variables), frame))
        return cards.side_by_side(made)

    def _evaluate(self) -> str:
        self._answers.value, self._interrupt.layout.display = cards.status("", "Evaluating..."), None
        try:
            ranks = sorted(map(int, self._chosen.value)) or None
            answers = self._live.show(self._expression.value, ranks, frame=self._frame.value)
        finally:
            self._interrupt.layout.display = "none"
        return cards.side_by_side(
            [cards.card(f"rank {n}", f"<pre>{escape(text)}</pre>") for n, text in answers.items()]
        )

    def _peek(self) -> str:
        index = parse_index(self._index.value) if self._index.value.strip() else None
        return self._live.summary(self._name.value.strip(), self._part.value, index).html()
