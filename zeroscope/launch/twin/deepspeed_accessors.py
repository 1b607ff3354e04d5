"""DeepSpeed's `safe_get_*` and `safe_set_*` for stage 0, where its own give None or do nothing."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from zeroscope.capture.patches import Function, Patches
from zeroscope.capture.values.checking import Checking
from zeroscope.launch.twin.deepspeed_stage_zero import configured_stage
from zeroscope.launch.twin.shard_access import HANDLES_SHARDS

_MODULE = "deepspeed.utils.tensor_fragment"


class Accessors:
    def __init__(self, patches: Patches, checking: Checking, engines: Iterable[Any]) -> None:
        self._checking, self._engines = checking, engines
        for kind, replacement in (
            ("get_{}_fp32_param", self._get),
            ("set_{}_fp32_param", self._set),
            ("get_{}_optimizer_state", self._get),
            ("set_{}_optimizer_state", self._set),
            ("get_{}_grad", self._get_gradient),
            ("set_{}_grad", self._set_gradient),
        ):
            for scope in ("full", "local"):
                if hasattr(sys.modules[_MODULE], name := f"safe_{kind.format(scope)}"):
                    patches.wrap_everywhere(_MODULE, name, self._in_place_of(replacement, scope == "local"))

    def _in_place_of(self, replacement: Function, is_local: bool) -> Function:
        def make(original: Function) -> Function:
            def access(param: Any, *args: Any, **kwargs: Any) -> Any:
                if self._engine_of(param) is None:
                    return original(param, *args, **kwargs)
                if is_local:
                    self._checking.doubt(HANDLES_SHARDS)
                result = replacement(param, *args, **kwargs)
                return result.reshape(-1) if is_local and torch.is_tensor(result) else result

            return access

        return make

    def _engine_of(self, tensor: Any) -> Any:
        lowered = filter(configured_stage, self._engines)
        return next((one for one in lowered if any(tensor is own for own in one.module.parameters())), None)

    def _kept(self, tensor: Any, state: str | None) -> Any:
        """A view of a weight's master copy, or of a state of its optimizer."""
        from zeroscope.capture.adapters.deepspeed.optimizer import master_parts

        engine, stepped, offset = self._engine_of(tensor), tensor, 0
        for group in getattr(engine.basic_optimizer, "param_groups", ()):
            for master in group["params"]:
                for member, _, start, _ in master_parts(engine.optimizer, master):
                    stepped, offset = (master, start) if member is tensor else (stepped, offset)
        kept = stepped if state is None else engine.basic_optimizer.state[stepped][state]
        return kept.data.view(-1)[offset : offset + tensor.numel()].view(tensor.shape)

    def _get(self, param: Any, optim_state_key: str | None = None) -> Any:
        return self._kept(param, optim_state_key).to(torch.float32, copy=True)

    def _set(self, param: Any, value: Any, optim_state_key: str | None = None) -> None:
        self._kept(param, optim_state_key).copy_(value.view(param.shape))
        if optim_state_key is None:
            param.data.copy_(value.view(param.shape))

    def _get_gradient(self, param: Any) -> Any:
        return None if param.grad is None else param.grad.to(torch.float32, copy=True)

    def _set_gradient(self, param: Any, value: Any) -> None:
        param.grad.copy_(value.view(param.shape))
