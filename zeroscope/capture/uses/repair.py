"""`--keep-going`: gathers a weight for the one operator that lacks it, when every rank agrees."""

from __future__ import annotations

import hashlib
import os
import time
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map

from zeroscope.capture.allow import allowed
from zeroscope.capture.patches import Function
from zeroscope.capture.probe import Probe
from zeroscope.capture.uses.disguise import bare
from zeroscope.capture.uses.operators import Role
from zeroscope.capture.uses.witness import Touch
from zeroscope.capture.weight import Weight
from zeroscope.trace.catalog import System
from zeroscope.trace.events import REPAIR_GROUP, Access, Cause, Collective, Kind, State, Unrepaired

Noted = list[tuple[Touch, Access, Role]]
_DIGEST = 16


class CannotGoOn(BaseException):
    """Not an `Exception`, so that no handler in the program takes it for one of its own."""


class Repair:
    """Ranks agree through small files, so that the user's process groups get no collective but the gather."""

    def __init__(self, probe: Probe, directory: Path) -> None:
        self._probe = probe
        self._directory = directory
        self._rounds: dict[tuple[int, ...], int] = {}

    def is_due(self, noted: Noted, frame: Any) -> bool:
        accesses = {access for touch, access, _ in noted if touch.empty and touch.weight.layout.system is System.ZERO3}
        if accesses != {Access.SHAPE}:
            return bool(accesses) and not allowed.get()
        # Libraries look at a placeholder's size on purpose, and so does a test for emptiness.
        reader = self._probe.stacks.innermost(self._probe.stacks.take(frame))
        return reader is not None and reader.user and not reader.tests_for_empty and not allowed.get()

    def run(self, function: Function, args: Any, kwargs: Any, noted: Noted, operator: str) -> Any:
        """The operator's result with whole weights in the place of the empty tensors."""
        touches = {id(touch.tensor): touch for touch, *_ in noted if touch.empty}
        weights = sorted({touch.weight for touch in touches.values()}, key=lambda weight: weight.key)
        written = {touch.weight for touch, access, _ in noted if access is Access.WRITE and touch.empty}
        for touch, access, _ in noted:
            copy = touch.alias if touch.empty and touch.alias is not None and touch.alias.copy else None
            if copy is not None and (access is Access.WRITE or copy.changes != touch.weight.changes):
                self._stop(touch.weight, "the tensor is a copy of the placeholder, and its values cannot be had now")
        sizes_only = all(access is Access.SHAPE for touch, access, _ in noted if touch.empty)
        if sizes_only and not operator.endswith("_like"):
            return self._apply(function, args, kwargs, touches, meta=True)
        missing = self._gather(weights, operator)
        try:
            return self._apply(function, args, kwargs, touches, meta=False)
        finally:
            with self._probe.because(Cause.REPAIR):
                for weight in missing:
                    weight.layout.release(weight, updated=weight in written)

    def for_backward(self, weight: Weight, operator: str) -> None:
        """The weight stays gathered for its gradient. The step releases it, as it does all others."""
        self._gather([weight], f"backward of {operator}")

    def _apply(self, function: Function, args: Any, kwargs: Any, touches: dict[int, Touch], meta: bool) -> Any:
        def whole(value: Any) -> Any:
            touch = touches.get(id(value))
            if touch is None:
                return value
            tensor = touch.weight.tensor
            if meta:
                tensor = torch.empty(touch.weight.layout.shape(tensor), dtype=tensor.dtype, device="meta")
            for step in touch.alias.recipe if touch.alias is not None else ():
                if (tensor := step(tensor)) is None:
                    self._stop(touch.weight, "the tensor is one of several pieces of the placeholder")
            return tensor

        with self._probe.looking(), bare([touch.weight.tensor for touch in touches.values()]):
            return function(*tree_map(whole, args), **tree_map(whole, kwargs))

    def _gather(self, weights: list[Weight], operator: str) -> list[Weight]:
        missing = [weight for weight in weights if weight.state is not State.GATHERED]
        for weight in missing:
            if weight.state is State.IN_FLIGHT:
                self._stop(weight, "a prefetch has the weight in flight")
            self._agree(weight, operator)
            with self._probe.because(Cause.REPAIR):
                weight.layout.gather(weight)
        return missing

    def _agree(self, weight: Weight, operator: str) -> None:
        """Wait until the weight's other ranks stand at a use too. A wait in vain is a deadlock like any other."""
        journal, ranks = self._probe.journal, weight.layout.ranks(weight)
        number = self._rounds[ranks] = self._rounds.get(ranks, -1) + 1
        mine = hashlib.blake2b(f"{weight.key} {operator}".encode(), digest_size=_DIGEST).digest()
        name = hashlib.blake2b(repr(ranks).encode(), digest_size=6).hexdigest()
        with (self._directory / f"repairs-{name}-{journal.rank}").open("ab") as file:
            file.write(mine)
        stack = self._probe.stacks.take()
        meeting = Collective(journal.group(REPAIR_GROUP, ranks), "agreement", parameters=(weight.id,), purpose=operator)
        journal.emit(Kind.COLLECTIVE, number, meeting, stack)
        journal.emit(Kind.WAIT, number, meeting, stack)
        theirs = [_await(self._directory / f"repairs-{name}-{rank}", number) for rank in ranks]
        journal.emit(Kind.DONE, number, meeting, stack)
        if set(theirs) != {mine}:
            self._stop(weight, "the ranks stand at different uses")

    def _stop(self, weight: Weight, why: str) -> NoReturn:
        self._probe.journal.fact(Unrepaired(why, weight.id), self._probe.stacks.take(), weight.id)
        raise CannotGoOn(f"--keep-going cannot repair this use of {''.join(weight.names[:1])}: {why}")


def _await(path: Path, number: int) -> bytes:
    file, pause = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600), 0.0001
    try:
        while len(digest := os.pread(file, _DIGEST, number * _DIGEST)) < _DIGEST:
            time.sleep(pause := min(pause * 2, 0.02))
        return digest
    finally:
        os.close(file)
