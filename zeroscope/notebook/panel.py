"""The panel for a paused run: buttons that move it, what the ranks hold and the viewer, and below them its output.

No callback waits for the ranks. Threads do, so the kernel stays free for other cells.
"""

from __future__ import annotations

import threading
import time
from functools import partial
from typing import Any

import ipywidgets as widgets

from zeroscope.api.display.cell_output import CellOutput
from zeroscope.api.display.cell_screen import CellScreen
from zeroscope.api.display.output_filter import OutputFilter
from zeroscope.api.display.screen import status_lines
from zeroscope.api.errors import LiveError, one_line
from zeroscope.api.kernel.held import Conclude, Held
from zeroscope.api.live import Stage
from zeroscope.api.trace import Trace, update_widget
from zeroscope.notebook import cards, controls
from zeroscope.notebook.inspector import Inspector
from zeroscope.notebook.pins import Pins
from zeroscope.notebook.presence import Presence
from zeroscope.notebook.questions import Questions

_MOVES = {
    "continue": ("Continue", "play", "Run to the next breakpoint"),
    "event": ("Next event", "step-forward", "Run to the next recorded event"),
    "module": ("Next module", "sign-in", "Run until a module's forward or backward starts"),
    "out": ("Step out", "sign-out", "Run until this module returns"),
    "step": ("Next step", "fast-forward", "Run until the next training step starts"),
    "finish": ("Finish", "flag-checkered", "Run to the end, past all breakpoints"),
}
_GROW_SECONDS = 1.0
_NOTHING = {"text/plain": ""}


class Panel:
    def __init__(self, held: Held, screen: CellScreen, conclude: Conclude) -> None:
        self._live, self._screen, self._conclude = held.live, screen, conclude
        supervisor = held.live.supervisor
        self._concluded = False
        self._enabling = threading.Lock()
        self._state: object = None
        """What the ranks were doing when the panel last showed them."""
        # Some hosts save the state of widgets, so what the panel shows unasked is filtered.
        self._filter = OutputFilter()
        self._filter.watch(supervisor)

        self._status, self._presence = controls.styled(widgets.HTML(), "zs-headline"), Presence(self._browser_changed)
        self._notice = controls.styled(widgets.HTML(), "zs-notice")
        self._viewer = controls.styled(held.live.trace.widget(), "zs-viewer")
        self._viewer.in_panel = True
        style = widgets.HTML(cards.STYLE, layout={"display": "none"})
        buttons, question = self._make_buttons(held)
        parts = [style, self._notice, buttons, question, self._presence, self._status, self._make_tabs(held)]
        self._box = controls.styled(widgets.VBox([*parts, self._viewer]), "zeroscope-panel")

        # The output grows, so it goes below the panel. The report will come below that.
        self._above, self._below = screen.make_way(), CellOutput()
        self._refresh()
        self._presence.reveal = True
        hint = f"The panel of a paused run, which needs its kernel. `%zeroscope show {held.name}` shows it again."
        self._above.draw({**self._box._repr_mimebundle_(), "text/plain": hint}, unfinished=True)
        screen.rest(supervisor.output())
        self._below.draw(_NOTHING)
        self._watcher = threading.Thread(target=self._watch, name="zeroscope panel", daemon=True)
        self._watcher.start()

    def _make_buttons(self, held: Held) -> tuple[Any, Any]:
        """Their row, and the row that asks before a session is stopped."""
        self._moves = [controls.button(*look, partial(self._move, how)) for how, look in _MOVES.items()]
        self._moves[0].button_style = "primary"
        pause = held.live.supervisor.pause
        self._pause = controls.button("Pause", "pause", "Pause every rank at its next event", pause)
        if held.session:
            stop = controls.button("Stop session", "stop", "End the session's ranks", partial(self._ask_to_stop, True))
        else:
            stop = controls.button("Stop", "stop", "End the ranks here, and report", self._stop)
        # Another button confirms, so that a double click cannot.
        confirm = controls.button("End the session", "", "", self._stop)
        confirm.button_style = "danger"
        warning = f"This ends session {held.name}, and all its variables are lost. Finish ends only this cell."
        keep = controls.button("Keep it", "", "", partial(self._ask_to_stop, False))
        question = controls.styled(controls.row(confirm, keep, widgets.HTML(cards.problem(warning))), "zs-question")
        return controls.row(*self._moves, self._pause, stop), question

    def _make_tabs(self, held: Held) -> Any:
        self._questions = Questions(held.live, self._enable)
        self._inspector = Inspector(held.live, self._filter, self._questions, self._presence.show_answer)
        owner = held.name if held.session else held.cell
        follow = partial(setattr, self._viewer, "followed")
        self._pins = Pins(owner, held.live, self._questions, follow, self._presence.show_pins)
        tabs = widgets.Tab([widgets.VBox(self._inspector.children), self._pins.box], titles=["Inspect", "Pins"])
        tabs.selected_index = 1 if self._pins else 0
        return controls.styled(tabs, "zs-tabs")

    def show(self, notice: str) -> None:
        """In the running cell too; after the end, that is the report. `notice` stands above it until then."""
        if notice:
            self._notice.value = cards.problem(notice)
        self.wait_if_ended()
        self._presence.reveal = True
        for output in (self._above, self._screen.output, self._below):
            output.send(update=False)

    def wait_if_ended(self) -> None:
        """Returns once the report of a program that has ended is out."""
        if self._live.ended:
            self._watcher.join()

    def _browser_changed(self, shown: bool) -> None:
        if shown:  # It may have been away, and have the outputs as they were when the notebook was saved.
            self._screen.output.send()
            if self._concluded:
                self._below.send()
                self._above.send()
        elif self._concluded:
            controls.close(self._box)

    def _move(self, how: str) -> None:
        if self._live.paused and not self._questions.busy:
            try:
                self._live.release(how)
            except LiveError as error:
                self._status.value = cards.problem(str(error))
            self._ask_to_stop(False)
            self._enable()

    def _ask_to_stop(self, asking: bool) -> None:
        (self._box.add_class if asking else self._box.remove_class)("zs-asking")

    def _stop(self) -> None:
        self._ask_to_stop(False)
        self._live.give_up.set()
        self._live.supervisor.interrupt()

    def _enable(self) -> None:
        with self._enabling:
            paused = self._live.paused
            for move in self._moves:
                move.disabled = self._questions.busy or not paused
            self._pause.disabled = paused
            self._inspector.enable(paused)
            self._pins.enable(paused)

    def _present_state(self) -> tuple[int, list[bool]]:
        """A rank can still come to rest after the run has been called paused."""
        supervisor = self._live.supervisor
        with supervisor.changed:
            return supervisor.changes, [rank.running and not rank.paused for rank in supervisor.workers.ranks]

    def _watch(self) -> None:
        """Follows the run however it is moved: by the buttons, or by `live.step()` in another cell."""
        supervisor, grow_at = self._live.supervisor, time.monotonic() + _GROW_SECONDS
        while not self._live.ended:
            with supervisor.changed:
                supervisor.changed.wait(0.2)
                stage, moved = supervisor.stage, self._present_state() != self._state
                self._state = self._present_state()
            lines, unfinished, status = supervisor.news()
            if stage is Stage.RUNNING:
                self._enable()
                self._screen.update(lines, unfinished, status)
                self._status.value = cards.status("Running:", self._filter.text("\n".join(status_lines(status))))
                if not moved and (began := time.monotonic()) >= grow_at:
                    update_widget(self._viewer, self._live.trace)
                    # A long run takes long to redraw, and the ranks need the cores more.
                    grow_at = time.monotonic() + max(_GROW_SECONDS, 10 * (time.monotonic() - began))
            elif stage is Stage.PAUSED and (moved or lines):
                self._screen.update(lines, unfinished, status)
                self._screen.rest(supervisor.output())
                if moved:
                    self._refresh()
                    update_widget(self._viewer, self._live.trace)
        self._end()

    def _refresh(self) -> None:
        self._state = pause, _ = self._present_state()
        try:
            positions = self._live.where()
            leader = min(positions, key=lambda position: (position.state != "paused", position.state != "running"))
            leader, _ = self._filter.paused_rank(leader, {})
            weights = self._live.weights()
            several = len({model for model, _ in weights}) > 1
            names = [f"{model}:{weight.name}" if several else weight.name for model, weight in weights]
            self._pins.show(names)
            self._inspector.show(positions, leader, pause, names)
            self._status.value = cards.headline(leader, positions)
        except LiveError as error:
            self._status.value = cards.problem(str(error)) if self._live.paused else ""
        self._enable()

    def _end(self) -> None:
        """The report takes the panel's place, as a saved notebook keeps no widget."""
        self._questions.close()
        self._screen.rest(self._live.supervisor.output())
        try:
            self._conclude(self._show_report)
        except Exception as error:  # No cell is running that it could fail.
            self._screen.note(one_line(error) or f"{type(error).__name__}: {error}")
        # A browser that has lost track of the outputs still has the widgets, so they tell the same.
        self._status.value = cards.status("The run has ended.", "") + self._screen.saved_html
        self._box.add_class("zs-ended")
        self._presence.silenced.set()
        self._concluded = True
        self._above.draw(_NOTHING)

    def _show_report(self, trace: Trace) -> None:
        self._below.draw(trace)
        update_widget(self._viewer, trace)
