"""Compares the gradients of each step.

Many right programs have other gradients on one rank, as with dropout or in-batch negatives. So a difference counts only
if it has a form that chance and design cannot give it: a power of the number of ranks as a factor, or losses that the
ranks divide by different counts, which add up to the count of the one rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, reduce
from typing import Final

from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.one_rank import samples
from zeroscope.analysis.one_rank.samples import Gradient
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.step_notes import Backward, InputSums, Step, StepNotes, Term
from zeroscope.trace.verdict import Moment
from zeroscope.trace.verification import Difference, Quantity

_LEAST_TOLERANCE: Final = 1e-3
_ROUNDINGS: Final = 16
_WEIGHT_TOLERANCE: Final = 0.02
"""A term's weight has been rounded once or twice, perhaps to bfloat16."""
_UNEVEN: Final = 1.05
"""Counts that are closer than this change a gradient less than 16-bit rounding does."""
_DROPOUT_TOLERANCE: Final = 0.25
"""How much other dropout masks may change a gradient's norm."""
_MOST_COUNTS: Final = 4
_CLEARLY_LARGER: Final = 1.5
"""A later step is shown in place of an earlier one if its error is so many times as large."""

OTHER_BATCHES: Final = "the ranks' batches could not be put together"
_NOT_FINITE: Final = "they are not finite"
_NO_GRADIENTS: Final = "the two runs' optimizers have no weight in common"
_DROPOUT: Final = "they differ by design, as forward draws random numbers, such as dropout's"
_BATCH_NORM: Final = "they differ by design, as batch norm takes its statistics from each rank's own batch"
_PLAIN_SUM: Final = "the loss is a sum over made-up inputs, so that averaging the ranks divides it by their number"
_ONE_BATCH: Final = "they differ, but all ranks have the same batch, which one rank counts only once"
_NEARLY_EVEN: Final = "they differ a little, as the ranks divide their losses by counts that are less than 5% apart"
_COUPLED: Final = (
    "they differ in no simple way. That is by design if a sample's loss depends on the rest of its rank's batch, as "
    "with in-batch negatives or an auxiliary loss"
)


@dataclass
class GradientOutcome:
    difference: Difference | None = None
    """The largest of those with a known cause."""
    largest_error: float = 0.0
    replicas_apart: Difference | None = None
    """One in which the ranks do not even agree among themselves."""
    equal_steps: int = 0
    equal_gradients: int = 0
    not_compared: dict[str, list[int]] = field(default_factory=dict)
    """Each reason, with its steps."""
    has_right_loss_weights: bool = False
    """In a step whose gradients were not compared, each summand of the loss had the weight that it has on one rank."""


def _same_sums(first: InputSums, second: InputSums) -> bool:
    return (
        first.numbers == second.numbers
        and abs(first.total - second.total) <= 1e-4 * math.sqrt(first.squares)
        and math.isclose(first.squares, second.squares, rel_tol=1e-5)
    )


def _times(factor: float) -> str:
    """`1/2 of`, or `2 times`."""
    simple = Fraction(factor).limit_denominator(4096)
    return f"1/{simple.denominator} of" if simple.numerator == 1 else f"{factor:.3g} times"


def _listed(numbers: Sequence[float]) -> str:
    *others, last = (f"{number:.4g}" for number in numbers[:_MOST_COUNTS])
    return (
        f"{', '.join(others)}, {last} and so on" if len(numbers) > _MOST_COUNTS else f"{', '.join(others)} and {last}"
    )


@dataclass
class _Step:
    number: int
    ranks: Sequence[Step]
    notes: StepNotes
    """Those of the one rank."""
    tolerance: float

    @property
    def alone(self) -> Step:
        return self.notes.steps[self.number]

    @cached_property
    def gradients(self) -> list[Gradient]:
        return samples.gradients_of(self.ranks, self.alone)

    @cached_property
    def replicas(self) -> list[Step]:
        """The data-parallel ranks: of those that share a model's slices, and so their inputs, only the first."""
        return list({step.inputs: step for step in reversed(self.ranks)}.values())[::-1]

    @property
    def has_same_batches(self) -> bool:
        if self.number in self.notes.padded_steps and len(self.alone.backwards) == len(self.ranks[0].backwards):
            return True
        sums = (reduce(InputSums.plus, (step.inputs for step in steps)) for steps in (self.replicas, self.ranks))
        return any(_same_sums(self.alone.inputs, together) for together in sums)

    def _terms(self) -> Iterator[tuple[Backward, Term, list[Term]]]:
        """Each term of the one rank's losses, with rank 0's backward pass and the same term on each replica."""
        if any(len(step.backwards) != len(self.alone.backwards) for step in self.replicas):
            return
        for alone, *passes in zip(self.alone.backwards, *(step.backwards for step in self.replicas), strict=True):
            for number, term in alone.terms.items():
                terms = [found for backward in passes if (found := backward.terms.get(number))]
                is_alike = len(terms) == len(passes) and all(found.operator == term.operator for found in terms)
                if is_alike and all(0 < found.weight < math.inf for found in (term, *terms)):
                    yield passes[0], term, terms

    @cached_property
    def loss_factor(self) -> float | None:
        """What the losses alone do to the gradient once the ranks are averaged, if that is one factor for all terms."""
        count = len(self.replicas)
        factors = [found.weight / term.weight / count for _, term, terms in self._terms() for found in terms]
        return factors[0] if factors and max(factors) <= min(factors) * (1 + _WEIGHT_TOLERANCE) else None

    def _difference(self, why: Why, amount: str, weights: Sequence[Gradient], backward: Backward | None) -> Difference:
        worst = max(weights, key=lambda gradient: samples.relative_error([gradient]) * gradient.size)
        where = backward.where if backward else None
        return Difference(
            Quantity.GRADIENT, 0, self.number, amount, "", worst.model, worst.name.rpartition(".")[0],
            worst.name if len(weights) < len(self.gradients) else "", measure=why.text,
            site=where.site if where else None, moment=Moment(0, where.position) if where else None,
            on_one_rank=True, cause=why.cause,
        )  # fmt: skip

    @property
    def _backward(self) -> Backward | None:
        return next(iter(self.ranks[0].backwards), None)

    @property
    def _distance(self) -> str:
        return f"{samples.relative_error(self.gradients):.0%} away from"

    def replicas_apart(self) -> Difference | None:
        apart = [gradient for gradient in self.gradients if gradient.replicas_differ]
        return self._difference(because(FindingCause.UNKNOWN), self._distance, apart, self._backward) if apart else None

    def uneven_counts(self, least: float = _UNEVEN) -> Difference | None:
        for backward, term, terms in self._terms():
            weights = [found.weight for found in terms]
            adds_up = math.isclose(sum(1 / weight for weight in weights), 1 / term.weight, rel_tol=_WEIGHT_TOLERANCE)
            if adds_up and max(weights) > least * min(weights):
                counts = [found.mean_of or 1 / found.weight for found in terms]
                lightest, heaviest = (self.ranks.index(self.replicas[counts.index(end(counts))]) for end in (min, max))
                why = because(
                    FindingCause.RANKS_DIVIDE_BY_OWN_COUNTS, counts=_listed(counts), total=f"{sum(counts):.4g}",
                    lightest=lightest, heaviest=heaviest, times=f"{max(counts) / min(counts):.3g}",
                )  # fmt: skip
                amount = "not" if self.alone.draws_in_forward else self._distance
                return self._difference(why, amount, self.gradients, backward)
        return None

    def _power_of_ranks(self, factor: float, tolerance: float) -> float | None:
        powers = (float(len(self.replicas)) ** exponent for exponent in (-2, -1, 1, 2) if len(self.replicas) > 1)
        return next((power for power in powers if math.isclose(factor, power, rel_tol=tolerance)), None)

    def _common_factor(self) -> float | None:
        """Clipping can take a part of it away, and dropout can hide it. The loss's weights then have to show it."""
        fitted = samples.best_factor(self.gradients)
        in_loss = self.loss_factor and self._power_of_ranks(self.loss_factor, _WEIGHT_TOLERANCE)
        if samples.relative_error(self.gradients, fitted) <= self.tolerance:
            is_clipped = in_loss and min(in_loss, 1) < fitted < max(in_loss, 1)
            return self._power_of_ranks(fitted, self.tolerance) or (fitted if is_clipped else None)
        on_ranks, alone = samples.sizes(self.gradients)
        is_noisy = self.alone.draws_in_forward or self.alone.has_batch_norm
        return (
            in_loss
            if in_loss and is_noisy and abs(on_ranks - in_loss * alone) <= _DROPOUT_TOLERANCE * on_ranks
            else None
        )

    def _cause_of(self, factor: float) -> FindingCause:
        if self.loss_factor is None:
            return FindingCause.GRADIENT_SCALED
        if math.isclose(self.loss_factor, 1, rel_tol=_WEIGHT_TOLERANCE):
            return FindingCause.GRADIENTS_ADDED if factor > 1 else FindingCause.GRADIENTS_DIVIDED_AGAIN
        if (self.loss_factor > 1) != (factor > 1):
            return FindingCause.GRADIENT_SCALED
        if factor > 1:
            return FindingCause.LOSS_MULTIPLIED_BY_RANKS
        _, term, terms = next(self._terms())
        if terms[0].mean_of < term.mean_of:
            return FindingCause.LOSS_DIVIDED_BY_RANKS
        is_plain_sum = not term.mean_of and term.weight * len(self.alone.backwards) >= 1 - _WEIGHT_TOLERANCE
        return FindingCause.SUM_THEN_AVERAGED if is_plain_sum else FindingCause.GLOBAL_COUNT_THEN_AVERAGED

    def scaled(self) -> Difference | None:
        if (factor := self._common_factor()) is not None:
            return self._difference(because(self._cause_of(factor)), _times(factor), self.gradients, self._backward)
        least = self.tolerance * samples.sizes(self.gradients)[1]
        off = [found for found in self.gradients if samples.relative_error([found]) * found.size > least]
        if not off or (factor := self._power_of_ranks(samples.best_factor(off), self.tolerance)) is None:
            return None
        if samples.relative_error(off, factor) > self.tolerance:
            return None
        return self._difference(because(FindingCause.SOME_GRADIENTS_SCALED), _times(factor), off, self._backward)

    @property
    def by_design(self) -> str:
        if len(self.replicas) == 1 and not self.alone.draws_in_forward:
            return _ONE_BATCH
        if self.alone.draws_in_forward:
            return _DROPOUT
        if self.alone.has_batch_norm:
            return _BATCH_NORM
        return _NEARLY_EVEN if self.uneven_counts(1.0) else _COUPLED


def _judge(step: _Step, outcome: GradientOutcome) -> str:
    """Add a step to the outcome. The result is why it was not compared, if so."""
    if not step.gradients:
        return _NO_GRADIENTS
    if not math.isfinite(error := samples.relative_error(step.gradients)):
        return _NOT_FINITE
    if outcome.difference is None:
        outcome.replicas_apart = outcome.replicas_apart or step.replicas_apart()
    if error <= step.tolerance:
        outcome.equal_steps += 1
        outcome.equal_gradients += len(step.gradients)
        return ""
    if not step.has_same_batches:
        return OTHER_BATCHES
    if step.notes.limits:
        return step.notes.limits[0]
    if outcome.replicas_apart is not None:
        return "the ranks' own gradients differ from each other"
    difference = step.uneven_counts() or step.scaled()
    if difference and difference.cause is FindingCause.SUM_THEN_AVERAGED and step.notes.made_up_inputs:
        return _PLAIN_SUM
    if difference and error > _CLEARLY_LARGER * outcome.largest_error:
        outcome.difference, outcome.largest_error = difference, error
    outcome.has_right_loss_weights |= math.isclose(step.loss_factor or 0, 1, rel_tol=_WEIGHT_TOLERANCE)
    return "" if difference else step.by_design


def compare_gradients(ranks: Sequence[StepNotes], alone: StepNotes) -> GradientOutcome:
    outcome = GradientOutcome()
    tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * alone.roundoff)
    for number in sorted({number for notes in ranks for number, step in notes.steps.items() if step.gradients}):
        steps = [notes.steps.get(number, Step()) for notes in ranks]
        if number not in alone.steps:
            why = "one rank did not get that far"
        else:
            why = _judge(_Step(number, steps, alone, tolerance), outcome)
        if why:
            outcome.not_compared.setdefault(why, []).append(number)
    return outcome


def accumulates_more(ranks: Sequence[StepNotes], alone: StepNotes) -> bool:
    """Whether one rank makes up for the missing ranks with more backward passes in a step."""
    first, together = alone.steps.get(0), sum(len(notes.steps.get(0, Step()).backwards) for notes in ranks)
    return first is not None and len(first.backwards) == together > 0
