"""Runs of a program with edits made, whose writes go to a scratch folder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from zeroscope.analysis.twin.results import TwinResult
from zeroscope.api.display.screen import Screen
from zeroscope.api.fixing.footprints import read_footprint
from zeroscope.api.fixing.sources import SourceFile, is_cell, users_modules
from zeroscope.api.follow import follow_to_end
from zeroscope.api.rehearse import Rehearser
from zeroscope.api.trace import Trace
from zeroscope.api.verify import verify, verify_in_turns
from zeroscope.fixing.footprint import Footprint
from zeroscope.launch.plan import Plan, make_plan
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.program.edited_cells import edited_cell
from zeroscope.launch.program.targets import Cell
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.simulate.sandbox.line_counts import ask_for_counts
from zeroscope.simulate.sandbox.sources import put_sources
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verification import Verification

Texts = Mapping[str, str]
"""The whole text of each edited file or cell, by the name that a trace gives it."""
_LEAST_WAIT = 120.0
"""Seconds without progress after which an edited program counts as hung."""


class Twin(NamedTuple):
    result: TwinResult
    footprint: Footprint


class Compared(NamedTuple):
    """A sharded run, and the unsharded run that it was compared with."""

    trace: Trace
    footprint: Footprint
    twin: Twin | None

    @property
    def verification(self) -> Verification:
        assert self.trace.run.about.verification is not None
        return self.trace.run.about.verification

    @property
    def reference(self) -> Twin | None:
        """The twin, if it ran to its end."""
        return self.twin if self.twin and self.twin.result.finished else None


def _whole(trace: Trace) -> Trace:
    if trace.run.about.ending is Ending.INTERRUPTED:
        raise KeyboardInterrupt
    return trace


def _saved_paths(twin: TwinResult) -> set[str]:
    return {path for notes in twin.notes for path in notes.saved_paths}


class Trials:
    def __init__(self, plan: Plan, screen: Screen, rehearser: Rehearser | None = None) -> None:
        self.plan, self._screen, self._rehearser = plan, screen, rehearser
        self.originals: dict[str, str] = {}
        """The text of each file and cell as it was first seen."""
        self.files: dict[str, SourceFile] = {}
        """Those that some edit has changed."""
        self.count = 0
        self._wait = _LEAST_WAIT
        self._is_large = False
        """A comparison has had more values than may be stored."""

    @cached_property
    def _modules(self) -> dict[str, str]:
        return users_modules(self.plan.program, self.originals)

    @property
    def sources(self) -> dict[str, str]:
        """After the first run: the originals, and the user's files that no stack passed through."""
        return {**self._modules, **self.originals}

    def _on_ranks(self, ranks: int) -> Plan:
        plan = self.plan
        if ranks == plan.placement.ranks:
            return plan
        # With too few GPUs they are shared, rather than have the CPU stand in for one half of a proof.
        device = "cuda" if plan.placement.device == "cuda" else plan.options.device
        options = replace(plan.options, ranks=ranks, device=device)
        return replace(make_plan(plan.program, options, plan.typed), variables=plan.variables)

    @contextlib.contextmanager
    def _planned(self, texts: Texts, ranks: int) -> Iterator[tuple[Plan, Path]]:
        plan, cells = self._on_ranks(ranks), {name: text for name, text in texts.items() if is_cell(name)}
        for name in texts.keys() - cells.keys() - self.files.keys():
            self.files[name] = SourceFile.read(name, self.originals[name], plan.program)
        if isinstance(plan.program, Cell):
            plan = replace(plan, program=edited_cell(plan.program, cells))
        if self.count > 1 and plan.options.hang_after is None:
            plan = replace(plan, options=replace(plan.options, hang_after=self._wait))
        with PrivateFolder("zeroscope-fix-") as folder:
            files = (file for name, file in self.files.items() if name in texts)
            put_sources(folder, {file.path: file.encode(texts[file.name]) for file in files})
            plan = self._rehearser.repeating(plan) if self._rehearser else plan
            yield replace(plan, scratch=folder), folder

    def run(self, texts: Texts) -> Trace:
        self.count += 1
        with self._planned(texts, self.plan.placement.ranks) as (plan, _):
            if self._rehearser is not None:
                trace = self._rehearser.run(replace(plan, options=replace(plan.options, verify=False)), self._screen)
            else:
                follow_to_end(supervisor := Supervisor(plan), self._screen)
                trace = Trace(supervisor.snapshot())
        _whole(trace)
        self.originals = {**trace.run.catalog.sources, **self.originals}
        self._wait = max(self._wait, 2 * trace.run.about.seconds) if not texts else self._wait
        return trace

    def run_and_compare(self, texts: Texts, is_wanted: Callable[[Trace], bool]) -> tuple[Trace, Compared | None]:
        """One run that is also compared with the original's twin, if that is wanted after it."""
        if self._rehearser is not None:  # A rehearsal is several runs.
            return self.run(texts), None
        self.count += 1
        compared = self.against_twin(texts, {}, self.plan.placement.ranks, lambda run: is_wanted(Trace(run)))
        run = compared.trace.run
        self.originals = {**run.catalog.sources, **self.originals}
        alone = Trace(replace(run, about=structs.replace(run.about, verification=None)))
        return alone, compared if run.about.verification else None

    def against_twin(
        self, texts: Texts, twin_texts: Texts, ranks: int, is_wanted: Callable[[Run], bool] = lambda _: True
    ) -> Compared:
        """The program with `texts`, compared with the unsharded twin of the program with `twin_texts`."""
        twin: Twin | None = None

        def keep(result: TwinResult, scratch: Path) -> None:
            nonlocal twin
            self._is_large |= result.is_over_budget
            twin = Twin(result, read_footprint(scratch, result.run.about, _saved_paths(result)))

        with self._planned(texts, ranks) as (plan, scratch), self._planned(twin_texts, ranks) as (reference, given):
            ask_for_counts(scratch)
            ask_for_counts(given)
            # On another number of ranks the sums seldom come out equal to the bit, so digests would not do.
            if self._is_large and ranks != self.plan.placement.ranks:
                trace = verify_in_turns(plan, self._screen, reference, keep)
            else:
                trace = _whole(verify(plan, self._screen, reference, keep, is_wanted))
            compared = _saved_paths(twin.result) if twin else ()
            return Compared(trace, read_footprint(scratch, trace.run.about, compared), twin)
