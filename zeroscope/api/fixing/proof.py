"""Runs a patched program that has no finding against the original, and says what that shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice

from zeroscope.api.fixing.trials import Compared, Texts, Trials, Twin
from zeroscope.api.trace import Trace
from zeroscope.fixing.changes import FileChange
from zeroscope.fixing.edits.program import Edit
from zeroscope.fixing.edits.project import Project
from zeroscope.fixing.footprint import Footprint, file_differences, line_differences, unread_differences
from zeroscope.formatting import counted
from zeroscope.report.pieces.summary import unseen
from zeroscope.simulate.sandbox.line_counts import counted_name
from zeroscope.trace.edits import FixOutcome
from zeroscope.trace.events import Raised
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Finding, Severity
from zeroscope.trace.verification import Outcome

_MOST_NAMED = 3
COMPARING = "comparing it with the original run unsharded"


class Refuted(Exception):
    """The message follows "the edit was run, and"."""


@dataclass
class Proof:
    outcome: FixOutcome = FixOutcome.PROVEN
    shown: list[str] = field(default_factory=list)
    not_shown: list[str] = field(default_factory=list)

    def falls_short(self, sentence: str) -> None:
        self.outcome = FixOutcome.RUNS_CLEAN
        self.not_shown.append(sentence)


def told(finding: Finding) -> str:
    where = f" at {finding.site.place}" if finding.site else ""
    return f"`{finding.kind}`{where} ({finding.title})"


def other_sizes(ranks: int) -> list[int]:
    """Numbers of ranks that do not divide the first, and so split its data and its weights in another way."""
    return list(islice((other for other in count(2) if ranks % other), 2))


def _listed(files: Sequence[str]) -> str:
    return ", ".join(files[:_MOST_NAMED]) + f" and {len(files) - _MOST_NAMED} more" * (len(files) > _MOST_NAMED)


def _sentence(text: str) -> str:
    return text[:1].lower() + text[1:].removesuffix(".") if text[1:2].islower() else text.removesuffix(".")


def _exceptions(run: Run) -> set[str]:
    return {detail.type_name for detail in run.catalog.details if isinstance(detail, Raised)}


def _refuses_size(compared: Compared) -> bool:
    """The patched program raises on these ranks as the original does unsharded, as with a fixed batch size."""
    kinds = {finding.kind for finding in compared.trace.findings if finding.severity is not Severity.NOTE}
    shared = _exceptions(compared.trace.run) & _exceptions(compared.twin.result.run) if compared.twin else set()
    return kinds == {"crash"} and bool(shared)


def _require_clean(trace: Trace) -> None:
    for finding in trace.findings:
        if finding.severity is not Severity.NOTE and finding.kind != "unsharded-mismatch":
            raise Refuted(f"the edited program had {told(finding)}")
    if trace.run.about.ending is not Ending.FINISHED:
        raise Refuted("the edited program did not run to its end")


@dataclass
class _Prover:
    trials: Trials
    texts: Texts
    edits: Sequence[Edit]

    @cached_property
    def _changes(self) -> dict[str, FileChange]:
        project = Project(self.trials.sources)
        edited = project.edited(self.texts)
        return {counted_name(name): FileChange(project, edited, name) for name in self.texts}

    @cached_property
    def _rank_tests(self) -> set[tuple[str, int]]:
        changes = self._changes.values()
        return {(counted_name(name), line) for change in changes for name, line in change.rank_test_lines()}

    @property
    def _why_results_change(self) -> str:
        return next((edit.changes_result for edit in self.edits if edit.changes_result), "")

    def _differences(self, twin: Twin, patched: Footprint, repeated: Footprint | None = None) -> Iterator[str]:
        names = {counted_name(name): name for name in self.trials.sources}
        for file, line, how in line_differences(twin.footprint, patched, self._changes, repeated):
            if (file, line) not in self._rank_tests:
                yield f"line {line} of {names.get(file, file)} {how}"
        allowance = math.inf if self._why_results_change else twin.result.allowance
        yield from file_differences(twin.footprint, patched, allowance, repeated)

    def _compare_footprints(self, compared: Compared, twin: Twin, proof: Proof) -> None:
        ranks = compared.trace.run.about.world_size
        difference = next(self._differences(twin, compared.footprint), "")
        if difference and (again := self.trials.against_twin(self.texts, {}, ranks).reference):
            difference = next(self._differences(twin, compared.footprint, again.footprint), "")
            # The edit is not the cause of a difference that is gone when both programs run unsharded.
            own = self.trials.against_twin(self.texts, self.texts, ranks).reference if difference else None
            if own and not any(self._differences(twin, own.footprint, again.footprint)):
                if any(file_differences(twin.footprint, compared.footprint, twin.result.allowance, again.footprint)):
                    proof.falls_short(f"that its files are the same sharded and unsharded: {difference}")
                    return
                difference = ""
        if difference:
            raise Refuted(difference)
        unread = unread_differences(twin.footprint, compared.footprint)
        if unread:
            proof.not_shown.append(f"what {_listed(unread)} holds: the bytes differ, and zeroscope cannot read them")
        moves = any(change.moved for change in self._changes.values())
        lines = "every line ran as often as in the original" + ", but for those that now run on every rank" * moves
        files = [name for name in compared.footprint.files if name not in unread]
        same = "were written as before" if self._why_results_change else "got the same contents"
        proof.shown.append(lines + f", and its files ({_listed(files)}) {same}" * bool(files))

    def _compare_values(self, compared: Compared, proof: Proof) -> None:
        verification, ranks = compared.verification, compared.trace.run.about.world_size
        summary = _sentence(verification.summary)
        if verification.outcome is Outcome.EQUAL:
            proof.shown.append(f"it equals the original program run unsharded: {summary}")
            return
        if verification.outcome is Outcome.DIFFERENT and not self._why_results_change:
            raise Refuted(f"the edited program differs from the original run unsharded: {summary}")
        why = self._why_results_change if verification.outcome is Outcome.DIFFERENT else summary
        if compared.twin and not compared.reference:
            why = "it does not run to its end"
        proof.falls_short(f"that it computes what you meant. The original run unsharded is no reference: {why}")
        own = self.trials.against_twin(self.texts, self.texts, ranks)
        _require_clean(own.trace)
        if own.verification.outcome is Outcome.DIFFERENT:
            raise Refuted(
                f"the edited program differs from itself run unsharded: {_sentence(own.verification.summary)}"
            )
        if own.verification.outcome is Outcome.EQUAL:
            proof.shown.append("it equals itself run unsharded, so sharding no longer changes what it computes")

    def check(self, compared: Compared, proof: Proof) -> None:
        _require_clean(compared.trace)
        self._compare_values(compared, proof)
        if twin := compared.reference:
            self._compare_footprints(compared, twin, proof)

    def check_other_size(self, proof: Proof, say: Callable[[str], None]) -> None:
        sizes = other_sizes(self.trials.plan.placement.ranks)
        for ranks in sizes:
            say(f"comparing them on {ranks} ranks")
            compared, there = self.trials.against_twin(self.texts, {}, ranks), Proof()
            if _refuses_size(compared):
                continue
            try:
                self.check(compared, there)
            except Refuted as refuted:
                raise Refuted(f"on {ranks} ranks {refuted}") from None
            if there.outcome is not FixOutcome.PROVEN and proof.outcome is FixOutcome.PROVEN:
                proof.shown.append(f"on {ranks} ranks it also ran to its end, with no error and no warning")
                proof.falls_short(f"on {ranks} ranks, {there.not_shown[0]}")
            else:
                proof.shown.append(f"the same holds on {ranks} ranks")
            return
        proof.falls_short(f"that it holds on other ranks: on {sizes[0]} and {sizes[1]}, the original fails as it does")


def prove(
    trials: Trials,
    patched: Trace,
    texts: Texts,
    edits: Sequence[Edit],
    say: Callable[[str], None],
    compared: Compared | None = None,
) -> Proof:
    """`patched` has no error and no warning. `compared` is that run with the twin, if it has one. Raises `Refuted`."""
    about, verdict = patched.run.about, patched.verdict
    if verdict.failed or about.ending is not Ending.FINISHED:
        raise Refuted("the edited program did not run to its end")
    if not verdict.checked:
        raise Refuted("nothing was left to check in the edited program")
    proof, prover = Proof(), _Prover(trials, texts, edits)
    proof.shown.append(
        f"the patched program ran to its end on {counted(about.world_size, 'rank')}, with no error and no warning"
    )
    if compared is None:
        say(COMPARING)
        compared = trials.against_twin(texts, {}, about.world_size)
    prover.check(compared, proof)
    prover.check_other_size(proof, say)
    proof.not_shown += map(_sentence, unseen(verdict))
    proof.not_shown += dict.fromkeys(f"that it fits a larger model. {edit.caveat}" for edit in edits if edit.caveat)
    return proof
