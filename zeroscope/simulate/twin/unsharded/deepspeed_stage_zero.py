"""Makes the twin's stage 0 compute what ZeRO's stages compute, where DeepSpeed's own stage 0 does not."""

from __future__ import annotations

import math
from typing import Any

import torch

from zeroscope.capture.training.updates import tensors_of
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import current_backward, without_torch_function
from zeroscope.simulate.twin.values.measuring import norm


def configured_stage(engine: Any) -> int:
    zero = engine._config._param_dict.get("zero_optimization")
    return int(zero.get("stage", 0)) if isinstance(zero, dict) else int(bool(zero))


def stepped_places(engine: Any) -> dict[Any, tuple[Any, int]]:
    """For each trained weight: the tensor that the optimizer steps for it, and the weight's offset in that tensor."""
    from zeroscope.capture.adapters.deepspeed.optimizer import master_parts

    if engine.basic_optimizer is None:
        return {}
    places = {}
    for stepped in tensors_of(engine.basic_optimizer):
        members = [(weight, offset) for weight, _, offset, _ in master_parts(engine.optimizer, stepped)]
        places.update({weight: (stepped, offset) for weight, offset in members or [(stepped, 0)]})
    return places


def _unscale_and_clip(engine: Any, loss_scale: float) -> Any:
    """As ZeRO does, to the bit: over the optimizer's weights alone, with the norm in float64. Returns the norm."""
    with without_torch_function(), torch.no_grad():
        gradients = [tensor.grad for tensor in tensors_of(engine.basic_optimizer) if tensor.grad is not None]
        total = math.hypot(*(norm(gradient.to_dense()) for gradient in gradients)) / loss_scale
        limit = engine.gradient_clipping()
        divisor = loss_scale * (max((total + 1e-6) / limit, 1) if limit > 0 else 1)
        if divisor != 1:
            for gradient in gradients:
                gradient.mul_(1 / divisor)
        dtype = torch.float64 if configured_stage(engine) == 3 else torch.float32
        return torch.tensor(total, dtype=dtype, device=engine.device)


def _copy_writes_to_masters(engine: Any) -> None:
    """As in plain PyTorch, what the program has written to a weight stays there after the step."""
    with without_torch_function(), torch.no_grad():
        for weight, (stepped, offset) in stepped_places(engine).items():
            if stepped is not weight:
                values, master = weight.data.reshape(-1), stepped.data.view(-1)[offset : offset + weight.numel()]
                if not torch.equal(rounded := master.to(values.dtype), values):
                    master.copy_(torch.where(rounded == values, master, values.to(master.dtype)))


def _loss_scale(optimizer: Any) -> float:
    return float(getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", 1))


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
        self._clipped_as_zero: Any = None
        """The engine that is stepping, if its gradients are to be clipped as ZeRO clips them."""
        wrap = patches.wrap
        wrap(DeepSpeedEngine, "get_data_types", self._in_one_dtype)
        wrap(DeepSpeedEngine, "backward", self._scaling)
        wrap(DeepSpeedEngine, "_take_model_step", self._stepping)
        wrap(DeepSpeedEngine, "_backward_prologue", self._entering_backward, optional=True)
        wrap(DeepSpeedEngine, "clip_fp32_gradients", self._clipping, optional=True)
        wrap(torch.autograd, "backward", self._finishing_backward)
        for kind in (FP16_Optimizer, FP16_UnfusedOptimizer):
            wrap(kind, "initialize_optimizer_states", self._without_first_step, optional=True)
            wrap(kind, "unscale_and_clip_grads", self._unscaling)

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
        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if not configured_stage(engine):
                return original(engine, *args, **kwargs)
            _copy_writes_to_masters(engine)
            last_norm = getattr(engine, "_global_grad_norm", None)
            # The norm of experts and of model-parallel slices spans ranks, so DeepSpeed's own code takes it.
            if not engine.has_moe_layers and engine.mpu is None:
                self._clipped_as_zero = engine
                if engine.optimizer is engine.basic_optimizer and not engine.gradient_clipping():
                    engine._global_grad_norm = _unscale_and_clip(engine, 1)
            try:
                return original(engine, *args, **kwargs)
            finally:
                self._clipped_as_zero = None
                # In DeepSpeed 0.18.0, stage 0 keeps bf16 gradients for the next step.
                if engine.bfloat16_enabled() and hasattr(engine.optimizer, "zero_grad"):
                    engine.optimizer.zero_grad()
                if getattr(engine.optimizer, "overflow", False) and configured_stage(engine) == 3:
                    engine._global_grad_norm = last_norm or 0.0  # ZeRO-3 keeps the norm of its last good step.

        return step

    def _clipping(self, original: Function) -> Function:
        """In float32."""

        def clip(engine: Any) -> Any:
            if engine is not self._clipped_as_zero:
                return original(engine)
            engine._global_grad_norm = _unscale_and_clip(engine, 1)
            return engine._global_grad_norm

        return clip

    def _unscaling(self, original: Function) -> Function:
        """In 16 bits. With `apply_scale=False`, a fused kernel does the scaling."""

        def unscale_and_clip_grads(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._clipped_as_zero is None or not kwargs.get("apply_scale", True):
                return original(optimizer, *args, **kwargs)
            optimizer._global_grad_norm = _unscale_and_clip(self._clipped_as_zero, _loss_scale(optimizer))
            return None

        return unscale_and_clip_grads

    def _entering_backward(self, original: Function) -> Function:
        def prologue(engine: Any, *args: Any, **kwargs: Any) -> Any:
            # In DeepSpeed 0.18.0, only `engine.backward` calls it.
            is_programs = not getattr(engine, "_running_engine_backward", True)
            if configured_stage(engine) and is_programs and engine not in self._entered:
                engine._support_torch_style_backward = True
                self._entered.append(engine)
            return original(engine, *args, **kwargs)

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
