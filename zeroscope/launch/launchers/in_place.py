"""A launcher that the program starts runs its worker here, in the rank, where it is watched."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from zeroscope.capture.patches import Function, Patches
from zeroscope.launch.environment import PER_RANK
from zeroscope.launch.launchers import accelerate_launch
from zeroscope.launch.program.targets import Module, Script, program_for


class WrongRanks(BaseException):
    """The program starts another number of workers than there are ranks. No handler of its own should take this."""


class InPlace:
    def __init__(
        self,
        patches: Patches,
        remark: Callable[[str], None],
        execute: Callable[[Script | Module], object],
        configured: Callable[[Any], None],
    ) -> None:
        """`configured` gets the options of `accelerate launch`."""
        self._patches, self._remark, self._execute, self._configured = patches, remark, execute, configured
        self._variables = {name: os.environ[name] for name in PER_RANK}
        self._ranks, self._rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        patches.when_imported("torch.distributed.launcher.api", self._patch_torchrun)
        patches.when_imported("torch.multiprocessing", self._patch_spawn)
        patches.when_imported("deepspeed.launcher.runner", self._patch_deepspeed)
        patches.when_imported("accelerate.commands.launch", self._patch_accelerate)
        patches.when_imported("trl.cli.commands.training", self._patch_trl)

    def _begin(self, launcher: str) -> None:
        self._remark(f"`{launcher}` started no processes: its worker ran on zeroscope's ranks.")
        os.environ.update(self._variables)

    def _run(self, launcher: str, words: Sequence[str], module: bool = False) -> None:
        self._begin(launcher)
        self._execute(program_for(words, module))

    def _patch_torchrun(self, module: ModuleType) -> None:
        def call(launch: Any, *arguments: Any) -> dict[int, Any]:
            entry, local_rank = launch._entrypoint, self._variables["LOCAL_RANK"]
            words = [one.replace("${local_rank}", local_rank) if isinstance(one, str) else one for one in arguments]
            if callable(entry):
                self._begin("elastic_launch")
                return {self._rank: entry(*words)}
            self._run("torchrun", ["python" if entry == sys.executable else entry, *words])
            return {}

        self._patches.set(module.elastic_launch, "__call__", call)

    def _patch_spawn(self, module: ModuleType) -> None:
        def make(original: Function) -> Function:
            def start_processes(
                fn: Function, args: Any = (), nprocs: int = 1, join: bool = True, *more: Any, **options: Any
            ) -> Any:
                is_helper = not join or nprocs == 1 != self._ranks or sys.modules["torch"].distributed.is_initialized()
                if is_helper or self._ranks == 1 < nprocs:
                    return original(fn, args, nprocs, join, *more, **options)
                if nprocs != self._ranks:
                    raise WrongRanks(f"the program spawns {nprocs} workers, one for each rank; run it with -n {nprocs}")
                self._begin("torch.multiprocessing.spawn")
                fn(self._rank, *args)
                return None

            return start_processes

        self._patches.wrap(sys.modules[f"{module.__name__}.spawn"], "start_processes", make)
        self._patches.wrap(module, "start_processes", make)

    def _patch_deepspeed(self, module: ModuleType) -> None:
        def main(args: Any = None) -> None:
            options = module.parse_args(args)
            local_rank = [] if options.no_local_rank else [f"--local_rank={self._variables['LOCAL_RANK']}"]
            self._run("deepspeed", [options.user_script, *local_rank, *options.user_args], options.module)

        self._patches.set(module, "main", main)

    def _patch_accelerate(self, module: ModuleType) -> None:
        def launch(options: Any) -> None:
            self._configured(options)
            self._run("accelerate launch", [options.training_script, *options.training_script_args], options.module)

        accelerate_launch.intercept(self._patches, module, launch)

    def _patch_trl(self, module: ModuleType) -> None:
        """Where it sees one device, it runs its script with plain `python`."""
        if getattr(module, "subprocess", None) is subprocess:
            self._patches.set(module, "subprocess", SimpleNamespace(run=lambda words, **_: self._run("trl", words[1:])))
