"""Joins the parts of a rehearsal to a rank, once the program has imported torch."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Patches
from zeroscope.patching.user_code import edit_user_code
from zeroscope.simulate.rehearsal.files import OwnFiles
from zeroscope.simulate.rehearsal.notes import NoteWriter
from zeroscope.simulate.rehearsal.schedule import probes
from zeroscope.simulate.rehearsal.schedule.periodic import PeriodicTests
from zeroscope.simulate.stopping import Stop
from zeroscope.trace.rehearsal_notes import Lines, Part, PassedOver, Rehearsing
from zeroscope.trace.run import About

if TYPE_CHECKING:
    from zeroscope.simulate.rehearsal.schedule.loops import Loops

_rank: RankRehearsal | None = None


# The probes are plain functions, as `datasets` pickles the globals of a function that it maps.
def ran(site: int) -> None:
    if _rank is not None:
        _rank.ran.add(site)


def turns(site: int, *items: Any) -> Iterator[Any]:
    if _rank is not None and _rank.loops is not None:
        return _rank.loops.turns(site, *items)
    return iter(*items) if items else itertools.repeat(None)


def is_due(site: int, count: Any, period: Any, remainder: Any, asks_equal: bool, may_take_early: bool) -> Any:
    if _rank is not None and type(count) is type(period) is type(remainder) is int and period > 0:
        return _rank.tests.holds(site, count, period, remainder, may_take_early) == asks_equal
    return count % period == remainder if asks_equal else count % period != remainder


def lacks_rows(site: int) -> bool:
    return _rank is not None and _rank.passes_over(site)


class RankRehearsal:
    def __init__(
        self, patches: Patches, context: Context, about: About, rehearsing: Rehearsing, scratch: str, steps: int
    ) -> None:
        global _rank
        _rank = self
        self._patches, self._context, self._rehearsing, self._steps = patches, context, rehearsing, steps
        self._on_cpu = about.device == "cpu"
        self._notes, self._sites = NoteWriter(context, rehearsing), probes.Sites()
        self._files = OwnFiles(scratch, context.recorder, about.started)
        self.ran: set[int] = set()
        self.loops: Loops | None = None
        self.tests = PeriodicTests(context, self._notes, self._sites)
        calls = {probes.RAN: ran, probes.TURNS: turns, probes.IS_DUE: is_due, probes.LACKS_ROWS: lacks_rows}
        for name, probe in calls.items():
            patches.set(builtins, name, probe)
        edit_user_code(patches, self._sites.add_probes)
        context.at_any_end.append(self._note_lines)
        patches.when_imported("torch", self._start)

    def passes_over(self, site: int) -> bool:
        """An assertion on a length has failed. It cannot hold once rows are missing."""
        if self._notes.has_cut_data:
            self._notes.write(PassedOver(self._sites.all[site].frame))
        return self._notes.has_cut_data

    def _start(self, torch: ModuleType) -> None:
        from zeroscope.simulate.rehearsal.resume.preemption import FirstRun, ResumedRun
        from zeroscope.simulate.rehearsal.resume.states import StepMeter
        from zeroscope.simulate.rehearsal.schedule import generation, lightning, trainer
        from zeroscope.simulate.rehearsal.schedule.batches import Batches
        from zeroscope.simulate.rehearsal.schedule.loops import Loops
        from zeroscope.simulate.rehearsal.schedule.shortening import Shortening
        from zeroscope.simulate.stages import Stages

        context, patches, rehearsing, notes = self._context, self._patches, self._rehearsing, self._notes
        stages, stop = Stages(context, patches), Stop(context, patches)
        batches = Batches(context, patches, notes, stages, rehearsing.kept.data)
        shortening = Shortening(context, patches, notes, self._files, stages, batches, rehearsing.kept, self._steps)
        trainer.install(shortening)
        lightning.install(shortening)
        generation.install(patches, notes, context.has_values)
        if rehearsing.part is not Part.RESUMED:
            self.loops = Loops(shortening, stop, self._sites, self.ran, self.tests, rehearsing.shared)
        if not context.has_values:
            return
        self._shrink_models()
        # Compiled modules keep their wrappers, and so the names in their state dicts.
        patches.when_imported("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))
        if self.loops is None:
            ResumedRun(shortening, rehearsing, StepMeter(context, patches, stages, batches), stop)
        elif rehearsing.part is Part.FIRST:
            FirstRun(shortening, rehearsing, StepMeter(context, patches, stages, batches), self.loops)

    def _shrink_models(self) -> None:
        from zeroscope.simulate.rehearsal.size import fsdp, zero3
        from zeroscope.simulate.rehearsal.size.memory import MemoryGuard, reuse_freed_memory
        from zeroscope.simulate.rehearsal.size.pretrained import Pretrained
        from zeroscope.simulate.rehearsal.size.true_sizes import TrueSize

        true_size = TrueSize(self._context.inspecting)
        Pretrained(self._context, self._rehearsing, self._notes, self._files, true_size).install(self._patches)
        zero3.install(self._patches, true_size)
        fsdp.install(self._patches, true_size)
        if self._on_cpu:
            reuse_freed_memory()
            MemoryGuard(self._context, self._patches)

    def _note_lines(self) -> None:
        frames = {site: self._sites.all[site].frame for site in sorted(self._sites.worth_running)}
        run = tuple(frame for site, frame in frames.items() if site in self.ran)
        self._notes.write(Lines(run, tuple(frame for site, frame in frames.items() if site not in self.ran)))
