"""Inside a rank: stops the program at breakpoints and steps, and holds it there until the launcher says so."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from zeroscope.analysis.explain.event_text import tell
from zeroscope.capture.session import Capture
from zeroscope.launch.breakpoints import Break, parse
from zeroscope.launch.debug.main_thread import MainThread
from zeroscope.launch.debug.queries import Frames
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Halt, Job, Missed, Paused, Resume
from zeroscope.launch.program.targets import Cell, Function, Program
from zeroscope.origins import is_ours, is_users
from zeroscope.patching.patches import Patches
from zeroscope.trace.events import Call, Change, Event, Finished, Kind, Phase, PhaseChange, Stall, State
from zeroscope.trace.run import Rank, Run
from zeroscope.trace.streams.stream import StreamReader, stream_path

if TYPE_CHECKING:
    from zeroscope.analysis.online import OnlineAnalysis
    from zeroscope.trace.verdict import Finding

_WEEK = timedelta(days=7)
_EVENT_SECONDS = 0.3
"""A rank that was told to halt waits this long for an event, then halts as soon as it is in the user's code."""


def _outlast_pauses(patches: Patches, remark: Callable[[str], None], module: ModuleType) -> None:
    """Lengthen the process groups' time-outs, which would expire on ranks that wait for a paused rank."""

    def lengthen(original: Callable[..., Any]) -> Callable[..., Any]:
        def patient(*arguments: Any, **keywords: Any) -> Any:
            remark("The collectives' time-outs were lifted, so that a pause could not make them fail.")
            longer = [_WEEK if isinstance(argument, timedelta) else argument for argument in arguments]
            return original(*longer, **(keywords | {"timeout": _WEEK} if "timeout" in keywords else keywords))

        return patient

    for name in ("_new_process_group_helper", "rendezvous", "_store_based_barrier"):
        patches.wrap(module, name, lengthen, optional=True)


class Debugger:
    def __init__(self, job: Job, capture: Capture, channel: Channel) -> None:
        self._job, self._capture, self._channel = job, capture, channel
        self._breaks: list[Break] = []
        self._unmet: dict[Break, str] = {}
        """The breakpoints that have not paused the program yet, each with the text that was typed."""
        self._passed_over = False
        self._main_thread = MainThread(self._halt_at_next_line) if job.attended else None
        self._analysis: OnlineAnalysis | None = None
        self._program_file = self._halt_reason = ""
        self._listening = False
        self._process = os.getpid()
        self._until = "continue"
        """`continue`, `finish`, `halt`, or the kind of step under way."""
        self._depth = self._step = self._first_step = 0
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
        self._unmet = {parse(spec): spec for spec in specs if self._job.attended}
        self._breaks, self._until, self._passed_over = list(self._unmet), "continue", False
        self._first_step = self._capture.recorder.step
        self._program_file = (
            program.name if isinstance(program, Cell) else program.file if isinstance(program, Function) else ""
        )
        kinds = {point.kind for point in self._breaks}
        self._analysis = self._new_analysis() if "finding" in kinds else None
        if self._breaks:
            self._listen()
        if "line" in kinds:
            sys.settrace(self._on_call)

    def _new_analysis(self) -> OnlineAnalysis:
        from zeroscope.analysis.online import OnlineAnalysis

        recorder = self._capture.recorder
        analysis = OnlineAnalysis(recorder.catalog, self._job.about)
        earlier = Rank(recorder.rank, StreamReader(stream_path(self._job.folder, recorder.rank)).poll())
        run = Run(self._job.about, recorder.catalog, [earlier])
        analysis.recall(run.events(earlier, earlier.positions(Kind.USE, Kind.FACT)))
        return analysis

    def _missed(self, whole: bool) -> Missed:
        """The breakpoints that were never hit. Unless the `whole` program ran with them on, only misspelt names."""
        recorder = self._capture.recorder
        self._capture.weights()
        reasons = {
            spec: point.misnamed(recorder.catalog)
            or (point.unreached(recorder.step - self._first_step) if whole else "")
            for point, spec in self._unmet.items()
        }
        return Missed({spec: reason for spec, reason in reasons.items() if reason})

    def disarm(self, error: BaseException | None) -> None:
        """The program is over; `error` ended it."""
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if error is not None and self._until != "finish" and Break("exception") in self._breaks:
            self._post_mortem = list(traceback.walk_tb(error.__traceback__))
            self._pause("".join(traceback.format_exception_only(error)).strip().splitlines()[0])
            self._post_mortem = []
        if self._unmet or self._job.session:
            self._channel.send(self._missed(error is None and not self._passed_over))
        self._breaks, self._until = [], "continue"

    def _listen(self) -> None:
        if not self._listening:
            self._listening = True
            self._capture.recorder.listen(self._on_event)

    def halt(self, order: Halt) -> None:
        with self._state:
            if self._until != "finish" or order.asked:
                self._until, self._halt_reason = "halt", order.reason
                self._listen()
                if self._main_thread is not None:
                    self._main_thread.call_in(_EVENT_SECONDS, lambda: self._until == "halt" and self._paused is None)

    def _halt_at_next_line(self, frame: FrameType | None) -> None:
        if self._until == "halt" and sys.gettrace() in (None, self._on_call):
            sys.settrace(self._on_call)
            for caller, _ in traceback.walk_stack(frame):
                caller.f_trace = caller.f_trace or self._on_call(caller, "call", None)
                caller.f_trace_opcodes = caller.f_trace is not None  # `while True: pass` starts no line

    def resume(self, order: Resume) -> None:
        with self._state:
            self._until, self._depth, self._step = order.how, 0, self._capture.recorder.step
            self._passed_over |= order.how == "finish"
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
        # This frame would hold itself, and with it the program's tensors until the next collection.
        current.pop(threading.get_ident(), None)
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
            self._capture.recorder.remark(
                "breakpoint() was skipped, because this run has no prompt or panel to resume it from."
            )
        elif not self._capture.recorder.local.inspecting:
            self._pause("breakpoint()")

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if self._until != "halt" and not any(point.kind == "line" for point in self._breaks):
            sys.settrace(None)
            return None
        file = frame.f_code.co_filename
        is_main = file == (self._program_file or getattr(sys.modules["__main__"], "__file__", None))
        lines = {
            point.number: point
            for point in self._breaks
            if point.kind == "line"
            and (f"/{file}".endswith(f"/{point.pattern.lstrip('/')}") if point.pattern else is_main)
        }

        def on_line(frame: FrameType, event: str, _argument: object) -> Any:
            frame.f_trace_opcodes = False
            if event in ("line", "opcode") and not self._capture.recorder.local.inspecting:
                if event == "line" and frame.f_lineno in lines:
                    self._unmet.pop(lines[frame.f_lineno], None)
                    self._pause(f"line {frame.f_lineno}")
                elif self._until == "halt":
                    self._pause(self._halt_reason, halted=True)
            return on_line

        return on_line if lines or (self._until == "halt" and is_users(file)) else None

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
        finding = self._analysis.see(event) if self._analysis and event.kind in (Kind.USE, Kind.FACT) else None
        met = {point: reason for point in self._breaks if (reason := self._reason(point, event, finding))}
        for point in met:
            self._unmet.pop(point, None)
            if point.kind == "step":
                self._breaks.remove(point)
        return next(iter(met.values()), None)

    def _reason(self, point: Break, event: Event, finding: Finding | None) -> str | None:
        catalog, detail = self._capture.recorder.catalog, event.detail
        if point.kind == "finding" and finding is not None:
            return f"{finding.severity}[{finding.kind}]: {finding.title}"
        if point.kind == "module" and event.kind == Kind.ENTER and isinstance(detail, Call) and not detail.backward:
            if point.fits([catalog.module_name(event.subject), catalog.modules[event.subject].class_name]):
                return self._module_text(event)
        elif isinstance(detail, Change) and _CHANGES.get(point.kind) is detail.state:
            if name := point.fits(catalog.parameters[event.subject].names):
                return f"{name} is {detail.state} ({detail.cause})"
        elif point.kind == "step" and _begins_step(event) and event.subject - self._first_step == point.number:
            return f"step {point.number} begins"
        return None

    def _step_ends_at(self, event: Event) -> str | None:
        until, detail = self._until, event.detail
        # Whether a rank has to wait is a matter of timing, so stopping there would put the ranks out of step.
        if until == "event" and event.kind not in (Kind.WAIT, Kind.DONE):
            step = event.step - self._first_step
            event = event._replace(step=step, subject=step if event.kind is Kind.PHASE else event.subject)
            sentence = tell(Run(self._job.about, self._capture.recorder.catalog, []), event)
            return sentence.replace("`", "").replace(f"rank {event.rank} ", "it ", 1)
        if until == "step" and _begins_step(event) and event.subject > self._step:
            return f"step {event.subject - self._first_step} begins"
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
