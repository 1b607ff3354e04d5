"""What is done with a run's values. The sharded run records them, and the twin checks them."""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec import structs

from zeroscope.capture.model.regions import Region, TensorPiece
from zeroscope.simulate.twin.values.tape import Destination, Subject
from zeroscope.trace.twin_notes import Where
from zeroscope.trace.verification import Quantity


class WeightInStep(NamedTuple):
    """This rank's piece of a weight that an optimizer steps."""

    subject: Subject
    """That of its gradient."""
    shared: str
    """The same on all ranks that hold pieces of the weight."""
    region: Region
    values: Any
    gradient: Any


class Observer:
    """This one does nothing."""

    def state(self, subject: Subject, piece: TensorPiece | None, shared: str, where: Where, at_end: bool) -> None:
        """A weight or a buffer. `piece` is None if it cannot be read."""

    def call(self, subject: Subject, numbered: str, where: Where) -> None:
        """An outermost module call. `numbered` names it by its order alone, without its inputs."""

    def output(self, subject: Subject, piece: TensorPiece, sum_length: int, where: Where) -> None:
        """`sum_length` is that of the longest sum in the module itself."""

    def perturbed(self, module: Any, output: Any) -> Any:
        """What the program gets in place of a module's output."""
        return output

    def before_overflow_check(self, key: str, gradients: list[Any], passes: int, where: Where) -> None:
        """A loss scaler is about to look for infinities. Its decision follows as the reading of this key."""

    def gradients(self, weights: list[WeightInStep], held: list[Any], passes: int, where: Where) -> None:
        """`held` are the same gradients as the optimizer holds them, and `passes` the backward passes in them."""

    def updates(self, weights: list[WeightInStep], where: Where) -> None: ...

    def next_step(self, step: int) -> None:
        """An optimizer's step is over, and `step` begins."""

    def saved(self, destination: Destination, tensors: dict[str, TensorPiece], where: Where) -> None: ...

    def share_random_state(self, key: str, where: Where) -> None:
        """A point at which the twin takes over the random state of the sharded run."""

    def reading(self, key: str, value: Any, where: Where) -> Any:
        """Of a clock or a memory counter. The twin gets that of the sharded run."""
        return value

    def gap(self, what: str, where: Where) -> None:
        """Something that cannot be compared."""

    def end(self) -> None: ...


class Reference:
    """The run that has its sharding switched off, as the patches that do so see it."""

    has_tensor_parallelism = False
    """If so, an output of the sharded run may be a slice."""

    def expect_other_initial_values(self) -> None:
        """Weights that have not been compared yet may have been drawn in another order."""

    def expect_other_initial_values_if_seeds_differ(self) -> None:
        """Sharding keeps a part of each rank's own initial values, where the twin takes all from rank 0."""

    def cannot_reproduce(self, why: str) -> None:
        """From here on, it may compute something else than the sharded program, even if that is right."""

    def cannot_reproduce_printing(self, why: str) -> None: ...


def update_of(gradient: Subject) -> Subject:
    return structs.replace(gradient, quantity=Quantity.UPDATE, key=f"update of {gradient.key}")
