"""Finds the values to compare as a rank runs, and gives each a key that is the same sharded and unsharded."""

from __future__ import annotations

import os
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import monotonic_ns
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.regions import SteppedWeight, is_readable, piece_of, piece_of_weight, stepped_in
from zeroscope.capture.model.registry import Root, own_parameters, slots, walk
from zeroscope.capture.training.updates import tensors_of, when_gradients_are_final
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import jit_state, without_autocast, without_torch_dispatch, without_torch_function
from zeroscope.simulate.twin.values.observer import Observer, WeightInStep
from zeroscope.simulate.twin.values.tape import Subject
from zeroscope.trace.catalog import NO_MODULE, Frame, StackId, System, innermost_user_frame
from zeroscope.trace.events import Phase
from zeroscope.trace.twin_notes import Where
from zeroscope.trace.verification import Quantity

_MOST_OUTPUTS = 2


def _input_digest(inputs: Any) -> int:
    """Of the shapes and the integers, such as tokens. Rounding cannot change it."""
    digest = 0
    for tensor in filter(is_readable, tensors_in(inputs, 3)):
        digest = zlib.crc32(str(tuple(tensor.shape)).encode(), digest)
        if not tensor.is_floating_point() and (piece := piece_of(tensor)):
            digest = zlib.crc32(piece.values.cpu().contiguous().numpy().tobytes(), digest)
    return digest


def _input_text(tensor: Any) -> str:
    piece = None if tensor.is_floating_point() else piece_of(tensor)
    return f"a tensor of shape {list(tensor.shape)}" + (f" whose sum is {int(piece.values.sum())}" if piece else "")


class Probe:
    def __init__(self, context: Context, observer: Observer) -> None:
        """It is made before capture follows module calls, so that it runs inside them and finds them numbered."""
        self._context, self.observer = context, observer
        self._counts: Counter[str] = Counter()
        self._in_call: Counter[str] = Counter()
        self._models: dict[Root, str] = {}
        self._weights_noted_in: dict[Root, int] = {}
        self._sites: dict[StackId, Frame | None] = {}
        self._call = ""
        self._steps: weakref.WeakKeyDictionary[Any, list[WeightInStep]] = weakref.WeakKeyDictionary()
        self._passes_at_step: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        """For each optimizer, the count of backward passes at its last step, and the passes in that step."""
        self._process = os.getpid()
        self.around_call: Callable[[Any, Any], AbstractContextManager[None]] = lambda module, inputs: nullcontext()
        """Is entered around each outermost module call."""
        self.on_gradients: Callable[[Any, list[WeightInStep], Where], None] = lambda optimizer, weights, where: None
        context.patches.wrap(torch.nn.Module, "_call_impl", self._calling)
        when_gradients_are_final(context, self._note_gradients)
        context.patches.hook(optimizers.register_optimizer_step_post_hook, self._after_step)
        context.after_step.append(self._next_step)
        context.at_end.append(self._at_end)
        context.at_any_end.append(observer.end)

    def is_active(self) -> bool:
        """False while Dynamo traces, inside zeroscope's own work, and in a forked data loader."""
        return not (torch.compiler.is_compiling() or self._context.local.inspecting) and os.getpid() == self._process

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Neither capture nor the program's modes, autocast and autograd see what is computed inside."""
        with (
            self._context.inspecting(),
            without_torch_function(),
            torch.no_grad(),
            without_torch_dispatch(),
            without_autocast(),
        ):
            yield

    def where(self, stack: StackId | None = None) -> Where:
        recorder = self._context.recorder
        stack = self._context.stacks.take(sys._getframe(1)) if stack is None else stack
        if stack not in self._sites:
            self._sites[stack] = innermost_user_frame(recorder.catalog.stack(stack))
        return Where(recorder.step, max(recorder.count - 1, 0), monotonic_ns(), self._sites[stack])

    def nth(self, key: str) -> str:
        """The key, with the number of times that it has been asked for."""
        self._counts[key] += 1
        return f"{key}|{self._counts[key]}"

    def _model_key(self, root: Root) -> str:
        """By order of first use. Capture's own numbers put sharded models first, so they differ in the twin."""
        if root not in self._models:
            self._models[root] = self.nth(root.class_name)
        return self._models[root]

    def _root(self, module: Any) -> Root | None:
        return self._context.models.node(module).root

    def _calling(self, original: Function) -> Function:
        context, local = self._context, self._context.local

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or local.inspecting or context.phase is Phase.BACKWARD or jit_state():
                return original(module, *args, **kwargs)
            root = self._root(module)
            if root is None or context.models.node(module).id == NO_MODULE:
                return original(module, *args, **kwargs)
            outermost, where = not self._call, self.where(local.anchor_stack)
            with self.unobserved():
                self._note_weights(root, where)
                if outermost:
                    self._begin_call(root, module, (args, kwargs), where)
            call_key = self._call
            try:
                with self.around_call(module, (args, kwargs)) if outermost else nullcontext():
                    output = original(module, *args, **kwargs)
            finally:
                self._call = "" if outermost else call_key
            with self.unobserved():
                self._note_outputs(root, module, output, call_key, self.where(local.anchor_stack))
                if outermost:
                    self.observer.share_random_state(self.nth(f"after {call_key}"), where)
            return self.observer.perturbed(module, output) if own_parameters(module) else output

        return call

    def _names(self, root: Root, module: Any) -> tuple[str, str]:
        catalog = self._context.recorder.catalog
        return catalog.models[root.id].label, catalog.modules[self._context.models.node(module).id].path

    def _begin_call(self, root: Root, module: Any, inputs: Any, where: Where) -> None:
        """ZeRO-3 makes some programs run extra passes, so a call is known by its inputs, not by its number."""
        label, path = self._names(root, module)
        place = f"{where.step}|{self._model_key(root)}|{path}"
        self._call = self.nth(f"{place}|{_input_digest(inputs)}")
        self._in_call.clear()
        shown = " and ".join(map(_input_text, list(filter(is_readable, tensors_in(inputs, 3)))[:3])) or "no tensor"
        self.observer.call(Subject(Quantity.INPUT, self._call, label, path, shown), self.nth(place), where)
        self.observer.share_random_state(f"before {self._call}", where)

    def _note_outputs(self, root: Root, module: Any, output: Any, call: str, where: Where) -> None:
        label, path = self._names(root, module)
        place = f"{self._model_key(root)}|{path}"
        self._in_call[place] += 1
        tensors = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
        for index, tensor in enumerate(tensors[:_MOST_OUTPUTS]):
            if (piece := piece_of(tensor)) is not None and piece.region.is_whole:
                key = f"{call}|{place}|{self._in_call[place]}|{index}"
                shapes = [self._shape(tensor) for _, tensor in own_parameters(module)]
                sum_length = max((size for shape in shapes for size in shape), default=0)
                self.observer.output(Subject(Quantity.OUTPUT, key, label, path), piece, sum_length, where)

    def _shape(self, tensor: Any) -> tuple[int, ...]:
        weight = self._context.models.weights.get(tensor)
        return () if weight is None else self._context.recorder.catalog.parameters[weight.id].shape

    def _note_weights(self, root: Root, where: Where, at_end: bool = False) -> None:
        """A model's weights and buffers, at its first call in each step."""
        models, top = self._context.models, root.module()
        if top is None or (self._weights_noted_in.get(root) == where.step and not at_end):
            return
        self._weights_noted_in[root] = where.step
        when, label = "end" if at_end else where.step, self._context.recorder.catalog.models[root.id].label
        found = [models.weights.get(tensor) for *_, tensor in slots(top)]
        weights = dict.fromkeys([*filter(None, found), *(weight for _, weight in models.flattened(top))])
        self.observer.share_random_state(f"weights|{when}|{self._model_key(root)}", where)
        for weight in (weight for weight in weights if weight.names):
            name = weight.names[0]
            subject = Subject(Quantity.WEIGHT, f"{when}|{self._model_key(root)}|{name}", label, *_module_and_name(name))
            self.observer.state(subject, piece_of_weight(weight), _shared_key(weight, when), where, at_end)
        for path, module, _ in [("", top, None), *walk(top)]:
            for attribute, tensor in vars(module).get("_buffers", {}).items():
                name = f"{path}.{attribute}".lstrip(".")
                key = f"{when}|{self._model_key(root)}|{name}"
                if tensor is not None and (piece := piece_of(tensor)) is not None:
                    subject = Subject(Quantity.BUFFER, key, label, path, name)
                    self.observer.state(subject, piece, f"{when}|{root.key}:{name}", where, at_end)

    def passes_since_step(self, optimizer: Any) -> int:
        """The backward passes in an optimizer's gradients. ZeRO-3 steps it several times for one set of them."""
        before, passes = self._passes_at_step.get(optimizer, (0, 1))
        return self._context.backward_passes - before or passes

    def _in_step(self, stepped: SteppedWeight, root: Root, step: int) -> WeightInStep:
        name, label = stepped.weight.names[0], self._context.recorder.catalog.models[root.id].label
        key = self.nth(f"gradient|{step}|{self._model_key(root)}|{name}")
        subject = Subject(Quantity.GRADIENT, key, label, *_module_and_name(name))
        shared = _shared_key(stepped.weight, f"{step}.{key.rpartition('|')[2]}")
        return WeightInStep(subject, shared, stepped.region, stepped.values, stepped.gradient)

    def _note_gradients(self, optimizer: Any, scale: float | None) -> None:
        """`scale` is a factor that the optimizer has yet to apply to the gradients."""
        context, where, passes = self._context, self.where(), self.passes_since_step(optimizer)
        self._passes_at_step[optimizer] = context.backward_passes, passes
        with self.unobserved():
            roots = {root.id: root for root in self._models}
            tensors = [tensor for tensor in tensors_of(optimizer) if tensor.grad is not None]
            parts = [part for tensor in tensors for part in stepped_in(context, tensor)]
            if tensors and not parts and any(weight.layout.has_engine for weight in context.models.all_weights()):
                self.observer.gap(
                    "the gradients and updates of an optimizer whose tensors zeroscope cannot match to weights", where
                )
            known = [part for part in parts if part.weight.model in roots and part.weight.names]
            weights = [self._in_step(part, roots[part.weight.model], where.step) for part in known]
            self._steps[optimizer] = weights
            if scale:
                weights = [weight._replace(gradient=weight.gradient * scale) for weight in weights]
            held = [piece.values for tensor in tensors if (piece := piece_of(tensor.grad))]
            self.on_gradients(optimizer, weights, where)
            self.observer.gradients(weights, held, passes, where)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if weights := self._steps.pop(optimizer, None):
            where = self.where()
            with self.unobserved():
                self.observer.updates(weights, where)

    def _next_step(self) -> None:
        with self.unobserved():
            self.observer.next_step(self._context.recorder.step)

    def _at_end(self) -> None:
        where = self.where()
        with self.unobserved():
            for root in list(self._weights_noted_in):
                if (top := root.module()) is not None and self._root(top) is root:
                    self._note_weights(root, where, at_end=True)


def _module_and_name(name: str) -> tuple[str, str]:
    return name.rpartition(".")[0], name


def _shared_key(weight: Weight, when: object) -> str:
    """Empty for an expert's weight, as each rank has another expert under the same name."""
    return "" if weight.layout.system is System.EXPERTS else f"{when}|{weight.key}"
