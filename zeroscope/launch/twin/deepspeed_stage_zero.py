"""Where DeepSpeed's stage 0 computes something else than its higher stages, the twin's computes what they do."""

from __future__ import annotations

from typing import Any

import torch

from zeroscope.capture.patches import Function, Patches
from zeroscope.capture.torch_compat import current_backward, without_torch_function


def configured_stage(engine: Any) -> int:
    zero = engine._config._param_dict.get("zero_optimization")
    return int(zero.get("stage", 0)) if isinstance(zero, dict) else int(bool(zero))


class StageZero:
    """An engine that the program itself puts at stage 0 is left as it is."""

    def __init__(self, patches: Patches) -> None:
        from deepspeed.runtime.engine import DeepSpeedEngine
        from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
        from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

        self._entered: list[Any] = []
        """The engines that a backward of the program's own has reached."""
        self._is_lowered = False
        """The engine that is being made was configured for a higher stage."""
        wrap = patches.wrap
        wrap(DeepSpeedEngine, "get_data_types", self._in_one_dtype)
        wrap(DeepSpeedEngine, "backward", self._scaling)
        wrap(DeepSpeedEngine, "_take_model_step", self._stepping)
        wrap(DeepSpeedEngine, "_backward_prologue", self._entering_backward, optional=True)
        wrap(DeepSpeedEngine, "clip_fp32_gradients", self._clipping, optional=True)
        wrap(torch.autograd, "backward", self._finishing_backward)
        for kind in (FP16_Optimizer, FP16_UnfusedOptimizer):
            wrap(kind, "initialize_optimizer_states", self._without_first_step, optional=True)

    def _in_one_dtype(self, original: Function) -> Function:
        """Stage 0 refuses to add gradients up in another dtype than the weights'."""

        def get_data_types(engine: Any) -> Any:
            self._is_lowered = configured_stage(engine) > 0
            return original(engine)[:1] * 2 if self._is_lowered else original(engine)

        return get_data_types

    def _without_first_step(self, original: Function) -> Function:
        """Stage 0 steps once with zero gradients, which puts Adam's count and the weight decay one step ahead."""
        return lambda optimizer: None if self._is_lowered else original(optimizer)

    def _scaling(self, original: Function) -> Function:
        """In some releases stage 0 divides fp16 gradients by the loss scale without having multiplied the loss."""

        def backward(engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
            scale = getattr(getattr(engine.optimizer, "loss_scale_config", None), "cur_scale", 1)
            if scale <= 1 or not configured_stage(engine) or not loss.requires_grad:
                return original(engine, loss, *args, **kwargs)
            with loss.register_hook(lambda seed: (seed.float() * scale).to(seed.dtype) if seed <= 1 else seed):
                return original(engine, loss, *args, **kwargs)

        return backward

    def _stepping(self, original: Function) -> Function:
        """As in plain PyTorch, what was written to a weight stays: its master copy follows it."""
        from zeroscope.capture.adapters.deepspeed.optimizer import master_of

        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            with without_torch_function(), torch.no_grad():
                for tensor in engine.module.parameters() if configured_stage(engine) else ():
                    if (master := master_of(engine.optimizer, tensor)) is not None:
                        values = tensor.data.reshape(-1)
                        master.copy_(torch.where(master.to(values.dtype) == values, master, values.to(master.dtype)))
            return original(engine, *args, **kwargs)

        return step

    def _clipping(self, original: Function) -> Function:
        """Stage 0 scales each gradient in place by a factor of shape [1], which that of a scalar weight refuses."""

        def clip(engine: Any) -> Any:
            with without_torch_function():
                gradients = [one.grad for one in engine.module.parameters()] if configured_stage(engine) else []
                scalars = [one for one in gradients if one is not None and one.dim() == 0]
                for gradient in scalars:
                    gradient.data = gradient.data.view(1)
            try:
                return original(engine)
            finally:
                for gradient in scalars:
                    gradient.data = gradient.data.view(())

        return clip

    def _entering_backward(self, original: Function) -> Function:
        def prologue(engine: Any) -> Any:
            if configured_stage(engine) and not engine._running_engine_backward and engine not in self._entered:
                engine._support_torch_style_backward = True
                self._entered.append(engine)
            return original(engine)

        return prologue

    def _finishing_backward(self, original: Function) -> Function:
        """ZeRO reduces the gradients of `loss.backward()` in a hook. Stage 0 has none."""

        def backward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            while self._entered and current_backward() == -1:
                if (engine := self._entered.pop()).basic_optimizer is not None:
                    engine._backward_epilogue()
            return result

        return backward
