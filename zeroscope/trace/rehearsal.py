"""What a rehearsal changed in the job, and what came of stopping the job and starting it again."""

from __future__ import annotations

from enum import StrEnum
from typing import Final

from zeroscope.trace.catalog import Frame, Record
from zeroscope.trace.verdict import Finding

GENERATED_TOKENS: Final = "generated tokens"
LOADER_ROWS: Final = "rows of a data loader"


class Cut(Record, frozen=True):
    """A size or a count that the rehearsal made smaller."""

    what: str
    true: int
    used: int


class ShrunkModel(Record, frozen=True):
    class_name: str
    true_numel: int
    numel: int
    widths: tuple[Cut, ...] = ()
    """By the names of the configuration's fields."""
    depths: tuple[Cut, ...] = ()


class LoopEnd(StrEnum):
    """Why a hand-written training loop was ended."""

    ALL_SEEN = "all seen"
    BUDGET = "budget"
    ASKED = "asked"


class EndedLoop(Record, frozen=True):
    site: Frame
    steps: int
    why: LoopEnd


class Restored(StrEnum):
    """What a resumed job is compared in. The order is that of the report."""

    WEIGHTS = "weights"
    OPTIMIZER_STATE = "optimizer state"
    STEP_COUNT = "step count"
    LEARNING_RATE = "learning rate"
    BATCHES = "batches"
    SHUFFLING = "shuffling"
    RANDOM_STATE = "random state"


class ResumeDifference(Record, frozen=True):
    what: Restored
    ranks: tuple[int, ...]
    subject: str
    """The value that differs, in words."""
    went_on: str
    resumed: str
    model: str = ""
    names: tuple[str, ...] = ()
    """Of the weights or buffers."""


class ResumeOutcome(StrEnum):
    NOT_TRIED = "not tried"
    """No checkpoint was followed by another step."""
    STARTS_OVER = "starts over"
    """Started again, the job did not read its checkpoint."""
    NO_STEP = "no step"
    """Started again, the job ended before its first step."""
    COMPARED = "compared"


class Resume(Record, frozen=True):
    outcome: ResumeOutcome = ResumeOutcome.NOT_TRIED
    step: int = 0
    """The optimizer steps before the checkpoint."""
    steps_compared: int = 0
    checkpoint: str = ""
    saved_at: Frame | None = None
    loaded_at: Frame | None = None
    differences: tuple[ResumeDifference, ...] = ()
    findings: tuple[Finding, ...] = ()
    """The errors and warnings of the run that was started again. Its events are not kept."""
    unseen: tuple[str, ...] = ()
    """Why that run was not made or ended early, if no finding says so."""
    under_trainer: bool = False
    """Transformers' `Trainer` wrote the checkpoint."""


class Rehearsal(Record, frozen=True):
    shrunk: tuple[ShrunkModel, ...] = ()
    cuts: tuple[Cut, ...] = ()
    """Of the schedule and the data."""
    ended_loops: tuple[EndedLoop, ...] = ()
    taken_early: tuple[Frame, ...] = ()
    """Periodic branches that were taken once before their step."""
    passed_over: tuple[Frame, ...] = ()
    """Assertions on a length that failed once the data had been cut."""
    resume: Resume = Resume()
    never_ran: tuple[Frame, ...] = ()
    """The user's lines that touch a model, a checkpoint or a collective, and that no rank ran."""
    limit: str = ""
    """Why the exception that ended the program may come of the rehearsal, and not of a fault."""
