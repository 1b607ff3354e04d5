"""Layers and operators that torch has for CUDA and refuses on the CPU."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.jit._builtins import _register_builtin

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.state import Emulation

declare_role(__name__, CallerRole.DISPATCH)

_SYNC_BATCH_NORM = "SyncBatchNorm"


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Any, group: Any) -> Any:
        context.group = group
        dist.all_reduce(total := tensor.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        dist.all_reduce(total := gradient.clone(), group=context.group)
        return total, None


def _normalise_over_ranks(layer: Any, batch: Any) -> Any:
    """A training step of batch normalisation with the statistics of all ranks' batches, which may differ in size."""
    layer._check_input_dim(batch)
    values, channels = batch.double().movedim(1, -1), batch.shape[1]
    rows = values.flatten(0, -2)
    own = torch.cat([rows.sum(0), rows.square().sum(0), rows.new_full((1,), len(rows))])
    totals = _SumOverRanks.apply(own, layer.process_group)
    sums, squares, count = totals.split([channels, channels, 1])
    mean = sums / count
    variance = (squares / count - mean.square()).clamp_min(0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked.add_(1)
            share = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
            for running, new in ((layer.running_mean, mean), (layer.running_var, variance * count / (count - 1))):
                # As in torch's kernel, this leaves the version alone, which an earlier forward's graph may check.
                running.data.lerp_(new.to(running.dtype), share)
    values = (values - mean) * (variance + layer.eps).rsqrt()
    values = values if layer.weight is None else values * layer.weight
    values = values if layer.bias is None else values + layer.bias
    return values.movedim(-1, 1).to(batch.dtype).contiguous()


def _sync_batch_norm(emulation: Emulation) -> None:
    def forwarding(original: Function) -> Function:
        def forward(layer: Any, input: Any) -> Any:
            if not (layer.training and dist.is_initialized()):
                return original(layer, input)
            emulation.use(_SYNC_BATCH_NORM)
            if dist.get_world_size(layer.process_group) == 1:
                return torch.nn.modules.batchnorm._BatchNorm.forward(layer, input)
            return _normalise_over_ranks(layer, input)

        return forward

    def accepting(original: Function) -> Function:
        def check(ddp: Any, module: Any) -> None:
            if any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in module.modules()):
                emulation.use(_SYNC_BATCH_NORM, partial(original, ddp, module))

        return check

    wrap = emulation.patches.wrap
    wrap(torch.nn.SyncBatchNorm, "forward", forwarding)
    wrap(torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", accepting, optional=True)


def _flex_attention(emulation: Emulation, module: ModuleType) -> None:
    def with_backward(original: Function) -> Function:
        """Only the compiled kernel lacks one. Dynamo meets the refusal, and leaves the call uncompiled."""

        def validate(query: Any, key: Any, value: Any) -> None:
            needs_backward = query.requires_grad or key.requires_grad or value.requires_grad
            if torch.compiler.is_compiling() or not needs_backward or query.device.type != "cpu":
                original(query, key, value)
            else:
                emulation.use("flex attention (unfused)", partial(original, query, key, value))

        return validate

    emulation.patches.wrap(module, "_validate_device", with_backward, optional=True)


def _lstm(emulation: Emulation) -> None:
    def without_onednn(original: Function) -> Function:
        """Under autocast torch takes oneDNN's kernel, whether or not this processor has it for the dtype."""

        def lstm(*args: Any) -> Any:
            if not (emulation.active and torch.is_autocast_enabled("cpu")):
                return original(*args)

            def cast(operand: Any) -> Any:
                if isinstance(operand, list | tuple):
                    return [cast(member) for member in operand]
                is_single = torch.is_tensor(operand) and operand.dtype == torch.float32
                return operand.to(torch.get_autocast_dtype("cpu")) if is_single else operand

            enabled = torch._C._get_mkldnn_enabled()
            torch._C._set_mkldnn_enabled(False)
            try:
                return original(*cast(args))
            finally:
                torch._C._set_mkldnn_enabled(enabled)

        return lstm

    emulation.patches.wrap(torch._VF, "lstm", without_onednn)
    _register_builtin(torch._VF.lstm, "aten::lstm")


def _histogram(emulation: Emulation) -> None:
    def of_integers(original: Function) -> Function:
        """Mixtures of experts count the tokens for each expert with it."""

        def histc(input: Any, *args: Any, **kwargs: Any) -> Any:
            if not emulation.active or input.is_floating_point() or input.dtype == torch.bool or "out" in kwargs:
                return original(input, *args, **kwargs)
            return original(input.double(), *args, **kwargs).to(input.dtype)

        return histc

    for owner in (torch, torch.Tensor):
        emulation.patches.wrap(owner, "histc", of_integers)
    _register_builtin(torch.histc, "aten::histc")


def arm(emulation: Emulation) -> None:
    _sync_batch_norm(emulation)
    _lstm(emulation)
    _histogram(emulation)
    emulation.patches.when_imported("torch.nn.attention.flex_attention", partial(_flex_attention, emulation))
