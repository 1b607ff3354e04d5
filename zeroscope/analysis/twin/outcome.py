"""Decides the outcome. It is `different` only for what rounding, chance and the twin's own limits cannot cause."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from msgspec import structs

from zeroscope.analysis.twin import coverage, printed, wording
from zeroscope.analysis.twin.endings import failure_of, why_nothing_is_shown
from zeroscope.analysis.twin.results import RunResult, TwinResult
from zeroscope.trace.events import Raised
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.twin_notes import HANDLES_SHARDS, Mismatch, Role, Strength
from zeroscope.trace.verdict import Finding, Moment, Severity, Verdict
from zeroscope.trace.verification import Difference, Outcome, Quantity, Verification

_CHANGE_NO_VALUE: Final = ("lucky-use", "not-sharded", "crash", "unsharded-mismatch")
_REACH_INITIAL_VALUES: Final = ("lost-write", "uninitialized", "replica-mismatch", "placeholder-shape")
_SHARE_OF_CHANCE: Final = 0.25
"""A value that moves by this share of its difference between two unsharded runs proves nothing."""
_BY_CHANCE: Final = (
    "it changes as much between two unsharded runs, so the program is not deterministic or magnifies rounding"
)


def value_changing(findings: Sequence[Finding]) -> list[Finding]:
    """The findings that can change a value."""
    return [found for found in findings if found.severity is not Severity.NOTE and found.kind not in _CHANGE_NO_VALUE]


def suspects(findings: Sequence[Finding]) -> frozenset[str]:
    """The weights whose initial values may be wrong, by the findings."""
    reaching = (finding for finding in value_changing(findings) if finding.kind in _REACH_INITIAL_VALUES)
    return frozenset(name for finding in reaching for name in finding.parameters)


def explaining(findings: Sequence[Finding], difference: Difference) -> Finding | None:
    """The finding on the difference's own weight or line, or else the first that had happened by its step."""
    possible = value_changing(findings)
    earlier = [found for found in possible if found.step <= difference.step or difference.quantity is Quantity.ENDING]
    line = difference.site and (difference.site.file, difference.site.line)
    ranked = (
        (finding for finding in earlier if difference.name in finding.parameters),
        (finding for finding in earlier if finding.site and (finding.site.file, finding.site.line) == line),
        (finding for finding in possible if difference.name in finding.parameters),
        earlier,
    )
    return next((finding for group in ranked for finding in group), None)


def _inconclusive(why: str) -> Verification:
    return Verification(Outcome.INCONCLUSIVE, wording.sentence(why))


INTERRUPTED: Final = _inconclusive("the comparison with the unsharded run was interrupted, so it shows nothing")


def without_twin(run: Run) -> Verification | None:
    """The outcome of a run for which no twin need be started."""
    if run.about.ending is Ending.INTERRUPTED:
        return INTERRUPTED
    if run.about.ending is Ending.TIMEOUT:
        return _inconclusive("`--timeout` ended the run, so it was not compared with an unsharded run")
    for detail in run.catalog.details:
        if isinstance(detail, Raised) and detail.is_limit:
            why = "the program needs a GPU" if detail.needs_gpu else f"zeroscope held back {detail.stopped_by_trial}"
            return _inconclusive(f"{why}, so the run was not compared with an unsharded run")
    return None


def _is_same_value(first: Mismatch, second: Mismatch) -> bool:
    """Whether two ranks' mismatches are of the same quantity at the same place."""
    if first.key or second.key:
        return (first.key, first.strength) == (second.key, second.strength)
    return structs.replace(first.difference, rank=0, moment=None) == structs.replace(
        second.difference, rank=0, moment=None
    )


def _step_and_rank(mismatch: Mismatch) -> tuple[int, int]:
    return mismatch.difference.step, mismatch.difference.rank


@dataclass(frozen=True)
class Judge:
    original: RunResult
    """The user's own run, of which `verdict` is."""
    verdict: Verdict
    twin: TwinResult
    is_same_program: bool = True
    """If the twin is another program, as for a fix, a printed line that differs cannot be set aside."""
    second_twin: TwinResult | None = None

    @property
    def _sharded(self) -> RunResult:
        return self.twin.replay or self.original

    def _is_meaningful(self, mismatch: Mismatch) -> bool:
        return not mismatch.needs_both_finished or (self._sharded.finished and self.twin.finished)

    @cached_property
    def _lines(self) -> list[Mismatch]:
        """The printed lines that differ, in order of time."""
        twin, found = self.twin, list[Mismatch]()
        has_limits = bool(twin.limits) or any(notes.printing_limits for notes in twin.notes)
        for rank, (sharded, unsharded) in enumerate(zip(self._sharded.printed, twin.printed, strict=True)):
            repeated = self.second_twin.printed[rank] if self.second_twin else None
            lines = list(printed.differing_lines(rank, sharded, unsharded, twin.allowance, repeated))
            # A number can show a fault only if it comes out of a tensor, and not from a size or a file.
            wrong_from = math.inf if has_limits else -math.inf
            if lines and self.is_same_program and not has_limits:
                wrong_from = printed.first_wrong_extraction(rank, self._sharded, twin, twin.allowance)
            for line in filter(self._is_meaningful, lines):
                found.append(
                    line if line.time >= wrong_from else structs.replace(line, strength=Strength.NEEDS_FINDING)
                )
        return sorted(found, key=lambda line: line.time)

    def _is_explained(self, mismatch: Mismatch) -> bool:
        return explaining((*self.verdict.findings, *self.verdict.ignored), mismatch.difference) is not None

    @cached_property
    def _first(self) -> Mismatch | None:
        """The earliest mismatch that shows a fault, or else the earliest that leaves the outcome open."""
        tensors = [
            mismatch for notes in self.twin.notes for mismatch in notes.mismatches if self._is_meaningful(mismatch)
        ]
        found = sorted((*tensors, *self._lines), key=lambda mismatch: (mismatch.difference.step, mismatch.time))
        faults = (found for found in found if found.strength is not Strength.NEEDS_FINDING or self._is_explained(found))
        first = next(faults, None) or next(
            (weak for weak in found if weak in tensors or not self.is_same_program), None
        )
        on_all_ranks = (mismatch for mismatch in found if first and _is_same_value(mismatch, first))
        return min(on_all_ranks, key=lambda mismatch: mismatch.difference.rank, default=None)

    def _why_no_fault(self, mismatch: Mismatch) -> str:
        """What else may have caused a mismatch that no finding explains. Chance is left to the second twin."""
        if self.twin.limits and mismatch.strength is not Strength.LOST_VALUES:
            return self.twin.limits[0]
        if mismatch.strength is Strength.NEEDS_FINDING:
            return (
                "this value may only report on the sharding, as a size or a memory figure does, and every value "
                "before it was equal"
            )
        return ""

    def second_twin_needed(self) -> Role | None:
        """The further run that has to tell whether a difference that no finding explains is chance."""
        first = self._first
        if first is None or self._is_explained(first) or not self.twin.finished or self._why_no_fault(first):
            return None
        return Role.REPEATED if first.difference.quantity is Quantity.PRINTED or first.is_scaled else Role.PERTURBED

    def _is_chance(self, mismatch: Mismatch) -> bool:
        if self.second_twin is None or not self.second_twin.finished:
            return True
        if mismatch.difference.quantity is Quantity.PRINTED:
            return False  # The numbers that change between the two twins have been left out.
        notes = self.second_twin.notes[mismatch.difference.rank]
        if not mismatch.indices:
            return not any(repeated.key == mismatch.key for repeated in notes.mismatches)
        if notes.repeated_values is None:
            return True
        moved, apart = (math.dist(mismatch.unsharded, other) for other in (notes.repeated_values, mismatch.sharded))
        return math.isfinite(apart) and not moved <= _SHARE_OF_CHANCE * apart

    def _shown(self, mismatch: Mismatch) -> Difference:
        """As the trace stores it: a printed line is quoted, and the moment is one of the user's own run."""
        difference = mismatch.difference
        if difference.quantity is Quantity.PRINTED:
            sharded, unsharded = printed.quoted(difference)
            difference = structs.replace(difference, sharded=sharded, unsharded=unsharded)
        if difference.moment and self.twin.replay:
            last = len(self.original.run.rank(difference.rank).rows) - 1
            difference = structs.replace(
                difference, moment=Moment(difference.rank, min(difference.moment.position, last))
            )
        return difference

    def conclude(self) -> Verification:
        not_finite = [notes.not_finite for notes in self.twin.notes if notes.not_finite]
        first = self._shown(min(not_finite, key=lambda mismatch: mismatch.time)) if not_finite else None
        return structs.replace(self._outcome(first), not_finite=first)

    def _outcome(self, not_finite: Difference | None) -> Verification:
        first, original = self._first, self.original
        if first is not None and self._is_explained(first):
            return self._different(first)
        if missed := coverage.missed_patches(original, self.twin):
            return _inconclusive(f"the comparison cannot be relied on with this release. Not seen: {'; '.join(missed)}")
        if not self.twin.finished:
            return _inconclusive(why_nothing_is_shown(original.run, self.twin.run))
        if original.finished and not self._sharded.finished:
            return _inconclusive(f"the sharded program had to run again, and then it {failure_of(self._sharded.run)}")
        why = first and (self._why_no_fault(first) or (_BY_CHANCE if self._is_chance(first) else ""))
        if first is not None and not why:
            return self._different(first)
        if not original.finished:
            return self._only_sharded_run_fails()
        if first is not None:
            return _inconclusive(f"{wording.both_values_and_when(self._shown(first))}. That need not be a fault: {why}")
        return self._no_tensor_differs(not_finite)

    def _different(self, first: Mismatch) -> Verification:
        difference = self._shown(first)
        later = [line for line in self._lines if not line.needs_both_finished and line.time >= first.time]
        later.sort(key=lambda line: line.strength is Strength.NEEDS_FINDING)
        cost = self._shown(later[0]) if later and difference.quantity is not Quantity.PRINTED else None
        summary = f"The first difference is at {wording.when(difference)}: {wording.both_values(difference)}."
        return Verification(Outcome.DIFFERENT, summary, difference, cost)

    def _only_sharded_run_fails(self) -> Verification:
        errors = [finding for finding in self.verdict.findings if finding.severity is Severity.ERROR]
        failure = failure_of(self.original.run)
        if not errors or (self.twin.limits and not value_changing(errors)):
            return _inconclusive(f"the program {failure}, and unsharded it finishes")
        if failure.is_in_collective and self.original.run.about.device == "cpu" and not value_changing(errors):
            why = "CPU ranks use gloo, which refuses some collectives that NCCL has"
            return _inconclusive(f"the program {failure}, and unsharded it finishes. That need not be a fault: {why}")
        first = errors[0]
        rank, moment = min(first.ranks, default=0), first.moments[0] if first.moments else None
        difference = Difference(
            Quantity.ENDING, rank, first.step, failure.what, "finishes", site=first.site, moment=moment
        )
        return Verification(Outcome.DIFFERENT, wording.sentence(wording.both_values(difference)), difference)

    def _handles_shards(self) -> bool:
        """The program had local shards in its own hands, so it may have written them in any format."""
        limits = [*self.twin.limits, *(limit for notes in self.twin.notes for limit in notes.printing_limits)]
        ranks = zip(self._sharded.extracted, self.twin.extracted, strict=True)
        return HANDLES_SHARDS in limits or any(
            printed.differing_extractions(*rank, self.twin.allowance) for rank in ranks
        )

    def _no_tensor_differs(self, not_finite: Difference | None) -> Verification:
        sharded, twin = self._sharded, self.twin
        compared = coverage.counts(sharded, twin, len(self._lines))
        line = self._shown(min(self._lines, key=_step_and_rank)) if self._lines else None
        if line and compared.keys() <= {Quantity.PRINTED}:
            return _inconclusive(f"the program has no tensor to compare, and {wording.both_values_and_when(line)}")
        if not compared:
            return _inconclusive("the program called no module, and printed and saved nothing that could be compared")
        sentences = [coverage.what_was_equal(compared, twin)]
        if not_finite:
            subject, when = wording.subject(not_finite), wording.when(not_finite)
            sentences.append(f"{subject} holds the first {not_finite.sharded} ({when}), as it does unsharded")
            if not_finite.sharded == "NaN" or any(notes.has_nan for notes in twin.notes):
                return _inconclusive(f"{sentences[-1]}, and what follows from a NaN cannot be compared")
        if gaps := coverage.gaps(sharded, twin):
            return _inconclusive(f"{sentences[0]}. But this was not compared: {gaps[0]}")
        if (smaller := coverage.smaller_file(twin)) and self._handles_shards():
            return _inconclusive(f"{sentences[0]}. But {smaller}")
        sentences += coverage.qualifications(sharded, twin, has_findings=bool(value_changing(self.verdict.findings)))
        if self.second_twin is not None:
            sentences.append("printed numbers that change from run to run were left out")
        if line:
            sentences.append(f"printed text differs, which need not be a fault: {wording.both_values_and_when(line)}")
        return Verification(Outcome.EQUAL, " ".join(map(wording.sentence, sentences)), printed=line)
