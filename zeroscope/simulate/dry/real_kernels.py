"""Operators that no meta kernel answers for: their result's shape depends on values, or their operands do not fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zeroscope.simulate.dry.limits import CannotSimulate
from zeroscope.simulate.dry.overloads import Overload
from zeroscope.simulate.dry.questions import Questions
from zeroscope.simulate.dry.results import OperatorCall, Results
from zeroscope.simulate.dry.shapes import leaves
from zeroscope.simulate.dry.storages import Content, Storages, is_float
from zeroscope.trace.events import Answer

_REAL, _INVENTED, _UNIFORM, _NONE = Content
_MOST_FOR_A_KERNEL = 1 << 24
"""Elements. Where no meta kernel serves, the real one runs on stand-ins up to this size."""


class RealKernels:
    def __init__(self, mode: TorchDispatchMode, storages: Storages, results: Results, questions: Questions) -> None:
        self._mode, self._storages, self._results, self._questions = mode, storages, results, questions

    def run(self, call: OperatorCall, refusal: Exception) -> Any:
        """The real kernel tells which of the two it is, in its own words. `refusal` is the meta kernel's."""
        operator, args, kwargs, tensors, storages, content, _ = call
        by_value = torch.Tag.dynamic_output_shape in operator.function.tags
        if operator.name in ("index", "masked_select") and (selection := self._selection(operator, args)) is not None:
            return selection()
        if content is not _REAL and by_value:
            self._questions.note(operator.name, Answer.SIZE)
        if content < _UNIFORM:
            return self._results.compute(call)
        absent = [tensor for tensor, storage in zip(tensors, storages, strict=True) if storage.content >= _UNIFORM]
        if sum(tensor.numel() for tensor in absent) > _MOST_FOR_A_KERNEL:
            if not by_value and not isinstance(refusal, NotImplementedError):
                raise RuntimeError(str(refusal)) if isinstance(refusal, AssertionError) else refusal
            if by_value or len(operator.written) < len(operator.function._schema.returns) or not operator.written:
                raise CannotSimulate(
                    f"`{operator.name}` of a large tensor, where the result's size depends on the values"
                )
        else:
            result = self._results.compute(call.on_stand_ins(_REAL))
            for leaf in leaves(result):
                if (storage := self._storages.of(leaf)) is not None:
                    storage.content = _NONE if is_float(leaf.dtype) else _INVENTED
            if not operator.written:
                return result
        targets = operator.targets(args, kwargs)
        for target in targets:
            self._storages.by_address[target.untyped_storage()._cdata].content = _NONE
        return None if not operator.function._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

    def _selection(self, operator: Overload, args: Any) -> Callable[[], Any] | None:
        """Indexing with masks, as indexing with the positions that they select."""
        source, masks = args[0], args[1] if operator.name == "index" else [args[1]]
        if not any(mask is not None and mask.dtype is torch.bool and mask.dim() for mask in masks):
            return None

        def select() -> Any:
            with self._mode:
                if operator.name != "index":
                    whole, mask = torch.broadcast_tensors(source, masks[0])
                    return torch.ops.aten.index.Tensor(whole, list(mask.nonzero().unbind(1)))
                indices: list[Any] = []
                for given in masks:
                    if given is None or given.dtype is not torch.bool:
                        indices.append(given)
                    elif given.shape != source.shape[len(indices) : len(indices) + given.dim()]:
                        raise IndexError(
                            f"The shape of the mask {list(given.shape)} does not match the shape of the indexed tensor "
                            f"{list(source.shape)}"
                        )
                    else:
                        indices += given.nonzero().unbind(1)
                return operator.function(source, indices)

        return select
