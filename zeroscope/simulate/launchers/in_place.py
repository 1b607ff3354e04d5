"""A launcher that the program starts runs its worker here, in the rank, where it is watched."""

from __future__ import annotations

import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from zeroscope.errors import LaunchError
from zeroscope.formatting import counted
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.launchers import accelerate_launch, child_launchers

_LAUNCHERS = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate.commands.launch": "accelerate launch",
}
_COMMANDS = {"accelerate.commands.accelerate_cli": "accelerate", "trl.cli.main": "trl"}
"""These commands do more than launch, so only their argument parsers' errors count as a wrong launch line."""
_JOINING = {"init_process_group", "init_distributed", "init_device_mesh", "deepspeed", "Accelerator", "init_rpc"}


class WrongLaunch(BaseException):
    """A wrong launch line or number of workers. As a `BaseException`, it passes the program's own handlers."""


def _joins_group(function: Any) -> bool:
    """Whether the function, or anything that it names in its module, names a call such as `init_process_group`."""
    function = getattr(function, "func", function)
    namespace, seen = getattr(function, "__globals__", {}), set[str]()
    pending = [getattr(function, "__code__", None)]
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            named = [namespace.get(name) for name in set(code.co_names) - seen]
            seen.update(code.co_names)
            named += [member for value in named if isinstance(value, type) for member in vars(value).values()]
            pending += [*code.co_consts, *(value.__code__ for value in named if isinstance(value, FunctionType))]
    return not seen.isdisjoint(_JOINING)


@contextmanager
def _without_our_store() -> Iterator[None]:
    """A child that makes a group of its own would otherwise wait for a launcher to host its store."""
    before = os.environ.pop(name := "TORCHELASTIC_USE_AGENT_STORE", None)
    try:
        yield
    finally:
        os.environ.update({} if before is None else {name: before})


class InPlace:
    def __init__(
        self,
        patches: Patches,
        remark: Callable[[str], None],
        find_worker: Callable[[Sequence[str], bool], Callable[[], object]],
        configured: Callable[[Any], None],
        rank_variables: Iterable[str],
    ) -> None:
        """`find_worker` takes a command line and whether it names a module, and returns a function that runs it.

        `configured` gets the options of `accelerate launch`. `rank_variables` are restored before a worker runs.
        """
        self._patches, self._remark, self._find_worker, self._configured = patches, remark, find_worker, configured
        self._variables = {name: os.environ[name] for name in rank_variables}
        self._ranks, self._rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        self._begun = False
        patches.when_imported("torch.distributed.run", self._patch_count)
        patches.when_imported("torch.distributed.launcher.api", self._patch_torchrun)
        patches.when_imported("torch.multiprocessing", self._patch_spawn)
        patches.when_imported("deepspeed.launcher.runner", self._patch_deepspeed)
        patches.when_imported("accelerate.commands.launch", self._patch_accelerate)
        child_launchers.intercept(patches, self._run_child)
        patches.when_imported("trl.cli.commands.training", self._patch_trl)

    def check_refusal(self, error: BaseException) -> None:
        """A launcher that fails before it starts its worker has refused its command line."""
        if self._begun or (isinstance(error, SystemExit) and not error.code):
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = [getattr(frame.f_globals.get("__spec__"), "name", "") for frame in frames]
        parsers = [
            frame.f_locals.get("message")
            for frame, module in zip(frames, modules, strict=True)
            if (module, frame.f_code.co_name) == ("argparse", "error")
        ]
        known = _LAUNCHERS | _COMMANDS if parsers else _LAUNCHERS
        if launcher := next((known[module] for module in modules if module in known), None):
            reason = " ".join(str(parsers[0] if parsers else error).split()) or type(error).__name__
            raise WrongLaunch(f"`{launcher}` refused its command line: {reason}") from None

    def _begin(self, launcher: str) -> None:
        self._begun = True
        self._remark(f"`{launcher}` started no processes: its worker ran on zeroscope's ranks.")
        os.environ.update(self._variables)

    def _run(self, launcher: str, words: Sequence[str], module: bool = False) -> None:
        try:
            run_worker = self._find_worker(words, module)
        except LaunchError as refusal:
            raise WrongLaunch(str(refusal)) from None
        self._begin(launcher)
        run_worker()

    def _run_child(self, words: Sequence[str]) -> None:
        """The launcher's own code runs here, and comes to one of the patches below."""
        try:
            run_launcher = self._find_worker(words, False)
        except LaunchError as refusal:
            raise WrongLaunch(str(refusal)) from None
        run_launcher()

    def _patch_count(self, module: ModuleType) -> None:
        """`--nproc-per-node gpu` is refused where there is none."""

        def make(original: Function) -> Function:
            return lambda asked: self._ranks if asked == "gpu" else original(asked)

        self._patches.wrap(module, "determine_local_world_size", make, optional=True)

    def _patch_torchrun(self, module: ModuleType) -> None:
        def call(launch: Any, *arguments: Any) -> dict[int, Any]:
            entry, local_rank = launch._entrypoint, self._variables["LOCAL_RANK"]
            words = [word.replace("${local_rank}", local_rank) if isinstance(word, str) else word for word in arguments]
            if callable(entry):
                self._begin("elastic_launch")
                return {self._rank: entry(*words)}
            self._run("torchrun", ["python" if entry == sys.executable else entry, *words])
            return {}

        self._patches.replace(module.elastic_launch, "__call__", call)

    def _patch_spawn(self, module: ModuleType) -> None:
        def make(original: Function) -> Function:
            def start_processes(
                fn: Function, args: Any = (), nprocs: int = 1, join: bool = True, *more: Any, **options: Any
            ) -> Any:
                if sys.modules["torch"].distributed.is_initialized():
                    return original(fn, args, nprocs, join, *more, **options)
                if not join or (nprocs != self._ranks and 1 in (nprocs, self._ranks) and not _joins_group(fn)):
                    with _without_our_store():
                        return original(fn, args, nprocs, join, *more, **options)
                if nprocs != self._ranks:
                    counting = ", or with --emulate-cuda if it spawns one for each GPU" if nprocs == 1 else ""
                    raise WrongLaunch(
                        f"the program spawns {counted(nprocs, 'worker')}, one for each rank; "
                        f"run it with -n {nprocs}{counting}"
                    )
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

        self._patches.replace(module, "main", main)

    def _patch_accelerate(self, module: ModuleType) -> None:
        def launch(options: Any) -> None:
            self._configured(options)
            self._run("accelerate launch", [options.training_script, *options.training_script_args], options.module)

        accelerate_launch.intercept(self._patches, module, launch)

    def _patch_trl(self, module: ModuleType) -> None:
        """Where it sees one device, it runs its script with plain `python`."""
        if getattr(module, "subprocess", None) is subprocess:
            self._patches.set(module, "subprocess", SimpleNamespace(run=lambda words, **_: self._run("trl", words[1:])))
