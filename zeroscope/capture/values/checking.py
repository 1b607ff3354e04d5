"""The twin's part: it compares each value with the sharded run's, and takes that over while the two are equal.

Adam turns the rounding in a gradient of zero into a full step, so two right runs drift apart. Taking the sharded
run's gradients and weights over keeps each comparison to one step. After a difference, the twin goes its own way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from zeroscope.capture.torch_compat import without_torch_function
from zeroscope.capture.values import random_state
from zeroscope.capture.values.allowance import Allowance, drawn_alike, rms, roundoff
from zeroscope.capture.values.differences import Differences, describe, reversed_signs
from zeroscope.capture.values.observer import Step, sample, update_of
from zeroscope.capture.values.pieces import Piece
from zeroscope.capture.values.tape import FULL, Entry, Subject, Tapes
from zeroscope.trace.twin_notes import ROUNDED, Where
from zeroscope.trace.verification import Quantity

_ULPS = 4
"""A program may add something to a weight and subtract it again, as LoRA's merge does."""
_OPTIMIZER_ROUNDINGS = 16
"""Fused and vectorised kernels round an update's few operations in other ways."""


class Checking:
    def __init__(self, folder: Path, run: int, rank: int, ranks: int, suspects: frozenset[str]) -> None:
        self._tapes, self._suspects, self._jitters = Tapes(folder, rank, ranks), suspects, run == ROUNDED
        self._entries = self._tapes.own.entries
        self._allowance = Allowance(ranks)
        self.differences = Differences(folder, run, rank)
        self._notes = self.differences.notes
        self._draws = 0
        self._first_draws = False
        self._draws_at: dict[str, int] = {}
        self._before: dict[str, Any] = {}
        self._saves: dict[str, Callable[[], None] | None] = {}
        self._unstepped = {key for key, one in self._entries.items() if one.subject.quantity is Quantity.GRADIENT}
        self._step = 0
        self._unsure_call = False
        self._has_fp16 = False
        self.slices = False
        """The sharded run has tensor parallelism, so a module's output may be a slice."""
        self._notes.gaps += [key.removeprefix("gap|") for key in self._entries if key.startswith("gap|")]
        self._cut_at = math.inf
        if full := self._entries.get(FULL):
            self._cut_at = full.where.step
            self._notes.gaps.append(f"step {full.where.step} and later ones, for want of room in the temporary folder")

    def redrawn_at_first_use(self) -> None:
        """Weights that are yet to be met may have been drawn in another way."""
        self._first_draws = True

    def redrawn_if_seeds_differ(self) -> None:
        """Sharding has kept a part of each rank's own initial values."""
        self._first_draws = self._first_draws or self._tapes.seeds_differ

    def doubt(self, why: str) -> None:
        if why not in self._notes.doubts and not self.differences.is_over:
            self._notes.doubts.append(why)

    def doubt_printed(self, why: str) -> None:
        self._notes.printed_doubts.append(why)

    def gap(self, what: str, where: Where) -> None:
        if what not in self._notes.gaps:
            self._notes.gaps.append(what)

    def _entry(self, subject: Subject, where: Where) -> Entry | None:
        if where.step != self._step:
            self._step = where.step
            self._notes.allowance = max(self._notes.allowance, self._allowance.computed())
            self._allowance.end_step()
        return None if self.differences.is_over or where.step >= self._cut_at else self._entries.get(subject.key)

    def _pair(self, entry: Entry, piece: Piece, needs_finding: bool = False) -> tuple[Any, Any] | None:
        """The sharded run's values and the twin's. None if their shapes differ, which is then reported."""
        ours = piece.values.reshape(-1).cpu()
        if entry.cut is not None and entry.cut.whole != piece.cut.whole:
            self.differences.add(
                entry, f"of shape {list(entry.cut.whole)}", f"of shape {list(piece.cut.whole)}", needs_finding
            )
            return None
        return self._tapes.assemble(entry, piece.cut, ours), ours

    def _elementwise(self, entry: Entry, theirs: Any, ours: Any) -> Any:
        """The allowance for each element of a tensor that the program keeps."""
        size = ours.double().abs().nan_to_num(0, 0, 0)
        share = _ULPS * max(roundoff(getattr(torch, entry.dtype)), roundoff(ours.dtype))
        if entry.subject.quantity is not Quantity.WEIGHT and share:
            share = max(share, self._notes.allowance, self._allowance.computed())  # It may hold statistics.
        return share * (size + rms(size))

    def state(self, subject: Subject, piece: Piece | None, shared: str, where: Where, last: bool) -> None:
        entry = self._entry(subject, where)
        if entry is None or piece is None or (pair := self._pair(entry, piece, last)) is None:
            return
        theirs, ours = pair
        name = subject.key.partition("|")[2]
        may_be_redrawn = self._draws > self._draws_at.get(name, -self._first_draws)
        self._draws_at[name] = self._draws
        self._has_fp16 |= ours.dtype is torch.float16
        if self.differences.is_identical(entry, theirs, ours):
            return
        allowed = self._elementwise(entry, theirs, ours)
        if may_be_redrawn and not last and subject.name not in self._suspects:
            far = (theirs - ours).abs() > allowed
            if drawn_alike(theirs[far], ours[far]) and not self._tapes.replicas_differ(entry):
                self._notes.redrawn += 1
                allowed = torch.full_like(allowed, math.inf)
        if self.differences.check_elements(entry, theirs, ours, allowed, piece.cut, needs_finding=last) and not last:
            piece.values.copy_(theirs.view(piece.values.shape))

    def call(self, subject: Subject, numbered: str, where: Where) -> None:
        self._allowance.begin_pass()
        if self._entry(subject, where) or self.differences.is_over or where.step >= self._cut_at:
            return
        if (other := self._tapes.own.by_shared.get(numbered)) is not None:
            if not self._notes.exact:
                self.doubt("rounding may have tipped a choice, such as that of the next token")
            if self.slices:
                self.doubt("under tensor parallelism, the program may cut its inputs by hand")
            self.differences.add(other, other.subject.name, subject.name)

    def output(self, subject: Subject, piece: Piece, terms: int, where: Where) -> None:
        if (entry := self._entry(subject, where)) is None or entry.cut is None:
            return
        self._allowance.meet(piece.values.dtype, terms or max(piece.cut.whole, default=1))
        self._has_fp16 |= piece.values.dtype is torch.float16
        if entry.cut.whole != piece.cut.whole:
            if not self.slices:
                self._pair(entry, piece)
            return
        theirs, ours = self._tapes.own.values(entry), sample(piece.values)
        if not self.differences.is_identical(entry, theirs, ours):
            share = self._allowance.computed()
            size = float(ours[-1]) if math.isfinite(ours[-1]) else rms(ours.nan_to_num(0, 0, 0))
            error = self.differences.check_norm(entry, theirs, ours, share * size * math.sqrt(len(ours)), piece.cut)
            self._allowance.carried = max(self._allowance.carried, error)
            self._unsure_call = self.differences.is_over

    def rounded(self, output: Any) -> Any:
        if self._jitters and type(output) is torch.Tensor and output.is_floating_point() and not output.is_nested:
            return output + (reversed_signs(output) * output.detach() * 2 * roundoff(output.dtype)).nan_to_num(0, 0, 0)
        return output

    def gradients(self, steps: list[Step], where: Where) -> None:
        squares = sum(rms(part.gradient) ** 2 * part.gradient.numel() for _, part, _ in steps)
        typical = math.sqrt(squares / max(sum(part.gradient.numel() for _, part, _ in steps), 1))
        for subject, part, _ in steps:
            entry = self._entry(subject, where) or self._elsewhere(subject, where)
            self._unstepped.discard(subject.key)
            if entry is None:
                self._unmatched(subject, part.gradient, where)
                continue
            if (pair := self._pair(entry, Piece(part.cut, part.gradient))) is None:
                continue
            theirs, ours = pair
            if not self.differences.is_identical(entry, theirs, ours):
                self._allowance.meet(ours.dtype)
                allowed = self._allowance.gradient(rms(ours), len(ours), typical if math.isfinite(typical) else 0)
                self.differences.check_norm(entry, theirs, ours, allowed, part.cut)
                if not self.differences.is_over:
                    part.gradient.copy_(theirs.view(part.gradient.shape))
            if self._jitters:
                part.gradient.mul_(1 + reversed_signs(part.gradient) * 2 * roundoff(part.gradient.dtype))
            self._before[subject.key] = part.values.reshape(-1).to("cpu", copy=True)

    def _elsewhere(self, subject: Subject, where: Where) -> Entry | None:
        """Under ZeRO 1 and 2 and FSDP1, a rank steps no part of some weights."""
        return None if self.differences.is_over or where.step >= self._cut_at else self._tapes.on_other(subject, where)

    def _unmatched(self, subject: Subject, gradient: Any, where: Where) -> None:
        near = self._tapes.last_in(where.step)
        if near is not None and where.step < self._cut_at and not self._notes.gaps and bool(gradient.any()):
            self._doubt_overflow()
            entry = Entry(update_of(subject), near.where)
            self.differences.add(entry, "left out", f"made, from a gradient of {describe(gradient)}", if_ended=True)

    def _doubt_overflow(self) -> None:
        if self._has_fp16:
            self.doubt("in fp16, rounding can make one run overflow and skip a step that the other takes")

    def updates(self, steps: list[Step], where: Where) -> None:
        for subject, part, _ in steps:
            before, update = self._before.pop(subject.key, None), update_of(subject)
            entry = self._entry(update, where) or self._elsewhere(update, where)
            if entry is None or before is None or (pair := self._pair(entry, Piece(part.cut, part.values))) is None:
                continue
            theirs, ours = pair
            if not self.differences.is_identical(entry, theirs, ours):
                unit = max(roundoff(getattr(torch, entry.dtype)), roundoff(ours.dtype))
                change = (ours.double() - before).abs().nan_to_num(0, 0, 0)
                allowed = unit * (_ULPS * (before.abs() + change) + _OPTIMIZER_ROUNDINGS * (change + rms(change)))
                if self.differences.check_elements(entry, theirs, ours, allowed, part.cut, origin=before):
                    part.values.copy_(theirs.view(part.values.shape))

    def saved(self, file: str, tensors: list[tuple[Subject, Piece]], where: Where) -> None:
        """Only what a file holds in the end counts, so the difference waits for the end."""
        self._saves[file] = None
        for subject, piece in tensors:
            if (entry := self._entry(subject, where)) is not None and (report := self._unlike(entry, piece)):
                self._saves[file] = report
                return

    def _unlike(self, entry: Entry, piece: Piece) -> Callable[[], Any] | None:
        add, cut = self.differences.add, entry.cut or piece.cut
        shapes = f"of shape {list(cut.whole)}", f"of shape {list(piece.cut.whole)}"
        if cut.whole != piece.cut.whole:
            return lambda: add(entry, *shapes, needs_finding=math.prod(cut.whole) > 0, late=True)
        if not self._tapes.is_complete(entry):
            return lambda: add(
                entry, f"only {list(cut.size)} of {list(cut.whole)}", shapes[1], needs_finding=True, late=True
            )
        ours = piece.values.reshape(-1).to("cpu", copy=True)
        theirs = self._tapes.assemble(entry, piece.cut, ours)
        if self.differences.is_identical(entry, theirs, ours):
            return None
        allowed = self._elementwise(entry, theirs, ours)
        if bool(((theirs - ours).abs() <= allowed).all()):
            return None
        return lambda: self.differences.check_elements(entry, theirs, ours, allowed, piece.cut, late=True)

    def align(self, key: str, where: Where) -> None:
        entry = self._entries.get(f"random|{key}")
        if entry is None:
            return
        theirs = self._tapes.own.values(entry)
        if not torch.equal(theirs, random_state.current()):
            random_state.restore(theirs)
            self._draws += key != "start"
            why = "the two runs drew different random numbers, as dropout does on a slice of a tensor"
            if key.startswith("after ") and (self._unsure_call or not self.differences.is_over):
                self._notes.doubts += [why] * (why not in self._notes.doubts)
            elif key.startswith("before ") or (key.startswith("weights|") and not key.startswith("weights|0|")):
                self.doubt("the two runs drew different random numbers between two module calls")
        self._unsure_call &= not key.startswith("after ")

    def reading(self, key: str, value: Any, where: Where) -> Any:
        entry = self._entries.get(key)
        return value if entry is None else type(value)(self._tapes.own.values(entry).item())

    def end(self) -> None:
        with torch.no_grad(), without_torch_function():
            for report in filter(None, self._saves.values()):
                report()
            entries = (self._entries[key] for key in self._unstepped if not self.differences.is_over)
            for entry in sorted(entries, key=lambda one: one.where.time):
                if entry.where.step < self._cut_at and bool((gradient := self._tapes.own.values(entry)).any()):
                    self._doubt_overflow()
                    update = Entry(update_of(entry.subject), entry.where)
                    self.differences.add(
                        update, f"made, from a gradient of {describe(gradient)}", "left out", if_ended=True
                    )
                    break
        self._notes.allowance = max(self._notes.allowance, self._allowance.computed())
        self.differences.write()
