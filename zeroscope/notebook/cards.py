"""The HTML inside the panel: a card for each rank, side by side."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from zeroscope.api.position import Position

MOST = 16
STYLE = f"<style>{Path(__file__).with_name('panel.css').read_text(encoding='utf-8')}</style>"


def status(title: str, text: str) -> str:
    return f'<div class="zs-status mathjax_ignore"><b>{escape(title)}</b> {escape(text)}</div>'


def _line(position: Position) -> str:
    if (site := position.site) is None:
        return ""
    place = f'<span class="zs-faint">{escape(site.place)}</span>'
    return f'<div class="zs-line mathjax_ignore">{place} <code>{escape(site.text.strip())}</code></div>'


def headline(leader: Position, positions: Sequence[Position]) -> str:
    """The panel's title. It says "Paused" only about ranks that have really paused."""
    running = ", ".join(str(position.rank) for position in positions if position.state == "running")
    busy = f"Still running, inside one long call: rank{'s' * (',' in running)} {running}." * bool(running)
    if leader.state == "paused":
        return status(f"Paused in step {leader.step}:", f"{leader.reason}\n{busy}".strip()) + _line(leader)
    if running:
        return status(
            "Not paused yet.", f"{busy} It pauses when that call returns. You can inspect the ranks meanwhile."
        )
    return status(f"Waiting in step {leader.step}:", "every rank is in a collective, or has ended.")


def problem(text: str) -> str:
    return f'<div class="zs-status zs-problem mathjax_ignore">{escape(text)}</div>'


def card(title: str, body: str, note: str = "") -> str:
    header = f'<header><b>{escape(title)}</b> <span class="zs-faint">{escape(note)}</span></header>'
    return f'<div class="zs-card">{header}<section>{body}</section></div>'


def side_by_side(cards: Iterable[str]) -> str:
    return f'<div class="zs-cards mathjax_ignore">{"".join(cards)}</div>'


def rank(position: Position, variables: Mapping[str, str], chosen: int | None) -> str:
    """The user's frames and the chosen one, innermost last, then that frame's variables."""
    here = position.site if chosen is None else position.stack[chosen]
    frames = [
        f'<div class="{"zs-here" * (frame is here)}"><pre class="zs-faint">{escape(frame.place)}, '
        f"in {escape(frame.function)}</pre><pre>  {escape(frame.text.strip())}</pre></div>"
        for frame in position.stack
        if frame.user or frame is here
    ]
    rows = "".join(f"<tr><td>{escape(name)}</td><td>{escape(text)}</td></tr>" for name, text in variables.items())
    note = position.state + (f" {position.reason}" if position.state == "waiting" else "")
    if position.state != "waiting" and position.state != "paused":
        frames += [f"<pre>{escape(position.reason)}</pre>"]
    return card(f"rank {position.rank}", "".join(frames) + (f"<table>{rows}</table>" if rows else ""), note)
