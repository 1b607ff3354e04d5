"""What a pinned weight or expression reads at one pause, and its row in the panel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from typing import TypeVar

from zeroscope.api.errors import LiveError
from zeroscope.api.live import Live
from zeroscope.api.peek import NoSuchPart, NoSuchWeight, Summary
from zeroscope.formatting import ranks_text, shape_text
from zeroscope.notebook import cards

T = TypeVar("T")
_MOST_LABELLED = 3


def _grouped(values: Iterable[tuple[int, T]]) -> dict[T, list[int]]:
    groups: dict[T, list[int]] = {}
    for rank, value in values:
        groups.setdefault(value, []).append(rank)
    return groups


def _faint(text: str) -> str:
    return f'<span class="zs-faint">{escape(text)}</span>'


def _numbers(summary: Summary) -> str:
    """Ranks that have paused at different places may not all have their shard of a gradient."""
    is_whole = summary.statistics.count == summary.weight.numel
    return summary.brief + ("" if is_whole else f" (only on {ranks_text(summary.shards)})")


def _shards(summary: Summary) -> str:
    extents = _grouped((rank, extent) for rank, (extent, _) in sorted(summary.shards.items()))
    boxes: list[str] = []
    for extent, ranks in extents.items():
        who, brief = ranks_text(ranks), extent.removeprefix("elements ") if boxes else extent
        label = f"{who}: {brief}" if len(extents) <= _MOST_LABELLED else str(ranks[0])
        boxes.append(f'<span title="{who}: {escape(extent)}">{escape(label)}</span>')
    return f'<div class="zs-shards">{"".join(boxes)}</div>'


class Pin:
    """A weight's name, or failing that an expression."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.weight = ""
        """The full name of the weight that it has turned out to be."""
        self.halted = ""
        """Why it is not evaluated again."""
        self._pause = -1
        self._before: dict[object, str] = {}
        self._now: dict[object, str] = {}

    def read(self, live: Live) -> str:
        """As HTML, in which what has changed since the last reading is marked."""
        if self.halted:
            return cards.problem(self.halted)
        self._pause, self._now = live.supervisor.changes, {}
        try:
            text = self._read_weight(live)
        except NoSuchWeight as unknown:
            self.weight, text = "", self._read_expression(live, unknown)
        if self._pause == live.supervisor.changes:  # Otherwise it is not shown.
            self._before = self._now
        return text

    def _value(self, slot: object, text: str) -> str:
        self._now[slot] = text
        changed = self._before.get(slot, text) != text
        return f'<span class="zs-value{" zs-changed" * changed}">{escape(text)}</span>'

    def _read_weight(self, live: Live) -> str:
        states = _grouped((state.rank, (state.state, state.reason)) for state in live.state(self.text))
        summary = live.summary(self.text)
        self.weight = "".join(self.text.rpartition(":")[:2]) + summary.name
        try:
            gradient = _numbers(live.summary(self.text, "grad"))
        except NoSuchPart as absent:
            gradient = absent.brief if summary.weight.trainable else "none: it is frozen"
        except LiveError as error:
            gradient = str(error)
        lines = "".join(
            f'<div><b class="zs-state" data-state="{state}">{state}</b> '
            f"{_faint(f'on {ranks_text(ranks)}') * (len(states) > 1)} {self._value(('state', ranks[0]), reason)}</div>"
            for (state, reason), ranks in states.items()
        )
        numbers = (("weight", _numbers(summary)), ("grad", gradient))
        rows = "".join(f"{_faint(part)}<div>{self._value(part, text)}</div>" for part, text in numbers)
        kind = _faint(f"{summary.weight.dtype}{shape_text(summary.weight.shape)}")
        return (
            f'<div class="zs-weight mathjax_ignore"><div class="zs-kind">{kind}</div>'
            f'<div>{lines}{_shards(summary)}</div><div class="zs-numbers">{rows}</div></div>'
        )

    def _read_expression(self, live: Live, unknown: NoSuchWeight) -> str:
        try:
            texts, acted = live.show_pinned(self.text)
        except LiveError as error:
            if live.supervisor.changes == self._pause:
                self.halted = f"No longer refreshed: {error}"
            raise
        if unknown.near and all(text.startswith(("NameError", "SyntaxError")) for text in texts.values()):
            raise unknown
        if acted:
            self.halted = "Not refreshed, as it calls a module or starts a collective. That would change the run."
        return self._answers(texts)

    def _answers(self, texts: Mapping[int, str]) -> str:
        answers = (
            f"<div>{_faint(ranks_text(ranks))} {self._value(ranks[0], text)}</div>"
            for text, ranks in _grouped(texts.items()).items()
        )
        return f'<div class="zs-expression mathjax_ignore">{"".join(answers)}</div>'
