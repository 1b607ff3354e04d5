"""Sees modules, FSDP1 and DeepSpeed cast weights and buffers to a narrower float."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import own_parameters
from zeroscope.capture.stacks import Mark
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import Caster, Cause

declare_role(__name__, CallerRole.CARRIER)

_FILLED = ("tensor", "arange", "full")
"""Those of the constructors that `zero.Init` casts whose values are neither random nor exact in any dtype."""


def is_narrow(dtype: Any) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize <= 2)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def own_buffers(module: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in vars(module).get("_buffers", {}).items() if tensor is not None}


class Cast(NamedTuple):
    by: Caster
    mark: Mark
    allowed: bool


class Casts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._of_nodes: IdentityTable[Cast] = IdentityTable()
        self.count = 0
        """Of the modules that were cast."""
        self.on_narrowed: list[Callable[[Any, Any, Cast], None]] = []
        """Called with a buffer, the tensor of wider values that it was made from, and the cast."""
        patches = context.patches
        patches.wrap(torch.nn.Module, "_apply", self._applying)
        patches.when_imported("torch.distributed.fsdp._runtime_utils", self._join_fsdp1)
        patches.when_imported("deepspeed", self._join_deepspeed)

    def of_module(self, module: Any) -> Cast | None:
        return self._of_nodes.get(self._context.models.node(module))

    def stack_of(self, weights: list[Weight], dtype: Any) -> StackId:
        """Where one of these weights was cast to `dtype`, if that is a narrow one."""
        nodes = (self._context.models.numbered.get(owner) for weight in weights for owner in weight.owners)
        cast = next(filter(None, map(self._of_nodes.get, nodes)), None) if is_narrow(dtype) else None
        return self._context.stacks.resolve(cast.mark) if cast else NO_STACK

    def _here(self, by: Caster) -> Cast:
        return Cast(by, self._context.stacks.mark(), allowed.get())

    def _tell(self, buffer: Any, wide: Any, cast: Cast) -> None:
        if is_narrow(buffer.dtype) and (wide.is_complex() or (wide.is_floating_point() and not is_narrow(wide.dtype))):
            for callback in self.on_narrowed:
                callback(buffer, wide, cast)

    def _applying(self, original: Function) -> Function:
        context = self._context

        def narrow_count(module: Any) -> int:
            with without_torch_function():
                tensors = [*dict(own_parameters(module)).values(), *own_buffers(module).values()]
                return sum([is_narrow(tensor.dtype) for tensor in tensors])

        def apply(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or context.local.inspecting:
                return original(module, *args, **kwargs)
            buffers, narrow = own_buffers(module), narrow_count(module)
            result = original(module, *args, **kwargs)
            if narrow_count(module) > narrow:
                by = Caster.ENGINE if context.local.cause is Cause.INITIALIZE else Caster.MODULE
                self.count += 1
                self._of_nodes.put(context.models.node(module), cast := self._here(by))
                with context.inspecting(), without_torch_function():
                    for name, buffer in own_buffers(module).items():
                        self._tell(buffer, buffers.get(name, buffer), cast)
            return result

        return apply

    @contextmanager
    def _casting_in_place(self, buffers: Iterable[Any], cast: Cast) -> Iterator[None]:
        with self._context.inspecting(), without_torch_function():
            before = [(buffer, buffer.data) for buffer in buffers if not torch.nn.parameter.is_lazy(buffer)]
        yield
        with self._context.inspecting(), without_torch_function():
            for buffer, wide in before:
                self._tell(buffer, wide, cast)

    def _join_fsdp1(self, library: ModuleType) -> None:
        def make(original: Function) -> Function:
            def cast(buffers: list[Any], *args: Any, **kwargs: Any) -> Any:
                with self._casting_in_place(buffers, self._here(Caster.FSDP1)):
                    return original(buffers, *args, **kwargs)

            return cast

        self._context.wrap_if_there(library, "_cast_buffers_to_dtype_and_device", make, "FSDP1's casts of buffers")

    def _join_deepspeed(self, _: ModuleType) -> None:
        from deepspeed.runtime.engine import DeepSpeedEngine
        from deepspeed.runtime.zero import partition_parameters

        def configuring(original: Function) -> Function:
            def configure(engine: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
                with self._casting_in_place(model.buffers(), self._here(Caster.ENGINE_SETTING)):
                    return original(engine, model, *args, **kwargs)

            return configure

        def wrapping(original: Function) -> Function:
            def wrap(constructor: Function, *args: Any, **kwargs: Any) -> Any:
                if getattr(constructor, "__name__", "") not in _FILLED:
                    return original(constructor, *args, **kwargs)
                return self._constructing(constructor, lambda inner: original(inner, *args, **kwargs))

            return wrap

        wrap_if_there = self._context.wrap_if_there
        wrap_if_there(DeepSpeedEngine, "_configure_distributed_model", configuring, "DeepSpeed's casts of buffers")
        wrap_if_there(partition_parameters, "zero_wrapper_for_fp_tensor_constructor", wrapping, "`zero.Init`'s casts")

    def _constructing(self, constructor: Function, with_cast: Callable[[Function], Function]) -> Function:
        """`zero.Init` wraps torch's constructors: it lets one make its tensor, and then casts that."""
        context, made = self._context, list[Any]()

        def construct(*args: Any, **kwargs: Any) -> Any:
            tensor = constructor(*args, **kwargs)
            with without_torch_function():
                made[:] = [tensor.data]
            return tensor

        def tell(tensor: Any) -> None:
            with context.inspecting(), without_torch_function():
                self._tell(tensor, made.pop(), self._here(Caster.ZERO_INIT))

        def construct_and_cast(*args: Any, **kwargs: Any) -> Any:
            tensor = cast(*args, **kwargs)
            context.boundary.guard(tell)(tensor)
            return tensor

        cast = with_cast(construct)
        return construct_and_cast
