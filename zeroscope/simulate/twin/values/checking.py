"""The twin's part: it compares each value with the sharded run's, and takes that value over while the two are equal.

Adam turns the rounding error of a zero gradient into a full step, so two right runs drift apart. Taking over the
sharded run's gradients and weights keeps each comparison to one step. After a difference, nothing is taken over.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from zeroscope.capture.model.regions import TensorPiece
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.simulate.twin.values import measuring, random_state
from zeroscope.simulate.twin.values.checking_saves import SaveChecks
from zeroscope.simulate.twin.values.checking_steps import StepChecks
from zeroscope.simulate.twin.values.comparison import Comparison, count_text, error_text
from zeroscope.simulate.twin.values.observer import Observer, Reference, WeightInStep
from zeroscope.simulate.twin.values.tape import Destination, Entry, RecordedPiece, Subject
from zeroscope.simulate.twin.values.turns import Turns
from zeroscope.trace.twin_notes import Role, Strength, Where

_OTHER_DRAWS_IN_CALL = "the two runs drew different random numbers, as dropout does on a slice of a tensor"
_OTHER_DRAWS_BETWEEN = "the two runs drew different random numbers between two module calls"


class Checking(Observer, Reference):
    def __init__(self, comparison: Comparison, suspects: frozenset[str], turns: Turns | None) -> None:
        """`suspects` are the weights that a finding names. `turns` is given if a sharded run is beside this one."""
        self._comparison, self._suspects, self._turns = comparison, suspects, turns
        self._tapes, self._notes, self._allowance = comparison.tapes, comparison.notes, comparison.allowance
        self._steps, self._saves = StepChecks(comparison), SaveChecks(comparison)
        self._random_mismatches = 0
        """How often the twin's random state has differed from the sharded run's."""
        self._random_mismatches_at: dict[str, int] = {}
        """That count when each weight was last compared."""
        self._first_values_may_differ = False
        self._call_has_differed = False
        self._perturbed_weights: dict[int, Any] = {}
        self._signs = torch.Generator().manual_seed(comparison.rank)
        self._wait_for(0)

    def _wait_for(self, step: int) -> None:
        if self._turns is not None:
            self._turns.wait_for_sharded_run(step)
            self._tapes.catch_up()

    def expect_other_initial_values(self) -> None:
        self._first_values_may_differ = True

    def expect_other_initial_values_if_seeds_differ(self) -> None:
        if not self._first_values_may_differ:
            self._first_values_may_differ = self._seeds_differ()

    def _seeds_differ(self) -> bool:
        """Whether the ranks' generators had different seeds when the first model was built."""
        keys = (key for key in self._tapes.own.entries if key.startswith(random_state.KEY))
        key = next((key for key in keys if key != f"{random_state.KEY}start"), "")
        states = [tape.values(tape.entries[key]) for tape in self._tapes.all if key in tape.entries]
        return len(set(map(random_state.torch_seed, states))) > 1

    def cannot_reproduce(self, why: str) -> None:
        self._comparison.cannot_reproduce(why)

    def cannot_reproduce_printing(self, why: str) -> None:
        if why not in self._notes.printing_limits:
            self._notes.printing_limits.append(why)

    def gap(self, what: str, where: Where) -> None:
        if what not in self._notes.gaps:
            self._notes.gaps.append(what)

    def state(self, subject: Subject, piece: TensorPiece | None, shared: str, where: Where, at_end: bool) -> None:
        comparison, strength = self._comparison, Strength.NEEDS_FINDING if at_end else Strength.ORDINARY
        entry = comparison.entry(subject)
        if entry is None or piece is None or not comparison.has_same_shape(entry, piece.region, strength):
            return
        name = subject.key.partition("|")[2]
        if name in self._random_mismatches_at:
            may_be_redrawn = self._random_mismatches > self._random_mismatches_at[name]
        else:
            may_be_redrawn = self._random_mismatches > 0 or self._first_values_may_differ
        self._random_mismatches_at[name] = self._random_mismatches
        with comparison.reading_values():
            if (pair := comparison.pair(entry, piece)) is None:
                return
            differing = comparison.beyond_rounding(pair)
            is_equal = not differing.any()
            if not is_equal and may_be_redrawn and not at_end and subject.name not in self._suspects:
                is_equal = measuring.are_independent_draws(pair.sharded[differing], pair.unsharded[differing])
                is_equal = is_equal and not self._tapes.replicas_differ(entry)
                self._notes.redrawn += is_equal
            if not is_equal:
                comparison.report_values(pair, count_text(differing), differing, strength=strength)
            if not (comparison.is_over or at_end):
                piece.values.copy_(pair.sharded.view(piece.values.shape))

    def call(self, subject: Subject, numbered: str, where: Where) -> None:
        if self._comparison.is_over or self._comparison.entry(subject):
            return
        if (other := self._tapes.own.by_shared.get(numbered)) is not None:
            if not self._notes.outputs_identical:
                self.cannot_reproduce("rounding may have changed a choice, such as that of the next token")
            if self.has_tensor_parallelism:
                self.cannot_reproduce("under tensor parallelism, the program may slice its inputs by hand")
            self._comparison.report(other, other.subject.name, subject.name)

    def output(self, subject: Subject, piece: TensorPiece, sum_length: int, where: Where) -> None:
        comparison = self._comparison
        if (entry := comparison.entry(subject)) is None or entry.region is None:
            return
        sum_length = sum_length or max(piece.region.whole, default=1)
        self._allowance.computes_with(measuring.matmul_roundoff(piece.values), sum_length)
        self._steps.uses_float16 |= piece.values.dtype is torch.float16
        if self.has_tensor_parallelism and entry.region.whole != piece.region.whole:
            comparison.leave_out("module outputs that tensor parallelism splits between the ranks")
        elif comparison.has_same_shape(entry, piece.region):
            with comparison.reading_values():
                self._compare_samples(entry, TensorPiece(piece.region, measuring.sample(piece.values)))

    def _compare_samples(self, entry: Entry, samples: TensorPiece) -> None:
        comparison = self._comparison
        if (pair := comparison.pair(entry, samples, [RecordedPiece(self._tapes.own, entry, samples.region)])) is None:
            return
        distance, whole_rms = measuring.distance(pair.sharded, pair.unsharded), float(pair.unsharded[-1])
        size = whole_rms * math.sqrt(len(pair.unsharded)) if math.isfinite(whole_rms) else distance.size
        if distance.error > (allowed := self._allowance.relative() * size):
            comparison.report_values(pair, error_text(distance.error, allowed, distance.size))
            self._call_has_differed = comparison.is_over
        elif distance.error:
            self._notes.outputs_identical = False
            self._allowance.saw_output_error(distance.error / distance.size if distance.size else 0.0)

    def _perturb_terms(self, weight: Any) -> None:
        """Change the last bits of each rank's and each pass's gradient. Where those cancel, their sum moves far."""

        def perturb(gradient: Any) -> Any:
            if type(gradient) is not torch.Tensor or gradient.is_sparse:
                return None
            signs = torch.randint(2, gradient.shape, generator=self._signs, device="cpu").to(gradient) * 2 - 1
            return gradient + gradient * signs * 2 * measuring.roundoff(gradient.dtype)

        if weight.requires_grad and weight.is_leaf and id(weight) not in self._perturbed_weights:
            self._perturbed_weights[id(weight)] = weight
            weight.register_hook(perturb)

    def perturbed(self, module: Any, output: Any) -> Any:
        if self._comparison.role is Role.PERTURBED:
            for weight in module.parameters(recurse=False):
                self._perturb_terms(weight)
        is_plain = type(output) is torch.Tensor and output.is_floating_point() and not output.is_nested
        if self._comparison.role is not Role.PERTURBED or not is_plain:
            return output
        change = measuring.alternating_signs(output) * output.detach() * 2 * measuring.roundoff(output.dtype)
        return output + change.nan_to_num(0, 0, 0)

    def before_overflow_check(self, key: str, gradients: list[Any], passes: int, where: Where) -> None:
        self._steps.follow_overflow(key, gradients, passes, where)

    def gradients(self, weights: list[WeightInStep], held: list[Any], passes: int, where: Where) -> None:
        with self._comparison.reading_values():
            self._steps.check_gradients(weights, held, passes, where)

    def updates(self, weights: list[WeightInStep], where: Where) -> None:
        with self._comparison.reading_values():
            self._steps.check_updates(weights, where)

    def next_step(self, step: int) -> None:
        if step > self._notes.steps:
            self._end_step(at_end=False)
            self._notes.steps = step
            self._wait_for(step)

    def _end_step(self, at_end: bool) -> None:
        with self._comparison.reading_values():
            self._steps.check_all_were_stepped(self._notes.steps, at_end)
        self._notes.allowance = max(self._notes.allowance, self._allowance.relative())
        self._allowance.end_step()

    def saved(self, destination: Destination, tensors: dict[str, TensorPiece], where: Where) -> None:
        self._saves.check(destination, tensors, where)

    def share_random_state(self, key: str, where: Where) -> None:
        if (entry := self._tapes.own.entries.get(random_state.KEY + key)) is None:
            return
        is_after_call = key.startswith("after ")
        if not torch.equal(state := self._tapes.own.values(entry), random_state.current()):
            random_state.restore(state)
            self._random_mismatches += key != "start"
            if is_after_call and self._call_has_differed:  # The draws explain a difference that is reported already.
                self._notes.limits.append(_OTHER_DRAWS_IN_CALL)
            elif is_after_call:
                self.cannot_reproduce(_OTHER_DRAWS_IN_CALL)
            elif key.startswith(("before ", "weights|")) and not key.startswith("weights|0|"):
                self.cannot_reproduce(_OTHER_DRAWS_BETWEEN)
        if is_after_call:
            self._call_has_differed = False

    def reading(self, key: str, value: Any, where: Where) -> Any:
        entry = self._tapes.own.entries.get(key)
        return value if entry is None else type(value)(self._tapes.own.values(entry).item())

    def end(self) -> None:
        with torch.no_grad(), without_torch_function():
            self._saves.report()
            self._end_step(at_end=True)
        self._notes.gaps += [*self._tapes.own.gaps, *self._steps.gaps()]
        self._comparison.write_notes()
