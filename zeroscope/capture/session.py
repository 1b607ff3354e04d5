"""One rank's capture from start to finish: it joins each adapter to its library as that is imported."""

from __future__ import annotations

import faulthandler
import os
import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from zeroscope.capture.adapters.requests import record_request
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.process.children import watch_for_children
from zeroscope.capture.process.exits import watch_for_exit
from zeroscope.capture.recorder import Recorder
from zeroscope.capture.uses.failures import describe_failure
from zeroscope.capture.watchdog import Watchdog
from zeroscope.origins import FRAMEWORKS
from zeroscope.patching.misses import MISSES
from zeroscope.patching.patches import UnsupportedVersion
from zeroscope.privacy.shortening import shorten
from zeroscope.trace.catalog import NO_MODULE
from zeroscope.trace.events import SYSTEM_EXIT, Finished, Held, Kind, Raised
from zeroscope.trace.run import About
from zeroscope.trace.streams.stream import (
    VERSION,
    Definition,
    Header,
    StreamReader,
    StreamWriter,
    fault_path,
    stream_path,
)
from zeroscope.version import __version__

if TYPE_CHECKING:
    from zeroscope.capture.adapters.registry import Adapters

__all__ = ["Capture", "UnsupportedVersion"]


_LONGEST_MESSAGE = 4_000


def _clock_name() -> str:
    """Equal for processes that share a monotonic clock, and no clue to which machine that is."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/time")
    except OSError:
        return ""


def _message(exception: BaseException) -> str:
    """That of torch's `CheckpointException` begins with whole tracebacks, and has the cause at its end."""
    if type(exception).__name__ != "CheckpointException" or not (failures := getattr(exception, "failures", None)):
        return str(exception)
    rank, (cause, _) = min(failures.items())
    return f"{type(cause).__name__} on rank {rank}: {cause}"


class Capture:
    def __init__(self, directory: Path, rank: int, about: About, supervised: bool) -> None:
        self._path = stream_path(directory, rank)
        self._about = about
        self._supervised = supervised
        self.recorder = Recorder(StreamWriter(self._path), rank)
        header = Header(VERSION, rank, about, time.time_ns() - time.monotonic_ns(), _clock_name())
        self.recorder.define(Definition(header=header))
        if about.light:
            self.recorder.stay_bounded(self._path)
        self._context = Context(self.recorder, may_refuse=supervised)
        self._context.has_values = about.dry is None
        self._watchdog = Watchdog(self._context, flush=not supervised)
        self._adapters: Adapters | None = None
        self.sources = self._context.stacks.sources
        self.before_adapters: Callable[[Context], None] = lambda _: None
        """Called once torch is imported, before capture patches it."""
        self._exit: SystemExit | None = None
        self._failed = False
        self._process = os.getpid()

    @property
    def context(self) -> Context:
        return self._context

    def start(self) -> None:
        self.recorder.define(Definition(version=("python", platform.python_version())))
        self.recorder.define(Definition(version=("zeroscope", __version__)))
        os.register_at_fork(after_in_child=self._leave_to_parent)
        self._catch_fatal_signals()
        self._watchdog.start()
        patches = self._context.patches
        try:
            patches.later(MISSES.listen(self._context.boundary.guard(self._context.record_miss)))
            watch_for_children(self._context)
            watch_for_exit(self._context)
            self.sources.follow_imports(patches)
            if not self._supervised:
                self.sources.keep_imported()
            for name in FRAMEWORKS:
                patches.when_imported(name, self._record_version)
            patches.when_imported("torch", self._join_torch)
        except BaseException:
            self.finish()
            raise

    def _catch_fatal_signals(self) -> None:
        if faulthandler.is_enabled() and not self._supervised:
            return  # the program's own choice of file stands
        path = fault_path(self._path)
        file = path.open("w")
        faulthandler.enable(file, all_threads=True)

        def stop() -> None:
            faulthandler.disable()
            file.close()
            path.unlink(missing_ok=True)

        self._context.patches.later(stop)

    def _record_version(self, library: ModuleType) -> None:
        self.recorder.define(Definition(version=(library.__name__, str(getattr(library, "__version__", "unknown")))))

    def _join_torch(self, _: ModuleType) -> None:
        from zeroscope.capture.adapters.registry import Adapters

        repairs = self._path.parent if self._about.keep_going and self._supervised else None
        self._adapters = Adapters(self._context, self._watchdog, repairs, self._about.checksums, self.before_adapters)
        if self._about.light:
            self._adapters.allow_light_steps()

    def _leave_to_parent(self) -> None:
        """A forked data loader shares the stream's memory with the rank."""
        self.recorder.abandon()

    def inspecting(self) -> AbstractContextManager[None]:
        """Inside, this thread records no use of a weight, and `module.weight` gathers nothing."""
        return self._context.inspecting()

    def weights(self) -> list[Weight]:
        self._context.models.refresh()
        self._context.models.relabel()
        return self._context.models.all_weights()

    def aliased(self, tensor: object) -> Weight | None:
        """The weight that this is a view or a copy of."""
        alias = self._adapters.aliases.get(tensor) if self._adapters else None
        return alias.weight if alias else None

    def request(self, system: str, by: str) -> None:
        """Record that the launcher's configuration asks for `DeepSpeed` or `FSDP`."""
        self._context.boundary.guard(record_request)(self._context, system, by)

    def raised(self, exception: BaseException, needs_gpu: str = "", stopped_by_trial: str = "") -> None:
        """Record the exception that ends the program. The other arguments are the fields of `Raised`."""
        self._failed = True
        guard = self._context.boundary.guard
        for callback in self._context.at_failure:
            guard(callback)(exception)
        guard(self._explain)(exception)
        guard(self._record_exception)(exception, needs_gpu, stopped_by_trial)

    def _explain(self, exception: BaseException) -> None:
        if self._adapters and isinstance(exception, RuntimeError):
            for explain in self._adapters.on_exception:
                with self.inspecting():
                    explain(exception)
        self._context.models.refresh()

    def _record_exception(self, exception: BaseException, needs_gpu: str, stopped_by_trial: str) -> None:
        chain = [exception]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and id(cause) not in map(id, chain):
            chain.append(cause)
        module, in_collective = self._adapters.trace_back(chain) if self._adapters else (NO_MODULE, False)
        try:
            with self.inspecting():
                message = shorten(_message(exception), _LONGEST_MESSAGE).encode(errors="replace").decode()
        except Exception:
            message = "(its message could not be made)"
        name = type(exception).__name__
        # On the CPU, torch's allocator has no exception class of its own.
        memory = name in ("MemoryError", "OutOfMemoryError") or "DefaultCPUAllocator: can't allocate" in message
        stack = self._context.stacks.of_traceback(exception.__traceback__)
        with self.inspecting():
            operator, held = self._context.boundary.guard(describe_failure)(self._context, exception) or (
                "",
                Held.UNKNOWN,
            )
        raised = Raised(name, message, module, in_collective, memory, needs_gpu, operator, held, stopped_by_trial)
        self.recorder.fact(raised, stack)

    def last_progress(self) -> int:
        """The time, on the monotonic clock, of the last module call, collective, step or use of a weight."""
        rows = StreamReader(self._path).poll()
        return int(rows["time"][rows["kind"] != Kind.FACT].max(initial=0))

    def exited(self, exception: SystemExit) -> None:
        """Have the program's end name the line at which it exited with status 0."""
        self._exit = exception

    def next_cell(self) -> None:
        """End one program's events, and keep watching for the next."""
        self._conclude()
        self._failed = False
        self._context.count_steps_from_here()

    def _conclude(self) -> None:
        context = self._context
        steps = [*(() if self._failed else context.at_end), *context.at_any_end]
        for step in (context.models.refresh, context.models.relabel, *steps, self._record_end):
            context.boundary.guard(step)()

    def _record_end(self) -> None:
        left, self._exit = self._exit, None
        stack = self._context.stacks.of_traceback(left.__traceback__ if left else None)
        snapshots = self._context.boundary.guard(self._context.take_snapshots)(None) or ()
        self.recorder.fact(Finished(SYSTEM_EXIT if left else "", snapshots), stack)

    def finish(self) -> None:
        if os.getpid() != self._process:
            return
        self._watchdog.stop()
        self.recorder.silence()
        try:
            self._conclude()
        finally:
            self._context.patches.undo()
            self._context.unguarded_patches.undo()
            self.recorder.close()
