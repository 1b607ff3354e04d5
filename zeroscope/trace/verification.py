"""What came of comparing a run with its unsharded twin, and with the program on one rank."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum

from msgspec import structs

from zeroscope.trace.catalog import Frame, Record
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.verdict import Moment


class Outcome(StrEnum):
    EQUAL = "equal"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


class Quantity(StrEnum):
    """What is compared."""

    WEIGHT = "weight"
    BUFFER = "buffer"
    INPUT = "input"
    OUTPUT = "output"
    GRADIENT = "gradient"
    UPDATE = "update"
    PRINTED = "printed"
    SAVED = "saved"
    ENDING = "ending"
    SCHEDULE = "schedule"


class Difference(Record, frozen=True):
    """One quantity at one place of the sharded run, with its value there and in the run that it is compared with."""

    quantity: Quantity
    rank: int
    step: int
    sharded: str
    unsharded: str
    model: str = ""
    module: str = ""
    name: str = ""
    """The dotted name of a weight or a buffer, or a saved tensor's key."""
    file: str = ""
    """Where it was saved."""
    measure: str = ""
    """How far apart the two are, and how far rounding could have put them."""
    site: Frame | None = None
    moment: Moment | None = None
    on_one_rank: bool = False
    """The other run is the program on one rank, and not the twin."""
    cause: FindingCause = FindingCause.UNKNOWN
    """If it is known, the difference is a `world-size-mismatch`, and `measure` is the cause's sentence."""


class Verification(Record, frozen=True):
    outcome: Outcome
    summary: str
    """One sentence: what was equal, what differed first, or why nothing can be said."""
    first: Difference | None = None
    printed: Difference | None = None
    """The first printed line that differs, from `first` on."""
    not_finite: Difference | None = None
    """The sharded run's first NaN or infinity."""
    schedule: Difference | None = None
    """How the learning rate differs on one rank, if that is not `first`."""
    against: str = "the unsharded run"
    """What the outcome is about, in words that follow "equal to"."""

    @property
    def headline(self) -> str:
        words = {Outcome.EQUAL: f"equal to {self.against}", Outcome.DIFFERENT: f"different from {self.against}"}
        return words.get(self.outcome, self.outcome)

    @property
    def differences(self) -> dict[str, Difference]:
        fields = structs.asdict(self)
        return {name: field for name, field in fields.items() if isinstance(field, Difference)}

    def moved(self, move: Callable[[Moment], Moment | None]) -> Verification:
        known = self.differences
        return structs.replace(
            self,
            **{
                name: structs.replace(found, moment=found.moment and move(found.moment))
                for name, found in known.items()
            },
        )
