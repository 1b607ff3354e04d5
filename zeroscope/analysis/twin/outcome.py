"""Decides the outcome: `different` only of what neither rounding, chance nor the twin itself can have caused."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from zeroscope.analysis.twin import wording
from zeroscope.analysis.twin.printed import differing_lines
from zeroscope.trace.catalog import innermost_user_frame
from zeroscope.trace.events import Blind, Engine, Gap, Kind, Raised
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.twin_notes import REPEATED, ROUNDED, Found, Notes, Printed
from zeroscope.trace.verdict import Finding, Severity, Verdict
from zeroscope.trace.verification import Difference, Outcome, Quantity, Verification

_CHANGE_NO_VALUE: Final = ("lucky-use", "not-sharded", "crash", "unsharded-mismatch")
_REACH_INITIAL_VALUES: Final = ("lost-write", "uninitialized", "replica-mismatch", "placeholder-shape")
_SHARE_OF_CHANCE: Final = 0.25
"""A value that moves by this share of its difference between two unsharded runs proves nothing."""


@dataclass(frozen=True)
class Side:
    """One run of a comparison, with each rank's notes and printed lines."""

    run: Run
    printed: Sequence[Sequence[Printed]]
    notes: Sequence[Notes] = ()


def causes(findings: Sequence[Finding]) -> list[Finding]:
    """Those that can change a value."""
    return [one for one in findings if one.severity is not Severity.NOTE and one.kind not in _CHANGE_NO_VALUE]


def suspects(findings: Sequence[Finding]) -> frozenset[str]:
    """The weights whose initial values a finding casts doubt on."""
    return frozenset(name for one in causes(findings) if one.kind in _REACH_INITIAL_VALUES for name in one.parameters)


def explaining(findings: Sequence[Finding], difference: Difference) -> Finding | None:
    """The finding on the difference's own weight or line, or else the first that had happened by its step."""
    found = causes(findings)
    earlier = [one for one in found if one.step <= difference.step or difference.quantity is Quantity.ENDING]
    line = difference.site and (difference.site.file, difference.site.line)
    ranked = (
        (one for one in earlier if difference.name in one.parameters),
        (one for one in earlier if one.site and (one.site.file, one.site.line) == line),
        (one for one in found if difference.name in one.parameters),
        earlier,
    )
    return next((one for group in ranked for one in group), None)


def _failure(run: Run) -> str:
    """How a run ended, after `it`."""
    raised = next((one for one in run.catalog.details if isinstance(one, Raised) and not one.in_collective), None)
    if raised is not None:
        return f"raises {raised.type_name}: {raised.message.strip().partition(chr(10))[0][:200]}".removesuffix(": ")
    hangs = run.about.ending in (Ending.DEADLOCK, Ending.HANG)
    return "hangs" if hangs else "runs out of time" if run.about.ending is Ending.TIMEOUT else "fails"


def _place_of_failure(run: Run) -> str:
    facts = (event for rank in run.ranks for event in run.events(rank, rank.positions(Kind.FACT)))
    raised = next((one for one in facts if isinstance(one.detail, Raised) and not one.detail.in_collective), None)
    frame = innermost_user_frame(run.catalog.stack(raised.stack)) if raised else None
    return f" ({frame.place})" if frame else ""


def _inconclusive(why: str, **more: Difference | None) -> Verification:
    return Verification(Outcome.INCONCLUSIVE, f"{why[:1].upper()}{why[1:].rstrip('.')}.", **more)


INTERRUPTED: Final = _inconclusive("the comparison with the unsharded run was interrupted, so it shows nothing")


def without_twin(run: Run) -> Verification | None:
    """The outcome of a run for which no twin need be started."""
    if run.about.ending is Ending.TIMEOUT:
        return _inconclusive("the run was ended early, so its twin was not started")
    if any(isinstance(detail, Raised) and detail.is_limit for detail in run.catalog.details):
        return _inconclusive("the program needs a GPU, so its twin was not started")
    return None


@dataclass(frozen=True)
class Judge:
    sharded: Side
    verdict: Verdict
    twin: Side
    again: Side | None = None

    @property
    def _ended(self) -> bool:
        return all(side.run.about.ending is Ending.FINISHED for side in (self.sharded, self.twin))

    def _lines(self) -> list[Found]:
        share = max((notes.allowance for notes in self.twin.notes), default=0.0)
        found: list[Found] = []
        for rank, (ours, theirs) in enumerate(zip(self.sharded.printed, self.twin.printed, strict=True)):
            found += differing_lines(rank, ours, theirs, share, self.again.printed[rank] if self.again else None)
        return sorted(found, key=lambda one: one.time)

    def _is_explained(self, found: Found) -> bool:
        return explaining((*self.verdict.findings, *self.verdict.ignored), found.difference) is not None

    def _candidates(self) -> list[Found]:
        """In order of time. The ranks of one step count as one moment, of which the lowest is told."""
        tensors = [found for notes in self.twin.notes for found in notes.found]
        found = [one for one in (*tensors, *self._lines()) if self._ended or not one.if_ended]
        found.sort(key=lambda one: (one.difference.step, one.time))
        return [min((x for x in found if _alike(x, one)), key=lambda x: x.difference.rank) for one in found[:50]]

    def _first(self) -> Found | None:
        candidates = self._candidates()
        strong = (one for one in candidates if not one.needs_finding or self._is_explained(one))
        return next(strong, candidates[0] if candidates else None)

    def _doubt(self, found: Found) -> str:
        doubts = [doubt for notes in self.twin.notes for doubt in notes.doubts]
        if found.difference.quantity is Quantity.PRINTED:
            doubts += [doubt for notes in self.twin.notes for doubt in notes.printed_doubts]
        return doubts[0] if doubts else ""

    def next_twin(self) -> int | None:
        """The further run that must tell whether an unexplained difference is chance."""
        first = self._first()
        if first is None or self._is_explained(first) or self.twin.run.about.ending is not Ending.FINISHED:
            return None
        if first.difference.quantity is Quantity.PRINTED:
            return REPEATED
        return None if first.needs_finding or self._doubt(first) else ROUNDED

    def with_again(self, again: Side) -> Judge:
        return replace(self, again=again)

    def _is_chance(self, found: Found) -> bool:
        if self.again is None or self.again.run.about.ending is not Ending.FINISHED:
            return True
        notes, difference = self.again.notes[found.difference.rank], found.difference
        if difference.quantity is Quantity.PRINTED:
            return False  # The numbers that change have been left out.
        if not found.indices:
            return not any(one.key == found.key for one in notes.found)
        if notes.again is None:
            return True
        moved, apart = (math.dist(found.unsharded, other) for other in (notes.again, found.sharded))
        return not moved <= _SHARE_OF_CHANCE * apart if math.isfinite(apart) else False

    def conclude(self) -> Verification:
        notes, first = self.twin.notes, self._first()
        odd = min((one.not_finite for one in notes if one.not_finite), key=lambda one: one.time, default=None)
        more = {"not_finite": odd.difference if odd else None}
        if first is not None and self._is_explained(first):
            return self._different(first, more)
        if self.twin.run.about.ending is not Ending.FINISHED:
            both = self.sharded.run.about.ending is not Ending.FINISHED
            ending = _failure(self.twin.run).rstrip(".") + _place_of_failure(self.twin.run)
            return _inconclusive(
                f"unsharded too, the program {ending}"
                if both
                else f"there is no twin: unsharded, the program {ending}",
                **more,
            )
        if first is not None and (why := self._why_unproven(first)) == "":
            return self._different(first, more)
        if self.sharded.run.about.ending is not Ending.FINISHED:
            return self._ends_differently(more)
        if first is not None:
            told = f"{wording.both_values(first.difference)} ({wording.when(first.difference)})"
            return _inconclusive(f"{told}. That need not be a fault: {why}", **more)
        return self._equal(more)

    def _why_unproven(self, first: Found) -> str:
        if doubt := self._doubt(first):
            return doubt
        if first.needs_finding:
            return "it may only describe the sharding, and every value before it was equal"
        chance = (
            "it changes as much between two unsharded runs, as the program is not deterministic or magnifies rounding"
        )
        return chance if self._is_chance(first) else ""

    def _different(self, first: Found, more: dict[str, Difference | None]) -> Verification:
        difference = first.difference
        later = [one for one in self._lines() if not one.if_ended and one.time >= first.time]
        printed = next((one for one in later if not one.needs_finding), later[0] if later else None)
        told = f"The first difference is at {wording.when(difference)}: {wording.both_values(difference)}."
        cost = None if printed is None or difference.quantity is Quantity.PRINTED else printed.difference
        return Verification(Outcome.DIFFERENT, told, difference, cost, **more)

    def _ends_differently(self, more: dict[str, Difference | None]) -> Verification:
        errors = [one for one in self.verdict.findings if one.severity is Severity.ERROR]
        doubts = [doubt for notes in self.twin.notes for doubt in notes.doubts]
        if not errors or (doubts and not causes(errors)):
            return _inconclusive(f"the program {_failure(self.sharded.run)}, and unsharded it finishes", **more)
        first = errors[0]
        moment = first.moments[0] if first.moments else None
        rank, ending = min(first.ranks, default=0), _failure(self.sharded.run).partition(":")[0]
        difference = Difference(Quantity.ENDING, rank, first.step, ending, "finishes", site=first.site, moment=moment)
        told = wording.both_values(difference)
        return Verification(Outcome.DIFFERENT, f"{told[:1].upper()}{told[1:]}.", difference, **more)

    def _shards(self) -> bool:
        catalog = self.sharded.run.catalog
        staged = any(isinstance(detail, Engine) and detail.stage > 0 for detail in catalog.details)
        return staged or any(weight.capabilities.shards for weight in catalog.parameters)

    def _equal(self, more: dict[str, Difference | None]) -> Verification:
        notes = self.twin.notes
        compared = sum((Counter(one.compared) for one in notes), Counter[Quantity]())
        details = (*self.sharded.run.catalog.details, *self.twin.run.catalog.details)
        gaps = [gap for one in notes for gap in one.gaps]
        gaps += [
            f"some values, after a {one.what}" for one in details if isinstance(one, Blind) and one.gap is Gap.FAULT
        ]
        compared[Quantity.PRINTED] = sum(map(len, self.sharded.printed))
        if not compared.total():
            return _inconclusive("the program called no module, and printed and saved nothing that could be compared")
        told = f"Up to rounding, the unsharded run has the same {wording.tally(compared)}, counted over all ranks"
        if odd := more["not_finite"]:
            first = f"{wording.subject(odd)} holds the first {odd.sharded} ({wording.when(odd)}), as it does unsharded"
            if odd.sharded == "NaN" or any(one.has_nan for one in notes):
                return _inconclusive(f"{first}, and what follows from a NaN cannot be compared", **more)
            told += f"; {first}"
        if gaps:
            return _inconclusive(f"{told}, but this was not compared: {gaps[0]}", **more)
        if redrawn := max(one.redrawn for one in notes):
            told += f"; {redrawn:,} of the initial weights are only another draw of the same distribution"
        if not self._shards():
            told += "; but nothing is sharded, so the twin is the same program"
        elif causes(self.verdict.findings):
            told += "; so what was found happens unsharded too, or changed no value in this run"
        if self.again is not None:
            told += "; printed numbers that change from run to run were left out"
        return Verification(Outcome.EQUAL, f"{told}.", **more)


def _alike(one: Found, other: Found) -> bool:
    if one.key or other.key:
        return one.key == other.key and one.needs_finding == other.needs_finding
    ours, theirs = one.difference, other.difference
    return (ours.step, ours.site, ours.sharded, ours.unsharded) == (
        theirs.step,
        theirs.site,
        theirs.sharded,
        theirs.unsharded,
    )
