"""The report for a GitHub issue: findings first, the long parts folded, and never too long to post."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Final

from zeroscope.formatting import bytes_text, counted, ranks_text
from zeroscope.report.pieces import memory, summary
from zeroscope.report.pieces.patch import HEADINGS
from zeroscope.report.pieces.terminal import length, shorten, visible
from zeroscope.trace.catalog import Frame, innermost_user_frame
from zeroscope.trace.edits import FixOutcome, Hunk, Patch
from zeroscope.trace.events import Engine
from zeroscope.trace.hunks import unified
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Checklist, Finding, MemoryAccount, Severity, Verdict

LIMIT: Final = 60_000
"""Bytes. GitHub takes 65,536 characters, and the reporter will want some for their own words."""
_PUNCTUATION: Final = re.compile(r"[\\`*_\[\]<>|~&$#!]")
_LIVE_WORD: Final = re.compile(r"(\S*(?:@|#\d|://|www\.|GH-\d|:\w+:)\S*)")
"""Words that GitHub would turn into a mention, a link or a picture, whatever is escaped in them."""
_MOST_LINES: Final = 12


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    text = shorten(visible(text), 300)
    ticks, space = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{space}{text}{space}{ticks}" if text.strip() else ""


def prose(text: str) -> str:
    """A sentence as inert Markdown, in which what stood in backticks is still code."""
    text = shorten(visible(" ".join(text.split())), 1000)
    result = ""
    for number, piece in enumerate(text.split("`") if text.count("`") % 2 == 0 else [text]):
        for index, word in enumerate([piece] if number % 2 else _LIVE_WORD.split(piece)):
            part = code(word) if number % 2 or index % 2 else _PUNCTUATION.sub(r"\\\g<0>", word)
            # Two code spans that touch would run their backticks together.
            result += f" {part}" if result.endswith("`") and part.startswith("`") else part
    return result


def _fence(lines: Iterable[str], language: str = "text", most: int = 6000, keep_end: bool = False) -> str:
    text = "\n".join(shorten(visible(line), 400) for line in lines)
    if len(text) > most:
        text = "...\n" + text[-most:].partition("\n")[2] if keep_end else text[:most].rpartition("\n")[0] + "\n..."
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _diff(hunks: Iterable[Hunk], most: int) -> str:
    return _fence(unified(hunks).splitlines(), "diff", most)


def _fold(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _list(items: list[str]) -> str:
    more = [f"and {len(items) - _MOST_LINES:,} more"] if len(items) > _MOST_LINES else []
    return "\n".join(f"- {item}" for item in (*items[:_MOST_LINES], *more))


def _excerpt(finding: Finding, site: Frame, source: str) -> str:
    lines = source.split("\n")
    known = 0 < site.line <= len(lines) and lines[site.line - 1].strip() == site.text.strip()
    above = lines[max(site.line - 4, 0) : site.line - 1] if known else []
    below = list(takewhile(str.strip, lines[site.line : site.line + 2])) if known else []
    start, end = (site.column, site.end_column) if site.end_column > site.column else (0, len(site.text))
    start = max(start, len(site.text) - len(site.text.lstrip()))
    offset, span = length(visible(site.text[:start])), length(visible(site.text[start:end]))
    digits = len(str(site.line + 2))
    numbered = [
        f"{at:>{digits}}  {text}".rstrip()
        for at, text in enumerate([*above, site.text, *below], site.line - len(above))
    ]
    mark = f"{'#':>{digits}}  {' ' * offset}{'^' * min(max(span, 1), 120)}"
    label = summary.label(finding).replace("`", "")
    beside = len(mark) + len(label) < 100
    marks = [f"{mark} {label}".rstrip()] if beside else [mark, f"{'#':>{digits}}  {label}"]
    return _fence([*numbered[: len(above) + 1], *marks, *numbered[len(above) + 1 :]], "python")


def _row(*cells: str) -> str:
    """A bar ends a cell even inside a code span."""
    return "| " + " | ".join(cell.replace("\\|", "|").replace("|", "\\|") for cell in cells) + " |"


def _sides(finding: Finding) -> str:
    rows = ["| Ranks | What they did | Where |", "|---|---|---|"]
    for side in finding.sides[:_MOST_LINES]:
        frame = innermost_user_frame(side.stack)
        where = f"{prose(frame.place)}: {code(frame.text.strip())}".removesuffix(": ") if frame else ""
        rows.append(_row(shorten(ranks_text(side.ranks), 100), prose(side.text), where))
    return "\n".join(rows)


def _stack(stack: tuple[Frame, ...]) -> Iterator[str]:
    for frame in stack[-60:]:
        yield summary.where(frame)
        if frame.user and frame.text.strip():
            yield f"    {frame.text.strip()}"


def _finding(finding: Finding, run: Run) -> list[str]:
    site = finding.site
    scope = f"{summary.scope(finding)}."
    blocks = [
        f"### {finding.severity.capitalize()} {code(finding.kind)}: {prose(finding.title)}",
        f"At {prose(summary.where(site))}; {scope}" if site else scope.capitalize(),
    ]
    facts = []
    if site and site.text.strip():
        blocks.append(_excerpt(finding, site, run.catalog.sources.get(site.file, "")))
    elif finding.label:
        facts.append(f"**seen:** {prose(finding.label)}")
    if finding.sides:
        blocks.append(_sides(finding))
    for label, text in summary.story(finding):
        facts.append(f"**{prose(label) or 'also'}:** {prose(text)}")
    blocks.append(_list(facts))
    for advice in finding.advice[:4]:
        snippet = _fence(advice.code.splitlines(), "python", 1500) if advice.code else ""
        blocks += [f"**Help:** {prose(advice.text)}", _diff(advice.hunks, 3000) if advice.hunks else snippet]
    if len(finding.stack) > 1:
        blocks.append(_fold("Stack", _fence(_stack(finding.stack), most=4000, keep_end=True)))
    return blocks


def _patch(patch: Patch) -> list[str]:
    blocks = [f"### Fix: {HEADINGS[patch.outcome]}", _list([prose(title) for title in patch.titles])]
    label = "Because" if patch.outcome is FixOutcome.DECLINED else "Not shown"
    told = [f"**Shown:** {prose(text)}" for text in patch.shown]
    told += [f"**{label}:** {prose(text)}" for text in patch.not_shown]
    return [*blocks, _diff(patch.hunks, 8000) if patch.hunks else "", _list(told)]


def _appendix(run: Run, verdict: Verdict) -> list[str]:
    about, blocks = run.about, []
    if about.command:
        language = "python" if about.command.startswith("%%") else "sh"
        blocks += ["### To reproduce", _fence(about.command.splitlines(), language, 2000)]
    versions = {"zeroscope": verdict.analyser} | dict(about.versions[:30])
    blocks.append("**Versions:** " + prose(", ".join(f"{name} {version}" for name, version in versions.items())))
    engines = list(dict.fromkeys(detail for detail in run.catalog.details if isinstance(detail, Engine)))
    for engine in [engine for engine in engines if engine.config != "{}"][:3]:
        owner = f" for {code(run.catalog.module_name(engine.module))}" if engine.module >= 0 else ""
        config = _fence(json.dumps(json.loads(engine.config), indent=2).splitlines(), "json", 5000)
        blocks.append(_fold("Configuration", f"Of {prose(engine.name)}{owner}:\n\n{config}"))
    for name, source in list(run.catalog.sources.items())[:3]:
        if len(source) <= 5000:
            blocks.append(_fold("Source", f"{code(name)}:\n\n{_fence(source.splitlines(), 'python')}"))
    if told := [*verdict.watched, *about.remarks]:
        blocks.append(_fold("What was watched", _list([prose(line) for line in told])))
    if output := [f"[{shorten(ranks_text(line.ranks), 30)}] {line.text}" for line in run.output if not line.chatter]:
        blocks.append(_fold("End of the output", _fence(output[-40:], most=4000, keep_end=True)))
    return blocks


def _memory(run: Run, account: MemoryAccount) -> list[str]:
    headline = f"**Memory:** {prose(account.headline)}."
    if not memory.is_worth_a_table(run, account):
        return [headline]
    rows = [*memory.table(account), ("total", account.peak_bytes, account.host_peak_bytes)]
    table = ["| A rank's peak | GPU | Host |", "|---|--:|--:|"]
    table += [f"| {name} | {bytes_text(device)} | {bytes_text(host)} |" for name, device, host in rows]
    told = [f"**{label}:** {prose(text)}" if label else prose(text) for label, text in memory.story(account)]
    return [headline, "\n".join(table), _fold("Peak and traffic", _list(told))]


def _checklist(checklist: Checklist) -> list[str]:
    rows = [_row(check.stage, check.result, prose(check.detail)) for check in checklist.checks]
    blocks = ["\n".join(["| Rehearsal | Result | |", "|---|---|---|", *rows])]
    blocks += [f"**{prose(label.capitalize())}:** {prose(text)}" for label, text in checklist.changes]
    lines = [f"{prose(frame.place)}: {code(frame.text.strip())}" for frame in checklist.never_ran]
    lines += [f"and {counted(checklist.more_never_ran, 'more line')}"] if checklist.more_never_ran else []
    return [*blocks, f"**Never ran:**\n\n{_list(lines)}"] if lines else blocks


def _within(blocks: Iterable[str], room: int) -> str:
    """As many of the first blocks as fit. A block is never cut, so no fence is left open."""
    kept = []
    for block in filter(None, blocks):
        room -= len(block.encode(errors="replace")) + 2
        if room < 0:
            break
        kept.append(f"{block}\n\n")
    return "".join(kept)


def render(run: Run, verdict: Verdict) -> str:
    opening = [f"## zeroscope: {summary.tally(verdict)}", f"The run: {prose(summary.setting(run))}."]
    opening += _checklist(verdict.checklist) if verdict.checklist else []
    opening += _memory(run, verdict.memory) if verdict.memory else []
    if (told := run.about.verification) is not None:
        opening.append(f"**Verification: {prose(told.headline)}.** {prose(told.summary)}")
    opening += [f"> **Not seen:** {prose(sentence)}" for sentence in summary.unseen(verdict)[:_MOST_LINES]]
    notes = [
        f"{code(note.kind)}: {prose(note.title)}" + (f" ({prose(note.site.place)})" if note.site else "")
        for note in summary.notes(verdict)
    ]
    folded = [_fold(counted(len(notes), "note"), _list(notes))] if notes else []
    text = _within(opening, LIMIT // 8)
    patch = _patch(run.about.patch) if run.about.patch else []
    closing = _within(folded, LIMIT // 8) + _within([*patch, *_appendix(run, verdict)], LIMIT // 2 - LIMIT // 8)
    serious = [finding for finding in verdict.findings if finding.severity is not Severity.NOTE]
    for number, finding in enumerate(serious):
        room = LIMIT - len((text + closing).encode(errors="replace")) - 200
        if room < 4000:
            text += f"**{counted(len(serious) - number, 'more finding')}** did not fit; the trace file has all.\n\n"
            break
        text += _within(_finding(finding, run), room)
    return (text + closing).removesuffix("\n")
