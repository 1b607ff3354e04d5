"""Follows what is put into modules, to notice a weight swapped under its engine or optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import child_named, own_parameters, slots, walk
from zeroscope.capture.stacks import Mark
from zeroscope.capture.training.updates import tensors_of
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    TensorBase,
    without_torch_function,
)
from zeroscope.trace.catalog import NO_MODULE, ModuleId, StackId
from zeroscope.trace.events import Cause, Reason, Replacement, Unsharded


class _Removal(NamedTuple):
    """How a tensor left its slot."""

    module: weakref.ref[Any]
    attribute: str
    time: int
    mark: Mark
    by: str


def _raw_shape(tensor: Any) -> tuple[int, ...]:
    """A lazy module's weight refuses to tell its own."""
    with without_torch_function():
        return tuple(TensorBase.size(tensor))


class Replacements:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.edits = 0
        self.allowed_edits: set[int] = set()
        self._clock = count(1)
        self._putting_back = False
        self._removed: IdentityTable[_Removal] = IdentityTable()
        self._optimizers: weakref.WeakKeyDictionary[Any, tuple[int, Mark]] = weakref.WeakKeyDictionary()
        self._checked: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._outsiders: list[tuple[Weight, ModuleId, Mark]] = []
        patches = context.patches
        patches.hook(modules.register_module_parameter_registration_hook, self._parameter_set)
        patches.hook(modules.register_module_module_registration_hook, self._module_set)
        patches.hook(optimizers.register_optimizer_step_pre_hook, self.check_optimizer)
        context.models.on_new_weight.append(self._note_outsider)
        context.after_step.append(self._record_outsiders)
        patches.wrap(optimizers.Optimizer, "add_param_group", self._adding)
        context.wrap_if_there(torch.utils, "swap_tensors", self._swapping, "weights that are swapped")

    def _edit(self, module: Any) -> tuple[int, Mark]:
        self.edits = next(self._clock)
        if allowed.get():
            self.allowed_edits.add(self.edits)
        if self.context.models.node(module).scanned:
            self.context.models.mark_changed(module)
        return self.edits, self.context.stacks.mark()

    def note_removal(self, tensor: Any, module: Any, attribute: str) -> None:
        cause = self.context.local.cause
        by = cause.value if cause in (Cause.FULLY_SHARD, Cause.PARALLELIZE) else ""
        self._removed.put(tensor, _Removal(weakref.ref(module), attribute, *self._edit(module), by))

    @contextmanager
    def putting_back(self) -> Iterator[None]:
        """Inside, a system sets another form of each weight in its slot, which is no edit."""
        outer, self._putting_back = self._putting_back, True
        try:
            yield
        finally:
            self._putting_back = outer

    def built_at(self, optimizer: Any) -> StackId:
        return self.context.stacks.resolve(self._optimizers.get(optimizer, (0, None))[1])

    def stepped(self) -> set[int]:
        """The `id` of each tensor that some optimizer holds."""
        return {id(tensor) for optimizer in list(self._optimizers) for tensor in tensors_of(optimizer)}

    def _parameter_set(self, module: Any, name: str, tensor: Any) -> None:
        if torch.compiler.is_compiling() or self._putting_back:
            return
        models = self.context.models
        old = dict(own_parameters(module)).get(name)
        if old is tensor or (old is not None and models.weights.get(old) is (models.weights.get(tensor) or self)):
            return  # the second is FSDP2, which puts a weight's two forms in turn
        if old is not None:
            self.note_removal(old, module, name)
        models.node(module).created[name] = (*self._edit(module), _raw_shape(tensor))

    def _module_set(self, parent: Any, name: str, child: Any) -> None:
        if child is None or torch.compiler.is_compiling():
            return
        models = self.context.models
        node, old = models.node(child), child_named(parent, name)
        if models.parent(child) is None:
            node.parent, node.attribute = weakref.ref(parent), name
            if node.scanned:
                models.mark_changed(parent)
        elif old is None and not models.node(parent).scanned:
            return  # a slice of a ModuleList, which some models take in every forward
        edit = self._edit(parent)
        for attribute, tensor in own_parameters(child):
            # `resize_token_embeddings` resizes `.data` and then sets the same module again.
            if attribute in node.created and _raw_shape(tensor) not in (node.created[attribute][2], (0,)):
                node.created[attribute] = (*edit, _raw_shape(tensor))
        if old is not child:
            node.attached = edit
            successors = (
                {path: (owner, attribute) for path, owner, attribute, _ in slots(child)} if old is not None else {}
            )
            if successors:
                for path, *_, tensor in slots(old):
                    if path in successors:
                        self.note_removal(tensor, *successors[path])

    def last_edit(self, module: Any, attribute: str) -> tuple[int, Mark | None]:
        """When and where a slot, or a module above it, was last set."""
        models = self.context.models
        edits = [creation[:2]] if (creation := models.node(module).created.get(attribute)) else []
        seen = set()
        while module is not None and id(module) not in seen:
            seen.add(id(module))
            edits += [attached] if (attached := models.node(module).attached) else []
            module = models.parent(module)
        return max(edits, key=lambda edit: edit[0]) if edits else (0, None)

    def _adding(self, original: Function) -> Function:
        def add_param_group(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._optimizers.setdefault(optimizer, (next(self._clock), self.context.stacks.mark()))
            return original(optimizer, *args, **kwargs)

        return add_param_group

    def check_optimizer(self, optimizer: Any, *_: Any) -> None:
        if self._checked.get(optimizer) == self.edits or optimizer not in self._optimizers:
            return
        self._checked[optimizer] = self.edits
        context, (built, built_at) = self.context, self._optimizers[optimizer]
        stepped = {id(tensor) for other in list(self._optimizers) for tensor in tensors_of(other)}
        for tensor in tensors_of(optimizer):
            if (weight := context.models.weights.get(tensor)) is not None and weight.engine is None:
                weight.optimizer = weakref.ref(optimizer)
            gone = self._removed.pop(tensor)
            module = gone.module() if gone is not None and gone.time > built else None
            if gone is None or module is None:
                continue
            new = dict(own_parameters(module)).get(gone.attribute)
            if new is not None and new.requires_grad and id(new) not in stepped:
                fact = Replacement(
                    context.models.number(module),
                    gone.attribute,
                    type(optimizer).__name__,
                    context.stacks.resolve(built_at),
                    gone.by,
                    tensor.grad is not None,
                    gone.time in self.allowed_edits,
                )
                context.recorder.fact(fact, context.stacks.resolve(gone.mark), context.models.weight(new).id)

    def _note_outsider(self, weight: Weight) -> None:
        """A weight that is first met while another model runs, as one in a plain list of layers is."""
        if self.context.local.module != NO_MODULE:
            self._outsiders.append((weight, self.context.local.module, self.context.stacks.mark()))

    def _record_outsiders(self) -> None:
        context, outsiders, self._outsiders = self.context, self._outsiders, []
        if not outsiders:
            return
        stepped = {id(tensor) for optimizer in list(self._optimizers) for tensor in tensors_of(optimizer)}
        sharded = {weight.model for weight in context.models.all_weights() if weight.layout.capabilities.gathers}
        for weight, caller, mark in outsiders:
            tensor = weight.tensor
            unowned = weight.model not in sharded and context.recorder.catalog.modules[caller].model in sharded
            if unowned and tensor is not None and tensor.grad is not None and id(tensor) not in stepped:
                context.recorder.fact(Unsharded((weight.id,), Reason.OUTSIDE_MODEL), context.stacks.resolve(mark))

    def _swapping(self, original: Function) -> Function:
        """`swap_tensors` refuses a tensor that has a weak reference."""
        tables: list[IdentityTable[Any]] = [self.context.models.weights, self._removed]

        def swap_tensors(t1: Any, t2: Any) -> None:
            held = [(table, tensor, table.pop(tensor)) for table in tables for tensor in (t1, t2)]
            try:
                original(t1, t2)
            finally:
                for table, tensor, value in held:
                    if value is not None:
                        table.put(tensor, value)

        return swap_tensors


class WrappedModel:
    """An engine's or DDP's grip on a model: which weight was in which slot when it took over."""

    def __init__(self, replacements: Replacements, name: str, model: Any, stack: StackId, gathers: bool) -> None:
        self._replacements = replacements
        self._name = name
        self._stack = stack
        self._gathers = gathers
        self._checked = replacements.edits
        self._forwards = count()
        self.model = weakref.ref(model)
        self.forward = -2
        """The number of the model's forward that is running, or -2."""
        models = replacements.context.models
        self._slots = {name: models.weights.get(tensor) for name, *_, tensor in slots(model)}
        self.weights = [weight for weight in dict.fromkeys(self._slots.values()) if weight is not None]
        self._modules: list[weakref.ref[Any]] = []
        self._seen: list[Any] | None = None
        models.node(model).holder = self

    def begin_forward(self, stack: StackId) -> None:
        self.forward = next(self._forwards)
        self.check_if_edited()

    def check_if_edited(self) -> None:
        if self._checked != self._replacements.edits:
            self.check()

    def end_forward(self) -> None:
        self.forward = -2

    def _contents(self) -> list[Any]:
        """What the modules hold now. Code that writes into their tables by itself calls no registration hook."""
        models = self._replacements.context.models
        scopes = [vars(module) for reference in self._modules if (module := reference()) is not None]
        return [
            known.by_id.get(id(value))
            for name, known in (("_parameters", models.weights), ("_modules", models.nodes))
            for scope in scopes
            for value in scope.get(name, {}).values()
            if value is not None
        ]

    def check(self) -> None:
        if self._checked != self._replacements.edits or self._contents() != self._seen:
            self._compare_slots()
            model = self.model()
            modules = [] if model is None else [model, *(module for _, module, _ in walk(model))]
            self._modules = list(map(weakref.ref, modules))
            self._seen = None if None in (contents := self._contents()) else contents

    def _compare_slots(self) -> None:
        replacements, context, model = self._replacements, self._replacements.context, self.model()
        self._checked = replacements.edits
        now = [(*slot, context.models.weights.get(slot[-1])) for slot in slots(model)] if model is not None else []
        present, held = {weight for *_, weight in now}, set(self.weights)
        for name, module, attribute, tensor, weight in now:
            old = self._slots.get(name)
            moved = old is None and weight in held  # as when an adapter is merged and unwrapped
            if (old is weight and old is not None) or moved or not (self._gathers or tensor.requires_grad):
                continue
            time, mark = replacements.last_edit(module, attribute)
            fact = Replacement(
                context.models.number(module),
                attribute,
                self._name,
                self._stack,
                untied=old is not None and old in present,
                added=old is None,
                allowed=time in replacements.allowed_edits,
            )
            weight = self._slots[name] = context.models.weight(tensor)
            context.recorder.fact(fact, context.stacks.resolve(mark) if mark else context.stacks.take(), weight.id)
