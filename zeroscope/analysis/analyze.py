"""From a run to its verdict: every rule sees the events, then the findings are linked, folded and ordered."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import structs

from zeroscope.analysis import coverage
from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import (
    dtype_errors,
    event_text,
    library_errors,
    nested_gathers,
)
from zeroscope.analysis.gaps import first_gaps, is_doubtful
from zeroscope.analysis.memory.account import account
from zeroscope.analysis.outside.findings import with_outside_findings, without_step
from zeroscope.analysis.rehearsal.checklist import checklist
from zeroscope.analysis.rehearsal.hints import with_hint
from zeroscope.analysis.root_cause import link
from zeroscope.analysis.rule_set import RuleSet
from zeroscope.analysis.rules.base import Draft
from zeroscope.analysis.rules.crash import Crash
from zeroscope.analysis.rules.resume_mismatch import ResumeMismatch
from zeroscope.analysis.rules.unsharded_mismatch import UnshardedMismatch
from zeroscope.analysis.rules.world_size_mismatch import WorldSizeMismatch
from zeroscope.trace.events import Gap
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Finding, Label, Severity, Verdict
from zeroscope.version import __version__

_SEVERITY_ORDER = {Severity.ERROR: 0, Severity.WARNING: 1, Severity.NOTE: 2}
Advisor = Callable[[Context, Draft], Finding]
"""Gives a draft's finding with better advice, such as an edit of the user's source."""
_MOST_ADVISED = 20
"""As many findings as a report prints."""
_FOLDED_BY_LINE = ("unguarded-read", "lost-write", "placeholder-shape", "empty-save", "lucky-use", "no-engine")
"""One statement often shows several of these at once, as a merge that reads and then writes does."""


def _fold(drafts: list[Draft]) -> list[Draft]:
    """Findings of one line and one model become the most severe of them, or the earliest."""
    kept: dict[object, Draft] = {}
    for draft in sorted(drafts, key=lambda draft: (_SEVERITY_ORDER[draft.finding.severity], draft.time)):
        finding, site = draft.finding, draft.finding.site
        shares = finding.kind in _FOLDED_BY_LINE and site is not None and finding.severity is not Severity.NOTE
        first = kept.setdefault((finding.model, site.file, site.line) if shares and site else id(draft), draft)
        if first is not draft:
            ours = first.finding
            first.finding = structs.replace(
                ours,
                ranks=tuple(sorted({*ours.ranks, *finding.ranks})),
                moments=ours.moments + tuple(moment for moment in finding.moments if moment.rank not in ours.ranks),
                parameters=tuple(dict.fromkeys(ours.parameters + finding.parameters)),
                parameter_ids=tuple(dict.fromkeys(ours.parameter_ids + finding.parameter_ids)),
                count=ours.count + finding.count,
                times=max(ours.times, finding.times),
                places=ours.places + tuple(place for place in finding.places if place.label == Label.LED_TO)[:1],
            )
    return list(kept.values())


def _order(draft: Draft) -> tuple[int, bool, int]:
    return _SEVERITY_ORDER[draft.finding.severity], draft.finding.kind == "crash", draft.time


def _drafts(rule_set: RuleSet, run: Run) -> tuple[list[Draft], list[Draft]]:
    """The findings in order, and those that are set aside."""
    context = rule_set.context
    rule_set.see_run(run)
    drafts: list[Draft] = []
    ignored: list[Draft] = []
    faults = first_gaps(run, Gap.FAULT)
    for draft in with_outside_findings(context, rule_set.drafts()):
        if not is_doubtful(draft.evidence, faults):
            (ignored if rule_set.sets_aside(draft) else drafts).append(draft)
    for draft in Crash(context).failures(link(context, drafts) | set(context.at_limit)):
        for reword in (nested_gathers.reword, dtype_errors.reword, library_errors.reword, with_hint):
            draft.finding = reword(context, draft.finding)
        (ignored if rule_set.sets_aside(draft) else drafts).append(draft)
    return sorted(_fold(drafts), key=_order), sorted(_fold(ignored), key=_order)


def serious_drafts(run: Run) -> tuple[Context, list[Draft]]:
    """The errors and warnings, with their evidence."""
    context = Context(run.catalog, run.about, run)
    drafts, _ = _drafts(RuleSet(context), run)
    return context, [draft for draft in drafts if draft.finding.severity is not Severity.NOTE]


def _advised(context: Context, draft: Draft, place: int, advisor: Advisor | None) -> Finding:
    if advisor is None or place >= _MOST_ADVISED or draft.finding.severity is Severity.NOTE:
        return draft.finding
    return advisor(context, draft)


def analyze(run: Run, advisor: Advisor | None = None) -> Verdict:
    context = Context(run.catalog, run.about, run)
    rule_set = RuleSet(context)
    drafts, ignored = _drafts(rule_set, run)
    findings = tuple(_advised(context, draft, place, advisor) for place, draft in enumerate(drafts))
    findings = findings if run.about.outside is None else tuple(map(without_step, findings))
    faults = first_gaps(run, Gap.FAULT)
    set_aside = tuple(draft.finding for draft in ignored)
    findings = UnshardedMismatch(context).add_to(findings, set_aside)
    if (
        findings
        and findings[0].kind == UnshardedMismatch.doc.name
        and rule_set.sets_aside(Draft(findings[0], Evidence()))
    ):
        findings, set_aside = findings[1:], (*set_aside, findings[0])
    for finding in (*WorldSizeMismatch(context).findings(), *ResumeMismatch(context).findings()):
        if rule_set.sets_aside(Draft(finding, Evidence())):
            set_aside = (*set_aside, finding)
        else:
            findings = tuple(sorted((*findings, finding), key=lambda found: _SEVERITY_ORDER[found.severity]))
    fatal = (Severity.ERROR, Severity.WARNING) if run.about.strict else (Severity.ERROR,)
    ended_well = run.about.ending in (Ending.FINISHED, Ending.PAUSED)
    checked = coverage.checked(run)
    vouches_for_nothing = run.about.strict and (bool(faults) or not checked) and run.about.ending is Ending.FINISHED
    stopped = bool(first_gaps(run, Gap.FULL))
    return Verdict(
        __version__,
        findings,
        set_aside,
        tuple(coverage.watched(context, run)),
        tuple(coverage.unseen(context, run)),
        not ended_well or vouches_for_nothing or stopped or any(finding.severity in fatal for finding in findings),
        event_text.sentences(run),
        checked,
        stopped,
        memory=account(context, run),
        checklist=checklist(run, findings),
    )
