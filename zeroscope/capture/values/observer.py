"""What is done with a run's values. The sharded run records them, and the twin checks them."""

from __future__ import annotations

import math
from typing import Any, Final, Protocol

import torch
from msgspec import structs

from zeroscope.capture.values.pieces import Piece, Stepped
from zeroscope.capture.values.tape import Subject
from zeroscope.trace.twin_notes import Where
from zeroscope.trace.verification import Quantity

_SAMPLES: Final = 1024

Step = tuple[Subject, Stepped, str]
"""A weight in an optimizer's step, with the name that its pieces share across ranks."""


class Observer(Protocol):
    def state(self, subject: Subject, piece: Piece | None, shared: str, where: Where, last: bool) -> None:
        """A weight or a buffer. `last`: the program has ended."""

    def call(self, subject: Subject, numbered: str, where: Where) -> None:
        """An outermost module call. `numbered` is its key by order alone."""

    def output(self, subject: Subject, piece: Piece, terms: int, where: Where) -> None:
        """`terms` is the length of the longest sum in the module itself."""

    def rounded(self, output: Any) -> Any:
        """What the program gets in place of a module's output."""

    def gradients(self, steps: list[Step], where: Where) -> None: ...

    def updates(self, steps: list[Step], where: Where) -> None: ...

    def saved(self, file: str, tensors: list[tuple[Subject, Piece]], where: Where) -> None: ...

    def align(self, key: str, where: Where) -> None:
        """A point at which the twin takes over the random state of the sharded run."""

    def reading(self, key: str, value: Any, where: Where) -> Any:
        """A clock's or a memory counter's. The twin gets that of the sharded run."""

    def gap(self, what: str, where: Where) -> None:
        """Something that is not compared."""

    def end(self) -> None: ...


def sample(values: Any) -> Any:
    """Evenly spaced elements, then the root mean square of all, which any element that is not finite spoils."""
    flat = values.reshape(-1)
    stride = -(-len(flat) // _SAMPLES) | 1  # An even one would keep to some columns.
    exact = torch.float64 if flat.device.type == "cpu" else torch.float32
    size = torch.linalg.vector_norm(flat.to(exact)) / math.sqrt(max(len(flat), 1))
    return torch.cat([flat[::stride].to(exact), size.view(1)]).cpu().double()


def update_of(subject: Subject) -> Subject:
    return structs.replace(subject, quantity=Quantity.UPDATE, key=f"update of {subject.key}")
