"""DDP: the shapes and values of its replicas, and the collectives that its C++ reducer issues."""

from __future__ import annotations

import json
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from zeroscope.capture.adapters.ddp_errors import DdpErrors
from zeroscope.capture.allow import allowed
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.parameter import REPLICATED, WHOLE, Weight
from zeroscope.capture.model.registry import slots
from zeroscope.capture.model.replacements import Replacements, WrappedModel
from zeroscope.capture.model.replicas import Digests
from zeroscope.capture.training.early_clips import EarlyClips
from zeroscope.capture.training.updates import is_trainable
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    current_backward,
)
from zeroscope.trace.catalog import GroupId, ParameterId, StackId
from zeroscope.trace.events import Bypass, Engine, EngineName, Gradient, GradientUse, Intent, Kind, Purpose, Replica

_SETTINGS = (
    "find_unused_parameters",
    "static_graph",
    "broadcast_buffers",
    "gradient_as_bucket_view",
    "bucket_bytes_cap",
)


class Replicas(WrappedModel):
    """One DDP wrapper's model."""

    def __init__(self, replacements: Replacements, wrapper: Any, group: GroupId, stack: StackId) -> None:
        super().__init__(replacements, "DDP", wrapper.module, stack, gathers=False)
        self.wrapper = weakref.ref(wrapper)
        self.group = group
        self.wrapped = False
        """The wrapper's own forward is running."""
        self.reduces_in = -1
        """The last backward that passed through it."""
        self._context = replacements.context
        self._bypasses: set[StackId] = set()
        reduced = {weight for weight in self.weights if is_trainable(weight)}
        self.reduced = [
            weight
            for weight in self.weights
            if weight in reduced and not wrapper.parameters_to_ignore & set(weight.names)
        ]
        """In the order of the reducer's list."""
        self.forwarded = (-1, -1)
        """The counts of backward passes and of events at the wrapper's last forward."""
        self.unfinished: tuple[tuple[ParameterId, ...], StackId] | None = None
        """The weights that the last backward left the reducer waiting for. Another backward may still reach them."""
        self._digests = Digests(self._context, group, self._compared).after_each_step()
        self._digests.is_unreduced = lambda weight: weight not in reduced
        self.unsynced_in = -1
        """The step of the last training forward, if that was under `no_sync`."""

    def compare_after_local_step(self) -> None:
        """Local SGD steps under `no_sync`, and makes the replicas equal again before a later forward."""
        if 0 <= self.unsynced_in < self._context.recorder.step:
            self.unsynced_in = -1
            self._digests.record_changes()

    def begin_forward(self, stack: StackId) -> None:
        super().begin_forward(stack)
        if not self.wrapped and torch.is_grad_enabled() and stack not in self._bypasses:
            self._bypasses.add(stack)
            self._context.recorder.fact(Bypass(self._context.models.node(self.model()).id), stack)

    def still_awaited(self) -> tuple[ParameterId, ...]:
        wrapper = self.wrapper()
        if wrapper is None or wrapper.find_unused_parameters or wrapper.static_graph:
            return ()
        return tuple(
            [awaited.id for awaited in self.reduced if awaited.tensor is not None and awaited.tensor.grad is None]
        )

    def record_unfinished(self) -> None:
        if self.unfinished is not None:
            (numbers, stack), self.unfinished = self.unfinished, None
            use = GradientUse(Intent.STEP, Gradient.UNREDUCED, parameters=numbers, allowed=allowed.get())
            self._context.recorder.fact(use, stack)

    def _compared(self) -> list[Weight]:
        wrapper = self.wrapper()
        # A communication hook, as for local SGD, or `Join` may let replicas differ on purpose.
        if wrapper is None or wrapper._comm_hooks or wrapper._join_config.enable:
            return []
        trained = [weight for weight in self.weights if weight.tensor is not None and weight.tensor.requires_grad]
        return [weight for weight in trained if not wrapper.parameters_to_ignore.intersection(weight.names)]


class Ddp:
    def __init__(self, context: Context, replacements: Replacements, collectives: Collectives) -> None:
        self._context = context
        self._replacements = replacements
        self._collectives = collectives
        self._replicas: weakref.WeakKeyDictionary[Any, Replicas] = weakref.WeakKeyDictionary()
        self._errors = DdpErrors(context, lambda: list(self._replicas.values()))
        self._clips = EarlyClips(context, self._unsynced)
        wrap = context.patches.wrap
        wrap(DistributedDataParallel, "__init__", self._wrapping)
        wrap(DistributedDataParallel, "forward", self._forwarding)
        wrap(DistributedDataParallel, "join_hook", self._joining)
        wrap(dist, "_verify_params_across_processes", self._verifying)
        wrap(dist, "_broadcast_coalesced", self._broadcasting)
        context.after_step.append(self._after_step)
        context.at_end.append(self._at_end)

    def _unsynced(self) -> list[Weight]:
        step = self._context.recorder.step
        return [
            weight for model in list(self._replicas.values()) if model.unsynced_in == step for weight in model.reduced
        ]

    def _at_end(self) -> None:
        for replicas in list(self._replicas.values()):
            replicas.compare_after_local_step()

    def _after_step(self) -> None:
        if self._replicas:  # A weak dictionary is slow to pass over, even an empty one.
            for replicas in list(self._replicas.values()):
                replicas.record_unfinished()

    def _wrapping(self, original: Function) -> Function:
        context = self._context

        def wrap_model(wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            stack = context.stacks.take(sys._getframe(1))
            context.models.own_tree(module)
            context.models.refresh()
            for *_, tensor in slots(module):
                if (weight := context.models.weights.get(tensor)) is not None and weight.layout is WHOLE:
                    weight.layout = REPLICATED
            number = context.models.number(module)
            original(wrapper, module, *args, **kwargs)
            config = json.dumps({name: getattr(wrapper, name, None) for name in _SETTINGS})
            context.recorder.fact(Engine(EngineName.DDP, number, config=config), stack)
            group = self._collectives.group(wrapper.process_group)
            self._replicas[wrapper] = Replicas(self._replacements, wrapper, group, stack)
            self._errors.watch_checkpoints()

        return wrap_model

    def _verifying(self, original: Function) -> Function:
        def verify(process_group: Any, tensors: list[Any], *args: Any) -> Any:
            group = self._collectives.group(process_group)
            for tensor in tensors:
                if (weight := self._context.models.weights.get(tensor)) is not None:
                    self._context.recorder.fact(Replica(group, tuple(tensor.shape)), self._shaped_at(weight), weight.id)
            with self._collectives.blocked_on(self._collectives.issue(group, "DDP's check of shapes", [])):
                return original(process_group, tensors, *args)

        return verify

    def _shaped_at(self, weight: Weight) -> StackId:
        """Where the weight got the shape that it has, or else here."""
        attribute = "".join(weight.names[:1]).rpartition(".")[2]
        for node in map(self._context.models.numbered.get, weight.owners[:1]):
            creation = node.created.get(attribute) if node is not None else None
            if creation is not None and creation[2] == tuple(weight.tensor.shape):
                return self._context.stacks.resolve(creation[1])
        return self._context.stacks.take()

    def _broadcasting(self, original: Function) -> Function:
        def broadcast(process_group: Any, tensors: list[Any], *args: Any, **kwargs: Any) -> Any:
            group = self._collectives.group(process_group)
            ticket = self._collectives.issue(group, "broadcast", list(tensors)) if tensors else None
            with self._collectives.blocked_on(ticket):
                return original(process_group, tensors, *args, **kwargs)

        return broadcast

    def _joining(self, original: Function) -> Function:
        def join_hook(wrapper: Any, **kwargs: Any) -> Any:
            self._collectives.unmatched.add(self._collectives.group(wrapper.process_group))
            self._context.not_seen("the order of collectives under `Join`, where ranks are allowed to differ")
            return original(wrapper, **kwargs)

        return join_hook

    def _forwarding(self, original: Function) -> Function:
        def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            replicas = None if torch.compiler.is_compiling() else self._replicas.get(wrapper)
            if replicas is None:
                return original(wrapper, *args, **kwargs)
            replicas.record_unfinished()
            replicas.compare_after_local_step()
            if torch.is_grad_enabled():
                self._clips.before_forward()
                replicas.unsynced_in = -1 if wrapper.require_backward_grad_sync else self._context.recorder.step
                replicas.forwarded = (self._context.backward_passes, self._context.recorder.count)
            replicas.wrapped = True
            try:
                output = original(wrapper, *args, **kwargs)
            finally:
                replicas.wrapped = False
            if wrapper.require_backward_grad_sync and not wrapper._comm_hooks:
                expect = self._context.boundary.guard(lambda _: self._expect_reduction(replicas))
                for tensor in tensors_in(output):
                    if tensor.grad_fn is not None:
                        tensor.grad_fn.register_prehook(expect)
            return output

        return forward

    def _expect_reduction(self, replicas: Replicas) -> None:
        """The reducer waits for its buckets in a callback at the end of backward. Ours is queued before it."""
        context = self._context
        if replicas.reduces_in == (task := current_backward()):
            return
        replicas.reduces_in = task

        def wait() -> None:
            trained = [
                weight for weight in replicas.weights if weight.tensor is not None and weight.tensor.requires_grad
            ]
            if not any(weight.tensor.grad is not None for weight in trained):
                return  # a gradient of the inputs alone
            awaited = replicas.still_awaited()
            replicas.unfinished = (awaited, context.backward_stack) if awaited else None
            if awaited:
                return
            context.local.purpose = Purpose.GRADIENTS
            ticket = self._collectives.issue(replicas.group, "all_reduce", [weight.tensor for weight in trained])
            context.local.purpose = Purpose.UNKNOWN
            if ticket is not None:
                context.recorder.write(Kind.WAIT, *ticket)
                context.after_backward.append(lambda: context.recorder.write(Kind.DONE, *ticket))
                context.after_backward.append(lambda: self._collectives.waited(ticket))

        torch.autograd.Variable._execution_engine.queue_callback(context.boundary.guard(wait))
