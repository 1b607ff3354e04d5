"""CUDA's rule for the places of an operator's operands, and the place of its results."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from zeroscope.simulate.cuda.places.marks import Place, marks_of, place_in

_MIXED = "Expected all tensors to be on the same device, but found at least two devices, {} and {}!"
_INDICES = "indices should be either on cpu or on the same device as the indexed tensor ({})"
_ANY_PLACES = frozenset(
    {"copy_", "copy", "fill_", "fill", "set_", "bernoulli_", "resize_as_", "is_same_size", "is_set_to", "lift_fresh"}
    | {"_has_compatible_shallow_copy_type", "_ctc_loss", "_pack_padded_sequence", "_assert_async", "record_stream"}
)
_GROUPED = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_")
"""On a GPU their callers sort the tensors by device first. Here they find one device."""
_INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"})
_READ_A_SCALAR = ("masked_fill", "index_fill")
"""They take the number out of a tensor with no dimensions, wherever it is."""


class _Rule(Enum):
    NONE = auto()
    """Its operands may be anywhere, and nothing is known of new results."""
    ONE_PLACE = auto()
    INDEXING = auto()
    SCALAR_ANYWHERE = auto()


class Operand(NamedTuple):
    tensor: Any
    place: Place


class Conflict(NamedTuple):
    message: str
    """CUDA's."""
    stray: Operand
    """The one on the host, if either is."""
    other: Operand


@cache
def _rule_of(operator: Any) -> _Rule:
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace not in ("aten", "_c10d_functional"):
        return _Rule.NONE
    name = operator.overloadpacket.__name__
    if operator.is_view or name in _ANY_PLACES or name.startswith(_GROUPED) or name.endswith("_coalesced"):
        return _Rule.NONE
    if name in _INDEXING:
        return _Rule.INDEXING
    return _Rule.SCALAR_ANYWHERE if name.startswith(_READ_A_SCALAR) else _Rule.ONE_PLACE


def tensors_among(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_among(value)
    return found


def _known(tensors: list[Any]) -> list[Operand]:
    pairs = [(tensor, place_in(marks_of(tensor))) for tensor in tensors]
    return [Operand(tensor, place) for tensor, place in pairs if place is not None and place.certain]


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    arguments = operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return [given.get(argument.name) for argument in arguments if argument.alias_info and argument.alias_info.is_write]


def judge(operator: Any, args: Any, kwargs: dict[str, Any]) -> Place | Conflict | None:
    """The place of the results; None where that is not certain. Call it with `__torch_function__` off."""
    if (rule := _rule_of(operator)) is _Rule.NONE:
        return None
    if rule is _Rule.INDEXING:
        for indexed in _known(args[:1]):
            for index in _known(tensors_among(args[1])):
                if not index.place.on_host and index.place.differs_from(indexed.place):
                    return Conflict(_INDICES.format(indexed.place), indexed, index)
        tensors = [args[0], *(value for value in tensors_among(args[2:]) if value.dim())]
    else:
        tensors = tensors_among((*args, *kwargs.values()))
        if rule is _Rule.SCALAR_ANYWHERE:
            tensors = tensors[:2]
    known = _known(tensors)
    on_gpus = [operand for operand in known if not operand.place.on_host]
    if not on_gpus:
        if not known or len(known) < len(tensors):
            return None
        return next((operand for operand in known if operand.tensor.dim()), known[0]).place
    first = next((operand for operand in on_gpus if operand.place.gpu is not None), on_gpus[0])
    for operand in known:
        if not operand.place.differs_from(first.place) or not operand.tensor.numel():
            continue
        is_scalar = operand.place.on_host and not operand.tensor.dim()
        if not is_scalar or any(operand.tensor is target for target in _written(operator, args, kwargs)):
            return Conflict(_MIXED.format(first.place, operand.place), operand, first)
    return first.place
