"""What each of torch's operators does with the tensor that it is called on."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple


class Role(Enum):
    INERT = auto()
    """It needs neither the values nor the size."""
    SHAPE = auto()
    VIEW = auto()
    """It gives an alias or a copy. What becomes of that is what matters."""
    READ = auto()
    WRITE = auto()
    GRADIENT = auto()
    """It gets or sets `.grad`."""
    FREEZE = auto()
    """It sets `requires_grad`."""
    OVERWRITE = auto()
    """A write that does not depend on the old values."""


_READ = Role.READ


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INERT = _names(
    """dtype device layout requires_grad grad _grad grad_fn grad_dtype _grad_fn retains_grad retain_grad
    names name _version _base _cdata _backward_hooks _post_accumulate_grad_hooks output_nr volatile itemsize
    element_size get_device register_hook register_post_accumulate_grad_hook data_ptr const_data_ptr untyped_storage
    storage _typed_storage storage_type storage_offset stride share_memory_ record_stream detach_ has_names backward
    result_type _has_compatible_shallow_copy_type _is_view _is_zerotensor _use_count dim_order __hash__ __dir__
    __repr__ __format__ __setstate__ __dlpack_device__ __cuda_array_interface__ new new_empty new_zeros new_ones
    new_full new_tensor new_empty_strided _clear_non_serializable_cached_data"""
)
_SHAPE = _names(
    """shape size numel nelement ndim dim ndimension nbytes __len__ is_same_size zeros_like ones_like empty_like
    full_like rand_like randn_like randint_like"""
)
_VIEW = _names(
    """data detach t T mT H mH real transpose swapaxes swapdims movedim permute view view_as reshape reshape_as flatten
    ravel unflatten squeeze unsqueeze expand expand_as narrow select __getitem__ chunk split unbind tensor_split
    diagonal as_strided contiguous clone to type type_as cpu cuda float half bfloat16 double pin_memory as_tensor"""
)
_OVERWRITE = _names(
    """copy_ zero_ fill_ normal_ uniform_ random_ bernoulli_ exponential_ constant_ kaiming_uniform_ set_
    _foreach_copy_ _foreach_zero_"""
)
_IN_PLACE = _names(
    """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__"""
)
_OTHERS = {
    **dict.fromkeys(
        ("to", "type_as", "grad", "backward", "result_type", "_has_compatible_shallow_copy_type"), Role.INERT
    ),
    **dict.fromkeys(("view_as", "reshape_as", "expand_as", "resize_as_", "is_same_size"), Role.SHAPE),
}
MOVES = _names("cpu cuda to")
"""They copy between a GPU and the host, and alias on a CPU rank."""
TYPE_AWARE = _names("__repr__ __format__")
"""Their result depends on the exact class of the tensor."""


class Operator(NamedTuple):
    name: str
    first: Role
    """For the tensor that it is called on."""
    others: Role


def classify(function: Any) -> Operator:
    name = getattr(function, "__name__", str(function)).partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        attribute = getattr(owner, "__name__", None) or owner.fget.__name__
        if attribute == "grad":
            return Operator(name, Role.GRADIENT, Role.INERT)
        if (attribute, name) == ("requires_grad", "__set__"):
            return Operator(name, Role.FREEZE, Role.INERT)
        if name != "__get__":
            sets_data = attribute == "data"
            return (
                Operator(".data =", Role.OVERWRITE, Role.READ) if sets_data else Operator(name, Role.INERT, Role.INERT)
            )
        name = attribute
    if name == "requires_grad_":
        first = Role.FREEZE
    elif name in _SHAPE:
        first = Role.SHAPE
    elif name in _INERT or (name.startswith("is_") and name != "is_nonzero"):
        first = Role.INERT
    elif name in _VIEW:
        first = Role.VIEW
    elif name in _OVERWRITE:
        first = Role.OVERWRITE
    elif name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        first = Role.WRITE
    else:
        first = Role.READ
    return Operator(name, first, _OTHERS.get(name, Role.READ))


def only_reads(operator: Operator, kwargs: dict[str, Any]) -> bool:
    """True if `operands` would call every operand a read. It is the quicker of the two, and may err towards False."""
    if operator.first is not _READ or operator.others is not _READ or operator.name == "pad":
        return False
    return not kwargs or (kwargs.get("max_norm") is None and not kwargs.get("inplace") and "out" not in kwargs)


def operands(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, Role]]:
    """Each argument, and each member of one that is a list, with what the operator does to it."""
    first, others = operator.first, operator.others
    if operator.name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        others = Role.WRITE  # the rows that are looked up get rescaled in place
    elif operator.name == "pad" and not any(kwargs.get("pad") or args[1]):
        first = Role.VIEW  # a plain copy, as Transformers makes of a bias when it ties weights
    elif kwargs.get("inplace"):
        first = Role.WRITE
    roles = [first, *[others] * (len(args) + len(kwargs) - 1)]
    for (key, value), role in zip([*enumerate(args), *kwargs.items()], roles, strict=False):
        for member in value if isinstance(value, (list, tuple)) else (value,):
            yield member, Role.OVERWRITE if key == "out" else role
