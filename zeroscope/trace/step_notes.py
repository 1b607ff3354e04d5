"""What each rank of a `--verify` notes of its steps, for the comparison of several ranks with one."""

from __future__ import annotations

from pathlib import Path
from typing import Final, NamedTuple

import msgspec
from msgspec import Struct

from zeroscope.trace.catalog import Frame, Record, Shape
from zeroscope.trace.twin_notes import Role, Where

COMPARED_STEPS: Final = 16
"""Batches, losses and gradients are noted for this many steps, and the learning rate for all."""


class Term(Record, frozen=True):
    """A sum or a mean that the loss is a linear function of."""

    operator: str
    weight: float
    """What backward gave each of its summands, such as 1/21 for a mean of 21 tokens."""
    mean_of: int = 0
    """The number of summands if it is a mean, and 0 for a sum."""


class Backward(Struct):
    where: Where
    terms: dict[int, Term] = {}
    """By their order in the loss's graph."""


class InputSums(NamedTuple):
    """Of the numbers in a model's inputs. They add up over ranks, in whatever order or dimension a batch is cut."""

    numbers: int = 0
    total: float = 0.0
    squares: float = 0.0

    def plus(self, other: InputSums) -> InputSums:
        return InputSums(self.numbers + other.numbers, self.total + other.total, self.squares + other.squares)


class GradientSample(Record, frozen=True):
    """Those of a gradient's evenly spaced elements that one rank holds."""

    model: str
    name: str
    shape: Shape
    indices: bytes
    """Each element's number among the samples, in one byte."""
    values: bytes
    """In float32."""


class Step(Struct):
    inputs: InputSums = InputSums()
    backwards: list[Backward] = []
    gradients: dict[str, GradientSample] = {}
    """By a key that is the same in both runs."""
    draws_in_forward: bool = False
    has_batch_norm: bool = False


class StepNotes(Struct):
    steps: dict[int, Step] = {}
    rates: list[list[float]] = []
    """For each optimizer, its largest learning rate at each of its steps."""
    scheduler_moves: int = 0
    scheduler_site: Frame | None = None
    optimizer_site: Frame | None = None
    # The rest is of the one rank alone.
    roundoff: float = 0.0
    """That of the coarsest dtype that the run computes in."""
    was_fed: bool = False
    """It was given a batch or a random draw in place of its own."""
    made_up_inputs: bool = False
    """Each rank drew a batch of random numbers for itself."""
    padded_steps: list[int] = []
    """Those in which it had the ranks' samples, padded to another length."""
    limits: list[str] = []
    """Why it may compute something else than the ranks, even if the program is right."""


def step_notes_path(folder: Path, role: Role, rank: int) -> Path:
    return folder / f"steps-{role}-{rank}"


def write_step_notes(path: Path, notes: StepNotes) -> None:
    path.with_suffix(".new").write_bytes(msgspec.msgpack.encode(notes))
    path.with_suffix(".new").replace(path)


def read_step_notes(path: Path) -> StepNotes:
    return msgspec.msgpack.decode(path.read_bytes(), type=StepNotes) if path.exists() else StepNotes()
