"""Records each collective before it is issued, and each wait for one.

The patches are on the process group's class, so they hold however `torch.distributed` was imported.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs

from zeroscope.capture.collectives.cuda_waits import DeviceWaits, is_capturing
from zeroscope.capture.collectives.cuda_waits import Ticket as Ticket
from zeroscope.capture.collectives.gradients import CutGradients
from zeroscope.capture.collectives.timeouts import GroupTimeouts, given_timeout
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.module_calls import shapes_of, tensors_in
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    current_backward,
    without_torch_function,
)
from zeroscope.trace.catalog import NO_MODULE, GroupId
from zeroscope.trace.events import ANY_SOURCE, Cause, Collective, Kind, Purpose

declare_role(__name__, CallerRole.CARRIER)

# The method, by its names in several releases; the operation; and which argument is this rank's input.
_METHODS = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), ("all_reduce", 0)),
    **dict.fromkeys(("allgather", "_allgather_base all_gather_single", "allgather_coalesced"), ("all_gather", 1)),
    "allgather_into_tensor_coalesced all_gather_single_coalesced": ("all_gather", 1),
    **dict.fromkeys(("reduce_scatter", "_reduce_scatter_base reduce_scatter_single"), ("reduce_scatter", 1)),
    "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced": ("reduce_scatter", 1),
    **dict.fromkeys(("alltoall", "alltoall_base all_to_all_single"), ("all_to_all", 1)),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "gather": ("gather", 1),
    "scatter": ("scatter", 0),
    "barrier": ("barrier", 0),
    "send": ("send", 0),
    "recv": ("recv", 0),
}
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_MOST_UNAWAITED = 4096
IGNORES_TAGS: list[Callable[[Any, Any], bool]] = []
"""Each tells of a group and a tensor whether a stand-in sends it as NCCL would, which matches by order alone."""


class Collectives:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._groups: IdentityTable[GroupId] = IdentityTable()
        self._counts: dict[GroupId, int] = {}
        self._tickets: dict[int, Ticket] = {}
        self._batch: list[Ticket] | None = None
        """The calls so far of an open batch. NCCL starts them together at its end, with one work for them all."""
        self._batches: IdentityTable[list[Ticket]] = IdentityTable()
        self._devices = DeviceWaits(context.recorder, context.patches)
        self._timeouts = GroupTimeouts(context.patches)
        self._cuts = CutGradients(context)
        self.unmatched: set[GroupId] = set()
        """Groups whose ranks rightly issue different calls."""
        self.on_issue: list[Callable[[str], None]] = []
        """Told the operation of each collective that no system issued for a purpose of its own."""
        self.failed = 0
        """The `id` of the last exception that came out of a collective."""
        context.at_failure.append(lambda error: self._cuts.explain(error) if id(error) == self.failed else None)
        wrap = context.patches.wrap
        for method, (operation, argument) in _METHODS.items():
            context.wrap_if_there(
                dist.ProcessGroup, method, self._issuing(operation, argument), f"some calls of `{operation}`"
            )
        wrap(dist.Work, "wait", self._waiting)
        context.wrap_if_there(dist.ProcessGroup, "_start_coalescing", self._starting_batch, "waits for a batch")
        context.wrap_if_there(dist.ProcessGroup, "_end_coalescing", self._ending_batch, "waits for a batch")
        context.wrap_if_there(dist.ProcessGroup, "monitored_barrier", self._monitoring, "monitored barriers")
        wrap(dist.distributed_c10d, "_new_process_group_helper", self._making_group)
        context.wrap_if_there(dist.ProcessGroup, "recv_anysource", self._receiving_from_any, "receives from any rank")

    def group(self, group: Any) -> GroupId:
        number = self._groups.get(group)
        if number is None:
            number = self._context.recorder.group(group.group_name, tuple(dist.get_process_group_ranks(group)))
            self._groups.put(group, number)
        if number not in self._timeouts.seconds:
            self._timeouts.read(number, group)
        return number

    def issue(
        self,
        group: GroupId,
        operation: str,
        tensors: list[Any],
        root: int = -1,
        even: bool = True,
        timeout: float = 0.0,
    ) -> Ticket | None:
        """`timeout` is the call's own."""
        context, local = self._context, self._context.local
        if group in self.unmatched:
            return None
        with without_torch_function():
            numel = sum([tensor.numel() for tensor in tensors])
            dtype, nbytes = (str(tensors[0].dtype)[6:], numel * tensors[0].element_size()) if tensors else ("", 0)
        if operation == "all_gather":
            nbytes *= len(context.recorder.catalog.groups[group].ranks)
        weights = self._carried(operation, numel) if local.carrying else []
        purpose = local.purpose
        if weights and not purpose:
            purpose = Purpose.CREATION if operation == "broadcast" and local.cause in _CREATING else Purpose.WEIGHTS
        if not purpose:
            for callback in self.on_issue:
                callback(operation)
        module = local.module if local.cause_module == NO_MODULE else local.cause_module
        on_device = bool(tensors) and runs_on_device(tensors[0])
        detail = Collective(
            group,
            operation,
            numel if even and operation != "all_to_all" else -1,
            dtype,
            nbytes,
            root,
            tuple([weight.id for weight in weights]),
            module,
            purpose,
            _handling(),
            0.0 if on_device else timeout or self._timeouts.seconds.get(group, 0.0),
            bool(timeout) and not on_device,
        )
        with context.recorder.lock:
            number = self._counts[group] = self._counts.get(group, -1) + 1
        ticket = Ticket(number, context.recorder.number(detail), context.stacks.take(sys._getframe(2)))
        if on_device:
            self._devices.issue(tensors[0].device, ticket)
        context.recorder.write(Kind.COLLECTIVE, *ticket)
        return ticket

    def _carried(self, operation: str, numel: int) -> list[Weight]:
        """DeepSpeed sends a list of weights either all in one collective, or each in its own."""
        waiting: list[Weight] = self._context.local.carrying
        is_one_of_several = (
            len(waiting) > 1 and waiting[0].layout.shard_numel == numel and waiting[1].layout.shard_numel
        )
        if operation == "all_gather" and is_one_of_several:  # The search below would make a long list quadratic.
            return [waiting.pop(0)]
        if operation == "all_gather" and sum([weight.layout.shard_numel for weight in waiting]) != numel:
            taken = next(([weight] for weight in waiting if weight.layout.shard_numel == numel), waiting[:])
        else:
            taken = waiting[:1] if operation == "broadcast" else waiting[:]
        waiting[:] = [] if len(taken) == len(waiting) else [weight for weight in waiting if weight is not taken[0]]
        return taken

    @contextmanager
    def blocked_on(self, ticket: Ticket | None) -> Iterator[None]:
        if ticket is not None:
            self._context.recorder.write(Kind.WAIT, *ticket)
        try:
            yield
            self.waited(ticket)
        except Exception as error:
            self.failed = id(error)
            ticket = ticket and self._varied(ticket, raised=True)
            raise
        finally:
            if ticket is not None:
                self._context.recorder.write(Kind.DONE, *ticket)

    def _varied(self, ticket: Ticket, **changes: Any) -> Ticket:
        recorder = self._context.recorder
        return ticket._replace(
            detail=recorder.number(structs.replace(recorder.catalog.details[ticket.detail], **changes))
        )

    def waited(self, ticket: Ticket | None) -> None:
        """The host's wait is over. On a GPU, the stream's has only begun."""
        if ticket is not None:
            self._devices.follow(ticket)

    @contextmanager
    def calling(self, ticket: Ticket | None) -> Iterator[None]:
        """Around the call that issues a collective, which seldom blocks."""
        if _is_users_thread():
            yield
            return
        self._devices.issuing = ticket
        try:
            yield
        finally:
            self._devices.issuing = None

    def expect_wait(self, handle: object, ticket: Ticket) -> None:
        if len(self._tickets) >= _MOST_UNAWAITED:
            self._tickets.pop(next(iter(self._tickets)), None)
        self._tickets[id(handle)] = ticket

    def ticket_for(self, handle: object) -> Ticket | None:
        return self._tickets.pop(id(handle), None)

    def _issuing(self, operation: str, argument: int) -> Any:
        def make(original: Function) -> Function:
            def collective(process_group: Any, *args: Any, **kwargs: Any) -> Any:
                try:
                    group = self.group(process_group)
                except (KeyError, ValueError, RuntimeError):  # made behind `torch.distributed`'s back
                    return original(process_group, *args, **kwargs)
                ranks, root = self._context.recorder.catalog.groups[group].ranks, -1
                if operation in _ROOTED and args:
                    root = ranks[
                        args[-1]
                        if hasattr(args[-1], "__index__") and not torch.is_tensor(args[-1])
                        else getattr(args[-1], "rootRank", 0)
                    ]
                elif operation in ("send", "recv") and group not in self.unmatched:
                    ends = (self._context.recorder.rank, ranks[args[1]])[:: 1 if operation == "send" else -1]
                    tag = "" if _ignores_tags(process_group, args[0][0]) else f", tag {args[2]}"
                    name = f"{process_group.group_name}: {ends[0]} to {ends[1]}{tag}"
                    seconds = self._timeouts.seconds.get(group, 0.0)
                    group = self._context.recorder.group(name, tuple(sorted(ends)))
                    self._timeouts.seconds[group] = seconds
                tensors = tensors_in(args[argument]) if len(args) > argument else []
                uneven = operation == "all_gather" and isinstance(args[0], list) and len(set(shapes_of(args[0]))) > 1
                timeout = given_timeout((*args[-1:], *kwargs.values()))
                ticket = self.issue(group, operation, tensors, root, not uneven, timeout)
                with self.calling(ticket):
                    work = original(process_group, *args, **kwargs)
                if ticket is not None and not self._context.local.purpose and torch.is_grad_enabled():
                    self._cuts.issued(group, operation, tensors, args, ticket.stack)
                if self._batch is not None and ticket is not None:
                    self._batch.append(ticket)
                # With no work, it is a synchronous collective of NCCL's, which is on the current stream.
                if work is None and self._batch is None:
                    self.waited(ticket)
                elif work is not None and ticket is not None:
                    self.expect_wait(work, ticket)
                return work

            return collective

        return make

    def _starting_batch(self, original: Function) -> Function:
        def start(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._batch = []
            return result

        return start

    def _ending_batch(self, original: Function) -> Function:
        def end(*args: Any, **kwargs: Any) -> Any:
            tickets, self._batch = self._batch or [], None
            with self.calling(next(iter(tickets), None)):
                work = original(*args, **kwargs)
            if work is not None:
                self._batches.put(work, tickets)
                return work
            for ticket in tickets:
                self.waited(ticket)
            return None

        return end

    def _monitoring(self, original: Function) -> Function:
        """It blocks inside the call, and gloo applies its time-out on the group's first rank only."""

        def monitored_barrier(process_group: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                group = self.group(process_group)
            except (KeyError, ValueError, RuntimeError):  # made behind `torch.distributed`'s back
                return original(process_group, *args, **kwargs)
            timeout = 0.0 if process_group.rank() else given_timeout((*args, *kwargs.values()))
            ticket = self.issue(group, "monitored_barrier", [], timeout=timeout)
            with self.blocked_on(None if _is_users_thread() else ticket):
                return original(process_group, *args, **kwargs)

        return monitored_barrier

    def _making_group(self, original: Function) -> Function:
        """A group's members meet to connect, and one that never comes blocks the rest."""
        signature = inspect.signature(original)

        def make_group(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            recorder, ticket = self._context.recorder, None
            ranks = tuple(given.get("global_ranks_in_group") or range(given.get("group_size", 0)))
            if recorder.rank in ranks and len(ranks) > 1 and given.get("backend") != "fake":
                making = recorder.group(f"making {given.get('group_name')}", ranks)
                self._timeouts.seconds[making] = given_timeout([given.get("timeout")])
                ticket = self.issue(making, "new_group", [])
            with self.blocked_on(ticket):
                return original(*args, **kwargs)

        return make_group

    def _receiving_from_any(self, original: Function) -> Function:
        def receive(*args: Any, **kwargs: Any) -> Any:
            self._context.not_seen(ANY_SOURCE)
            return original(*args, **kwargs)

        return receive

    def _waiting(self, original: Function) -> Function:
        write, tickets, take = self._context.recorder.write, self._tickets, self._context.stacks.take

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            issued = ticket = tickets.pop(id(work), None)
            # A wait on a thread of the user's blocks no rank.
            if ticket is not None and (_is_users_thread() or is_capturing()):
                issued = ticket = None
            if ticket is not None and (args or kwargs) and (timeout := given_timeout((*args, *kwargs.values()))):
                ticket = self._varied(ticket, timeout=timeout, own_timeout=True)
            blocks = ticket is not None and not work.is_completed()
            if ticket is not None and blocks:
                stack = take(sys._getframe(1))
                write(Kind.WAIT, ticket.number, ticket.detail, stack)
            try:
                result = original(work, *args, **kwargs)
                self.waited(issued if blocks else None)
                for batched in self._batches.pop(work) or ():
                    self.waited(batched)
                return result
            except Exception as error:
                self.failed = id(error)
                if issued is not None and ticket is not None:
                    self.expect_wait(work, issued)  # after a time-out, the program may wait again
                    if not blocks:
                        blocks, stack = True, take(sys._getframe(1))
                        write(Kind.WAIT, ticket.number, ticket.detail, stack)
                    ticket = self._varied(ticket, raised=True)
                raise
            finally:
                if ticket is not None and blocks:
                    write(Kind.DONE, ticket.number, ticket.detail, stack)

        return wait

    def record_device_waits(self, stalled: bool) -> None:
        self._devices.record(stalled)


def runs_on_device(tensor: Any) -> bool:
    """A collective on this tensor returns before it has ended."""
    return bool(tensor.is_cuda)


def _ignores_tags(group: Any, tensor: Any) -> bool:
    if runs_on_device(tensor):
        return True  # gloo cannot send from a GPU
    return any(ignores(group, tensor) for ignores in IGNORES_TAGS)


def _handling() -> str:
    exception = sys.exception()
    return "" if exception is None else type(exception).__name__


def _is_users_thread() -> bool:
    """Autograd's threads are not Python's, and the main thread waits for them."""
    thread = threading.current_thread()
    return thread is not threading.main_thread() and current_backward() == -1


_CREATING = (Cause.ZERO_INIT, Cause.INITIALIZE)
