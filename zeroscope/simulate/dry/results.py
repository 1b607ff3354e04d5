"""Makes an operator's results: by computing them, or as shapes with no values."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from zeroscope.simulate.dry import invention
from zeroscope.simulate.dry.memory.parts import BlockLabeller
from zeroscope.simulate.dry.overloads import Overload
from zeroscope.simulate.dry.questions import Questions
from zeroscope.simulate.dry.shapes import Inference, Output, leaves, mapped
from zeroscope.simulate.dry.storages import Content, Storage, Storages, is_float, is_too_large, untouched
from zeroscope.trace.events import Answer

_REAL, _INVENTED, _UNIFORM, _NONE = Content
_INDEXES = {"embedding": (1, 0, 0), "nll_loss_forward": (1, 0, -1)}
"""The argument that holds indices, the one that they index, and along which dimension."""


class OperatorCall(NamedTuple):
    operator: Overload
    args: Any
    kwargs: dict[str, Any]
    tensors: list[Any]
    storages: list[Storage]
    """Of each of the tensors."""
    content: Content
    """Of the least real of them."""
    place: Storage | None
    """The host's storage that the results go with, or None for the device."""

    def on_stand_ins(self, content: Content) -> OperatorCall:
        """With a constant for each operand that holds no numbers."""
        args, kwargs = invention.stand_ins(self.args, self.kwargs, self.storages)
        return self._replace(args=args, kwargs=kwargs, content=content)


class Results:
    def __init__(self, storages: Storages, parts: BlockLabeller, questions: Questions) -> None:
        self._storages, self._parts, self._questions = storages, parts, questions

    def _add(self, tensor: Any, content: Content, place: Storage | None, is_mapped: bool = False) -> Storage:
        storage = self._storages.add(tensor, content, place is not None, is_mapped)
        storage.is_offloaded = place is not None and place.is_offloaded
        return storage

    def compute(self, call: OperatorCall) -> Any:
        operator, args, kwargs, _, _, content, place = call
        result, table = operator.function(*args, **kwargs), self._storages.by_address
        if content is not _REAL:
            for target in operator.targets(args, kwargs):
                storage = table[target.untyped_storage()._cdata]
                storage.content = max(storage.content, content)
        for leaf in leaves(result):
            if (
                isinstance(leaf, torch.Tensor)
                and leaf.layout is torch.strided
                and leaf.untyped_storage()._cdata not in table
            ):
                if operator.name.startswith(("empty", "new_empty")):
                    leaf.zero_()
                self._add(leaf, content, place)
        return result

    def resize(self, call: OperatorCall, outcome: Inference, content: Content) -> None:
        tensors, storages, place = call.tensors, call.storages, call.place
        for index, (shape, stride, dtype, nbytes, _, _) in outcome.resized:
            tensor, memory = tensors[index], tensors[index].untyped_storage()
            if tensor.storage_offset() * dtype.itemsize + nbytes <= memory.nbytes():
                tensor.set_(memory, tensor.storage_offset(), shape, stride)
            elif content is _REAL and not storages[index].is_mapped:
                tensor.resize_(shape)
                self._storages.resize(storages[index], memory.nbytes(), tensor)
            else:
                tensor.set_(untouched(shape, stride, dtype, nbytes).untyped_storage(), 0, shape, stride)
                storages[index] = self._add(tensor, content, place, True)

    def skip(self, call: OperatorCall, outcome: Inference) -> Any:
        operator, args, _, tensors, storages, content, place = call
        made: list[tuple[Any, Storage]] = []

        def make(output: Output) -> Any:
            if output.operand < 0:
                tensor = untouched(*output[:4])
                made.append((tensor, self._add(tensor, _NONE, place, True)))
                return tensor
            operand = tensors[output.operand]
            if output.offset < 0:
                return operand
            return operand.as_strided(output.shape, output.stride, operand.storage_offset() + output.offset)

        if operator.name in _INDEXES:
            self._check_indices(operator.name, args)
        if outcome.resized:
            self.resize(call, outcome, _NONE)
        result = make(outcome.result) if type(outcome.result) is Output else mapped(outcome.result, Output, make)
        if operator.written:
            self._overwrite(call)
        elif content is _UNIFORM or (content is _NONE and not outcome.has_floats) or operator.name in invention.CHOICES:
            self._invent(call, made)
        elif operator.is_copy and made:
            self._parts.note_copy(storages[0], made[0][1])
        return result

    def _check_indices(self, name: str, args: Any) -> None:
        """Tokens are real, so one that is outside the vocabulary fails here as it will on the cluster."""
        at, table, dim = _INDEXES[name]
        indices, storage = args[at], self._storages.of(args[at])
        if storage is not None and storage.content is _REAL and indices.numel():
            wrong = (indices < 0) | (indices >= args[table].shape[dim])
            if name == "embedding" and wrong.any():
                raise IndexError("index out of range in self")
            if name != "embedding" and (wrong := wrong & (indices != args[4])).any():
                raise IndexError(f"Target {indices[wrong][0].item()} is out of bounds.")

    def _overwrite(self, call: OperatorCall) -> None:
        """Small counters and flags keep numbers. Any other tensor that is written to loses them."""
        written = call.operator.targets(call.args, call.kwargs)
        targets = [(tensor, self._storages.by_address[tensor.untyped_storage()._cdata]) for tensor in written]
        if all(storage.content < _UNIFORM and not is_float(tensor.dtype) for tensor, storage in targets) and all(
            tensor.numel() <= invention.SMALL for tensor in call.tensors
        ):
            self.compute(call.on_stand_ins(_INVENTED))
            return
        for _, storage in targets:
            storage.content, storage.fill = _NONE, 1

    def _invent(self, call: OperatorCall, made: list[tuple[Any, Storage]]) -> None:
        operator, args, kwargs, tensors, storages, content, _ = call
        has_places = len(made) > (operator.name in ("max", "min", "median"))
        if operator.name in invention.CHOICES and has_places and (indices := made[-1][0]).dtype is torch.int64:
            if not is_too_large(indices.nbytes, indices.dtype):
                self._questions.note(operator.name, Answer.CHOICE)
                invention.choose_evenly(operator.name, args, kwargs, indices)
                made[-1][1].content = _INVENTED
            return
        if not made or (content is not _UNIFORM and is_float(made[0][0].dtype)):
            return
        if all(touched.numel() <= invention.SMALL for touched in (*tensors, *(tensor for tensor, _ in made))):
            args, kwargs = invention.stand_ins(args, kwargs, storages)
            values = [leaf for leaf in leaves(operator.function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
            for (tensor, storage), value in zip(made, values, strict=False):
                tensor.copy_(value)
                storage.content = _INVENTED
            return
        fill = invention.constant_result(operator.function, args, kwargs, storages)
        for tensor, storage in made:
            if tensor.numel() <= invention.SMALL:
                tensor.fill_(fill)
            storage.content, storage.fill = _INVENTED if tensor.numel() <= invention.SMALL else _UNIFORM, fill
