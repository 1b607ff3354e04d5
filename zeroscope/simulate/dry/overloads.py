"""Sorts torch's operators by how a dry run has to treat them."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

import torch

from zeroscope.simulate.dry.shapes import leaves

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TOUCH_NO_VALUES = frozenset(
    {"_unsafe_view", "set_", "is_same_size", "is_pinned", "is_set_to", "wait_tensor", "_wrap_tensor_autograd"}
    | {"_has_compatible_shallow_copy_type", "_fused_sdp_choice"}
)
_COPIES = frozenset({"copy_", "_to_copy", "_foreach_copy_", "clone", "empty_like", "zeros_like", "new_empty"})
"""Their operands may stay on the host."""


class Handling(Enum):
    """What the dry run does with an operator."""

    NATIVE = auto()
    """It touches no values, as a view does, so torch runs it."""
    LITERAL = auto()
    """It makes a tensor from the program's own numbers, which are real."""
    COMPOSITE = auto()
    """It is run as the operators that it is made of."""
    COLLECTIVE = auto()
    READS_VALUE = auto()
    """It gives Python a value, as `item` does. That may have to be invented."""
    GENERAL = auto()
    """It is computed if it is small and real. Otherwise only its result's shapes are."""


class Overload:
    """What the mode needs to know of one overload."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, function.overloadpacket.__name__
        schema, tags = function._schema, function.tags
        self.written = [
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.resizes = self.name in ("resize_", "resize_as_") or any(argument.is_out for argument in schema.arguments)
        self.ignores_floats = torch.Tag.pointwise in tags or self.name.startswith(("_foreach_", "_fused_"))
        """Its scalars do not bear on shapes. A learning rate would make every step's calls new ones."""
        self.communicates = function.namespace in ("c10d", "_c10d_functional")
        self.is_copy = self.name in _COPIES
        self.takes_shape_only = self.name.startswith("new_") or self.name.endswith("_like")
        self.handling = self._handling(function)

    def _handling(self, function: Any) -> Handling:
        if function.namespace == "c10d":
            return Handling.COLLECTIVE
        if self.name == "lift_fresh":
            return Handling.LITERAL
        if self.name in ("_local_scalar_dense", "equal", "allclose"):
            return Handling.READS_VALUE
        if self.name in _TOUCH_NO_VALUES or function.namespace in ("prim", "profiler") or self.name.startswith("sym_"):
            return Handling.NATIVE
        name, has_kernel = function.name(), torch._C._dispatch_has_kernel_for_dispatch_key
        if torch._C._dispatch_has_kernel(name) and has_kernel(name, COMPOSITE) and not has_kernel(name, "CPU"):
            return Handling.COMPOSITE  # It arrives whole under `inference_mode`.
        if function.is_view or (torch.Tag.inplace_view in function.tags and not self.resizes):
            return Handling.NATIVE
        return Handling.GENERAL

    def targets(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        given = [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written]
        return [leaf for leaf in leaves(given) if leaf is not None]
