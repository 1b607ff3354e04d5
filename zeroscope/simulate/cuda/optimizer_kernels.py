"""DeepSpeed's compiled optimizer kernels, written with torch operators for CPU ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zeroscope.capture.uses.callers import CallerRole, declare_role

declare_role(__name__, CallerRole.CARRIER)


def _step(
    tensors: Sequence[torch.Tensor], step: int, rates: Sequence[float], corrected: bool, decoupled: bool, scale: float
) -> None:
    """Like the kernels, it computes in 32 bits whatever the tensors hold."""
    lr, beta1, beta2, eps, decay = rates
    weight, gradient, mean, square = (tensor.detach().float() for tensor in tensors)
    if scale != 1:
        gradient = gradient * scale
    if decay > 0 and decoupled:
        weight.mul_(1 - lr * decay)
    elif decay > 0:
        gradient = gradient.add(weight, alpha=decay)
    mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    first, second = (1 - beta1**step, 1 - beta2**step) if corrected else (1, 1)
    weight.addcdiv_(mean, (square.sqrt() / math.sqrt(second)).add_(eps), value=-lr / first)
    for kept, computed in ((tensors[0], weight), (tensors[2], mean), (tensors[3], square)):
        if kept.dtype != torch.float32:
            kept.data.copy_(computed)


class Kernels:
    """Stands in for the extension modules behind DeepSpeed's optimizers, with their argument orders."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._created: tuple[Any, ...] = ()
        self._compiled: Any = None

    def create_adam(self, *arguments: Any) -> None:
        self._created = arguments

    def destroy_adam(self, identity: int) -> None:
        if self._compiled is not None:
            self._compiled.destroy_adam(identity)

    def adam_copy_supported(self) -> bool:
        return False

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_update(self, *arguments: Any) -> None:
        self.adam_update_scaled(*arguments, 1.0)

    def adam_update_scaled(self, _identity: int, step: int, *arguments: Any) -> None:
        *rates, corrected, weight, gradient, mean, square, scale = arguments
        _step((weight, gradient, mean, square), step, rates, corrected, self._created[6], scale)

    def multi_tensor_adam(self, _chunk: int, _skip: Any, lists: Any, *arguments: Any) -> None:
        lr, beta1, beta2, eps, step, decoupled, corrected, decay = arguments
        for gradient, weight, mean, square in zip(*lists, strict=True):
            _step((weight.data, gradient, mean, square), step, (lr, beta1, beta2, eps, decay), corrected, decoupled, 1)

    def multi_tensor_lion(self, _chunk: int, _skip: Any, lists: Any, *arguments: Any) -> None:
        lr, beta1, beta2, _step, decay = arguments
        for gradient, weight, mean in zip(*lists, strict=True):
            direction = torch.lerp(gradient.float(), mean.float(), beta1)
            weight.data.copy_(weight.data.float() * (1 - lr * decay) - torch.where(direction > 0, lr, -lr))
            mean.copy_(torch.lerp(gradient.float(), mean.float(), beta2))

    def lamb(self, weight: Any, half_copy: Any, mean: Any, square: Any, gradient: Any, *arguments: Any) -> Any:
        lr, beta1, beta2, most, least, eps, scale, step, eps_outside, corrected, decay = arguments
        gradient = gradient.float() / scale
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        update = mean / (square.sqrt() + eps if eps_outside else (square + eps).sqrt()) + decay * weight
        norms = weight.norm(), update.norm()
        trust = (norms[0] / norms[1]).clamp(least, most) if all(norms) else torch.ones(())
        weight.sub_(update * trust, alpha=lr * math.sqrt(1 - beta2**step) / (1 - beta1**step) if corrected else lr)
        if half_copy.numel():
            half_copy.copy_(weight)
        return trust

    def __getattr__(self, name: str) -> Any:
        """Anything rarer, such as a rollback, is left to the real kernels."""
        if name.startswith("_"):
            raise AttributeError(name)
        if self._compiled is None:
            self._compiled = self._build()
            if self._created:
                self._compiled.create_adam(*self._created)
        return getattr(self._compiled, name)
