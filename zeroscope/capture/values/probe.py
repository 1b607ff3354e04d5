"""Finds the values to compare as a rank runs, and gives each a key that is the same sharded and unsharded."""

from __future__ import annotations

import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic_ns
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import Root, own_parameters, slots, walk
from zeroscope.capture.patches import Function
from zeroscope.capture.torch_compat import jit_state, without_autocast, without_torch_dispatch, without_torch_function
from zeroscope.capture.training.updates import tensors_of, when_gradients_are_final
from zeroscope.capture.values.observer import Observer, Step
from zeroscope.capture.values.pieces import is_readable, piece_of, piece_of_weight, stepped_in
from zeroscope.capture.values.tape import Subject
from zeroscope.trace.catalog import NO_MODULE, Frame, StackId, System, innermost_user_frame
from zeroscope.trace.events import Phase
from zeroscope.trace.twin_notes import Where
from zeroscope.trace.verification import Quantity

_MOST_OUTPUTS = 2


def _digest(inputs: Any) -> int:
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
        self._weighed: dict[Root, int] = {}
        self._sites: dict[StackId, Frame | None] = {}
        self._call = ""
        self._steps: weakref.WeakKeyDictionary[Any, list[Step]] = weakref.WeakKeyDictionary()
        context.patches.wrap(torch.nn.Module, "_call_impl", self._calling)
        when_gradients_are_final(context, self._note_gradients)
        context.patches.hook(optimizers.register_optimizer_step_post_hook, self._after_step)
        context.at_end.append(self._at_end)
        context.at_any_end.append(observer.end)

    @contextmanager
    def reading(self) -> Iterator[None]:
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
        self._counts[key] += 1
        return f"{key}|{self._counts[key]}"

    def _model(self, root: Root) -> str:
        """Capture numbers sharded models first, so the twin's numbers are others. These go by first use."""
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
            with self.reading():
                self._weigh(root, where)
                if outermost:
                    self._begin_call(root, module, (args, kwargs), where)
            call_key = self._call
            try:
                output = original(module, *args, **kwargs)
            finally:
                self._call = "" if outermost else call_key
            with self.reading():
                self._note_outputs(root, module, output, call_key, self.where(local.anchor_stack))
                if outermost:
                    self.observer.align(self.nth(f"after {call_key}"), where)
            return self.observer.rounded(output) if own_parameters(module) else output

        return call

    def _names(self, root: Root, module: Any) -> tuple[str, str]:
        catalog = self._context.recorder.catalog
        return catalog.models[root.id].label, catalog.modules[self._context.models.node(module).id].path

    def _begin_call(self, root: Root, module: Any, inputs: Any, where: Where) -> None:
        """ZeRO-3 makes some programs run extra passes, so a call is known by its inputs, not by its number."""
        label, path = self._names(root, module)
        place = f"{where.step}|{self._model(root)}|{path}"
        self._call = self.nth(f"{place}|{_digest(inputs)}")
        self._in_call.clear()
        shown = " and ".join(map(_input_text, list(filter(is_readable, tensors_in(inputs, 3)))[:3])) or "no tensor"
        self.observer.call(Subject(Quantity.INPUT, self._call, label, path, shown), self.nth(place), where)
        self.observer.align(f"before {self._call}", where)

    def _note_outputs(self, root: Root, module: Any, output: Any, call: str, where: Where) -> None:
        label, path = self._names(root, module)
        place = f"{self._model(root)}|{path}"
        self._in_call[place] += 1
        tensors = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
        for index, tensor in enumerate(tensors[:_MOST_OUTPUTS]):
            if (piece := piece_of(tensor)) is not None and piece.cut.is_whole:
                key = f"{call}|{place}|{self._in_call[place]}|{index}"
                shapes = [self._shape(tensor) for _, tensor in own_parameters(module)]
                terms = max((size for shape in shapes for size in shape), default=0)
                self.observer.output(Subject(Quantity.OUTPUT, key, label, path), piece, terms, where)

    def _shape(self, tensor: Any) -> tuple[int, ...]:
        weight = self._context.models.weights.get(tensor)
        return () if weight is None else self._context.recorder.catalog.parameters[weight.id].shape

    def _weigh(self, root: Root, where: Where, last: bool = False) -> None:
        """A model's weights and buffers, at its first call in each step."""
        models, top = self._context.models, root.module()
        if top is None or (self._weighed.get(root) == where.step and not last):
            return
        self._weighed[root] = where.step
        when, label = "end" if last else where.step, self._context.recorder.catalog.models[root.id].label
        found = [models.weights.get(tensor) for *_, tensor in slots(top)]
        weights = dict.fromkeys([*filter(None, found), *(weight for _, weight in models.flattened(top))])
        self.observer.align(f"weights|{when}|{self._model(root)}", where)
        for weight in (weight for weight in weights if weight.names):
            name = weight.names[0]
            subject = Subject(Quantity.WEIGHT, f"{when}|{self._model(root)}|{name}", label, *_split(name))
            self.observer.state(subject, piece_of_weight(weight), _shared(weight, when), where, last)
        for path, module, _ in [("", top, None), *walk(top)]:
            for attribute, tensor in vars(module).get("_buffers", {}).items():
                name = f"{path}.{attribute}".lstrip(".")
                key = f"{when}|{self._model(root)}|{name}"
                if tensor is not None and (piece := piece_of(tensor)) is not None:
                    subject = Subject(Quantity.BUFFER, key, label, path, name)
                    self.observer.state(subject, piece, f"{when}|{root.key}:{name}", where, last)

    def _note_gradients(self, optimizer: Any, scale: float | None) -> None:
        context = self._context
        where, catalog = self.where(), context.recorder.catalog
        with self.reading():
            roots = {root.id: root for root in self._models}
            tensors = [tensor for tensor in tensors_of(optimizer) if tensor.grad is not None]
            parts = [part for tensor in tensors for part in stepped_in(context, tensor)]
            if tensors and not parts and any(weight.layout.has_engine for weight in context.models.all_weights()):
                self.observer.gap("the gradients and updates of an optimizer whose tensors are not understood", where)
            known = [part for part in parts if part.weight.model in roots and part.weight.names]
            subjects = []
            for part in known:
                model, name = roots[part.weight.model], part.weight.names[0]
                key = self.nth(f"gradient|{where.step}|{self._model(model)}|{name}")
                subjects.append(Subject(Quantity.GRADIENT, key, catalog.models[model.id].label, *_split(name)))
            scaled = [part._replace(gradient=part.gradient * scale) if scale else part for part in known]
            shared = [
                _shared(part.weight, f"{where.step}.{one.key.rpartition('|')[2]}")
                for part, one in zip(known, subjects, strict=True)
            ]
            self.observer.gradients(list(zip(subjects, scaled, shared, strict=True)), where)
            self._steps[optimizer] = list(zip(subjects, known, shared, strict=True))

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if stepped := self._steps.pop(optimizer, None):
            where = self.where()
            with self.reading():
                self.observer.updates(stepped, where)

    def _at_end(self) -> None:
        where = self.where()
        with self.reading():
            for root in list(self._weighed):
                if (top := root.module()) is not None and self._root(top) is root:
                    self._weigh(root, where, last=True)


def _split(name: str) -> tuple[str, str]:
    return name.rpartition(".")[0], name


def _shared(weight: Weight, when: object) -> str:
    """Under one name, each rank has another expert."""
    return "" if weight.layout.system is System.EXPERTS else f"{when}|{weight.key}"
