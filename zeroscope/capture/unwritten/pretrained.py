"""Finds the memory that Transformers' `from_pretrained` makes for what its checkpoint lacks."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from zeroscope.capture.boundary import GuardedPatches
from zeroscope.capture.context import Context
from zeroscope.capture.unwritten.marks import local_memory
from zeroscope.capture.unwritten.slot import TensorPlace, modules_of, tensors_of
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.trace.events import FROM_PRETRAINED


def _address(tensor: Any) -> int:
    with without_torch_function():
        return 0 if (memory := local_memory(tensor)) is None else int(memory.data_ptr())


def watch_from_pretrained(context: Context, mark: Callable[[list[TensorPlace], str], object]) -> None:
    def moving(original: Function) -> Function:
        def move(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            made: list[Any] = []

            def making(empty_like: Function) -> Function:
                def call(*args: Any, **kwargs: Any) -> Any:
                    made.append(empty_like(*args, **kwargs))
                    return made[-1]

                return call

            # On some ranks it makes zeros, which are values and must stay.
            patches = GuardedPatches(context.boundary)
            patches.wrap(torch, "empty_like", making)
            try:
                result = original(model, *args, **kwargs)
            finally:
                patches.undo()
            empty = set(map(_address, made)) - {0}
            slots = [(owner, name, tensor) for _, owner in modules_of(model) for name, tensor in tensors_of(owner)]
            mark(
                [TensorPlace(owner, name, id(tensor)) for owner, name, tensor in slots if _address(tensor) in empty],
                FROM_PRETRAINED,
            )
            return result

        return move

    def join(library: ModuleType) -> None:
        context.patches.wrap(library.PreTrainedModel, "_move_missing_keys_from_meta_to_device", moving, optional=True)

    context.patches.when_imported("transformers.modeling_utils", join)
