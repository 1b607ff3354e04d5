"""The HTML inside the panel: a card for each rank, side by side."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from zeroscope.api.position import Position

MOST = 16
STYLE = """<style>
.zeroscope-panel { gap: 2px; scroll-margin-bottom: 90px } /* room for an answer */
.zeroscope-panel .widget-html-content { line-height: 1.4; min-width: 0 }
.zeroscope-panel .widget-label { width: auto }
.zeroscope-panel .zs-cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(330px, 1fr)); gap: 8px }
.zeroscope-panel .zs-card { border: 1px solid var(--jp-border-color2, #ddd); border-radius: 4px; min-width: 0 }
.zeroscope-panel .zs-card header { padding: 3px 8px; background: var(--jp-layout-color2, #eee) }
.zeroscope-panel .zs-card section { padding: 4px 8px; max-height: 19em; overflow: auto }
.zeroscope-panel .zs-card pre, .zeroscope-panel .zs-card td {
  font: 12px/1.45 var(--jp-code-font-family, monospace); margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
.zeroscope-panel .zs-card table { margin-top: 4px; border-top: 1px solid var(--jp-border-color2, #ddd); width: 100% }
.zeroscope-panel .zs-card td { vertical-align: top; padding: 0 }
.zeroscope-panel .zs-card td:first-child { padding-right: 10px; font-weight: 600; white-space: nowrap; width: 1% }
.zeroscope-panel .zs-faint { color: var(--jp-ui-font-color2, #777) }
.zeroscope-panel .zs-here {
  border-left: 3px solid var(--jp-brand-color1, #1976d2); padding-left: 5px; margin-left: -8px }
.zeroscope-panel .zs-status { white-space: pre-wrap; padding: 3px 0 }
.zeroscope-panel .zs-headline, .zeroscope-panel .zs-silence {
  box-sizing: border-box; height: 3.2em; margin: 2px; overflow: auto; font-size: 13px; line-height: 1.4 }
.zeroscope-panel .zs-ranks { height: 17.5em; overflow: auto; resize: vertical }
.zeroscope-panel .zs-ranks .widget-html-content, .zeroscope-panel .zs-ranks .zs-cards { height: 100% }
.zeroscope-panel .zs-ranks .zs-cards { grid-auto-rows: 100% }
.zeroscope-panel .zs-ranks .zs-card { display: flex; flex-direction: column }
.zeroscope-panel .zs-ranks .zs-card section { max-height: none }
.zeroscope-panel .zs-stale { opacity: 0.45; transition: opacity 0.1s 0.4s }
.zeroscope-panel:not(.zs-unreachable) .zs-silence, .zeroscope-panel.zs-unreachable:not(.zs-ended) .zs-headline,
.zeroscope-panel .zs-notice:not(:has(.zs-status)), .zeroscope-panel.zs-ended > :not(.zs-headline) { display: none }
.zeroscope-panel.zs-unreachable > :not(.zs-silence, .zs-headline) { opacity: 0.35; pointer-events: none }
.zeroscope-panel .zs-stale header .zs-faint, .zeroscope-panel.zs-unreachable header .zs-faint,
.zeroscope-panel.jupyter-widgets-disconnected::before, .zeroscope-panel .jupyter-widgets-disconnected::before {
  display: none }
.zeroscope-panel.zs-ended .zs-headline { height: auto }
.zeroscope-panel .zs-problem { color: var(--jp-error-color1, #d32f2f) }
</style>"""


def status(title: str, text: str) -> str:
    return f'<div class="zs-status mathjax_ignore"><b>{escape(title)}</b> {escape(text)}</div>'


def headline(leader: Position, positions: Sequence[Position]) -> str:
    """The panel's title. It says "Paused" only about ranks that have really paused."""
    running = ", ".join(str(position.rank) for position in positions if position.state == "running")
    busy = f"Still running, inside one long call: rank{'s' * (',' in running)} {running}." * bool(running)
    if leader.state == "paused":
        return status(f"Paused in step {leader.step}:", f"{leader.reason}\n{busy}".strip())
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
