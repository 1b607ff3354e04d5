"""The list of adapters, and the module whose import brings each in."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType

from zeroscope.capture.calls import Calls
from zeroscope.capture.collectives import Collectives
from zeroscope.capture.holders import Holders
from zeroscope.capture.probe import Probe
from zeroscope.capture.uses.repair import Repair
from zeroscope.capture.uses.watch import Watch
from zeroscope.capture.watchdog import Watchdog
from zeroscope.trace.catalog import NO_MODULE, ModuleId


class Adapters:
    def __init__(self, probe: Probe, watchdog: Watchdog, repairs: Path | None, checksums: bool) -> None:
        self._probe = probe
        self._calls = Calls(probe)
        self._holders = Holders(probe)
        self._collectives = Collectives(probe)
        self._watch = Watch(probe, Repair(probe, repairs) if repairs else None)
        watchdog.on_tick.append(self._collectives.tell_device_waits)
        probe.patches.when_imported("deepspeed", self._join_deepspeed)

    def _join_deepspeed(self, _: ModuleType) -> None:
        from zeroscope.capture.zero.engine import Engines

        Engines(self._probe, self._calls, self._holders, self._watch)

    def trace_back(self, exceptions: list[BaseException]) -> tuple[ModuleId, bool]:
        """The innermost module that a chain of exceptions left, and whether a collective raised one."""
        modules = [module for exception in exceptions if (module := self._calls.module_of(exception)) != NO_MODULE]
        return (modules[0] if modules else NO_MODULE), self._collectives.failed in map(id, exceptions)
