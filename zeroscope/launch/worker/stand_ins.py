"""Installs a rank's stand-ins for the cluster: the launcher, GPUs on CPU ranks, and a trial's file system."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from zeroscope.capture.session import Capture
from zeroscope.launch.environment import PER_RANK
from zeroscope.launch.process.messages import Job
from zeroscope.launch.program.frame_stack import call_with_room
from zeroscope.launch.program.targets import Module, Program, check_exists, program_for
from zeroscope.patching.patches import Patches
from zeroscope.simulate.cuda import limits
from zeroscope.simulate.cuda.install import Installer
from zeroscope.simulate.dry.install import DryRun
from zeroscope.simulate.launchers.accelerate_launch import apply_config_file
from zeroscope.simulate.launchers.in_place import InPlace
from zeroscope.simulate.launchers.local_rank import supply_local_rank
from zeroscope.simulate.launchers.rendezvous import meet_at_our_store
from zeroscope.simulate.rehearsal.install import RankRehearsal
from zeroscope.simulate.sandbox.caches import compiler_caches, hub_cache
from zeroscope.simulate.sandbox.install import enter_as_rank
from zeroscope.simulate.sandbox.limits import held_back_for
from zeroscope.simulate.sandbox.line_counts import counting_lines
from zeroscope.simulate.sandbox.redirect import Redirect
from zeroscope.simulate.stopping import Enough, Stop
from zeroscope.simulate.twin.install import join_comparison
from zeroscope.trace.rehearsal_notes import Part
from zeroscope.trace.twin_notes import Role


class StandIns:
    def __init__(self, job: Job, capture: Capture) -> None:
        """It is made before capture starts, so that capture's patches lie over these and see the program's calls."""
        self._job, self._capture = job, capture
        patches, recorder = Patches(), capture.recorder
        if job.sandbox is not None:
            enter_as_rank(patches, job.sandbox)
        elif job.verifying is not None:
            # The twin finds the run's downloads and compiled code in place, and everything else as it was before.
            kept = [str(job.folder), str(job.verifying.folder), hub_cache(os.environ), *compiler_caches(os.environ)]
            Redirect(patches, job.verifying.files_before, True, kept)
        meet_at_our_store(patches, recorder.remark)
        supply_local_rank(patches)
        self._launchers = InPlace(patches, recorder.remark, self._find_worker, self._configured, PER_RANK)
        shows_gpu = job.emulate_cuda or job.about.dry is not None or job.rehearsing is not None
        self._emulation = emulation = Installer(patches, recorder, shows_gpu) if job.about.device == "cpu" else None
        self._dry = None
        if job.about.dry is not None and emulation is not None:
            assert job.sandbox is not None
            self._dry = DryRun(patches, capture.context, job.about, job.sandbox.scratch, emulation)
        self._shorten(patches)
        self._twin: Callable[[], None] = lambda: None
        if job.verifying is not None:
            self._twin = join_comparison(job.verifying, job.about.world_size, capture)

    def _shorten(self, patches: Patches) -> None:
        """A rehearsal shortens the program. A dry run and `--steps` end it, and say which stages it had reached."""
        job, context = self._job, self._capture.context

        def follow_stages(_: object) -> None:
            from zeroscope.simulate.stages import Stages

            Stages(context, patches)

        if (rehearsing := job.rehearsing) is not None:
            assert job.sandbox is not None
            if job.verifying is not None and (job.verifying.role is not Role.SHARDED or job.verifying.replay):
                rehearsing = replace(rehearsing, part=Part.REPEATED)
            RankRehearsal(patches, context, job.about, rehearsing, job.sandbox.scratch, job.steps)
        elif job.steps or job.about.dry is not None:
            patches.when_imported("torch", follow_stages)
            if job.about.dry is None:
                Stop(context, patches).after_steps(job.steps)

    def configure(self) -> None:
        """Call this after capture has started."""
        self._twin()
        if self._job.config_file:
            self._configured(apply_config_file(self._job.config_file))

    def _configured(self, options: Any) -> None:
        """`options` are those of `accelerate launch`."""
        if options.cpu or options.use_cpu:
            return
        for system, asked in (("DeepSpeed", options.use_deepspeed), ("FSDP", options.use_fsdp)):
            if asked:
                self._capture.request(system, "accelerate's configuration")
        if options.unused_section:
            self._capture.recorder.remark(options.unused_section)
        if self._emulation and (options.use_deepspeed or options.use_fsdp or options.multi_gpu):
            self._emulation.use("accelerate's GPUs")

    def _find_worker(self, words: Sequence[str], is_module: bool) -> Callable[[], object]:
        check_exists(program := program_for(words, is_module))
        return lambda: self.execute(program)

    def execute(self, program: Program) -> object:
        if self._emulation:
            self._emulation.read(program.text(), program.name if isinstance(program, Module) else "")
        try:
            sandbox = self._job.sandbox
            with counting_lines(sandbox.scratch, self._job.environment["RANK"]) if sandbox else nullcontext():
                return call_with_room(program.execute)
        except Enough:
            return None
        except (Exception, SystemExit) as error:
            self._launchers.check_refusal(error)
            raise

    def held_back_for(self, error: BaseException) -> str:
        """What the trial held back, if that may be why the program ended."""
        sandbox = self._job.sandbox
        return held_back_for(error, sandbox, self._capture.last_progress()) if sandbox else ""

    def missing_for(self, error: BaseException) -> str:
        """What the ranks lack, if that is why the program ended."""
        missing = limits.missing_for(error, self._emulation.active) if self._emulation else ""
        return missing or (self._dry.missing_for(error) if self._dry else "")
