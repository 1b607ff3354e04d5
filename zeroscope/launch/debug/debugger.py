"""Inside a rank: stops the program at breakpoints and steps, and holds it there until the launcher says so."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from zeroscope.analysis.explain.event_text import tell
from zeroscope.capture.patches import Patches
from zeroscope.capture.session import Capture
from zeroscope.capture.stacks import is_ours
from zeroscope.launch.debug.breakpoints import Break, parse
from zeroscope.launch.debug.queries import Frames
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Job, Paused, Resume
from zeroscope.launch.program.targets import Cell, Function, Program
from zeroscope.trace.events import Call, Change, Event, Finished, Kind, Phase, PhaseChange, Stall, State
from zeroscope.trace.run import Run

if TYPE_CHECKING:
    from zeroscope.analysis.online import OnlineAnalysis

_WEEK = timedelta(days=7)


def _matches(names: Sequence[str], pattern: str) -> str | None:
    """A pattern fits a whole dotted name, or its end."""
    return next((name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")), None)


def _outlast_pauses(patches: Patches, remark: Callable[[str], None], module: ModuleType) -> None:
    """Ranks that wait for a paused one would otherwise hit their group's time-out."""

    def lengthen(original: Callable[..., Any]) -> Callable[..., Any]:
        def patient(*arguments: Any, **keywords: Any) -> Any:
            remark("Collectives had no time-out, so that a pause could not trip it.")
            longer = [_WEEK if isinstance(one, timedelta) else one for one in arguments]
            return original(*longer, **(keywords | {"timeout": _WEEK} if "timeout" in keywords else keywords))

        return patient

    for name in ("_new_process_group_helper", "rendezvous", "_store_based_barrier"):
        patches.wrap(module, name, lengthen, optional=True)


class Debugger:
    def __init__(self, job: Job, capture: Capture, channel: Channel) -> None:
        self._job, self._capture, self._channel = job, capture, channel
        self._breaks: list[Break] = []
        self._analysis: OnlineAnalysis | None = None
        self._program_file = self._halt_reason = ""
        self._listening = False
        self._process = os.getpid()
        self._until = "continue"
        """`continue`, `finish`, `halt`, or the kind of step under way."""
        self._depth = self._step = 0
        self._state = threading.Condition()
        self._one_at_a_time = threading.Lock()
        self._paused: Paused | None = None
        self._thread: int | None = None
        self._post_mortem: Frames = []
        sys.breakpointhook = self._breakpoint
        if job.expects_pauses:
            patches = Patches()
            name = "torch.distributed.distributed_c10d"
            patches.when_imported(name, lambda module: _outlast_pauses(patches, capture.recorder.remark, module))

    def arm(self, specs: Sequence[str], program: Program) -> None:
        self._breaks, self._until = [parse(spec) for spec in specs if self._job.attended], "continue"
        self._program_file = (
            program.name if isinstance(program, Cell) else program.file if isinstance(program, Function) else ""
        )
        kinds = {one.kind for one in self._breaks}
        if "finding" in kinds:
            from zeroscope.analysis.online import OnlineAnalysis

            self._analysis = self._analysis or OnlineAnalysis(self._capture.recorder.catalog, self._job.about)
        if self._breaks:
            self._listen()
        if "line" in kinds:
            sys.settrace(self._on_call)

    def disarm(self, error: BaseException | None) -> None:
        """The program is over; `error` ended it."""
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if error is not None and self._until != "finish" and Break("exception") in self._breaks:
            self._post_mortem = list(traceback.walk_tb(error.__traceback__))
            self._pause("".join(traceback.format_exception_only(error)).strip().splitlines()[0])
            self._post_mortem = []
        self._breaks, self._until = [], "continue"

    def _listen(self) -> None:
        if not self._listening:
            self._listening = True
            self._capture.recorder.listen(self._on_event)

    def halt(self, reason: str) -> None:
        with self._state:
            if self._until != "finish":
                self._until, self._halt_reason = "halt", reason
                self._listen()

    def resume(self, order: Resume) -> None:
        with self._state:
            self._until, self._depth, self._step = order.how, 0, self._capture.recorder.step
            if order.how not in ("continue", "finish"):
                self._listen()
            # A breakpoint that the launcher has not heard of yet still holds.
            if self._paused is not None and (order.seen or self._paused.halted or order.how == "finish"):
                self._paused = None
                self._state.notify_all()

    def _pause(self, reason: str, halted: bool = False) -> None:
        with self._one_at_a_time, self._state:
            if self._until == "finish" or (halted and self._until != "halt"):
                return
            self._paused, self._thread = Paused(reason, halted), threading.get_ident()
            self._channel.send(self._paused)
            self._state.wait_for(lambda: self._paused is None)
            self._thread = None

    def frames(self) -> Frames:
        """Where the program stands. Autograd's own threads are shown below the main one, which started them."""
        found = list(self._post_mortem)
        current = {} if found else sys._current_frames()
        for thread in dict.fromkeys([threading.main_thread().ident, self._thread]):
            stack = list(traceback.walk_stack(current[thread]))[::-1] if thread in current else []
            waiting = next((at for at, (frame, _) in enumerate(stack) if frame.f_code in _WAITS), len(stack))
            found += stack[:waiting]
        return [(frame, line) for frame, line in found if not is_ours(frame.f_code.co_filename)]

    def _breakpoint(self, *_: object, **__: object) -> None:
        # A data loader's worker is forked with this hook, and has no thread that could resume it.
        if os.environ.get("PYTHONBREAKPOINT") == "0" or os.getpid() != self._process:
            return
        if not self._job.attended:
            self._capture.recorder.remark("breakpoint() was passed over, as nobody was there to resume the run.")
        elif not self._capture.recorder.local.inspecting:
            self._pause("breakpoint()")

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        file = frame.f_code.co_filename
        is_main = file == (self._program_file or getattr(sys.modules["__main__"], "__file__", None))
        lines = {
            one.number
            for one in self._breaks
            if one.kind == "line" and (f"/{file}".endswith(f"/{one.pattern.lstrip('/')}") if one.pattern else is_main)
        }

        def on_line(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "line" and frame.f_lineno in lines and not self._capture.recorder.local.inspecting:
                self._pause(f"line {frame.f_lineno}")
            return on_line

        return on_line if lines else None

    def _on_event(self, event: Event) -> None:
        if (
            isinstance(event.detail, Stall | Finished)
            or self._until == "finish"
            or self._capture.recorder.local.inspecting
        ):
            return
        if reason := self._break_at(event) or self._step_ends_at(event):
            self._pause(reason)
        elif self._until == "halt":
            self._pause(self._halt_reason, halted=True)

    def _module_text(self, event: Event) -> str:
        assert isinstance(event.detail, Call)
        name = self._capture.recorder.catalog.module_name(event.subject)
        direction = "backward" if event.detail.backward else "forward"
        return f"{'entering' if event.kind == Kind.ENTER else 'leaving'} the {direction} of {name}"

    def _break_at(self, event: Event) -> str | None:
        catalog, detail = self._capture.recorder.catalog, event.detail
        finding = self._analysis.see(event) if self._analysis and event.kind in (Kind.USE, Kind.FACT) else None
        for one in self._breaks:
            if one.kind == "finding" and finding is not None:
                return f"{finding.severity}[{finding.kind}]: {finding.title}"
            if one.kind == "module" and event.kind == Kind.ENTER and isinstance(detail, Call) and not detail.backward:
                names = [catalog.module_name(event.subject), catalog.modules[event.subject].class_name]
                if _matches(names, one.pattern):
                    return self._module_text(event)
            elif isinstance(detail, Change) and _CHANGES.get(one.kind) is detail.state:
                if name := _matches(catalog.parameters[event.subject].names, one.pattern):
                    return f"{name} is {detail.state} ({detail.cause})"
            elif one.kind == "step" and _begins_step(event) and event.subject == one.number:
                self._breaks.remove(one)
                return f"step {event.subject} begins"
        return None

    def _step_ends_at(self, event: Event) -> str | None:
        until, detail = self._until, event.detail
        # Whether a rank has to wait is a matter of timing, so stopping there would put the ranks out of step.
        if until == "event" and event.kind not in (Kind.WAIT, Kind.DONE):
            sentence = tell(Run(self._job.about, self._capture.recorder.catalog, []), event)
            return sentence.replace("`", "").replace(f"rank {event.rank} ", "it ", 1)
        if until == "step" and _begins_step(event) and event.subject > self._step:
            return f"step {event.subject} begins"
        if until == "module" and event.kind == Kind.ENTER:
            return self._module_text(event)
        if until == "out" and isinstance(detail, Call):
            # Forward calls nest. Backward calls overlap, so there the next end of any will do.
            if detail.backward:
                return self._module_text(event) if event.kind == Kind.EXIT else None
            self._depth += 1 if event.kind == Kind.ENTER else -1
            return self._module_text(event) if self._depth < 0 else None
        return None


def _begins_step(event: Event) -> bool:
    return isinstance(event.detail, PhaseChange) and event.detail.phase is Phase.FORWARD


_CHANGES = {"gather": State.GATHERED, "release": State.PARTITIONED}
_WAITS = {Debugger._pause.__code__}
