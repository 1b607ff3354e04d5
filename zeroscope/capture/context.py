"""What all adapters share: the recorder, the stacks, the models, the patches and the phase."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from zeroscope.capture.boundary import Boundary, GuardedPatches
from zeroscope.capture.light.switch import Switch
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import Models
from zeroscope.capture.recorder import Recorder
from zeroscope.capture.stacks import Stacks
from zeroscope.origins import is_ours
from zeroscope.patching.layers import Layer
from zeroscope.patching.misses import Miss
from zeroscope.patching.patches import Function, Patches, UnsupportedVersion
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import Blind, Cause, Change, Fate, Gap, Kind, Phase, Snapshot, State, WriteFate

_STATE, _PARTITIONED = Kind.STATE, State.PARTITIONED
_MOST_FAULTS = 20


class Context:
    def __init__(self, recorder: Recorder, may_refuse: bool = True) -> None:
        """`may_refuse`: a release that cannot be watched ends the program."""
        self.recorder = recorder
        self.local = recorder.local
        self.stacks = Stacks(recorder)
        self.models = Models(recorder)
        self.boundary = Boundary(self._record_fault, (UnsupportedVersion,) if may_refuse else ())
        self.patches = GuardedPatches(self.boundary)
        self.unguarded_patches = Patches(Layer.CAPTURE)
        """Those that let a watched tensor pass for a plain one. Leaving one out would change the program's result."""
        self.light = Switch()
        self.phase = Phase.SETUP
        self.first_step = 0
        """That of a session's latest cell."""
        self.has_values = True
        """False in a dry run, where checks that read values are left out."""
        self.compiles = False
        """The program has called `torch.compile`."""
        self.backward_stack = NO_STACK
        self.after_backward: list[Callable[[], None]] = []
        """Called once, when the running backward returns."""
        self.on_backward: list[Callable[[StackId], None]] = []
        """Called whenever a backward pass has put gradients into weights."""
        self.backward_passes = 0
        self.on_model_call: Callable[[Any, StackId], None] | None = None
        """Called with the arguments of a module that no other module calls."""
        self.before_sharding: list[Callable[[Weight, Any, Any, Any], None]] = []
        """Called with a weight, its module, its whole tensor and the process group that it is about to be cut over."""
        self.engine_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        """The torch optimizers that engines were given."""
        self.master_parts: list[Callable[[Any], Iterable[tuple[Any, int, int, int]]]] = []
        """Each lists the parameters in an engine's master copy: start in the parameter, start in the copy, length."""
        self.on_phase: list[Callable[[], None]] = []
        """Called when a line of the program's has begun a phase, except in light steps."""
        self.after_step: list[Callable[[], None]] = []
        self.at_end: list[Callable[[], None]] = []
        self.at_failure: list[Callable[[BaseException], None]] = []
        """Called in place of `at_end`, before the exception that ends the program is recorded."""
        self.at_any_end: list[Callable[[], None]] = []
        """Called after an exception too."""
        self.take_snapshots: Callable[[FrameType | None], tuple[Snapshot, ...]] = lambda _: ()
        """Gives up the values that were kept of the program's tested variables, with those of a live frame."""
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._changes: dict[tuple[State, Cause, int], int] = {}
        self._not_seen: set[str] = set()
        self._faults: set[str] = set()

    def enter_phase(self, phase: Phase, stack: StackId = NO_STACK) -> None:
        self.phase = phase
        self.recorder.enter_phase(phase, stack)
        if stack != NO_STACK and not self.light.is_light:
            for callback in self.on_phase:
                callback()

    def stepped(self, optimizer: Any) -> None:
        """An optimizer finished a step. With several, the one that is furthest counts."""
        self._steps[optimizer] = self._steps.get(optimizer, self.recorder.step - self._lead()) + 1
        self.recorder.step = max(self.recorder.step, self._steps[optimizer])
        for callback in tuple(self.after_step):
            callback()
        self.enter_phase(Phase.BETWEEN)

    def _lead(self) -> int:
        """An optimizer that is new in the first step shares it with those that went before and still exist."""
        return int(self.recorder.step == self.first_step + 1 and bool(self._steps))

    def count_steps_from_here(self) -> None:
        self.first_step = self.recorder.step
        self._steps.clear()

    def change(self, weight: Weight, state: State, cause: Cause, stack: StackId) -> None:
        if state is _PARTITIONED:
            weight.released_by, weight.released_stack = cause, stack
            weight.gathers += 1
        elif weight.state is _PARTITIONED:
            weight.gathered_by, weight.gathered_stack, weight.gathered_for = cause, stack, self.local.cause_module
            if weight.lost:
                weight.lost = False
                self.recorder.fact(WriteFate(Fate.REGATHERED, cause), stack, weight.id)
        weight.state = state
        key = (state, cause, self.local.cause_module)
        number = self._changes.get(key)
        if number is None:
            number = self._changes[key] = self.recorder.number(Change(*key))
        self.recorder.write(_STATE, weight.id, number, stack)

    def not_seen(self, what: str, missed_patch: bool = False) -> None:
        if what not in self._not_seen:
            self._not_seen.add(what)
            self.recorder.fact(Blind(what, missed_patch=missed_patch), self.stacks.take())

    def _record_fault(self, error: Exception) -> None:
        """Without the message, which may quote the program's data."""
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        file, line = next(place for place in reversed(places) if is_ours(place[0]))
        what = f"{type(error).__name__} in its {os.path.basename(file)}, line {line}"
        if what not in self._faults and len(self._faults) < _MOST_FAULTS:
            stack = NO_STACK
            with suppress(Exception):
                stack = self.stacks.take()
            self.recorder.fact(Blind(what, gap=Gap.FAULT), stack)
            self._faults.add(what)

    def record_miss(self, miss: Miss) -> None:
        if miss.only_slower:
            self.recorder.remark(f"Watching was slower, as {miss.reason}.")
        elif miss.layer is Layer.STAND_IN:
            self.recorder.remark(f"One of zeroscope's stand-ins was left out, as {miss.reason}.")
        else:
            unseen = miss.unseen or f"calls of `{miss.name.rpartition('.')[2]}`"
            self.not_seen(f"{unseen}, as {miss.reason}", missed_patch=True)

    def wrap_if_there(self, owner: object, names: str, make: Callable[[Function], Function], what: str) -> None:
        """Patch a function that some releases lack, by each of its `names`. With none there, `what` is not seen."""
        self.patches.wrap_found([owner], names.split(), make, what)

    @contextmanager
    def because(self, cause: Cause) -> Iterator[None]:
        """Name the cause of the changes of state inside."""
        local = self.local
        outer, local.cause = local.cause, cause
        try:
            yield
        finally:
            local.cause = outer
            local.carrying.clear()

    def caused_by(self, cause: Cause) -> Callable[[Function], Function]:
        """`because`, as a patch for a function."""

        def make(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                with self.because(cause):
                    return original(*args, **kwargs)

            return call

        return make

    @contextmanager
    def inspecting(self) -> Iterator[None]:
        outer, self.local.inspecting = self.local.inspecting, True
        try:
            yield
        finally:
            self.local.inspecting = outer
