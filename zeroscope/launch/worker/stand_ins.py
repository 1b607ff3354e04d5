"""What a rank has in place of the program's own cluster: its launcher, on the CPU its GPUs, on trial its files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zeroscope.capture.patches import Patches
from zeroscope.capture.session import Capture
from zeroscope.launch.dry.install import DryRun
from zeroscope.launch.dry.limits import Enough
from zeroscope.launch.emulation import limits
from zeroscope.launch.emulation.install import Installer
from zeroscope.launch.launchers.accelerate_launch import apply_config_file
from zeroscope.launch.launchers.in_place import InPlace
from zeroscope.launch.launchers.local_rank import supply_local_rank
from zeroscope.launch.launchers.rendezvous import meet_at_our_store
from zeroscope.launch.process.messages import Job
from zeroscope.launch.program.frame_stack import call_with_room
from zeroscope.launch.program.targets import Module, Program
from zeroscope.launch.scratch.redirect import Redirect
from zeroscope.launch.scratch.sources import load_sources_from
from zeroscope.launch.twin.install import join_comparison


class StandIns:
    def __init__(self, job: Job, capture: Capture) -> None:
        """It is made before capture starts, so that capture's patches lie over these and see the program's calls."""
        self._job, self._capture = job, capture
        patches, recorder = Patches(), capture.recorder
        own = (job.folder, *([job.verifying.folder] if job.verifying else []))
        if job.scratch is not None:
            Redirect(patches, job.scratch, False, own)
            load_sources_from(patches, job.scratch)
        elif job.verifying is not None:
            Redirect(patches, job.verifying.files_before, True, own)
        meet_at_our_store(patches, recorder.remark)
        supply_local_rank(patches)
        self._launchers = InPlace(patches, recorder.remark, self.execute, self._configured)
        shows_gpu = job.emulate_cuda or job.about.dry is not None
        self._emulation = emulation = Installer(patches, recorder, shows_gpu) if job.about.device == "cpu" else None
        self._dry = None
        if job.about.dry is not None and emulation is not None:
            self._dry = DryRun(patches, capture.context, job, emulation)
        self._twin: Callable[[], None] = lambda: None
        if job.verifying is not None:
            self._twin = join_comparison(job.verifying, job.about.world_size, capture)

    def configure(self) -> None:
        """Once capture has started."""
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
        if self._emulation and (options.use_deepspeed or options.use_fsdp or options.multi_gpu):
            self._emulation.use("accelerate's GPUs")

    def execute(self, program: Program) -> object:
        if self._emulation:
            self._emulation.read(program.text(), program.name if isinstance(program, Module) else "")
        try:
            return call_with_room(program.execute)
        except Enough:
            return None
        except (Exception, SystemExit) as error:
            self._launchers.check_refusal(error)
            raise

    def missing_for(self, error: BaseException) -> str:
        """What the ranks lack, if that is why the program ended."""
        missing = limits.missing_for(error, self._emulation.active) if self._emulation else ""
        return missing or (self._dry.missing_for(error) if self._dry else "")
