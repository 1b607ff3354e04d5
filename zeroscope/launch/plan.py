"""All that can be settled about a run before any process starts."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from zeroscope.errors import LaunchError
from zeroscope.launch.cards import Card, card_for
from zeroscope.launch.environment import Placement, count_gpus, place, shared_environment
from zeroscope.launch.forkserver.source_scan import scan_source
from zeroscope.launch.options import Options, size_in_bytes
from zeroscope.launch.process.messages import Needs
from zeroscope.launch.program.targets import Cell, Function, Program, check_exists
from zeroscope.trace.memory import Dry
from zeroscope.trace.rehearsal_notes import Rehearsing
from zeroscope.trace.twin_notes import Verifying


@dataclass(frozen=True)
class Plan:
    program: Program
    options: Options
    placement: Placement
    environment: dict[str, str]
    needs: Needs
    typed: str = ""
    """The command that the user typed, if it was not `zeroscope run`."""
    variables: tuple[str, ...] = ()
    """The `NAME=value` words before the program on its launch line."""
    scratch: Path | None = None
    """A folder that takes whatever the ranks write, in place of the user's files."""
    verifying: Verifying | None = None
    rehearsing: Rehearsing | None = None

    @property
    def processes(self) -> int:
        return 1 if self.options.dry else self.placement.ranks

    @property
    def dry(self) -> Dry | None:
        options = self.options
        asked = options.gpu_memory
        name, size, capability = Card("", 0) if asked is None else card_for(asked) or Card("", size_in_bytes(asked))
        return Dry(size, options.steps or 0, options.device == "cpu", name, capability) if options.dry else None

    @property
    def command(self) -> str:
        """What reproduces the run."""
        options = self.options.words(self.placement.ranks)
        if self.typed:
            return f"{self.typed} {options}"
        if isinstance(self.program, Cell):
            arguments = self.program.arguments
            return f"%%zeroscope {options}" + f" -- {shlex.join(arguments)}" * bool(arguments)
        if isinstance(self.program, Function):
            modes = "".join(f", {name}=True" for name in ("rehearse", "dry") if getattr(self.options, name))
            return f"zeroscope.run({self.program.name}, ranks={self.placement.ranks}{modes})"
        return f"zeroscope run {' '.join([options, *map(shlex.quote, self.variables)])} {self.program.words}"


def make_plan(program: Program, options: Options, typed: str = "") -> Plan:
    if os.name != "posix":
        raise LaunchError("ranks can be started on Linux and macOS only; on Windows, use WSL")
    check_exists(program)
    needs, ranks = scan_source(program), options.ranks
    if options.config_file is not None:
        counted = _process_count(options.config_file)
        needs, ranks = replace(needs, imports=(*needs.imports, "accelerate.commands.launch")), ranks or counted
    placement = place(replace(options, ranks=ranks), count_gpus())
    return Plan(program, options, placement, shared_environment(placement), needs, typed)


def _process_count(path: str) -> int | None:
    """Read only `num_processes`, so that this process need not import accelerate. The ranks read the rest."""
    import yaml

    try:
        with open(path, "rb") as file:
            settings = yaml.safe_load(file)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise LaunchError(f"cannot read {path}: {getattr(error, 'strerror', ' '.join(str(error).split()))}") from None
    if not isinstance(settings, dict) or "distributed_type" not in settings:
        raise LaunchError(f"{path} is not a configuration file of accelerate: it has no `distributed_type`")
    count = settings.get("num_processes")
    return count if isinstance(count, int) and count > 0 else None
