"""FSDP1 as `NO_SHARD`, and `fully_shard` as plain data parallelism with the same mixed precision."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from zeroscope.capture.identity import IdentityTable
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import current_backward, without_torch_function
from zeroscope.simulate.twin.unsharded.broadcasting import broadcast
from zeroscope.simulate.twin.unsharded.shard_access import add_dtensor_methods, replaced_by
from zeroscope.simulate.twin.values.observer import Reference

_IMPLEMENTATION = "torch.distributed.fsdp._fully_shard._fully_shard"


def switch_off(patches: Patches, checking: Reference) -> None:
    library = sys.modules["torch.distributed.fsdp"]

    def unsharded(original: Function) -> Function:
        def initialize(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments
            groups, mesh = given.get("process_group"), given.get("device_mesh")
            if isinstance(groups, tuple) or (mesh is not None and mesh.ndim > 1):
                given["process_group"] = given["device_mesh"] = None
            given["sharding_strategy"] = library.ShardingStrategy.NO_SHARD
            group = given["device_mesh"].get_group() if given.get("device_mesh") else given.get("process_group")
            for tensor in given["module"].parameters():
                if not hasattr(tensor, "_fsdp_flattened"):
                    replicate(checking, tensor, [group])
            original(given.pop("self"), **given)

        return initialize

    patches.wrap(library.FullyShardedDataParallel, "__init__", unsharded)
    if patches.has(library, "fully_shard"):
        _Fsdp2(patches, checking, library)


def replicate(checking: Reference, tensor: Any, groups: list[Any]) -> None:
    """As DDP does. Sharding keeps a part of each rank's own values, which is another draw if their seeds differ."""
    if not tensor.is_meta:
        for group in groups:
            broadcast(tensor, group)
        checking.expect_other_initial_values_if_seeds_differ()


def _cast(value: Any, dtype: Any) -> Any:
    return tree_map_only(
        torch.Tensor, lambda leaf: leaf.to(dtype) if dtype and leaf.is_floating_point() else leaf, value
    )


class _Unit:
    def __init__(self, slots: list[tuple[Any, str]], mesh: Any, policy: Any) -> None:
        self.slots, self.mesh, self.policy = slots, mesh, policy
        self.syncs = True
        self.divisor: float | None = None
        self.unreduced: dict[int, Any] = {}
        self._casts: list[ExitStack] = []

    def weights(self) -> list[Any]:
        found = (owner._parameters.get(name) for owner, name in self.slots)
        return list({id(tensor): tensor for tensor in found if tensor is not None}.values())

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Inside, the modules hold their weights in the dtype of the mixed-precision policy."""
        dtype = self.policy.param_dtype
        own = [
            (owner, name, tensor) for owner, name in self.slots if (tensor := owner._parameters.get(name)) is not None
        ]
        own = [slot for slot in own if dtype and slot[2].is_floating_point() and slot[2].dtype != dtype]
        copies = {id(tensor): tensor.to(dtype) for _, _, tensor in own}
        for owner, name, tensor in own:
            dict.__setitem__(owner._parameters, name, copies[id(tensor)])
        try:
            yield
        finally:
            for owner, name, tensor in own:
                dict.__setitem__(owner._parameters, name, tensor)

    def before_forward(self, _: Any, args: Any, kwargs: Any) -> Any:
        self._casts.append(stack := ExitStack())
        stack.enter_context(self.computing())
        return _cast((args, kwargs), self.policy.param_dtype) if self.policy.cast_forward_inputs else (args, kwargs)

    def after_forward(self, _: Any, __: Any, output: Any) -> Any:
        if self._casts:
            self._casts.pop().close()
        return _cast(output, self.policy.output_dtype) if self.policy.output_dtype else output

    def reduce(self, weights: list[Any]) -> None:
        """Average `.grad` over the mesh. A weight that no rank has a gradient for gets none."""
        groups = [self.mesh.get_group(dim) for dim in range(self.mesh.ndim)]
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        parts = [part.reshape(-1).float() for part in parts]
        used = parts[0].new_tensor([weight.grad is not None for weight in weights])
        flat = torch.cat([*parts, used.to(torch.result_type(parts[0], weights[0]))])
        for group in groups:
            dist.all_reduce(flat, group=group)
        *sums, counts = flat.split([*map(len, parts), len(weights)])
        for weight, total, count in zip(weights, sums, counts.tolist(), strict=True):
            if count:
                weight.grad = (total / (self.divisor or self.mesh.size())).view(weight.shape).to(weight.dtype)


class _Fsdp2:
    def __init__(self, patches: Patches, checking: Reference, library: Any) -> None:
        self._patches, self._checking = patches, checking
        self._units: list[_Unit] = []
        self._unit_of: IdentityTable[_Unit] = IdentityTable()
        self._taken: IdentityTable[set[str]] = IdentityTable()
        self._classes: dict[type, type] = {}
        self._base = self._base_without_sharding(library.FSDPModule)
        self._policy = library.MixedPrecisionPolicy()
        patches.wrap_everywhere(_IMPLEMENTATION, "fully_shard", replaced_by(self._fully_shard))
        patches.wrap_everywhere(_IMPLEMENTATION, "register_fsdp_forward_method", replaced_by(self._register))
        patches.wrap(torch.autograd, "backward", self._reducing)

    def _below(self, module: Any, recurse: bool = True) -> list[_Unit]:
        return list(filter(None, map(self._unit_of.get, module.modules() if recurse else [module])))

    def _base_without_sharding(self, base: type) -> type:
        def set_requires_gradient_sync(module: Any, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
            for unit in self._below(module, recurse):
                unit.syncs = requires_gradient_sync

        def set_gradient_divide_factor(module: Any, factor: float) -> None:
            self._below(module, False)[0].divisor = factor

        def unshard(module: Any, async_op: bool = False) -> Any:
            return type("UnshardHandle", (), {"wait": lambda _: None})() if async_op else None

        members: dict[str, Any] = {name: lambda *_, **__: None for name in vars(base) if not name.startswith("_")}
        members |= {
            method.__name__: method for method in (set_requires_gradient_sync, set_gradient_divide_factor, unshard)
        }
        members["set_reduce_scatter_divide_factor"] = set_gradient_divide_factor
        members["_apply"] = lambda module, *args, **kwargs: super(base, module)._apply(*args, **kwargs)  # type: ignore[arg-type]
        members["__new__"] = lambda kind, *_, **__: object.__new__(kind)
        return type("FSDPModule", (base,), members)

    def _fully_shard(self, module: Any, *, mesh: Any = None, mp_policy: Any = None, **more: Any) -> Any:
        mesh = mesh or sys.modules[_IMPLEMENTATION]._init_default_mesh()
        add_dtensor_methods(self._patches, self._checking, mesh)
        ignored = set(map(id, more.get("ignored_params") or ()))
        modules = module if isinstance(module, list) else [module]
        slots = []
        for owner in (below for top in modules for below in top.modules()):
            self._taken.put(owner, taken := self._taken.get(owner) or set())
            names = [
                name for name, weight in owner._parameters.items() if weight is not None and id(weight) not in ignored
            ]
            slots += [(owner, name) for name in names if name not in taken]
            taken.update(names)
        unit = _Unit(slots, mesh, mp_policy or self._policy)
        self._units.append(unit)
        device = sys.modules[_IMPLEMENTATION]._get_device_from_mesh(mesh)
        for tensor in [*unit.weights(), *(buffer for top in modules for buffer in top.buffers())]:
            if not tensor.is_meta:
                tensor.data = tensor.data.to(device)
        for tensor in unit.weights():
            replicate(self._checking, tensor, [mesh.get_group(dim) for dim in range(mesh.ndim)])
        for top in modules:
            self._unit_of.put(top, unit)
            top.register_forward_pre_hook(unit.before_forward, prepend=True, with_kwargs=True)
            top.register_forward_hook(unit.after_forward, always_call=True)
            kind = type(top)
            if kind not in self._classes:
                self._classes[kind] = type(f"FSDP{kind.__name__}", (self._base, kind), {"__module__": _IMPLEMENTATION})
            top.__class__ = self._classes[kind]
        return module

    def _register(self, module: Any, method_name: str) -> None:
        unit, method = self._unit_of.get(module), getattr(module, method_name)

        def forward(*args: Any, **kwargs: Any) -> Any:
            assert unit is not None
            args, kwargs = unit.before_forward(module, args, kwargs)
            return unit.after_forward(module, args, method(*args, **kwargs))

        if unit is not None:
            setattr(module, method_name, forward)

    def _reducing(self, original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if not self._units or current_backward() != -1:
                return original(*args, **kwargs)
            trained = [(unit, [weight for weight in unit.weights() if weight.requires_grad]) for unit in self._units]
            reduced = [(weight, weight.grad) for _, weights in trained for weight in weights]
            for _, weights in trained:
                for weight in weights:
                    weight.grad = None
                    if weight._post_accumulate_grad_hooks:
                        self._checking.cannot_reproduce(
                            "the program's gradient hooks run before the unsharded run averages the gradients"
                        )
            with ExitStack() as stack:
                for unit in self._units:  # Checkpointing calls modules again, also from inside a unit.
                    with torch.enable_grad():
                        stack.enter_context(unit.computing())
                result = original(*args, **kwargs)
            with torch.no_grad(), without_torch_function():
                self._finish(trained)
                for weight, earlier in reduced:
                    _accumulate(weight, earlier)
            return result

        return backward

    def _finish(self, trained: list[tuple[_Unit, list[Any]]]) -> None:
        if all(weight.grad is None for _, weights in trained for weight in weights):
            return
        for unit, weights in trained:
            for weight in weights:
                _accumulate(weight, unit.unreduced.pop(id(weight), None))
                if not unit.syncs:
                    unit.unreduced[id(weight)], weight.grad = weight.grad, None
            if unit.syncs and weights:
                unit.reduce(weights)


def _accumulate(weight: Any, earlier: Any) -> None:
    if earlier is not None:
        weight.grad = earlier if weight.grad is None else earlier.add_(weight.grad)
