"""A still picture, in SVG, of the module tree and the timeline around the first finding."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from html import escape
from typing import Final, NamedTuple

import numpy as np

from zeroscope.analysis.state import state_at
from zeroscope.formatting import counted, ranks_text, shape_text
from zeroscope.report.pieces import summary
from zeroscope.report.pieces.terminal import visible
from zeroscope.trace.catalog import Parameter
from zeroscope.trace.events import Call, Cause, Change, Collective, Kind, Phase, PhaseChange, State
from zeroscope.trace.run import Catalog, Rank, Run
from zeroscope.trace.verdict import Finding, Severity, Verdict

WIDTH: Final = 1000
_LEFT, _RIGHT, _ROW = 410, WIDTH - 20, 20
_BEFORE, _AFTER, _LONGEST_STEP = 60, 25, 1500
"""In events."""
_TEXT, _SOFT, _LINE, _FAINT, _RAISED, _WHOLE = "#1c2330", "#5c6675", "#e0e3e8", "#b9c0ca", "#f6f7f9", "#0c8069"
_SEVERITIES: Final = {Severity.ERROR: ("#cc2936", "#fdecec"), Severity.WARNING: ("#9a6200", "#fff4d9")}
_PHASES: Final = {Phase.FORWARD: "#b3cffb", Phase.BACKWARD: "#d8c4f5", Phase.OPTIMIZER: "#fbd3a5"}
_FILLS: Final = {"gathered": _WHOLE, "whole": "#cdeee4", "in flight": "url(#flight)", "waiting": "url(#wait)"}
_SIGNS: Final = {"gathered": "●", "whole": "■", "in flight": "◐", "partitioned": "○", "sharded": "○", "absent": "-"}
_MONO: Final = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_PATTERNS: Final = "".join(
    f'<pattern id="{name}" width="5" height="5" patternUnits="userSpaceOnUse" patternTransform="rotate({angle})">'
    f'<rect width="5" height="5" fill="{wash}"/><rect width="1.5" height="5" fill="{ink}"/></pattern>'
    for name, angle, wash, ink in (("flight", 45, "#ffecbf", "#c77c02"), ("wait", 0, "#eceef2", "#9aa3b1"))
)


class _Sheet:
    """Shapes, added from the top down. Text is cut by an estimate of its width, as no font can be measured here."""

    def __init__(self) -> None:
        self.shapes: list[str] = []
        self.y = 14

    def box(self, left: float, right: float, fill: str, inset: float = 0, height: float = _ROW) -> None:
        size = f'width="{max(right - left, 1):.1f}" height="{height - 2 * inset:g}"'
        self.shapes.append(f'<rect x="{left:.1f}" y="{self.y + inset:g}" {size} fill="{fill}"/>')

    def write(self, text: str, left: float, right: float, fill: str = _TEXT, size: int = 12, style: str = "") -> None:
        room = max(int((right - left) / (size * 0.58)), 1)
        text = visible(text[:1000])
        text = text if len(text) <= room else f"{text[: room - 1]}…"
        place = f'x="{left:.1f}" y="{self.y + _ROW / 2 + size * 0.35:.1f}"'
        self.shapes.append(f'<text {place} font-size="{size}" fill="{fill}"{style}>{escape(text)}</text>')

    def paragraph(self, text: str, fill: str, size: int, most: int, style: str = "") -> None:
        room = int((_RIGHT - 20) / (size * 0.58))
        for line in textwrap.wrap(text[:2000].replace("`", ""), room, max_lines=most, placeholder=" …"):
            self.write(line, 20, _RIGHT, fill, size, style)
            self.y += size + 6


_BOLD, _CODE = ' font-weight="600"', f' font-family="{_MONO}" xml:space="preserve"'


class _Lane(NamedTuple):
    rank: Rank
    label: str
    cursor: int
    first: int
    stop: int
    """The events from `first` to `stop` fill the width; either may lie outside the run."""

    def x(self, position: int) -> float:
        share = (position - self.first) / (self.stop - self.first)
        return _LEFT + min(max(share, 0), 1) * (_RIGHT - _LEFT)


def _lanes(run: Run, finding: Finding | None) -> list[_Lane]:
    """One for each side of a disagreement, lined up on its moment; else one. A clean run shows its second step."""
    alive = [rank for rank in run.ranks if len(rank.rows)]
    if not alive:
        return []
    if finding is None:
        steps = alive[0].steps(np.arange(len(alive[0].rows)))
        inside = np.flatnonzero(steps == (1 if steps.max() > 1 else steps[0]))[:_LONGEST_STEP]
        first, last = (int(inside[0]), int(inside[-1])) if len(inside) else (0, min(len(steps), _LONGEST_STEP) - 1)
        return [_Lane(alive[0], f"rank {alive[0].rank}", (first + last) // 2, first, last + 1)]
    points = [
        (run.rank(side.moment.rank), side.ranks, side.moment.position) for side in finding.sides[:4] if side.moment
    ]
    points = points or [(run.rank(moment.rank), (moment.rank,), moment.position) for moment in finding.moments[:1]]
    fallback = next((rank for rank in alive if rank.rank in finding.ranks), alive[0])
    points = points or [(fallback, (fallback.rank,), len(fallback.rows) - 1)]
    before = min(_BEFORE, max(at for _, _, at in points) + 1)
    return [_Lane(rank, ranks_text(ranks), at, at - before, at + _AFTER) for rank, ranks, at in points]


def _weights(run: Run, lanes: list[_Lane], finding: Finding | None) -> list[int]:
    """The finding's own, then those that change nearest to the cursor, then any."""
    wanted = list(finding.parameter_ids[:4]) if finding else []
    if finding:
        for lane in lanes:
            changes = lane.rank.positions(Kind.STATE)
            nearest = changes[np.argsort(np.abs(changes - lane.cursor), kind="stable")[:40]]
            wanted += lane.rank.rows["subject"][nearest].tolist()
    count = 4 if len(lanes) > 1 else 8 if finding else 12
    weights, blamed = run.catalog.parameters, finding.parameter_ids if finding else ()
    candidates = dict.fromkeys([*wanted, *range(len(weights))])
    return sorted([number for number in candidates if number in blamed or not weights[number].replaced][:count])


def _tree(catalog: Catalog, weights: list[int]) -> Iterator[tuple[int, str, int, int]]:
    """Rows of depth, label, module and weight: each weight under the modules that lead to it."""
    listed: set[int] = set()
    for index in weights:
        weight, chain = catalog.parameters[index], []
        module = weight.owners[0] if weight.owners else -1
        while module >= 0:
            chain.append(module)
            module = catalog.modules[module].parent
        above = ""
        for depth, module in enumerate(reversed(chain)):
            if module not in listed:
                listed.add(module)
                yield depth, catalog.module_name(module).removeprefix(f"{above}."), module, -1
            above = catalog.modules[module].path
        yield len(chain), weight.name.removeprefix(f"{above}."), -1, index


def _look(weight: Parameter, state: State | None, born: bool = False) -> str:
    system = weight.capabilities
    if state is State.GATHERED and (born or not system.gathers):
        return "whole"
    if state is State.PARTITIONED and system.shards and not system.gathers:
        return "sharded"
    return state or "absent"


def _phase(phase: Phase) -> tuple[str, str]:
    return _PHASES.get(phase, _LINE), "your code" if phase is Phase.BETWEEN else phase


_Span = tuple[int, int, str, str]
"""From, to, the fill (none for a thin line) and the caption."""


def _spans(run: Run, lane: _Lane) -> dict[tuple[Kind, int], list[_Span]]:
    """By row. A span runs to the right edge until a later event of its row ends it."""
    rank, catalog = lane.rank, run.catalog
    rows: dict[tuple[Kind, int], list[_Span]] = defaultdict(list)

    def change(row: tuple[Kind, int], at: int, *look: str) -> None:
        if rows[row] and rows[row][-1][1] > at:
            rows[row][-1] = (rows[row][-1][0], at, *rows[row][-1][2:])
        if look:
            rows[row].append((at, lane.stop, look[0], look[1]))

    first = max(lane.first, 0)
    start = state_at(run, rank.rank, first)
    change((Kind.PHASE, 0), first, *_phase(start.phase))
    changes = rank.positions(Kind.STATE)
    counts = Counter(rank.rows["subject"][changes[changes <= first]].tolist())
    for index, state in start.states.items():
        look = _look(catalog.parameters[index], state, counts[index] == 1)
        change((Kind.STATE, index), first, _FILLS.get(look, ""), look)
    for event in run.events(rank, np.arange(first, min(lane.stop, len(rank.rows)))):
        at, detail = event.position, event.detail
        if isinstance(detail, PhaseChange):
            change((Kind.PHASE, 0), at, *_phase(detail.phase))
            for row in [row for row in rows if row[0] is Kind.ENTER]:
                change(row, at)
        elif isinstance(detail, Call):
            call = ("#ede4fb", "backward") if detail.backward else ("#dde9fd", "forward")
            change((Kind.ENTER, event.subject), at, *(call if event.kind is Kind.ENTER else ()))
        elif isinstance(detail, Collective) and event.kind is not Kind.COLLECTIVE:
            wait = (_FILLS["waiting"], f"waits in {detail.operation}")
            change((Kind.WAIT, 0), at, *(wait if event.kind is Kind.WAIT else ()))
        elif isinstance(detail, Change):
            look = _look(catalog.parameters[event.subject], detail.state, detail.cause is Cause.CREATED)
            change((Kind.STATE, event.subject), at, _FILLS.get(look, ""), look)
    return rows


def _track(sheet: _Sheet, lane: _Lane, spans: list[_Span]) -> None:
    drawn = -1.0
    for start, stop, fill, caption in spans:
        left, right = lane.x(start), lane.x(stop)
        if stop == start or right < drawn + 2:
            continue
        drawn = right
        sheet.box(left, right, fill or _FAINT, 3 if fill else _ROW / 2 - 1)
        if fill and caption != "in flight" and right - left > len(caption) * 6.4 + 10:
            if fill.startswith("url"):
                sheet.box(left + 3, left + len(caption) * 5.8 + 7, "#fff", 4)
            sheet.write(caption, left + 5, right, "#fff" if fill == _WHOLE else _TEXT, 10)


def _draw_lane(sheet: _Sheet, run: Run, lane: _Lane, weights: list[int], finding: Finding | None) -> None:
    colour, wash = _SEVERITIES.get(finding.severity, (_SOFT, _RAISED)) if finding else (_SOFT, _RAISED)
    spans, now, top = _spans(run, lane), state_at(run, lane.rank.rank, lane.cursor), sheet.y
    sheet.box(20, _RIGHT, _RAISED)
    sheet.write(f"{lane.label}, step {now.step}", 26, _LEFT, style=_BOLD)
    _track(sheet, lane, spans[Kind.PHASE, 0])
    sheet.y += _ROW
    sheet.write("collectives", 26, _LEFT, _SOFT)
    _track(sheet, lane, spans[Kind.WAIT, 0])
    marks: list[int] = []
    for depth, label, module, index in _tree(run.catalog, weights):
        sheet.y += _ROW
        left, blamed = 26 + min(depth, 8) * 10, finding is not None and index in finding.parameter_ids
        if blamed:
            sheet.box(20, _RIGHT, wash)
            marks.append(sheet.y)
        sheet.write(label, left, 215 if index >= 0 else _LEFT, colour if blamed else _TEXT, style=_BOLD * blamed)
        _track(sheet, lane, spans[(Kind.STATE, index) if index >= 0 else (Kind.ENTER, module)])
        if index >= 0:
            weight = run.catalog.parameters[index]
            look = _look(weight, now.states.get(index))
            sheet.write(shape_text(weight.shape), 218, 318, _SOFT, 10, _CODE)
            sheet.write(f"{_SIGNS[look]} {look}", 320, _LEFT, _WHOLE if look in ("gathered", "whole") else _SOFT, 11)
    bottom, x = sheet.y + _ROW, lane.x(lane.cursor)
    sheet.shapes.append(f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" stroke-width="1.5"/>')
    if finding:
        sheet.y, text = marks[0] if marks and not finding.sides else top, finding.kind[:30]
        width = len(text) * 7.2 + 14
        flag = x if x + width <= _RIGHT else x - width
        sheet.box(flag, flag + width, colour, 2)
        sheet.write(text, flag + 6, flag + width, "#fff", 11, _BOLD)
    sheet.y = bottom + 10


def _heading(sheet: _Sheet, run: Run, verdict: Verdict, finding: Finding | None) -> None:
    for sentence in summary.unseen(verdict)[:3]:
        sheet.paragraph(f"Not seen: {sentence}", _SEVERITIES[Severity.WARNING][0], 12, 2)
    if finding is None:
        sheet.paragraph(summary.tally(verdict).capitalize(), _TEXT, 15, 1, _BOLD)
    else:
        colour, wash = _SEVERITIES[finding.severity]
        sheet.paragraph(f"{finding.severity}[{finding.kind}]: {finding.title}", colour, 15, 2, _BOLD)
        if finding.site:
            sheet.y += 4
            sheet.box(20, _RIGHT, wash)
            place = finding.site.place[-40:]
            sheet.write(place, 26, _LEFT, _SOFT)
            sheet.write(finding.site.text.strip(), 44 + len(place) * 6.5, _RIGHT - 20, style=_CODE)
            sheet.y += _ROW + 2
        if not any(side.text in finding.label for side in finding.sides):
            sheet.paragraph(finding.label, colour, 12, 2)
        for side in finding.sides[:4]:
            sheet.paragraph(f"{ranks_text(side.ranks)}: {side.text}", _TEXT, 12, 2)
        sheet.paragraph(finding.why, _TEXT, 12, 3)
    sheet.y += 10


def _legend(sheet: _Sheet, run: Run, verdict: Verdict) -> None:
    left = float(_LEFT)
    for name in ("partitioned", "in flight", "gathered", "waiting"):
        sheet.box(left, left + 16, _FILLS.get(name, _FAINT), 5 if name in _FILLS else 9)
        sheet.write(name, left + 21, _RIGHT, _SOFT, 11)
        left += len(name) * 6 + 40
    sheet.write("events in order →", _RIGHT - 100, WIDTH + 20, _SOFT, 11)
    more = f", {counted(len(verdict.findings), 'finding')}" if len(verdict.findings) > 1 else ""
    sheet.write(f"zeroscope: {summary.setting(run)}{more}", 20, _LEFT + 30, _SOFT, 11)
    sheet.y += _ROW + 10


def render(run: Run, verdict: Verdict) -> str:
    finding = next((finding for finding in verdict.findings if finding.severity is not Severity.NOTE), None)
    sheet, lanes = _Sheet(), _lanes(run, finding)
    _heading(sheet, run, verdict, finding)
    weights = _weights(run, lanes, finding)
    for lane in lanes:
        _draw_lane(sheet, run, lane, weights, finding)
    _legend(sheet, run, verdict)
    title = escape(visible(finding.title[:300].replace("`", "") if finding else summary.tally(verdict)))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{sheet.y}" viewBox="0 0 {WIDTH} {sheet.y}" '
        f'font-family="-apple-system,\'Segoe UI\',Inter,system-ui,sans-serif" role="img"><title>{title}</title>\n'
        f'<defs>{_PATTERNS}</defs><rect x=".5" y=".5" width="{WIDTH - 1}" height="{sheet.y - 1}" rx="8" fill="#fff" '
        f'stroke="{_LINE}"/>\n' + "\n".join(sheet.shapes) + "\n</svg>\n"
    )
