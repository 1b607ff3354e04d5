"""What a clean run of a patched program shows, and what comparing it with an unsharded run adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from zeroscope.api.fixing.trials import Texts, Trials
from zeroscope.api.trace import Trace
from zeroscope.fixing.edits.program import Edit
from zeroscope.formatting import counted
from zeroscope.report.pieces.summary import unseen
from zeroscope.trace.run import Ending
from zeroscope.trace.verdict import Finding, Severity
from zeroscope.trace.verification import Outcome, Verification


class Refuted(Exception):
    """The message follows "the edit was run, and"."""


class Proof(NamedTuple):
    shown: tuple[str, ...]
    not_shown: tuple[str, ...]


def told(finding: Finding) -> str:
    where = f" at {finding.site.place}" if finding.site else ""
    return f"`{finding.kind}`{where} ({finding.title})"


def _compare(trials: Trials, texts: Texts, twin: Texts) -> Verification:
    trace = trials.against_twin(texts, twin)
    for finding in trace.findings:
        if finding.severity is not Severity.NOTE and finding.kind != "unsharded-mismatch":
            raise Refuted(f"a second run of it had {told(finding)}")
    assert trace.run.about.verification is not None
    return trace.run.about.verification


def _sentence(text: str) -> str:
    return text[:1].lower() + text[1:].removesuffix(".") if text[1:2].islower() else text.removesuffix(".")


def prove(trials: Trials, original: Trace, patched: Trace, texts: Texts, edits: Sequence[Edit]) -> Proof:
    """`patched` has no error and no warning."""
    about, verdict = patched.run.about, patched.verdict
    if verdict.failed or about.ending is not Ending.FINISHED:
        raise Refuted("the edited program did not run to its end")
    if not verdict.checked:
        raise Refuted("nothing was left to check in the edited program")
    shown = [f"the patched program ran to its end on {counted(about.world_size, 'rank')}, with no error and no warning"]
    not_shown = [f"not seen: {_sentence(text)}" for text in unseen(verdict)]
    compared = _compare(trials, texts, {})
    departs = next((edit.departs for edit in edits if edit.departs), "")
    if compared.outcome is Outcome.EQUAL:
        shown.append(f"it equals the original program run unsharded: {_sentence(compared.summary)}")
    elif compared.outcome is Outcome.DIFFERENT and not departs:
        raise Refuted(f"the edited program differs from the original run unsharded: {_sentence(compared.summary)}")
    else:
        why = departs if compared.outcome is Outcome.DIFFERENT else _sentence(compared.summary)
        not_shown.append(f"that it computes what you meant. The original run unsharded is no reference: {why}")
        own = _compare(trials, texts, texts)
        if own.outcome is Outcome.DIFFERENT:
            raise Refuted(f"the edited program differs from itself run unsharded: {_sentence(own.summary)}")
        if own.outcome is Outcome.EQUAL:
            shown.append("it equals itself run unsharded, so sharding no longer changes what it computes")
    not_shown += dict.fromkeys(f"that it fits a larger model. {edit.caveat}" for edit in edits if edit.caveat)
    return Proof(tuple(shown), tuple(not_shown))
