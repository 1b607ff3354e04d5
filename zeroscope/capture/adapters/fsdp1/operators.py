"""Which of torch's operators give the right result on a flat piece of a weight."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache

import torch


class OnPiece(Enum):
    EACH = auto()
    """It treats each element alone, so it turns a piece into a piece."""
    JOINS = auto()
    """It strings pieces together."""
    INDEXES = auto()
    TESTS = auto()
    """A yes or no, which holds for the piece."""
    REDUCES = auto()
    """It gives this rank's part of a result."""
    WRONG = auto()


_NAMES = {
    OnPiece.EACH: """copy zero fill normal uniform random bernoulli exponential constant masked_fill where truediv
        floordiv floor_divide mod and or xor invert isclose isfinite dropout multiply divide subtract negative absolute
        int long bool data detach t T view view_as reshape reshape_as flatten ravel squeeze unsqueeze contiguous clone
        to type type_as cpu cuda float half bfloat16 double pin_memory as_tensor""",
    OnPiece.JOINS: "cat concat concatenate flatten_dense_tensors",
    OnPiece.INDEXES: "getitem setitem",
    OnPiece.TESTS: "any all equal allclose",
    OnPiece.REDUCES: """sum nansum mean nanmean norm linalg_norm linalg_vector_norm std var std_mean var_mean max min
        amax amin aminmax dot vdot dist count_nonzero histc bincount mse_loss l1_loss numpy array tolist""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


@cache
def on_piece(operator: str) -> OnPiece:
    """`add`, `add_`, `_foreach_add_`, `__add__`, `__iadd__` and `__radd__` are one operator."""
    name = operator.removeprefix("_foreach_").strip("_")
    for stem in (name, name[1:]) if operator.startswith(("__i", "__r")) else (name,):
        if stem in _KINDS:
            return _KINDS[stem]
        if _is_pointwise(stem):
            return OnPiece.EACH
    return OnPiece.WRONG
