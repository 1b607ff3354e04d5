"""Follows places through operators, and raises where CUDA would.

Seeing every operator is slow. So it sees the set-up and the first steps, then sleeps until the program reaches a call
or a kind of forward pass that it has not run before. A tensor that is computed meanwhile has no known place.
"""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zeroscope.origins import is_users, library_of
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import current_backward, without_torch_function
from zeroscope.simulate.cuda.places import rules
from zeroscope.simulate.cuda.places.devices import Devices
from zeroscope.simulate.cuda.places.marks import MAYBE_GPU, Place, Site, doubt, marks_of, place_in, put
from zeroscope.simulate.cuda.places.refusals import Refusals, users_site
from zeroscope.simulate.cuda.state import Emulation
from zeroscope.trace.events import Event, GpuRule, Kind, Phase, PhaseChange

_WATCHED_FORWARDS = 3
"""Of training, and as many without gradients."""
_MOST_OPERATORS = 100_000
"""After a waking. A loop that calls no module has no forward passes to count."""
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_LETS_COMPILE = hasattr(TorchDispatchMode, "ignore_compile_internals")
"""Under a mode, older releases run compiled code eagerly."""
_ACT_FOR_CALLER = ("torch.nn.modules.", "torch.nn.init", "torch.nn.functional", "torch.utils._device", "zeroscope.")
_GAVE_UP = "moves in compiled code (after which devices were not checked)"


class Counter(Protocol):
    """A dry run's count of memory, which must put each storage somewhere even if its place is not certain."""

    def is_on_host(self, tensor: Any) -> bool | None: ...

    def settle(self, tensor: Any, on_host: bool, caller: FrameType, is_named: bool) -> None:
        """`is_named`: the call gave a device, and did not take the default."""


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, places: Places) -> None:
        super().__init__()
        self._places = places

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return "torch._dynamo" in sys.modules  # The guard against Dynamo would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, places = kwargs or {}, self._places
        with without_torch_function():
            if not places.is_due() or torch._C._get_dispatch_mode(_FAKE) is not None:
                return func(*args, **kwargs)
            if any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH and hasattr(kind, "device_mesh") for kind in types):
                return NotImplemented  # A DTensor comes back here with its local tensors.
            if torch.is_inference_mode_enabled() and _is_composite(func):
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            place = places.check(func, args, kwargs)
            result = func(*args, **kwargs)
            places.pass_on(place, result)
            return result


def _is_composite(operator: Any) -> bool:
    """Under `inference_mode` it arrives whole, with any moves still inside."""
    if not isinstance(operator, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(name := operator.name()):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(name, _COMPOSITE) and not has_kernel(name, "CPU"))


class Places:
    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        self.devices, self.refusals = Devices(emulation), Refusals(emulation)
        self.counter: Counter | None = None
        """A dry run's. Its own dispatch mode calls `check` and `pass_on`."""
        self.is_awake = False
        self._is_over = False
        self._mode = _Mode(self)
        self._seen: set[Site] = set()
        self._forwards = {True: 0, False: 0}
        self._forwards_due = self._operators = 0
        self._misled: set[Site | None] = set()

    def arm(self) -> None:
        self._emulation.recorder.listen(self._at_phase, [Kind.PHASE])
        self._emulation.patches.later(self._stop)
        self._emulation.on_misled = self._note_misled
        self._emulation.when_active(self._skip_scripts)
        os.register_at_fork(after_in_child=self._stop)  # a data loader's worker
        self._switch(True)

    def _skip_scripts(self) -> None:
        """A move inside TorchScript is not seen, so nothing is known of what a script does with a host tensor."""

        def make(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if not self.is_awake or torch.compiler.is_compiling():
                    return original(*args, **kwargs)
                self.is_awake = False
                try:
                    result = original(*args, **kwargs)
                finally:
                    self.is_awake = not self._is_over
                for tensor in rules.tensors_among((result,)):
                    doubt(tensor)
                return result

            return call

        self._emulation.patches.wrap_found((torch._C.ScriptFunction, torch._C.ScriptMethod), ["__call__"], make)

    def count_with(self, counter: Counter) -> None:
        was_awake = self.is_awake
        self._switch(False)
        self.counter, self.is_awake = counter, was_awake

    def _switch(self, awake: bool) -> None:
        """Modes are a stack, and backward restores its own. So the mode may come or go only at a later call."""
        self.is_awake = awake = awake and not self._is_over
        self._operators = 0
        if self.counter is not None or threading.current_thread() is not threading.main_thread():
            return
        depth = torch._C._len_torch_dispatch_stack()
        if current_backward() != -1 or depth > 1:
            return
        if awake and not depth and (_LETS_COMPILE or "torch._inductor.compile_fx" not in sys.modules):
            torch._C._push_on_torch_dispatch_stack(self._mode)
        elif not awake and depth and torch._C._get_dispatch_stack_at(0) is self._mode:
            torch._C._pop_torch_dispatch_stack(None)

    def _stop(self) -> None:
        self._is_over = True
        self._switch(False)

    def give_up(self) -> None:
        """A graph that is compiled for the CPU has no move in it, so its results would keep their operands' places."""
        if not self._is_over and self._emulation.is_gpu_program:
            self._emulation.tell(_GAVE_UP)
        self._is_over, self.is_awake = True, False

    def _at_phase(self, event: Event) -> None:
        if event.detail != PhaseChange(Phase.FORWARD) or torch.compiler.is_compiling():
            return
        self._forwards[trains := torch.is_grad_enabled()] += 1
        is_due = self._forwards[trains] <= _WATCHED_FORWARDS or self._forwards_due > 0
        self._forwards_due = max(self._forwards_due - 1, 0)
        self._switch(is_due and self._emulation.is_gpu_program)

    def reach(self, caller: FrameType) -> None:
        """The user's code makes or moves a tensor. If that call is new, so may be the code around it."""
        emulation, site = self._emulation, (caller.f_code, caller.f_lasti)
        if emulation.is_gpu_program and site not in self._seen:
            self._seen.add(site)
            self._forwards_due = 1
            self._switch(True)
        elif self.is_awake and (
            self._operators > _MOST_OPERATORS or not (emulation.wanted or emulation.is_gpu_program)
        ):
            self._switch(False)

    def _note_misled(self, asker: FrameType) -> None:
        """A library was told that there is no GPU, so it may skip a move during this call of the user's."""
        self._misled.add(users_site(asker))

    @property
    def is_idle(self) -> bool:
        """Nothing needs the places of the tensors that libraries make now."""
        return not self.is_awake and self.counter is None

    @property
    def checks(self) -> bool:
        return self._emulation.is_gpu_program and not self._is_over

    def is_due(self) -> bool:
        """Backward is left out: the gradient of a move is a move, which autograd does not make here."""
        return self.is_awake and current_backward() == -1

    def is_doubtful(self, place: Place, caller: FrameType) -> bool:
        """A library that sees no GPU may have left it on the host, and would not on a GPU."""
        site = users_site(caller)
        is_internal = place.by_library and place.origin == site
        return place.on_host and (is_internal or not self._misled.isdisjoint((site, place.origin)))

    def check(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Place | None:
        """The place of the operator's results."""
        self._operators += 1
        verdict = rules.judge(operator, args, kwargs)
        if not isinstance(verdict, rules.Conflict):
            return verdict
        message, stray, other = verdict
        if not self.checks or self.is_doubtful(stray.place, sys._getframe()):
            doubt(stray.tensor)
            return None
        rule = GpuRule.ONE_DEVICE if stray.place.on_host else GpuRule.ONE_GPU
        name = operator.overloadpacket.__name__
        self.refusals.refuse(rule, RuntimeError(message), name, stray.tensor, other.place)

    def pass_on(self, place: Place | None, result: Any) -> None:
        if place is not None:
            for tensor in rules.tensors_among((result,)):
                if place_in(marks := marks_of(tensor)) is None:
                    put(marks, place)

    def place_or_guess(self, tensor: Any) -> Place:
        """Without its origin."""
        place = place_in(marks_of(tensor))
        if place is not None and place.certain:
            return Place(*place[:3])
        if self.counter is not None:
            return Place(bool(self.counter.is_on_host(tensor)))
        return place or MAYBE_GPU

    def from_call(self, place: Place, caller: FrameType) -> Place:
        """The place of a tensor that a call makes or moves, with its origin."""
        if not place.certain:
            return place
        if is_users(caller.f_code.co_filename):
            return place._replace(origin=(caller.f_code, caller.f_lasti))
        if not self.is_awake:
            return place._replace(certain=not place.on_host)
        maker: Any = caller
        while maker.f_back is not None and maker.f_globals.get("__name__", "").startswith(_ACT_FOR_CALLER):
            maker = maker.f_back
        path = maker.f_code.co_filename
        if place.on_host and library_of(path) in ("torch", "deepspeed"):
            return Place(True)  # They know that they are on the CPU, and may have named no device for that reason.
        return place._replace(origin=users_site(maker), by_library=not is_users(path))
