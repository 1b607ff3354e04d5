"""Ranks that keep their variables from one cell to the next."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from msgspec import structs

from zeroscope.api import shell
from zeroscope.api.display.screen import Screen
from zeroscope.api.kernel.typed_cell import TypedCell
from zeroscope.api.live import Live
from zeroscope.api.trace import Trace
from zeroscope.errors import LaunchError
from zeroscope.formatting import counted, ranks_text
from zeroscope.launch.options import FLAGS, Options
from zeroscope.launch.plan import make_plan
from zeroscope.launch.program.cell_names import make_cell
from zeroscope.launch.supervisor.supervisor import Stage, Supervisor
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Finding, Severity

_REASONS = {
    Ending.DEADLOCK: "they were deadlocked",
    Ending.HANG: "they made no progress for as long as --hang-after allows",
    Ending.TIMEOUT: "a cell ran for longer than --timeout allows",
    Ending.INTERRUPTED: "they were stopped",
}
_FIXED = {name: flag.name for name, flag in FLAGS.items() if flag.at_start}


def _identity(finding: Finding) -> Hashable:
    return finding.kind, finding.site, finding.parameters


def describe(supervisor: Supervisor) -> str:
    return f"{counted(supervisor.about.world_size, 'rank')} on {supervisor.about.device}"


class Session:
    def __init__(self, name: str) -> None:
        self.name = name
        self.cells = 0
        self._supervisor: Supervisor | None = None
        self._first = Options()
        self._sent: dict[str, Any] = {}
        self._read_by_functions: set[str] = set()
        """The globals of the functions on the ranks, which any later cell may call."""
        self._live: Live | None = None
        self._earlier: set[Hashable] = set()
        self._latest: set[Hashable] = set()

    @property
    def live(self) -> Live:
        """The run of the latest cell."""
        assert self._live is not None
        return self._live

    def loss(self) -> str:
        """Why the ranks are gone; empty while they are there."""
        if self._supervisor is None or self._supervisor.stage is not Stage.OVER:
            return ""
        try:
            run = self._supervisor.snapshot()
        except LaunchError as error:
            return str(error)
        if run.about.ending in _REASONS:
            return _REASONS[run.about.ending]
        for rank in self._supervisor.workers.ranks:
            left = self._supervisor.workers.exit(rank)
            if left is not None and rank.exited and not left.by_launcher and not rank.leaving_since:
                return f"rank {rank.rank} was lost to {left.signal or f'an exit with status {left.status}'}"
        return "some raised an exception while the others waited for them in a collective"

    def describe(self) -> str:
        assert self._supervisor is not None
        state = f"gone, because {loss}" if (loss := self.loss()) else self._supervisor.stage.name.lower()
        return f"{describe(self._supervisor)}, {counted(self.cells, 'cell')}, {state}"

    def _check(self, options: Options) -> None:
        assert self._supervisor is not None
        if loss := self.loss():
            raise LaunchError(
                f"the ranks of session {self.name} are gone, because {loss}. "
                f"Run `%zeroscope stop {self.name}`, then the session's cells again."
            )
        if self._supervisor.stage is not Stage.IDLE:
            raise LaunchError(
                f"session {self.name} is still in an earlier cell. `%zeroscope show {self.name}` brings its panel here"
            )
        for field, flag in _FIXED.items():
            if getattr(options, field) not in (getattr(Options(), field), getattr(self._first, field)):
                raise LaunchError(f"session {self.name} was started with another {flag}; stop it to change that")

    def start_cell(self, typed: TypedCell, namespace: dict[str, Any], hidden: set[str]) -> Supervisor:
        """The ranks keep what they bound or were sent. A name is sent again only once the notebook rebinds it."""
        own, received, options = set[str](), set[str](), typed.options
        if self._supervisor is not None:
            self._check(options)
            own, received = self.live.session_names()
            options = replace(options, **{field: getattr(self._first, field) for field in _FIXED})
        unchanged = {
            variable for variable, value in self._sent.items() if variable in namespace and namespace[variable] is value
        }
        withheld, also = hidden | own | (unchanged & received), sorted(self._read_by_functions)
        cell, sent, read = make_cell(typed.name, typed.text, namespace, shell.cell_name, withheld, also)
        plan = make_plan(replace(cell, arguments=typed.arguments, first=self._supervisor is None), options)
        if self._supervisor is None:
            self._supervisor = Supervisor(plan, attended=True, session=True)
            self._first = replace(options, ranks=plan.placement.ranks)
        else:
            self._supervisor.go_on(plan)
        self._sent |= sent
        self._read_by_functions |= read
        self._live = Live(self._supervisor, Screen(), self.analyze)
        self._earlier |= self._latest
        self.cells += 1
        return self._supervisor

    def pull(self, expression: str) -> tuple[list[Any], str]:
        """A value for each rank, and a note on ranks that have none.

        The notebook binds a variable to the same name, so it is not sent back later.
        """
        if loss := self.loss():
            raise LaunchError(f"the ranks of session {self.name} are gone, because {loss}")
        found, ranks = self.live.pull(expression), range(self.live.supervisor.about.world_size)
        values, lacking = [found.get(rank) for rank in ranks], set(ranks) - found.keys()
        if expression.isidentifier():
            self._sent[expression] = values
        return values, f"Not defined on {ranks_text(lacking)}: None stands in." if lacking else ""

    def analyze(self, run: Run) -> Trace:
        """The latest cell's trace, without the findings that earlier cells reported and it did not repeat."""
        assert self._supervisor is not None
        verdict, starts = Trace(run).verdict, self._supervisor.first_positions
        self._latest = set(map(_identity, verdict.findings))
        findings = tuple(
            finding
            for finding in verdict.findings
            if _identity(finding) not in self._earlier
            or any(moment.position >= starts.get(moment.rank, 0) for moment in finding.moments)
        )
        failing = (Severity.ERROR, Severity.WARNING) if run.about.strict else (Severity.ERROR,)
        failed = run.about.ending is not Ending.FINISHED or any(finding.severity in failing for finding in findings)
        failed |= verdict.stopped or (run.about.strict and not verdict.checked)
        return Trace(run, structs.replace(verdict, findings=findings, failed=verdict.failed and failed))

    def stop(self) -> None:
        if self._supervisor is not None:
            self._supervisor.stop()
