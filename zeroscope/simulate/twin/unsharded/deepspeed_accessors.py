"""DeepSpeed's `safe_get_*` and `safe_set_*` for stage 0, where its own give None or do nothing."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.twin.unsharded.deepspeed_stage_zero import configured_stage, stepped_places
from zeroscope.simulate.twin.values.observer import Reference
from zeroscope.trace.twin_notes import HANDLES_SHARDS

_MODULE = "deepspeed.utils.tensor_fragment"


class Accessors:
    def __init__(self, patches: Patches, checking: Reference, engines: Iterable[Any]) -> None:
        self._checking, self._engines = checking, engines
        self._places: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, int]]] = weakref.WeakKeyDictionary()
        for kind, replacement in (
            ("get_{}_fp32_param", self._get),
            ("set_{}_fp32_param", self._set),
            ("get_{}_optimizer_state", self._get),
            ("set_{}_optimizer_state", self._set),
            ("get_{}_grad", self._get_gradient),
            ("set_{}_grad", self._set_gradient),
        ):
            for scope in ("full", "local"):
                if patches.has(sys.modules[_MODULE], name := f"safe_{kind.format(scope)}"):
                    patches.wrap_everywhere(_MODULE, name, self._in_place_of(replacement, scope == "local"))

    def _in_place_of(self, replacement: Function, is_local: bool) -> Function:
        def make(original: Function) -> Function:
            def access(param: Any, *args: Any, **kwargs: Any) -> Any:
                if self._engine_of(param) is None:
                    return original(param, *args, **kwargs)
                if is_local:
                    self._checking.cannot_reproduce(HANDLES_SHARDS)
                result = replacement(param, *args, **kwargs)
                return result.reshape(-1) if is_local and torch.is_tensor(result) else result

            return access

        return make

    def _engine_of(self, tensor: Any) -> Any:
        return next(
            (engine for engine in filter(configured_stage, self._engines) if tensor in engine.param_names), None
        )

    def _kept(self, tensor: Any, state: str | None) -> Any:
        """A view of a weight's master copy, or of a state of its optimizer."""
        engine = self._engine_of(tensor)
        if engine not in self._places:
            self._places[engine] = stepped_places(engine)
        stepped, offset = self._places[engine].get(tensor, (tensor, 0))
        kept = stepped if state is None else engine.basic_optimizer.state[stepped][state]
        return kept.data.view(-1)[offset : offset + tensor.numel()].view(tensor.shape)

    def _get(self, param: Any, optim_state_key: str | None = None) -> Any:
        return self._kept(param, optim_state_key).to(torch.float32, copy=True)

    def _set(self, param: Any, value: Any, optim_state_key: str | None = None) -> None:
        self._kept(param, optim_state_key).copy_(value.view(param.shape))
        if optim_state_key is None:
            param.data.copy_(value.view(param.shape))

    def _get_gradient(self, param: Any) -> Any:
        """While gradients accumulate, stage 0 has not yet averaged them over the ranks."""
        if param.grad is None:
            return None
        gradient, group = param.grad.to(torch.float32, copy=True), self._engine_of(param).data_parallel_group
        dist.all_reduce(gradient, group=group)
        return gradient / dist.get_world_size(group)

    def _set_gradient(self, param: Any, value: Any) -> None:
        """ZeRO-3 takes a flat gradient with padding at its end too."""
        param.grad.copy_(value.reshape(-1)[: param.numel()].view(param.shape))
