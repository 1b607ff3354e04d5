"""`--checksums`: two numbers for each module's weights and output and each gradient, for `compare`."""

from __future__ import annotations

import math
from typing import Any

import torch
from msgspec import structs
from torch.nn.modules.module import register_module_forward_hook

from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.regions import stepped_in
from zeroscope.capture.model.registry import own_parameters
from zeroscope.capture.training.updates import tensors_of, when_gradients_are_final
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.trace.catalog import NO_MODULE, ModuleId
from zeroscope.trace.events import Checksum


def _checksum(module: ModuleId, tensor: Any, places: Any = None) -> Checksum:
    """`places` are the elements' indices in the whole tensor, so that the sums of its parts add up to its own."""
    values = getattr(tensor, "_local_tensor", tensor).detach().reshape(-1).double()
    places = torch.arange(len(values), device=values.device) if places is None else places
    # A multiplicative hash of the index gives signs without touching the random state.
    signs = (places * 2654435761 >> 15 & 1) * 2 - 1
    norm, projection = values.norm().item(), (values * signs).sum().item()
    finite = math.isfinite(norm) and math.isfinite(projection)
    return Checksum(module, norm if finite else 0, projection if finite else 0, str(tensor.dtype)[6:], finite)


def take_checksums(context: Context) -> None:
    def after_forward(module: Any, _: Any, output: Any) -> None:
        """A global hook runs before the module's own, so its weights are still gathered."""
        if torch.compiler.is_compiling() or context.local.inspecting or context.models.node(module).id == NO_MODULE:
            return
        number, stack = context.models.node(module).id, context.local.anchor_stack
        with context.inspecting(), torch.no_grad():
            outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()][:1]
            for tensor in [*(tensor for _, tensor in own_parameters(module)), *outputs]:
                weight = context.models.weights.get(tensor)
                if tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested:
                    context.recorder.fact(_checksum(number, tensor), stack, -1 if weight is None else weight.id)

    def at_step(optimizer: Any, scale: float | None) -> None:
        with context.inspecting(), torch.no_grad(), without_torch_function():
            tensors = [tensor for tensor in tensors_of(optimizer) if tensor.grad is not None]
            for weight, region, _, gradient in (part for tensor in tensors for part in stepped_in(context, tensor)):
                if weight.owners and gradient.numel():
                    places = region.places(gradient.device)
                    found = _checksum(weight.owners[0], gradient * scale if scale else gradient, places)
                    dtype = context.recorder.catalog.parameters[weight.id].dtype  # It was computed in that one.
                    part = -1 if region.is_whole else int(places[0])
                    fact = structs.replace(found, dtype=dtype, gradient=True, part=part)
                    context.recorder.fact(fact, context.stacks.take(), weight.id)

    context.patches.hook(register_module_forward_hook, after_forward)
    when_gradients_are_final(context, at_step)
