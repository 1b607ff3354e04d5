"""Tells other parts of capture of each `load_state_dict` and `from_pretrained`, and of the forward that follows it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.replicas import digest, has_values
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.events import Phase


class Load(NamedTuple):
    model: Any
    state: Any
    result: Any
    caller: FrameType


def weight_in(context: Context, owner: Any, attribute: str) -> Weight | None:
    """None for a tensor that has no number yet. Indexing `_parameters` would make DeepSpeed gather."""
    flattened = context.models.node(owner).flattened.get(attribute)
    return flattened or context.models.weights.get(dict.get(vars(owner)["_parameters"], attribute))


def local_digest(context: Context, source: Weight | torch.Tensor) -> str:
    """Of what this rank has of a weight. Empty if it has no values."""
    if not context.has_values:
        return ""
    with context.inspecting(), without_tracing():
        if isinstance(source, Weight):
            values = source.local("weight")
        else:
            values = source.detach() if type(source) is torch.nn.Parameter else None
        return digest(values) if has_values(values) else ""


class Loads:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.before_load: list[Callable[[Any], None]] = []
        """Called with the module."""
        self.after_load: list[Callable[[Load], None]] = []
        self.after_from_pretrained: list[Callable[[Any, Any], None]] = []
        """Called with the model, and Transformers' report of its keys."""
        self.at_forward: list[Callable[[], None]] = []
        """Called as each outermost forward begins."""
        context.patches.wrap(torch.nn.Module, "load_state_dict", self._loading)
        context.on_phase.append(context.boundary.guard(self._at_phase))
        context.patches.when_imported("transformers.modeling_utils", self._join_transformers)

    def _join_transformers(self, library: ModuleType) -> None:
        def finalizing(original: Function) -> Function:
            def finalize(model: Any, /, *args: Any, **kwargs: Any) -> Any:
                report = original(model, *args, **kwargs)
                for callback in self.after_from_pretrained:
                    callback(model, report)
                return report

            return finalize

        self._context.patches.wrap(library.PreTrainedModel, "_finalize_model_loading", finalizing, optional=True)

    def _at_phase(self) -> None:
        if self._context.phase is Phase.FORWARD:
            for callback in self.at_forward:
                callback()

    def _loading(self, original: Function) -> Function:
        def load_state_dict(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._context.local.inspecting:
                return original(model, *args, **kwargs)
            for prepare in self.before_load:
                prepare(model)
            result = original(model, *args, **kwargs)
            load = Load(model, args[0] if args else kwargs.get("state_dict"), result, sys._getframe(1))
            for callback in self.after_load:
                callback(load)
            return result

        return load_state_dict
