"""The panel's first tab: each rank's stack and locals, and the rows that evaluate and peek."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets

from zeroscope.api.display.output_filter import OutputFilter
from zeroscope.api.errors import LiveError
from zeroscope.api.live import Live
from zeroscope.api.peek import parse_index
from zeroscope.api.position import Position
from zeroscope.notebook import cards
from zeroscope.notebook.controls import button, on_enter, row
from zeroscope.notebook.questions import Questions

_PARTS = ("weight", "grad", "master", "exp_avg", "exp_avg_sq", "momentum_buffer")


class Inspector:
    def __init__(
        self, live: Live, output_filter: OutputFilter, questions: Questions, answered: Callable[[str], None]
    ) -> None:
        """`answered` is given the CSS class of an answer that has come."""
        self._live, self._filter, self._questions, self._answered = live, output_filter, questions, answered
        self._positions: list[Position] = []
        self._filling = False
        self._pause = -1
        """The pause that it shows, by the supervisor's count of changes."""
        ranks = list(map(str, range(live.supervisor.about.world_size)))

        self._ranks, self._answers, self._peeked = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._ranks.add_class("zs-ranks")
        self._answer_classes = {self._answers: "zs-answers", self._peeked: "zs-peeked"}
        for answer, style_class in self._answer_classes.items():
            answer.add_class(style_class)
        self._frame = widgets.Dropdown(description="Frame", layout={"width": "auto", "max_width": "100%"})
        self._frame.observe(self._frame_chosen, "value")

        self._expression = widgets.Text(placeholder="An expression, such as x.shape", layout={"flex": "1 1 260px"})
        self._chosen = widgets.TagsInput(value=ranks, allowed_tags=ranks, allow_duplicates=False)
        self._evaluate = button("Evaluate", "", "", self._start_evaluating)
        self._interrupt = button("Interrupt", "", "Give up on this expression", live.give_up.set)

        self._name = widgets.Combobox(placeholder="A weight's name", layout={"flex": "1 1 260px"})
        self._part = widgets.Dropdown(options=_PARTS, layout={"width": "140px"})
        self._index = widgets.Text(placeholder="Slice, such as :8, 16:32", layout={"width": "170px"})
        self._peek = button("Peek", "", "", lambda: self._submit(self._peeked, self._summary))
        for box, action in ((self._expression, self._evaluate), (self._name, self._peek), (self._index, self._peek)):
            on_enter(box, action)

        # All that changes its height comes last, so that no control moves from under the pointer.
        self.children = [
            self._ranks,
            self._frame,
            row(self._expression, widgets.Label("on ranks"), self._chosen, self._evaluate, self._interrupt),
            row(self._name, self._part, self._index, self._peek),
            self._answers,
            self._peeked,
        ]

    def enable(self, paused: bool) -> None:
        for control in (self._evaluate, self._peek, self._frame):
            control.disabled = self._questions.busy or not paused
        self._interrupt.disabled = not self._questions.busy
        (self._ranks.remove_class if paused else self._ranks.add_class)("zs-stale")

    def show(self, positions: list[Position], leader: Position, pause: int, weight_names: Sequence[str]) -> None:
        """`leader` is the rank whose frames can be chosen."""
        self._name.options = weight_names
        self._positions, self._filling = positions, True
        frames = [(f"{frame.function}: {frame.place}", at) for at, frame in enumerate(leader.stack)]
        self._frame.options = [("the innermost in your code", None), *reversed(frames)]
        self._frame.index = 0
        self._filling = False
        self._ranks.value = self._rank_cards()
        if pause != self._pause:
            self._pause, self._answers.value, self._peeked.value = pause, "", ""

    def _frame_chosen(self, _: object) -> None:
        if not self._filling:
            self._submit(self._ranks, self._rank_cards)

    def _submit(self, target: Any, make: Callable[[], str], hold: bool = False) -> None:
        def show(text: str) -> None:
            target.value = text
            if target in self._answer_classes:
                self._answered(self._answer_classes[target])

        self._questions.ask(make, show, hold)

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

    def _start_evaluating(self) -> None:
        expression, ranks = self._expression.value, sorted(map(int, self._chosen.value)) or None

        def answers() -> str:
            texts = self._live.show(expression, ranks, frame=self._frame.value)
            return cards.side_by_side(
                cards.card(f"rank {n}", f"<pre>{escape(text)}</pre>") for n, text in texts.items()
            )

        if expression.strip() and not self._questions.busy and self._live.paused:
            self._answers.value = cards.status("", "Evaluating...")
            self._submit(self._answers, answers, hold=True)

    def _summary(self) -> str:
        index = parse_index(self._index.value) if self._index.value.strip() else None
        return self._live.summary(self._name.value.strip(), self._part.value, index).html()
