"""Records the collectives of a light call. One that repeats the last call's is written as that one was."""

from __future__ import annotations

import sys
from functools import partial
from threading import get_ident, main_thread
from types import CodeType
from typing import Any, Final

import torch.distributed as dist
from torch import Tensor

from zeroscope.capture.collectives import c10d
from zeroscope.capture.collectives.c10d import Collectives, Ticket
from zeroscope.capture.collectives.timeouts import given_timeout
from zeroscope.capture.context import Context
from zeroscope.capture.light.repeats import Repeats
from zeroscope.capture.light.switch import under_capture
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import current_backward
from zeroscope.trace.events import Kind

declare_role(__name__, CallerRole.CARRIER)

_REPEATABLE: Final = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
"""They have no root and no peer, so the group and the input tell all that is recorded."""
_COLLECTIVE, _WAIT, _DONE = Kind.COLLECTIVE, Kind.WAIT, Kind.DONE
_new: Final = tuple.__new__
"""A named tuple's own is written in Python."""


class LightCollectives(Collectives):
    """Its patches lie over the usual ones, and leave to them whatever is not a plain call with one tensor."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._main_thread = main_thread().ident
        self._repeats = Repeats(context.local)
        context.light.on_call = self._repeats.begin_call
        self._uses_devices = False
        self._issuer: CodeType | None = None
        """The function that issued the latest collective."""
        wrap = context.patches.wrap_unguarded
        for names, (operation, argument) in c10d._METHODS.items():
            for name in names.split():
                if operation in _REPEATABLE and hasattr(dist.ProcessGroup, name):
                    wrap(dist.ProcessGroup, name, partial(self._repeating, operation, argument))
        wrap(dist.Work, "wait", self._waiting_again)

    def _repeating(self, operation: str, argument: int, watched: Function) -> Function:
        context, plain, devices, counts = self._context, under_capture(watched), self._devices, self._counts
        switch, recorder, hold_back = context.light, context.recorder, context.boundary.hold_back
        repeats, groups, timeouts = self._repeats, self._groups.by_id, self._timeouts.seconds

        def collective(process_group: Any, *args: Any, **kwargs: Any) -> Any:
            if not switch.inside or kwargs or len(args) <= argument:
                return watched(process_group, *args, **kwargs)
            group, tensor = groups.get(id(process_group)), args[argument]
            if not argument and type(tensor) is list and len(tensor) == 1:
                (tensor,) = tensor
            if (
                type(tensor) is not Tensor
                or (argument and type(args[0]) is not Tensor)
                or group not in timeouts
                or group in self.unmatched
                or self._batch is not None
                or sys.exception() is not None
                or (get_ident() != self._main_thread and current_backward() == -1)
            ):
                return watched(process_group, *args)
            ticket = None
            try:
                self._issuer = sys._getframe(1).f_code
                what = plain, group, tensor.numel(), tensor.dtype, timeouts[group]
                if (event := repeats.recall(what)) is None:
                    timeout = given_timeout(args[-1:])
                    ticket = self.issue(group, operation, [tensor], timeout=timeout)
                    self._uses_devices |= c10d.runs_on_device(tensor)
                    if ticket is not None and not timeout:
                        repeats.remember(what, ticket.detail, ticket.stack)
                else:
                    detail, stack = event
                    with recorder.lock:
                        number = counts[group] = counts[group] + 1
                    ticket = _new(Ticket, (number, detail, stack))
                    if self._uses_devices and c10d.runs_on_device(tensor):
                        devices.issue(tensor.device, ticket)
                    recorder.write(_COLLECTIVE, number, detail, stack)
            except Exception as error:
                if not hold_back(error):
                    raise
            devices.issuing = ticket
            try:
                work = plain(process_group, *args)
            finally:
                devices.issuing = None
            try:
                if work is None:
                    self.waited(ticket)
                elif ticket is not None:
                    self.expect_wait(work, ticket)
            except Exception as error:
                if not hold_back(error):
                    raise
            return work

        return collective

    def _waiting_again(self, watched: Function) -> Function:
        context, plain, tickets, devices = self._context, under_capture(watched), self._tickets, self._devices
        switch, write, hold_back = context.light, context.recorder.write, context.boundary.hold_back
        repeats, of_torch = self._repeats, vars(dist.distributed_c10d)

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            is_plain = switch.inside and not (args or kwargs or devices.issued) and get_ident() == self._main_thread
            if not is_plain or (ticket := tickets.pop(id(work), None)) is None:
                return watched(work, *args, **kwargs)
            number, detail, stack = ticket
            try:
                # Torch's blocking collectives wait where they issue, and the program's line is the same for both.
                if (caller := sys._getframe(1)).f_code is not self._issuer or caller.f_globals is not of_torch:
                    if (event := repeats.recall(detail)) is None:
                        repeats.remember(detail, detail, stack := context.stacks.take(caller))
                    else:
                        _, stack = event
                write(_WAIT, number, detail, stack)
            except Exception as error:
                if not hold_back(error):
                    raise
            try:
                return plain(work)
            except Exception as error:
                detail = note_failure(work, ticket, error) or detail
                raise
            finally:
                try:
                    write(_DONE, number, detail, stack)
                except Exception as error:
                    if not hold_back(error):
                        raise

        note_failure = context.boundary.guard(self._note_failure)
        return wait

    def _note_failure(self, work: Any, ticket: Ticket, error: Exception) -> int:
        """The detail of a wait that raised. After a time-out, the program may wait again."""
        self.failed = id(error)
        self.expect_wait(work, ticket)
        return self._varied(ticket, raised=True).detail
