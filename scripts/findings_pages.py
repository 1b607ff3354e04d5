"""Writes docs/findings.md and docs/errors.md from the text that `zeroscope explain` shows."""

from __future__ import annotations

from pathlib import Path

from zeroscope.analysis.kinds import KINDS

DOCS = Path(__file__).parents[1] / "docs"
ORIGIN = "<!-- Written by scripts/findings_pages.py from zeroscope/analysis/rules/. Edit the rule, then run it. -->"

FINDINGS = """# Findings

A finding is one cause, however many weights, steps and ranks it hit. The root cause comes first.
`zeroscope explain KIND` prints the same text as this page.

| Severity | Meaning | Fails the run |
|---|---|---|
| `error` | The result is wrong, or the run failed | yes |
| `warning` | It works by luck, or is very likely a mistake | with `--strict` |
| `note` | Worth knowing | no |

| Kind | What happened |
|---|---|
{table}

## Setting a finding aside

What is set aside is still counted in the report, and stays in `Trace.verdict.ignored`.

| Way | Sets aside |
|---|---|
| `with zeroscope.allow():` | Each use or swap of a weight in the block, on that thread |
| `--ignore KIND` | Every finding of the kind |
| `--ignore KIND:PATTERN` | Those whose site matches (`train.py`, `train.py:31`), whose model has that label, or whose weights all match (`*.bias`, `lm_head.weight`) |

## Finding all faults in one run

With `--keep-going`, a rank that meets an unguarded use of a ZeRO-3 weight waits until the weight's other ranks stand
at the same use. They gather the weight for that one operator, record the finding and go on. The report says that
the run was repaired.

| Use | Repair |
|---|---|
| A read, a save or a copy, directly or through a view | The operator gets the gathered weight |
| A write into a placeholder | It is made in a gather, and the first rank's result is stored |
| A size that your own code reads | It gets the true size, with no gather. Libraries' reads and tests for zero are left alone |
| A weight that backward lacks | It is gathered, and stays so until DeepSpeed next releases it |
| A write that a gather drops, a stale alias, a lucky use | None is needed to go on; it is reported |

The run stops, and says why, when the ranks stand at different uses or only some reach one, when a prefetch has the
weight in flight, and when an empty copy is written to or is read after its weight has changed.

{sections}
"""

ERRORS = """# Error messages and their causes

One message has many causes, and the line that fails is often far from the fault. Run the program under zeroscope to
learn which applies: it reports the use itself, not the message.

| Message | Possible causes |
|---|---|
{table}

| No message | Possible causes |
|---|---|
| The job hangs | [`rank-divergence`](findings.md#rank-divergence) |
| A norm, a sum or a parameter count is 0 | [`unguarded-read`](findings.md#unguarded-read), [`placeholder-shape`](findings.md#placeholder-shape) |
| The checkpoint is a few kilobytes | [`empty-save`](findings.md#empty-save) |
| The first loss is far too high, or an edit of a weight has no effect | [`lost-write`](findings.md#lost-write) |
| The loss does not fall | [`replaced-parameter`](findings.md#replaced-parameter), [`stale-alias`](findings.md#stale-alias) |
| It works in a small model and fails in the real one | [`lucky-use`](findings.md#lucky-use) |
"""


def link(kind: str) -> str:
    return f"[`{kind}`](findings.md#{kind})"


def pages() -> dict[Path, str]:
    sections = [
        f"## {one.name}\n\n{one.explanation}\n\nWrong:\n\n```python\n{one.wrong}\n```\n\nRight:\n\n```python\n{one.right}\n```"
        for one in KINDS.values()
    ]
    kinds = "\n".join(f"| [`{one.name}`](#{one.name}) | {one.summary} |" for one in KINDS.values())
    causes: dict[str, list[str]] = {}
    for lesson in KINDS.values():
        for message in lesson.messages:
            causes.setdefault(message, []).append(link(lesson.name))
    messages = "\n".join(f"| `{message}` | {', '.join(causes[message])} |" for message in sorted(causes, key=str.lower))
    return {
        DOCS / "findings.md": f"{ORIGIN}\n" + FINDINGS.format(table=kinds, sections="\n\n".join(sections)),
        DOCS / "errors.md": f"{ORIGIN}\n" + ERRORS.format(table=messages),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
