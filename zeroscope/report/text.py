"""The report for a terminal, laid out as a compiler lays out its errors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Final

from zeroscope.analysis.coverage import watched_in_brief
from zeroscope.formatting import bytes_text, counted, ranks_text
from zeroscope.report.pieces import checklist, memory, patch, summary
from zeroscope.report.pieces.terminal import Styler, length, shorten, visible
from zeroscope.trace.catalog import Frame, innermost_user_frame
from zeroscope.trace.edits import Hunk
from zeroscope.trace.hunks import diff_lines
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Finding, MemoryAccount, Severity, Side, Verdict
from zeroscope.trace.verification import Outcome

_MOST_FINDINGS: Final = 20
_MOST_NOTES: Final = 5
_MOST_SIDES: Final = 8
_BAR: Final = 24


class _Layout:
    """One finding's lines, which share a gutter as wide as its line number."""

    def __init__(self, finding: Finding, sources: Mapping[str, str], styler: Styler) -> None:
        self.finding, self.sources, self.styler = finding, sources, styler
        ends = [hunk.line + hunk.old.count("\n") for advice in finding.advice for hunk in advice.hunks]
        self.margin = " " * max(len(str(max([finding.site.line if finding.site else 0, *ends]))), 2)
        self.bar = styler.paint(f"{self.margin} |", "gutter")
        self.room = styler.width - len(self.margin) - 3
        self.label = summary.label(finding)

    def lines(self) -> list[str]:
        return [*self._heading(), *self._excerpt(), *self._sides(), *self._story(), *self._advice()]

    def _heading(self) -> list[str]:
        finding, styler = self.finding, self.styler
        lines = styler.hang(f"{finding.severity}[{finding.kind}]: ", finding.title, finding.severity, "bold")
        where = styler.paint(summary.where(finding.site) if finding.site else "no line is known")
        arrow = f"{styler.paint(f'{self.margin}-->', 'gutter')} {where}"
        scope = styler.paint(summary.scope(finding), "dim")
        if length(arrow) + length(scope) + 3 <= styler.width:
            return [*lines, f"{arrow}   {scope}"]
        return [*lines, arrow, f"{self.margin}    {scope}"]

    def _excerpt(self) -> list[str]:
        site, styler, style = self.finding.site, self.styler, self.finding.severity
        if site is None or not site.text.strip():
            return [f"{self.bar} {line}" for line in styler.wrap(self.label, self.room, style) if line]
        indent = len(site.text) - len(site.text.lstrip())
        spanned = indent <= site.column < site.end_column
        start, end = (site.column, site.end_column) if spanned else (indent, len(site.text))
        before, marked, after = (visible(piece) for piece in (site.text[:start], site.text[start:end], site.text[end:]))
        lead_in = self._lead_in(site)
        spare = min(len(text) - len(text.lstrip()) for text in (before + marked, *lead_in.values()))
        before, marked = before[spare:], shorten(marked.rstrip() if not after else marked, self.room)
        if len(before) + len(marked) > self.room and len(before) > 24:
            before, lead_in = "..." + before[-21:], {}
        after = shorten(after, max(self.room - len(before) - len(marked), 12))
        lines = [self.bar]
        lines += [
            self._source(at, styler.paint(shorten(text[spare:], self.room), "dim")) for at, text in lead_in.items()
        ]
        lines.append(self._source(site.line, before + styler.paint(marked, "bold") + after))
        offset, carets = " " * length(before), styler.paint("^" * max(length(marked), 1), style)
        label = styler.wrap(self.label, self.room, style)
        if len(label) == 1 and len(offset) + length(carets) + 1 + length(label[0]) <= self.room:
            return [*lines, f"{self.bar} {offset}{carets} {label[0]}".rstrip(), self.bar]
        under = offset[: max(self.room - max(map(length, label)), 0)]
        return [
            *lines,
            f"{self.bar} {offset}{carets}",
            *(f"{self.bar} {under}{line}" for line in label if line),
            self.bar,
        ]

    def _lead_in(self, site: Frame) -> dict[int, str]:
        """Up to two lines above the site, as far as a blank one."""
        source = self.sources.get(site.file, "").split("\n")
        if not 0 < site.line <= len(source) or source[site.line - 1].strip() != site.text.strip():
            return {}
        found: dict[int, str] = {}
        for number in range(site.line - 1, max(site.line - 3, 0), -1):
            if not source[number - 1].strip():
                break
            found[number] = visible(source[number - 1].rstrip())
        return dict(sorted(found.items()))

    def _source(self, number: int, painted: str) -> str:
        return f"{self.styler.paint(f'{number:>{len(self.margin)}} |', 'gutter')} {painted}"

    def _side(self, side: Side, width: int) -> list[list[str]]:
        """Who, what, where and the line there: the parts that stand level with the other side's."""
        elsewhere = any(innermost_user_frame(other.stack) != self.finding.site for other in self.finding.sides)
        styler, frame = self.styler, innermost_user_frame(side.stack) if elsewhere else None
        source = visible(frame.text.strip()) if frame else ""
        return [
            styler.wrap(shorten(ranks_text(side.ranks), 200), width, "bold"),
            styler.wrap(side.text, width),
            styler.wrap(summary.where(frame), width, "dim") if frame else [],
            [styler.paint(shorten(f"  {source}", width), "code")] if source else [],
        ]

    def _sides(self) -> list[str]:
        sides = self.finding.sides
        lines: list[str] = []
        width = (self.room - 3) // 2
        columns = [self._side(side, width) for side in sides[:2]]
        if len(sides) == 2 and width >= 36 and all(length(line) <= width for line in chain(*columns[0])):
            rule = self.styler.paint("|", "gutter")
            for left, right in chain(*(zip_longest(*parts, fillvalue="") for parts in zip(*columns, strict=True))):
                lines.append(f"{self.bar} {left}{' ' * (width - length(left))} {rule} {right}".rstrip())
            return [*lines, self.bar]
        for side in sides[:_MOST_SIDES]:
            lines += [*(f"{self.bar} {line}" for line in chain(*self._side(side, self.room))), self.bar]
        if len(sides) > _MOST_SIDES:
            lines += [f"{self.bar} and {counted(len(sides) - _MOST_SIDES, 'more set')} of ranks", self.bar]
        return lines

    def _calls(self) -> list[tuple[str, str]]:
        """The user's frames above the site and the library's below it, in brief."""
        stack, site = self.finding.stack, self.finding.site
        if site is None or site not in stack:
            return []
        at = len(stack) - 1 - stack[::-1].index(site)
        told = []
        below = stack[at + 1 :]
        # A line inside torch or DeepSpeed adds nothing to the user's own, unless it is all that explains a crash.
        if below and (self.finding.kind == "crash" or not below[-1].is_in("torch", "deepspeed")):
            told.append(("inside", summary.where(below[-1])))
        # A comprehension is called from its own line.
        if above := [frame for frame in reversed(stack[:at]) if frame.user and frame.place != site.place]:
            shown = above if len(above) <= 3 else [*above[:2], above[-1]]
            told.append(("called from", "\n".join(map(summary.where, shown))))
        return told

    def _story(self) -> list[str]:
        told = [*self._calls(), *summary.story(self.finding)]
        column = max((len(label) for label, _ in told if len(label) <= 20), default=0)
        lines = []
        for label, text in told:
            first, *rest = self.styler.hang(f"{self.margin} = {label:<{column}}  ", text, "gutter")
            lines += [first, *rest]
        return lines

    def _advice(self) -> list[str]:
        lines = []
        for advice in self.finding.advice:
            lines += [self.bar, *self.styler.hang("help: ", advice.text, "good")]
            code = [] if advice.hunks else advice.code.splitlines()
            lines += [f"{self.bar}     {self.styler.paint(line, 'code')}".rstrip() for line in code]
            lines += self._edit(advice.hunks)
        return lines

    def _edit(self, hunks: Sequence[Hunk]) -> list[str]:
        """Each line has its number in the file as it is, and `-` or `+` in place of the gutter's bar."""
        lines, file, paint = [], self.finding.site.file if self.finding.site else "", self.styler.paint
        for number, hunk in enumerate(hunks):
            if hunk.file != file:
                lines.append(f"{paint(f'{self.margin}-->', 'gutter')} {paint(Frame(hunk.file, hunk.line).place)}")
            elif number:
                lines.append(paint(f"{self.margin} :", "gutter"))
            file = hunk.file
            for row, (sign, at, text) in enumerate(diff_lines(hunk)):
                shown = "" if sign == "+" and row else str(at)
                marked = f"{sign.strip() or '|'} {text}"
                gutter = paint(f"{shown:>{len(self.margin)}}", "gutter")
                lines.append(f"{gutter} {paint(marked.rstrip(), patch.STYLES[sign])}")
        return lines


def render_finding(finding: Finding, sources: Mapping[str, str], color: bool = False, width: int = 100) -> str:
    """One finding in full. `sources` gives the lines that lead up to its site."""
    return "\n".join(_Layout(finding, sources, Styler(color, width)).lines())


def _notes(notes: list[Finding], styler: Styler) -> list[str]:
    alike: dict[tuple[str, str], list[Finding]] = {}
    for note in notes:
        alike.setdefault((note.kind, note.title), []).append(note)
    lines, groups = [], list(alike.values())
    for first, *others in groups[:_MOST_NOTES]:
        more = f", and {len(others):,} more like it" if others else ""
        where = f" ({first.site.place}{more})" if first.site else more
        lines += styler.hang(f"note[{first.kind}]: ", first.title + where, "note")
    if left := sum(map(len, groups[_MOST_NOTES:])):
        lines.append(styler.paint(f"and {counted(left, 'more note')}: see --format json or html", "dim"))
    return lines


def _headline(account: MemoryAccount, styler: Styler) -> list[str]:
    return styler.hang("memory: ", account.headline, {True: "good", False: "error", None: "note"}[account.fits], "bold")


def _memory(account: MemoryAccount, styler: Styler) -> list[str]:
    def row(name: str, device: str, host: str, bar: str = "") -> str:
        return f"{name:<20}{device:>9}  {bar:<{_BAR}}{host:>9}"

    lines = [styler.paint(row("a rank's peak", "GPU", "host"), "bold")]
    for name, device, host in memory.table(account):
        bar = "#" * round(_BAR * device / max(account.peak_bytes, device, 1))
        on_device, on_host = (bytes_text(size) if size else "-" for size in (device, host))
        lines.append(row(f"  {name}", on_device, on_host, bar))
    lines.append(
        styler.paint(row("  total", bytes_text(account.peak_bytes), bytes_text(account.host_peak_bytes)), "bold")
    )
    lines.append("")
    return lines + [
        line for label, text in memory.story(account) for line in styler.hang(f"{label:>11}  ", text, "gutter")
    ]


def _closing(run: Run, verdict: Verdict, serious: list[Finding], styler: Styler) -> list[str]:
    style = "error" if verdict.failed else "warning" if serious or verdict.unseen else "good"
    lines = styler.hang("zeroscope: ", f"{summary.tally(verdict)}; {summary.setting(run)}", style, "bold")
    if not serious and (watched := watched_in_brief(run)):
        lines += styler.hang("  watched: ", watched, "dim")
    if (told := run.about.verification) is not None:
        tone = {Outcome.EQUAL: "good", Outcome.DIFFERENT: "error"}.get(told.outcome, "warning")
        lines += styler.hang("   verify: ", f"{told.headline}. {told.summary}", tone)
    for remark in run.about.remarks:
        lines += styler.hang("   remark: ", remark, "dim", "dim")
    if serious:
        lines += styler.hang("     more: ", f"zeroscope explain {serious[0].kind}", "dim", "dim")
    if run.about.outside and run.about.command:  # on one line, to be copied
        lines.append(f"{styler.paint('     next: ', 'good')}{visible(run.about.command)}")
    return lines


def render(run: Run, verdict: Verdict, color: bool = False, width: int = 100) -> str:
    styler = Styler(color, width)
    serious = [finding for finding in verdict.findings if finding.severity is not Severity.NOTE]
    blocks = checklist.blocks(verdict.checklist, styler) if verdict.checklist else []
    blocks += [_headline(verdict.memory, styler)] if verdict.memory else []
    blocks += [
        [line for sentence in summary.unseen(verdict) for line in styler.hang("not seen: ", sentence, "warning")]
    ]
    blocks += [_Layout(finding, run.catalog.sources, styler).lines() for finding in serious[:_MOST_FINDINGS]]
    if len(serious) > _MOST_FINDINGS:
        blocks.append([f"and {counted(len(serious) - _MOST_FINDINGS, 'more finding')}: see --format json or html"])
    blocks.append(
        _memory(verdict.memory, styler) if verdict.memory and memory.is_worth_a_table(run, verdict.memory) else []
    )
    blocks.append(_notes(summary.notes(verdict), styler))
    blocks.append(_closing(run, verdict, serious, styler))
    blocks += patch.blocks(run.about.patch, styler) if run.about.patch else []
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
