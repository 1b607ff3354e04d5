"""Runs of a program with edits made, whose writes go to a scratch folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from zeroscope.api.display.screen import Screen
from zeroscope.api.fixing.sources import SourceFile, is_cell
from zeroscope.api.follow import follow
from zeroscope.api.trace import Trace
from zeroscope.api.verify import verify
from zeroscope.launch.plan import Plan
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.launch.program.edited_cells import edited_cell
from zeroscope.launch.program.targets import Cell
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.simulate.sandbox.sources import put_sources
from zeroscope.trace.run import Ending

Texts = Mapping[str, str]
"""The whole text of each edited file or cell, by the name that a trace gives it."""
_LEAST_WAIT = 120.0
"""Seconds without progress after which an edited program counts as hung."""


def _whole(trace: Trace) -> Trace:
    if trace.run.about.ending is Ending.INTERRUPTED:
        raise KeyboardInterrupt
    return trace


class Trials:
    def __init__(self, plan: Plan, screen: Screen) -> None:
        self._plan, self._screen = plan, screen
        self.originals: dict[str, str] = {}
        """The text of each file and cell as it was first seen."""
        self.files: dict[str, SourceFile] = {}
        """Those that some edit has changed."""
        self.count = 0
        self._wait = _LEAST_WAIT

    @contextlib.contextmanager
    def _planned(self, texts: Texts) -> Iterator[Plan]:
        plan, cells = self._plan, {name: text for name, text in texts.items() if is_cell(name)}
        for name in texts.keys() - cells.keys() - self.files.keys():
            self.files[name] = SourceFile.read(name, self.originals[name])
        if isinstance(plan.program, Cell):
            plan = replace(plan, program=edited_cell(plan.program, cells))
        if texts and plan.options.hang_after is None:
            plan = replace(plan, options=replace(plan.options, hang_after=self._wait))
        with PrivateFolder("zeroscope-fix-") as folder:
            files = (file for name, file in self.files.items() if name in texts)
            put_sources(folder, {file.path: file.encode(texts[file.name]) for file in files})
            yield replace(plan, scratch=folder)

    def run(self, texts: Texts) -> Trace:
        self.count += 1
        with self._planned(texts) as plan:
            supervisor = Supervisor(plan)
            follow(supervisor, self._screen)
            trace = _whole(Trace(supervisor.snapshot()))
        self.originals = {**trace.run.catalog.sources, **self.originals}
        self._wait = max(self._wait, 2 * trace.run.about.seconds) if not texts else self._wait
        return trace

    def against_twin(self, texts: Texts, twin: Texts) -> Trace:
        """The program with `texts`, compared with the unsharded twin of the program with `twin`."""
        with self._planned(texts) as plan, self._planned(twin) as reference:
            return _whole(verify(plan, self._screen, reference))
