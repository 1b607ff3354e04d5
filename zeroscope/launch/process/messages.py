"""What the launcher, the fork server, a run's agent and its ranks tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroscope.trace.twin_notes import Verifying

if TYPE_CHECKING:
    from zeroscope.launch.program.targets import Program
    from zeroscope.simulate.sandbox.settings import Sandbox
    from zeroscope.trace.rehearsal_notes import Rehearsing
    from zeroscope.trace.run import About


@dataclass(frozen=True)
class Job:
    """One run. It travels with descriptors: the agent's channel, standard input, then three for each rank."""

    about: About
    folder: Path
    working_directory: str
    environment: dict[str, str]
    launcher: int
    """The process that the run must not outlive."""
    attended: bool = False
    """A prompt or a panel can resume a pause."""
    expects_pauses: bool = False
    session: bool = False
    config_file: str = ""
    emulate_cuda: bool = False
    gpus: int = 0
    """The number of GPUs that the ranks use in all; 0 on the CPU."""
    sandbox: Sandbox | None = None
    """Set for a trial."""
    verifying: Verifying | None = None
    rehearsing: Rehearsing | None = None
    steps: int = 0
    """What `--steps` asks for."""

    @property
    def stays_alive(self) -> bool:
        """Ranks stay after the program's end: for the next cell, or to show their shards while another is paused."""
        return self.session or self.expects_pauses


@dataclass(frozen=True)
class Needs:
    """What a program asks of a fork server, as far as its source tells."""

    imports: tuple[str, ...] = ()
    """Each is `module` or `module:name`."""
    settings: dict[str, str] = field(default_factory=dict)
    """Variables that it sets to fixed values before it imports any library."""
    later_settings: dict[str, frozenset[str]] = field(default_factory=dict)
    """The other variables that it sets, each with the imports that come first."""
    search_path: tuple[str, ...] = ()
    obstacle: str = ""
    """Why the program needs a cold start. Empty if it does not."""
    hashes: bool = False
    """It may depend on the order of a set. Forked ranks would all share one seed for hashing strings, which
    would hide ranks that walk a set of names in different orders: a real cause of hangs."""
    pauses: bool = False
    """It calls `breakpoint()`."""
    one_thread: bool = False
    """Each rank is to join a trial's overlay mount, which a process with several threads cannot do."""


@dataclass(frozen=True)
class Start:
    job: Job
    needs: Needs


@dataclass(frozen=True)
class Refusal:
    """The fork server did not start the run."""

    reason: str
    stale: bool = False
    """This server is of no further use, but a new server may be able to start the run."""
    culprit: str = ""
    """The import that made it stale."""
    unforkable: bool = False


@dataclass(frozen=True)
class Preload:
    imports: tuple[str, ...]
    sources: tuple[str, ...] = ()
    """Files whose lines the last run read, for its stacks."""
    ranks: int = 0
    """How many to fork ahead, for the next run."""
    guessed: bool = False
    """No program has asked for these imports, so a run that comes does not wait for the rest."""


@dataclass(frozen=True)
class Started:
    pids: tuple[int, ...]


@dataclass(frozen=True)
class Confined:
    """A rank is in its trial's sandbox. The descriptor for the gate comes with it, if the kernel gave one."""

    agent: int


@dataclass(frozen=True)
class Exited:
    rank: int
    code: int
    """The exit status, or minus the signal."""
    killed: bool = False
    """The agent killed it."""


@dataclass(frozen=True)
class Stopped:
    rank: int
    stopped: bool


@dataclass(frozen=True)
class Kill:
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Execute:
    program: Program
    breaks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ended:
    """The program, or one cell of a session, is over on this rank."""

    status: int
    traceback: str = ""
    imported: tuple[str, ...] = ()
    """The modules that it loaded."""
    sources: tuple[str, ...] = ()
    """The files whose lines it read."""


@dataclass(frozen=True)
class Secrets:
    """Values that only a rank has, and that the launcher must hide in its output. They go to no file."""

    values: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True)
class Leave:
    """To a rank: exit. From a rank: all that is left is to shut its process groups down."""


@dataclass(frozen=True)
class Paused:
    reason: str
    halted: bool = False
    """The rank paused only because another rank did."""


@dataclass(frozen=True)
class Missed:
    """As a program ends: the breakpoints at which this rank never paused, each with the reason."""

    breaks: dict[str, str]


@dataclass(frozen=True)
class Halt:
    reason: str
    asked: bool = False
    """The user asked for this pause, so it applies even during `finish`."""


@dataclass(frozen=True)
class Resume:
    how: str
    """`continue`, `finish`, or up to the next `event`, `module`, `out` or `step`."""
    seen: bool
    """The launcher knew that this rank was paused."""


@dataclass(frozen=True)
class Ask:
    number: int
    question: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Abandon:
    number: int


@dataclass(frozen=True)
class Answer:
    number: int
    value: Any = None
    error: str = ""
    abandoned: bool = False
    in_collective: bool = False
    """It was abandoned inside a collective, which the process group still holds."""
