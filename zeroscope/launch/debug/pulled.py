"""Inside a rank: pickles a value for the launcher, which has no torch and joins the shards of what is sharded."""

from __future__ import annotations

import io
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from zeroscope.capture import peek
from zeroscope.capture.session import Capture


class WeightPart(NamedTuple):
    """Stands for a sharded weight, or for its gradient."""

    key: str
    part: str


class Distributed(NamedTuple):
    """Stands for a sharded DTensor. It is equal on the ranks that share the tensor."""

    ranks: tuple[int, ...]
    shape: tuple[int, ...]
    number: int
    """Among the value's DTensors of these ranks and this shape."""


@dataclass(frozen=True)
class Pulled:
    pickled: bytes
    pieces: dict[Distributed, peek.Piece]


def is_module(value: object) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].nn.Module)


class AsArrays(cloudpickle.Pickler):
    """Pickles tensors as NumPy arrays, because the launching process must load neither torch nor CUDA."""

    def reducer_override(self, value: Any) -> Any:
        if peek.is_tensor(value):
            return peek.to_array(value).__reduce__()
        if is_module(value):
            raise TypeError(f"a {type(value).__name__} is a module, whose weights are spread over the ranks")
        if type(value).__module__ == "torch" and isinstance(value, tuple):
            return tuple, (list(value),)
        return super().reducer_override(value)


class _Whole(AsArrays):
    def __init__(self, file: io.BytesIO, capture: Capture) -> None:
        super().__init__(file)
        self._capture = capture
        self.pieces: dict[Distributed, peek.Piece] = {}
        self._counts: Counter[object] = Counter()
        self._parts: defaultdict[int, list[WeightPart]] = defaultdict(list)
        for weight in capture.weights():
            if weight.tensor is not None and weight.layout.capabilities.gathers:
                self._parts[id(weight.tensor)].append(WeightPart(weight.key, "weight"))
                if (gradient := weight.tensor.grad) is not None:
                    self._parts[id(gradient)].append(WeightPart(weight.key, "grad"))

    def persistent_id(self, value: Any) -> WeightPart | Distributed | None:
        if not peek.is_tensor(value):
            return None
        if parts := self._parts.get(id(value)):
            if len(set(parts)) > 1:
                raise ValueError("it holds a shard of FSDP1's flat parameter. Pull a `state_dict()` taken in a cell")
            return parts[0]
        if (piece := peek.distributed_piece(value)) is not None:
            kind = tuple(value.device_mesh.mesh.flatten().tolist()), tuple(value.shape)
            self._counts[kind] += 1
            self.pieces[name := Distributed(*kind, self._counts[kind])] = piece
            return name
        weight = self._capture.aliased(value)
        if weight is not None and not value.numel() and weight.describe().numel:
            raise ValueError(
                f"it holds an empty placeholder, taken from {weight.describe().name} while that was partitioned. "
                "Pull the weight itself, or `dict(model.named_parameters())`"
            )
        return None


def pulled(value: object, capture: Capture) -> Pulled:
    (pickler := _Whole(file := io.BytesIO(), capture)).dump(value)
    return Pulled(file.getvalue(), pickler.pieces)
