"""The report for scripts: the findings, root cause first, and how the run was made."""

from __future__ import annotations

import json

import msgspec
from msgspec import Struct, structs

from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Verdict


def in_full(value: object) -> object:
    """Plain data with every field present: a script should not have to know the defaults."""
    if isinstance(value, Struct):
        return {name: in_full(field) for name, field in structs.asdict(value).items()}
    if isinstance(value, tuple | list):
        return [in_full(item) for item in value]
    return msgspec.to_builtins(value)


def render(run: Run, verdict: Verdict) -> str:
    about = {name: in_full(field) for name, field in structs.asdict(run.about).items()}
    report = {
        "findings": in_full(verdict.findings),
        "ignored": in_full(verdict.ignored),
        **({} if run.about.verification is None else {"verify": about.pop("verification")}),
        "failed": verdict.failed,
        "checked": verdict.checked,
        "stopped": verdict.stopped,
        "unseen": verdict.unseen,
        "watched": verdict.watched,
        "run": about | {"versions": dict(run.about.versions), "ranks": [rank.rank for rank in run.ranks]},
        "analyser": verdict.analyser,
    }
    if verdict.checklist is not None:
        report["checklist"] = in_full(verdict.checklist)
    if verdict.memory is not None:
        report["memory"] = in_full(verdict.memory)
    # The standard encoder writes ASCII only, so no text of a trace can steer a terminal.
    return json.dumps(report, indent=2) + "\n"
