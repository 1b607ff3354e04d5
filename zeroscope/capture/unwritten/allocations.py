"""Marks the memory that `to_empty` gives, and records what is still marked when a model first computes with it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from zeroscope.capture.allow import allowed
from zeroscope.capture.boundary import GuardedPatches
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.unwritten.loads import Loads
from zeroscope.capture.unwritten.marks import Marked, local_memory, mark, marked
from zeroscope.capture.unwritten.outside_calls import OutsideCalls
from zeroscope.capture.unwritten.pretrained import watch_from_pretrained
from zeroscope.capture.unwritten.reads import LETS_COMPILE, Reads
from zeroscope.capture.unwritten.slot import Slot, TensorPlace, lineage, modules_of, tensors_of
from zeroscope.capture.unwritten.ties import check_at_first_step
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import COMPILED, TO_EMPTY, Phase, Unwritten

_WATCHED_CALLS = 3
"""Of each module that holds marked memory. Later calls cost a look-up."""
_WATCHED_STEPS = 2
_HOST_BYTES = 1 << 30
"""Pages that nothing touches take no memory, and loaders rely on that. Beyond this much, few are touched."""
_MOST_NAMES = 4


class Allocations:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._slots: dict[tuple[int, str], Slot] = {}
        """Those that may still be marked."""
        self._unread: list[str] = []
        """The names of those that no watched call read, kept beyond their modules."""
        self._calls_left: IdentityTable[int] = IdentityTable()
        self._steps_left = 0
        self._is_new = self._is_watching = self._is_patched = self._has_graphs = False
        self._host_bytes = 0
        self._loads = Loads(context, self._slots)
        self._outside = OutsideCalls(context, self._is_open, self._settle)
        self._patches = GuardedPatches(context.boundary)
        """In place only while there are slots."""
        context.patches.wrap(torch.nn.Module, "to_empty", self._emptying)
        context.light.lifts_hook(context.patches.hook(optimizers.register_optimizer_step_pre_hook, self._before_step))
        context.patches.when_imported("torch._dynamo.output_graph", self._join_compiler)
        watch_from_pretrained(context, self._mark)
        context.at_end.append(self._name_the_rest)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        with self._context.inspecting(), without_torch_function(), torch.no_grad():
            yield

    def _emptying(self, original: Function) -> Function:
        def to_empty(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            owners = [owner for _, owner in modules_of(module)] if kwargs.get("recurse", True) else [module]
            with self._quietly():
                places = [
                    TensorPlace(owner, name, id(old), old.is_meta)
                    for owner in owners
                    for name, old in tensors_of(owner)
                ]
            result = original(module, *args, **kwargs)
            if self._mark(places, TO_EMPTY):
                self._remark(TO_EMPTY)
            return result

        return to_empty

    def _mark(self, places: list[TensorPlace], by: str) -> bool:
        """False if none of them has memory that can be marked."""
        context, stack = self._context, self._context.stacks.take()
        ties: dict[int, list[Slot]] = {}
        with self._quietly():
            for module, name, before, on_meta in places:
                slot = Slot(weakref.ref(module), name, by, stack, False, allowed.get())
                # `zero.Init` partitions inside `to_empty`. A shard that was there before keeps its values.
                memory = slot.kept_memory(context.models) if on_meta else local_memory(slot.tensor)
                if memory is None or not memory.numel() or _only_counts(module, name):
                    continue
                self._host_bytes += memory.nbytes * memory.is_cpu
                slot.sparse = mark(memory, memory.is_cpu and self._host_bytes > _HOST_BYTES)
                self._slots[id(module), name] = slot
                ties.setdefault(before, []).append(slot)
        for tied in ties.values():
            for slot in tied:
                slot.twin = next((other for other in tied if other.tensor is not slot.tensor), None)
            if by == TO_EMPTY and tied[0].twin is not None:
                check_at_first_step(context, tied)
        if not ties:
            return False
        self._is_new, self._steps_left = True, _WATCHED_STEPS
        if not self._is_patched:
            self._is_patched = True
            self._patches.wrap(torch.nn.Module, "_call_impl", self._calling)
            self._loads.watch(self._patches)
            context.patches.later(self._patches.undo)
        return True

    def _remark(self, by: str) -> None:
        self._context.recorder.remark(
            f"zeroscope filled the uninitialised memory from `{by}` with a marker, to find weights that nothing sets."
        )

    def _join_compiler(self, library: ModuleType) -> None:
        def compiling(original: Function) -> Function:
            def call_user_compiler(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
                self._has_graphs = True
                inputs = {id(tensor) for tensor in graph.example_inputs()} if self._slots else set()
                for slot in self._slots.values():
                    if slot.graph_stack == NO_STACK and id(slot.tensor) in inputs:
                        slot.graph_stack = self._context.stacks.take()
                return original(graph, *args, **kwargs)

            return call_user_compiler

        self._context.patches.wrap(library.OutputGraph, "call_user_compiler", compiling, optional=True)

    def _settle_compiled(self) -> None:
        """A graph's kernels cannot be watched. What it takes and leaves unwritten, it reads."""
        with self._quietly():
            for slot in [slot for slot in self._slots.values() if slot.graph_stack != NO_STACK]:
                if (memory := slot.kept_memory(self._context.models)) is not None and marked(memory) is Marked.ALL:
                    self._record(slot, COMPILED, slot.graph_stack)

    def _calling(self, original: Function) -> Function:
        context, local, calls_left = self._context, self._context.local, self._calls_left.by_id

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or local.inspecting:
                return original(module, *args, **kwargs)
            if self._is_new:
                self._choose_calls()
            if not calls_left.get(id(module)) or context.phase is Phase.BACKWARD:
                return original(module, *args, **kwargs)
            calls_left[id(module)] -= 1
            if not context.models.node(module).scanned:
                context.models.mark_changed(module)  # `top` takes a wrapper for scanned
            slots = [] if self._is_watching else self._look(self._context.models.top(module))
            if slots and context.compiles and not LETS_COMPILE:
                context.not_seen("uses of uninitialized memory, which this torch release hides under `torch.compile`")
                for slot in slots:
                    slot.called_as = ""
                slots = []
            if not slots:
                return original(module, *args, **kwargs)
            self._is_watching = True
            self._outside.stop()
            try:
                with Reads(self._context, slots, self._settle):
                    result = original(module, *args, **kwargs)
            finally:
                self._is_watching = False
            self._settle_compiled()
            # Dynamo would compile again for a tensor of another class.
            if not self._has_graphs:
                for slot in self._slots.values():
                    if slot.called_as:
                        self._outside.follow(slot)
            return result

        return call

    def _choose_calls(self) -> None:
        self._is_new = False
        for slot in self._slots.values():
            for module in lineage(self._context.models, slot.module()):
                self._calls_left.put(module, _WATCHED_CALLS)

    def _look(self, top: Any) -> list[Slot]:
        """The slots of a model that are still marked. The others are forgotten."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return []
        models, found = self._context.models, []
        prefixes = {id(module): prefix for prefix, module in reversed(modules_of(top))}
        flats: dict[int, tuple[Any, Marked]] = {}
        with self._quietly():
            for key, slot in list(self._slots.items()):
                if slot.module() is None:
                    self._unread.append(self._slots.pop(key).called_as)
                if slot.module() is None or key[0] not in prefixes:
                    continue
                memory = slot.kept_memory(models)
                if memory is not None and id(memory) not in flats:
                    flats[id(memory)] = (memory, marked(memory))
                if memory is None or (extent := flats[id(memory)][1]) is Marked.NONE:
                    del self._slots[key]
                    continue
                slot.partly = extent is Marked.PART and not slot.sparse and not slot.is_flattened
                slot.called_as = "" if slot.is_flattened else prefixes[key[0]] + slot.attribute
                found.append(slot)
                self._remark(slot.by)
        self._stop_where_settled()
        return found

    def _stop_where_settled(self) -> None:
        models = self._context.models
        needed = {id(module) for slot in self._slots.values() for module in lineage(models, slot.module())}
        for module in self._calls_left.keys():  # noqa: SIM118
            if id(module) not in needed:
                self._calls_left.pop(module)
        if not self._slots:
            self._patches.undo()
            self._is_patched = False

    def _before_step(self, *_: Any) -> None:
        """A gradient proves a use that no watched call showed: one outside any module's call."""
        if not self._slots or not self._steps_left or self._context.local.inspecting:
            return
        self._steps_left -= 1
        self._settle_compiled()
        with self._quietly():
            for slot in list(self._slots.values()):
                memory = local_memory(slot.tensor)
                gradient = local_memory(slot.tensor.grad) if memory is not None and slot.tensor.is_leaf else None
                if gradient is not None and marked(memory) is Marked.ALL and gradient.any():
                    self._record(slot, "", NO_STACK)

    def _is_open(self, slot: Slot) -> bool:
        return self._slots.get((id(slot.module()), slot.attribute)) is slot

    def _settle(self, slot: Slot, operator: str) -> None:
        if not self._is_open(slot):
            return
        if operator:
            self._record(slot, operator, self._context.stacks.take())
        self._slots.pop((id(slot.module()), slot.attribute), None)

    def _record(self, slot: Slot, operator: str, stack: StackId) -> None:
        context, module, slot.reported = self._context, slot.module(), True
        self._slots.pop((id(module), slot.attribute), None)
        top = context.models.top(module)
        model, weight = context.models.number(top), context.models.weights.get(slot.tensor)
        twin = slot.twin if slot.twin is not None and slot.twin.tensor is not slot.tensor else None
        fact = Unwritten(
            model,
            slot.name(top),
            slot.by,
            operator,
            stack,
            buffer=slot.is_buffer,
            saved=slot.is_saved,
            partly=slot.partly,
            twin=twin.name(top) if twin is not None and twin.module() is not None else "",
            loader=slot.loader,
            load_stack=slot.load_stack,
            missed=slot.missed,
            stray_key=slot.stray_key,
            integer=slot.tensor.dtype in (torch.int32, torch.int64),
            allowed=slot.allowed or allowed.get(),
        )
        context.recorder.fact(fact, slot.stack, -1 if weight is None else weight.id)

    def _name_the_rest(self) -> None:
        """What stayed marked in a model that ran may have been read where no operator was watched."""
        models = self._context.models
        self._settle_compiled()
        with self._quietly():
            for slot in self._slots.values():
                memory = slot.kept_memory(models) if slot.called_as else None
                if slot.module() is None or (memory is not None and marked(memory) is not Marked.NONE):
                    self._unread.append(slot.called_as)
        names, self._unread = [f"`{name}`" for name in dict.fromkeys(self._unread) if name], []
        if names:
            listed = ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (
                len(names) > _MOST_NAMES
            )
            self._context.not_seen(
                f"later uses of the unwritten memory in {listed}; each module's first {_WATCHED_CALLS} calls made none"
            )


def _only_counts(module: Any, name: str) -> bool:
    """With a momentum, batch normalisation adds to its count of batches and never computes with it."""
    is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
    return is_norm and name == "num_batches_tracked" and module.momentum is not None
