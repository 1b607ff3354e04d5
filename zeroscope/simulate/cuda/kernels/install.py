"""Registers CUDA's choices once the program is on the emulated GPU."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.kernels import attention, autocast, fused_attention
from zeroscope.simulate.cuda.places.refusals import Refusals
from zeroscope.simulate.cuda.state import FLASH_ATTENTION, Emulation

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
aten = torch.ops.aten


def _dropout(tensor: Any, p: float, train: bool) -> Any:
    """CUDA keeps a mask of booleans for backward, and the CPU one of the input's dtype."""
    if train and 0 < p < 1 and tensor.numel():
        return torch.native_dropout(tensor, p, True)[0]
    return aten.dropout.default._op_dk(_COMPOSITE, tensor, p, train)


class GpuKernels:
    def __init__(self, emulation: Emulation, refusals: Refusals) -> None:
        self._emulation, self._refusals = emulation, refusals
        self._libraries: list[Any] = []
        self._composites: dict[Any, Function] = {}
        self._is_wanted, self._has_autocast = True, False
        self.has_values = True
        """Without them, the masks that stand in for flash attention's own are left out, as it keeps none."""
        emulation.patches.later(self.keep_the_cpus)

    def arm(self) -> None:
        self._emulation.when_active(self._start)

    def keep_the_cpus(self) -> None:
        self._is_wanted = False
        self._composites.clear()
        while self._libraries:
            self._libraries.pop()._destroy()

    def _start(self) -> None:
        if not self._is_wanted:
            return
        self.register("CPU", fused_attention.KERNELS)
        self.replace_composites(
            {aten.dropout.default: _dropout, aten.scaled_dot_product_attention.default: self._attend}
        )
        self._emulation.patches.wrap(torch.autocast, "__enter__", self._with_table)

    def _attend(self, query: Any, key: Any, value: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        emulation = self._emulation
        if (
            not self.has_values
            and emulation.has_used(FLASH_ATTENTION)
            and mask is not None
            and mask.dtype is torch.bool
        ):
            mask = None
        return attention.attend(emulation.capability, self._refusals, query, key, value, mask, *args, **kwargs)

    def _with_table(self, original: Function) -> Function:
        """Registering it takes a while, which a program with no autocast is spared."""

        def enter(block: Any) -> Any:
            if not self._has_autocast and self._is_wanted and not torch.compiler.is_dynamo_compiling():
                self._has_autocast = True
                self.register("AutocastCPU", autocast.kernels(self._refusals))
            return original(block)

        return enter

    def register(self, key: str, kernels: dict[Any, Function]) -> None:
        self._libraries.append(library := torch.library.Library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # that torch's own kernel is replaced
            for operator, kernel in kernels.items():
                library.impl(operator, kernel, key)

    def replace_composites(self, kernels: dict[Any, Function]) -> None:
        """Of operators that choose other operators. Compiled code keeps the CPU's, which its compiler knows."""

        def call(operator: Any, kernel: Function, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or is_fake(args[0]) or args[0].is_nested:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                return kernel(*args, **kwargs)

        self._composites |= kernels
        self.register(
            "AutogradCPU", {operator: partial(call, operator, kernel) for operator, kernel in kernels.items()}
        )

    def decompose(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a composite operator that has passed autograd whole, as under `inference_mode`."""
        return self._composites.get(operator, partial(operator._op_dk, _COMPOSITE))(*args, **kwargs)
