"""The twin's checks of an optimizer's step: whether it overflows, its gradients, and its updates."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Final

import torch

from zeroscope.capture.model.regions import TensorPiece
from zeroscope.simulate.twin.values import measuring
from zeroscope.simulate.twin.values.comparison import (
    ULPS,
    Comparison,
    Pair,
    count_text,
    error_text,
    factor_text,
    norm_text,
)
from zeroscope.simulate.twin.values.observer import WeightInStep, update_of
from zeroscope.simulate.twin.values.tape import Entry, Subject, assemble
from zeroscope.trace.twin_notes import Role, Where
from zeroscope.trace.verification import Quantity

_OPTIMIZER_ROUNDINGS: Final = 16
"""Fused and vectorised kernels round the few operations of an update in different ways."""
_ONE_SIDED_OVERFLOW: Final = "in fp16, rounding can make one run overflow and skip a step that the other takes"


def _norm_error(gradients: list[Any]) -> float:
    """The relative error of torch's own norm of these gradients, which clipping turns into a common factor."""
    exact = math.hypot(*map(measuring.norm, gradients))
    rounded = math.hypot(*(float(torch.linalg.vector_norm(gradient)) for gradient in gradients))
    return abs(rounded / exact - 1) if exact and math.isfinite(rounded) else 0.0


class StepChecks:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._tapes, self._allowance = comparison, comparison.tapes, comparison.allowance
        self._stepped: set[str] = set()
        """The keys of the gradients that the twin has had in this step."""
        self._before: dict[tuple[str, str], Any] = {}
        """A copy of each weight from before its update. The memory is used again in the next step."""
        self._awaits_update: set[str] = set()
        self._overflowed_alone = False
        """Only the twin's gradients overflowed in this step, so it takes the sharded run's without comparing."""
        self._steps_overflowed_alone: list[int] = []
        self.uses_float16 = False

    def _entry(self, subject: Subject, where: Where) -> Entry | None:
        """Under ZeRO 1 and 2 and FSDP1, a rank steps no part of some weights."""
        if self._comparison.is_over:
            return None
        return self._comparison.entry(subject) or self._tapes.on_other_rank(subject, where)

    def follow_overflow(self, key: str, gradients: list[Any], passes: int, where: Where) -> None:
        """The runs add gradients up in different orders, so only one may overflow. The twin does as the other did."""
        decisions = [bool(tape.values(tape.entries[key])) for tape in self._tapes.all if key in tape.entries]
        gradients = [gradient for gradient in gradients if gradient.numel()]
        if self._comparison.is_over or not decisions or not gradients:
            return
        largest = float(torch.stack([gradient.abs().max().float().cpu() for gradient in gradients]).max())
        if any(decisions) == (not math.isfinite(largest)):
            return
        self._comparison.notes.printing_limits.append(_ONE_SIDED_OVERFLOW)
        if not any(decisions):
            for gradient in gradients:
                gradient.zero_()
            self._overflowed_alone = True
            self._steps_overflowed_alone.append(where.step)
        elif 4 * largest * self._comparison.ranks * max(passes, 1) >= torch.finfo(torch.float16).max:
            gradients[0].fill_(math.inf)
            self._comparison.leave_out(f"the gradients of step {where.step}, which overflowed only in the sharded run")
        else:
            self._comparison.cannot_reproduce(_ONE_SIDED_OVERFLOW)

    def gaps(self) -> list[str]:
        if self._steps_overflowed_alone and not self._comparison.notes.compared.get(Quantity.GRADIENT):
            return ["the gradients, which overflowed in the unsharded run in every step"]
        return []

    def check_gradients(self, weights: list[WeightInStep], held: list[Any], passes: int, where: Where) -> None:
        comparison = self._comparison

        @cache
        def typical() -> float:
            count = sum(weight.gradient.numel() for weight in weights)
            size = math.hypot(*(measuring.norm(weight.gradient) for weight in weights)) / math.sqrt(max(count, 1))
            return size if math.isfinite(size) else 0.0

        norm_error, differing = cache(lambda: _norm_error(held)), list[partial[None]]()
        for weight in weights:
            self._stepped.add(weight.subject.key)
            if (entry := self._entry(weight.subject, where)) is None:
                self._report_extra_update(weight, where)
                continue
            if not comparison.has_same_shape(entry, weight.region):
                return
            if self._overflowed_alone:
                self._take_over_unchecked(entry, weight, where)
            elif pair := comparison.pair(entry, TensorPiece(weight.region, weight.gradient)):
                if (report := self._compare_gradient(pair, passes, typical(), norm_error)) is None:
                    if not differing:
                        weight.gradient.copy_(pair.sharded.view(weight.gradient.shape))
                elif "is_scaled" in report.keywords:
                    return report()
                elif not differing:  # A later weight may show a common factor, which says more and is more certain.
                    differing.append(report)
            if comparison.role is Role.PERTURBED:
                roundoff = measuring.roundoff(weight.gradient.dtype)
                weight.gradient.mul_(1 + measuring.alternating_signs(weight.gradient) * 2 * roundoff)
            self._keep_before_update(weight)
        for report in differing:
            report()

    def _take_over_unchecked(self, entry: Entry, weight: WeightInStep, where: Where) -> None:
        self._comparison.leave_out(f"the gradients of step {where.step}, which overflowed only in the unsharded run")
        own = TensorPiece(weight.region, weight.gradient.reshape(-1).cpu())
        weight.gradient.copy_(assemble(self._tapes.pieces(entry), own).view(weight.gradient.shape))

    def _keep_before_update(self, weight: WeightInStep) -> None:
        name, values = (weight.subject.model, weight.subject.name), weight.values.reshape(-1)
        kept = self._before.get(name)
        if kept is not None and (kept.shape, kept.dtype) == (values.shape, values.dtype):
            kept.copy_(values)
        else:
            self._before[name] = values.to("cpu", copy=True)
        self._awaits_update.add(weight.subject.key)

    def _compare_gradient(
        self, pair: Pair, passes: int, typical: float, norm_error: Callable[[], float]
    ) -> partial[None] | None:
        """A call that reports the difference, if there is one."""
        allowance, notes, report = self._allowance, self._comparison.notes, self._comparison.report_values
        if self._comparison.role is Role.PERTURBED:
            return None
        allowance.computes_with(measuring.roundoff(pair.unsharded.dtype))
        distance = measuring.distance(pair.sharded, pair.unsharded)
        allowed = allowance.gradient_error(distance.size, len(pair.unsharded), typical, passes)
        is_scaled = allowance.is_common_factor(distance, allowed, pair.roundoff, passes)
        if distance.error <= allowed and not is_scaled:
            return None
        # The sharded run takes the norm in other pieces, so it can err as much as the twin, in either direction.
        if distance.residual <= allowed and abs(distance.factor - 1) <= 4 * norm_error():
            notes.allowance = max(notes.allowance, 4 * norm_error())
            return None
        if is_scaled and len(pair.unsharded) > 1 and distance.residual <= allowed * max(abs(distance.factor), 1):
            return partial(report, pair, factor_text(distance.factor), is_scaled=notes.outputs_identical)
        return partial(report, pair, error_text(distance.error, allowed, distance.size))

    def _report_extra_update(self, weight: WeightInStep, where: Where) -> None:
        """The twin updates a weight that the sharded run does not."""
        if self._comparison.is_over or self._comparison.notes.gaps or self._tapes.own.gaps:
            return
        if (nearby := self._tapes.last_in(where.step)) is not None and bool(weight.gradient.any()):
            self._allow_for_overflow()
            made = f"applied, with a gradient of {norm_text(weight.gradient)}"
            entry = Entry(update_of(weight.subject), nearby.where)
            self._comparison.report(entry, "skipped", made, needs_both_finished=True)

    def check_all_were_stepped(self, step: int, at_end: bool) -> None:
        """Report a weight that the sharded run updated in this step, and the twin did not."""
        stepped, self._stepped, self._overflowed_alone = self._stepped, set(), False
        for entry in self._tapes.own.by_step.get(step, ()):
            if self._comparison.is_over or entry.subject.quantity is not Quantity.GRADIENT or not entry.stored:
                continue
            if entry.subject.key in stepped:
                continue
            if entry.stored.digest == measuring.digest(
                torch.zeros(entry.stored.count, dtype=entry.dtype, device="cpu")
            ):
                continue
            if (gradient := self._tapes.own.values(entry)).any():
                self._allow_for_overflow()
                made, update = f"applied, with a gradient of {norm_text(gradient)}", update_of(entry.subject)
                self._comparison.report(Entry(update, entry.where), made, "skipped", needs_both_finished=at_end)

    def _allow_for_overflow(self) -> None:
        """For a loss scaler of the program's own, which `follow_overflow` does not see."""
        if self.uses_float16:
            self._comparison.cannot_reproduce(_ONE_SIDED_OVERFLOW)

    def check_updates(self, weights: list[WeightInStep], where: Where) -> None:
        comparison = self._comparison
        awaited, self._awaits_update = self._awaits_update, set()
        for weight in weights:
            entry = self._entry(update_of(weight.subject), where)
            if (
                entry is None
                or weight.subject.key not in awaited
                or not comparison.has_same_shape(entry, weight.region)
            ):
                continue
            if pair := comparison.pair(entry, TensorPiece(weight.region, weight.values)):
                self._compare_update(pair, self._before[weight.subject.model, weight.subject.name])
                if not comparison.is_over:
                    weight.values.copy_(pair.sharded.view(weight.values.shape))

    def _compare_update(self, pair: Pair, before: Any) -> None:
        typical = measuring.distance(pair.unsharded, before).error / math.sqrt(max(len(before), 1))
        typical = typical if math.isfinite(typical) else 0.0

        def allowed(chunk: slice) -> Any:
            start = measuring.finite(before[chunk])
            change = (measuring.finite(pair.unsharded[chunk]) - start).abs()
            return pair.roundoff * (ULPS * (start.abs() + change) + _OPTIMIZER_ROUNDINGS * (change + typical))

        differing = measuring.beyond(pair.sharded, pair.unsharded, allowed)
        factor = measuring.update_factor(pair.sharded, pair.unsharded, before)
        if differing.any():
            self._comparison.report_values(pair, count_text(differing), differing, before)
        elif abs(factor - 1) > _OPTIMIZER_ROUNDINGS * pair.roundoff + 1e-3:
            self._comparison.report_values(pair, factor_text(factor), None, before, is_scaled=True)
