"""What an operator would return, from torch's meta kernels. Layers repeat, so each answer is remembered."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zeroscope.simulate.dry.storages import factories, is_float, is_too_large

_META = torch.device("meta")
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution"})
"""Their kernels refuse operands of different types, and some of their meta kernels do not."""


class Output(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    nbytes: int
    operand: int = -1
    """The operand whose memory it shares, by its place among the tensors."""
    offset: int = -1
    """From that operand's start; -1 if it is the operand itself."""


class Inference(NamedTuple):
    result: Any
    """What the operator returns, with an `Output` for each tensor."""
    resized: tuple[tuple[int, Output], ...]
    """The operands that it gives another shape, as `out=` does."""
    is_too_large: bool
    has_floats: bool


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def mapped(value: Any, kind: type, change: Any) -> Any:
    """Nested lists, tuples and keywords, with `change` applied to each instance of `kind` in order.

    It runs for every operator, and torch's `tree_map_only` is many times slower.
    """
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: mapped(item, kind, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(item, kind, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _described(tensor: Any) -> Output:
    return Output(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())


def infer(operator: Any, args: Any, kwargs: dict[str, Any]) -> Inference:
    """It raises whatever the meta kernel does."""
    operands: list[Any] = []

    def on_meta(tensor: Any) -> Any:
        operands.append(factories.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META))
        return operands[-1]

    args, kwargs = mapped((args, kwargs), torch.Tensor, on_meta)
    if operator.overloadpacket.__name__ in _PRODUCTS and len({operand.dtype for operand in operands}) > 1:
        raise RuntimeError(f"the operands must have the same dtype, but got {[operand.dtype for operand in operands]}")
    names = {argument.name for argument in operator._schema.arguments if argument.kwarg_only}
    kwargs |= {name: value for name, value in (("device", _META), ("generator", None)) if name in names}
    kwargs.pop("pin_memory", None)
    shapes = [operand.shape for operand in operands]
    result = operator(*args, **kwargs)
    owners = {operand.untyped_storage()._cdata: index for index, operand in enumerate(operands)}

    def describe(tensor: Any) -> Output:
        if tensor.layout is not torch.strided:
            raise NotImplementedError(f"{operator} gives a sparse tensor")
        index = owners.get(tensor.untyped_storage()._cdata, -1)
        is_view = index >= 0 and tensor is not operands[index]
        return _described(tensor)._replace(operand=index, offset=tensor.storage_offset() if is_view else -1)

    described = mapped(result, torch.Tensor, describe)
    resized = tuple(
        (index, _described(operand)) for index, operand in enumerate(operands) if operand.shape != shapes[index]
    )
    new = [output for output in leaves(described) if isinstance(output, Output) and output.operand < 0]
    new += [output for _, output in resized]
    too_large = any(is_too_large(output.nbytes, output.dtype) for output in new)
    return Inference(described, resized, too_large, any(is_float(output.dtype) for output in new))
