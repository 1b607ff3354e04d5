"""Tries the edits for a program's first finding, then those for the next, until a clean program is proven."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from zeroscope.api.fixing.proof import COMPARING, Proof, Refuted, prove, told
from zeroscope.api.fixing.trials import Compared, Texts, Trials
from zeroscope.api.trace import Trace
from zeroscope.errors import LaunchError
from zeroscope.fixing.edits.program import Edit
from zeroscope.fixing.fault import Fault, faults_of
from zeroscope.fixing.fixes.registry import edits_for
from zeroscope.fixing.joining import join_edits
from zeroscope.formatting import counted
from zeroscope.trace.run import Ending
from zeroscope.trace.verdict import Finding, Severity

_MOST_FAILURES = 8
"""Edits that may be run in vain."""
_MOST_EDITS = 30
_MADE_WORSE = ("rank-divergence", "crash", "released-before-backward")
_BEYOND_EDITS = ("wrong-data", "lost-precision")
"""No edit of another finding mends these, so the search stops at them before it runs one."""
_BY_HAND = "zeroscope has no edit for it. Mend it first by its advice, or set it aside with `--ignore {}`"
_WHEN_RESUMED = "it shows only when the job resumes, for which there is no edit: see its advice"
_NO_EDIT = {
    "crash": "no finding explains it, so there is no edit to try. `zeroscope run --verify` tells whether it also "
    "happens unsharded",
    **dict.fromkeys(
        ("unguarded-read", "lost-write", "placeholder-shape", "empty-save", "lucky-use", "no-engine"),
        "no edit that is known to be safe fits the code there: see its advice",
    ),
}


def serious(trace: Trace) -> list[Finding]:
    """Those of a resumed run come last: its events are not in the trace, so no edit is made for them."""
    findings = [finding for finding in trace.findings if finding.severity is not Severity.NOTE]
    return sorted(findings, key=lambda finding: trace.checklist is not None and not finding.moments)


def _identity(finding: Finding) -> Hashable:
    """What an edit leaves the same of a finding that it does not mend, though it moves lines."""
    site = finding.site
    return finding.kind, finding.label, finding.model, site and (site.file, site.function, site.text.strip())


def _no_progress(before: Trace, after: Trace) -> str:
    """A run that ended early has hidden the findings after its end, so those are not held against an edit."""
    old, new = (Counter(map(_identity, serious(trace))) for trace in (before, after))
    if new[target := _identity(serious(before)[0])] >= old[target]:
        return "the finding stayed"
    if before.run.about.ending is Ending.FINISHED:
        for finding in serious(after):
            if finding.kind in _MADE_WORSE and _identity(finding) not in old:
                return f"it led to {told(finding)}"
    return ""


@dataclass
class Found:
    texts: Texts
    edits: Sequence[Edit]
    proof: Proof


@dataclass
class Search:
    trials: Trials
    say: Callable[[str], None]
    reasons: list[str] = field(default_factory=list)
    """Why each way that was tried came to nothing."""
    _failures: int = 0
    _tried: list[Texts] = field(default_factory=list)
    _has_joined: bool = False

    def _fail(self, edits: Sequence[Edit], why: str) -> None:
        self._failures += 1
        self.reasons.append(f'"{edits[-1].title.partition(". ")[0]}" was run, and {why}')

    def _texts(self, texts: Texts, edited: Texts) -> Texts:
        """A file that had no newline at its end still has none."""
        ends = {name: self.trials.originals[name].endswith("\n") for name in edited}
        return {**texts, **{name: text if ends[name] else text.removesuffix("\n") for name, text in edited.items()}}

    def _conclude(self, trace: Trace, texts: Texts, edits: Sequence[Edit], compared: Compared | None) -> Found | None:
        try:
            return Found(texts, edits, prove(self.trials, trace, texts, edits, self.say, compared))
        except Refuted as refuted:
            self._fail(edits, str(refuted))
            return None

    def _is_ready_for_proof(self, trace: Trace) -> bool:
        if is_clean := not (trace.verdict.failed or serious(trace)):
            self.say(COMPARING)
        return is_clean

    def _attempt(self, trace: Trace, texts: Texts, edits: Sequence[Edit]) -> Found | None:
        self._tried.append(texts)
        self.say(f"running edit {self.trials.count}: {edits[-1].title.partition('. ')[0]}")
        try:
            if len(serious(trace)) == 1:  # The edit is likely the last, so its run is the first of the proof.
                after, compared = self.trials.run_and_compare(texts, self._is_ready_for_proof)
            else:
                after, compared = self.trials.run(texts), None
        except LaunchError as error:
            self.reasons.append(f'"{edits[-1].title}" was not run: {error}')
            return None
        if why := _no_progress(trace, after):
            self._fail(edits, why)
            return None
        return self.extend(after, texts, edits) if serious(after) else self._conclude(after, texts, edits, compared)

    def _attempt_together(self, faults: Sequence[Fault], texts: Texts, edits: Sequence[Edit]) -> Found | None:
        """A shortcut, tried once. If it fails, the edits are made one by one, which shows the one that is at fault."""
        if self._has_joined or (joined := join_edits(faults)) is None:
            return None
        self._has_joined, texts, edits = True, self._texts(texts, joined.texts), [*edits, *joined.edits]
        self.say(f"running {len(joined.edits)} edits together")
        try:
            after, compared = self.trials.run_and_compare(texts, self._is_ready_for_proof)
            if not serious(after):
                return Found(texts, edits, prove(self.trials, after, texts, edits, self.say, compared))
        except (LaunchError, Refuted):
            pass
        return None

    def extend(self, trace: Trace, texts: Texts, edits: Sequence[Edit]) -> Found | None:
        """`trace` is the run of the program with `texts`, and has an error or a warning."""
        faults = faults_of(trace.run, {**self.trials.sources, **texts})
        faults.sort(key=lambda fault: fault.finding.kind not in _BEYOND_EDITS)
        if len(faults) == len(serious(trace)) and (found := self._attempt_together(faults, texts, edits)):
            return found
        finding, reasons, ran = faults[0].finding if faults else serious(trace)[0], list[str](), False
        for edit in edits_for(faults[0]) if faults else [_WHEN_RESUMED]:
            if isinstance(edit, str):
                reasons.append(edit)
            elif self._failures >= _MOST_FAILURES or len(edits) >= _MOST_EDITS:
                self.reasons.append(f"the search was given up after {counted(self.trials.count, 'run')}")
                return None
            elif (new := self._texts(texts, edit.texts)) not in self._tried:
                ran = True
                if found := self._attempt(trace, new, [*edits, edit]):
                    return found
        if reasons or not ran:
            self._failures += bool(edits)
            lead = f"after {counted(len(edits), 'edit')}, the edited program still has " if edits else "there is "
            why = reasons[0] if reasons else _NO_EDIT.get(finding.kind, _BY_HAND.format(finding.kind))
            self.reasons.append(f"{lead}{told(finding)}, and {why}")
        return None
