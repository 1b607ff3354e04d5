"""What analysis derives from a run. It is plain data, so that a file can carry it to the viewer."""

from __future__ import annotations

from enum import StrEnum

from zeroscope.trace.catalog import Frame, Record, Shape
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.edits import Hunk
from zeroscope.trace.events import JobStage, Phase, Sample
from zeroscope.trace.memory import Fit, Part, Parts


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Moment(Record, frozen=True):
    """An event, by its rank and its index there."""

    rank: int
    position: int


class Label(StrEnum):
    """The labels of places that analysis itself looks for. Any other is only shown."""

    LED_TO = "led to"
    MAY_HAVE_LED_TO = "may have led to"


class Place(Record, frozen=True):
    """One line of a finding's story, read as `label`, `text`, then where."""

    label: str
    """Such as `partitioned`, `released`, `last gathered` or `led to`."""
    text: str
    frame: Frame | None = None
    moment: Moment | None = None


class Side(Record, frozen=True):
    """What one set of ranks did where the ranks disagree."""

    ranks: tuple[int, ...]
    text: str
    stack: tuple[Frame, ...] = ()
    moment: Moment | None = None


class Advice(Record, frozen=True):
    text: str
    code: str = ""
    hunks: tuple[Hunk, ...] = ()
    """Where it is an edit of the user's source: the lines that it replaces. `code` is then what takes their place."""


class Finding(Record, frozen=True, omit_defaults=False):
    """One cause, however many weights, steps and ranks it hit."""

    kind: str
    severity: Severity
    title: str
    ranks: tuple[int, ...]
    model: str | None = None
    parameters: tuple[str, ...] = ()
    site: Frame | None = None
    stack: tuple[Frame, ...] = ()
    """Outermost first. `site` is one of them; library frames may follow it."""
    label: str = ""
    """What was seen at the site, to stand beside the marked expression."""
    why: str = ""
    """The sentence for `cause`. It is for people: code goes by `cause`."""
    places: tuple[Place, ...] = ()
    sides: tuple[Side, ...] = ()
    advice: tuple[Advice, ...] = ()
    step: int = 0
    """-1 where it is not known."""
    count: int = 1
    """Its events, over all weights and ranks."""
    moments: tuple[Moment, ...] = ()
    """Its first event on each rank, lowest rank first."""
    parameter_ids: tuple[int, ...] = ()
    repaired: bool = False
    cause: FindingCause = FindingCause.UNKNOWN
    times: int = 0
    """How often its line ran on one rank; 0 where that is not known."""
    minor: bool = False
    """A note that asks nothing of the user. The text and Markdown reports leave it out."""

    def __repr__(self) -> str:
        where = f"; {self.site.place}" if self.site else ""
        return f"<Finding {self.severity}[{self.kind}]: {self.title}{where}>"


class Largest(Record, frozen=True, omit_defaults=False):
    """Like tensors that the device held at its peak."""

    part: Part
    count: int
    nbytes: int
    """Of all of them."""
    shape: Shape
    dtype: str
    module: str
    site: Frame | None
    """The line that made them, which may be a library's. None for what autograd made in backward."""


class Traffic(Record, frozen=True, omit_defaults=False):
    """One sort of collective in each of some steps. Step -1 is all that comes before the first forward."""

    first_step: int
    last_step: int
    operation: str
    calls: int
    nbytes: int
    """The size of the wholes: what gathers yield, what reductions take."""


class MemoryAccount(Record, frozen=True, omit_defaults=False):
    """What a dry run found a rank to need."""

    headline: str
    peak_bytes: int
    parts: Parts
    """On the device at its peak."""
    host_peak_bytes: int
    host_parts: Parts
    gpu_memory: int | None
    fits: bool | None
    """None without `gpu_memory`, where the run does not tell, and where it is tight."""
    step: int
    phase: Phase
    time: int
    module: str
    site: Frame | None
    largest: tuple[Largest, ...]
    traffic: tuple[Traffic, ...]
    left_out: str
    samples: tuple[Sample, ...] = ()
    outcome: Fit = Fit.UNKNOWN
    reserved_bytes: int | None = None
    """The allocator's peak, with its cache. None where only tensors were counted."""
    overhead_bytes: int = 0
    """The CUDA context and NCCL's buffers."""
    batch: tuple[int, ...] = ()
    """The shape of the model's largest first input."""


class CheckResult(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_REACHED = "not reached"


class Check(Record, frozen=True, omit_defaults=False):
    stage: JobStage
    result: CheckResult
    detail: str


class Checklist(Record, frozen=True, omit_defaults=False):
    """What a rehearsal ran."""

    checks: tuple[Check, ...]
    changes: tuple[tuple[str, str], ...]
    """What was made smaller: labels with their sentences."""
    never_ran: tuple[Frame, ...]
    more_never_ran: int


class Verdict(Record, frozen=True, omit_defaults=False):
    analyser: str
    """The version of zeroscope that analysed the run."""
    findings: tuple[Finding, ...] = ()
    """Root cause first; notes last."""
    ignored: tuple[Finding, ...] = ()
    """Those that `allow()` or `--ignore` set aside."""
    watched: tuple[str, ...] = ()
    """Sentences on what was checked."""
    unseen: tuple[str, ...] = ()
    """Sentences on what was not. A report gives these first."""
    failed: bool = False
    """The program did not finish, or a finding fails the run."""
    sentences: tuple[str, ...] = ()
    """Templates that tell events in words; see `zeroscope.analysis.explain.event_text`."""
    checked: bool = True
    """False for a run that sharded nothing and stepped nothing."""
    stopped: bool = False
    """Recording stopped before the program did."""
    memory: MemoryAccount | None = None
    checklist: Checklist | None = None
