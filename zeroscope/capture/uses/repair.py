"""`--keep-going`: gathers a weight for the one operator that lacks it, when every rank agrees."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.operators import Role
from zeroscope.capture.uses.subclass import untraced
from zeroscope.capture.uses.use_recorder import Operand
from zeroscope.patching.patches import Function
from zeroscope.trace.events import (
    REPAIR_GROUP,
    Access,
    Cause,
    Collective,
    Kind,
    Purpose,
    State,
    Unrepaired,
)

Noted = list[tuple[Operand, Access, Role]]
_DIGEST = 16


class RepairFailed(BaseException):
    """Not an `Exception`, so that no handler in the program takes it for one of its own."""


class Repair:
    """Ranks agree through small files, so that the user's process groups get no collective but the gather."""

    def __init__(self, context: Context, directory: Path) -> None:
        self._context = context
        self._directory = directory
        self._rounds: dict[tuple[int, ...], int] = {}

    def is_due(self, noted: Noted, takes_size: Callable[[], bool]) -> bool:
        accesses = {
            access
            for operand, access, _ in noted
            if operand.empty and operand.weight.layout.capabilities.has_placeholders
        }
        if accesses != {Access.SHAPE}:
            return bool(accesses) and not allowed.get()
        return takes_size() and not allowed.get()

    def run(self, function: Function, args: Any, kwargs: Any, noted: Noted, operator: str) -> Any:
        """The operator's result with whole weights in the place of the empty tensors."""
        traced = {id(operand.tensor): operand for operand, *_ in noted if operand.empty}
        weights = sorted({operand.weight for operand in traced.values()}, key=lambda weight: weight.key)
        written = {operand.weight for operand, access, _ in noted if access is Access.WRITE and operand.empty}
        for operand, access, _ in noted:
            copy = operand.alias if operand.empty and operand.alias is not None and operand.alias.copy else None
            if copy is not None and (access is Access.WRITE or copy.changes != operand.weight.changes):
                self._stop(
                    operand.weight, "the tensor was copied from the empty placeholder, so it has no values to restore"
                )
        sizes_only = all(access is Access.SHAPE for operand, access, _ in noted if operand.empty)
        if sizes_only and not operator.endswith("_like"):
            return self._apply(function, args, kwargs, traced, meta=True)
        missing = self._gather(weights, operator)
        try:
            return self._apply(function, args, kwargs, traced, meta=False)
        finally:
            with self._context.because(Cause.REPAIR):
                for weight in missing:
                    weight.layout.release(weight, updated=weight in written)

    def for_backward(self, weight: Weight, operator: str) -> None:
        """The weight stays gathered for its gradient. The step releases it, as it does all others."""
        self._gather([weight], f"backward of {operator}")

    def _apply(self, function: Function, args: Any, kwargs: Any, traced: dict[int, Operand], meta: bool) -> Any:
        def whole(value: Any) -> Any:
            operand = traced.get(id(value))
            if operand is None:
                return value
            tensor = operand.weight.tensor
            if meta:
                tensor = torch.empty(operand.weight.layout.shape(tensor), dtype=tensor.dtype, device="meta")
            if operand.alias is not None:
                for step in operand.alias.recipe:
                    if (tensor := step(tensor)) is None:
                        self._stop(
                            operand.weight, "the tensor comes from splitting the empty placeholder, as `chunk` does"
                        )
            return tensor

        with self._context.inspecting(), untraced([operand.weight.tensor for operand in traced.values()]):
            return self._context.boundary.forwarding(function)(*tree_map(whole, args), **tree_map(whole, kwargs))

    def _gather(self, weights: list[Weight], operator: str) -> list[Weight]:
        missing = [weight for weight in weights if weight.state is not State.GATHERED]
        for weight in missing:
            if weight.state is State.IN_FLIGHT:
                self._stop(weight, "a prefetch has the weight in flight")
            self._agree(weight, operator)
            with self._context.because(Cause.REPAIR):
                weight.layout.gather(weight)
        return missing

    def _agree(self, weight: Weight, operator: str) -> None:
        """Wait until the weight's other ranks stand at a use too. A wait in vain is a deadlock like any other."""
        recorder, ranks = self._context.recorder, weight.layout.ranks(weight)
        number = self._rounds[ranks] = self._rounds.get(ranks, -1) + 1
        mine = hashlib.blake2b(f"{weight.key} {operator}".encode(), digest_size=_DIGEST).digest()
        name = hashlib.blake2b(repr(ranks).encode(), digest_size=6).hexdigest()
        with (self._directory / f"repairs-{name}-{recorder.rank}").open("ab") as file:
            file.write(mine)
        stack = self._context.stacks.take()
        meeting = Collective(
            recorder.group(REPAIR_GROUP, ranks), "agreement", parameters=(weight.id,), purpose=Purpose(operator)
        )
        recorder.emit(Kind.COLLECTIVE, number, meeting, stack)
        recorder.emit(Kind.WAIT, number, meeting, stack)
        theirs = [_await(self._directory / f"repairs-{name}-{rank}", number) for rank in ranks]
        recorder.emit(Kind.DONE, number, meeting, stack)
        if set(theirs) != {mine}:
            self._stop(weight, "the ranks stand at different uses")

    def _stop(self, weight: Weight, why: str) -> NoReturn:
        self._context.recorder.fact(Unrepaired(why, weight.id), self._context.stacks.take(), weight.id)
        raise RepairFailed(f"--keep-going cannot repair this use of {''.join(weight.names[:1])}: {why}")


def _await(path: Path, number: int) -> bytes:
    file, pause = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600), 0.0001
    try:
        while len(digest := os.pread(file, _DIGEST, number * _DIGEST)) < _DIGEST:
            time.sleep(pause := min(pause * 2, 0.02))
        return digest
    finally:
        os.close(file)
