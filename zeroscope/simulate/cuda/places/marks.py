"""A place, and how it is kept on a storage."""

from __future__ import annotations

from types import CodeType
from typing import Any, NamedTuple

import torch

from zeroscope.patching.torch_compat import TensorBase, without_torch_function
from zeroscope.simulate.cuda.state import local_rank

_KEY = "zeroscope_place"
"""An attribute of a storage, which no copy or pickle takes along."""
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_is_cpu = TensorBase.is_cpu.__get__

Site = tuple[CodeType, int]
"""The user's code and the offset of an instruction in it."""


class Place(NamedTuple):
    """A tensor that is computed from another gets the very same object, which so tells where it came from."""

    on_host: bool
    certain: bool = False
    gpu: int | None = None
    """The GPU's number, if that is known."""
    origin: Site | None = None
    """The user's call that made the tensor or moved it here."""
    by_library: bool = False
    """A library made it during that call."""

    def __str__(self) -> str:
        return "cpu" if self.on_host else f"cuda:{local_rank() if self.gpu is None else self.gpu}"

    def differs_from(self, other: Place) -> bool:
        return self.on_host != other.on_host or (None not in (self.gpu, other.gpu) and self.gpu != other.gpu)


MAYBE_HOST, MAYBE_GPU = Place(True), Place(False)


def local_tensor(tensor: Any) -> Any:
    """The ordinary CPU tensor that holds this one's memory, or None. Call it with `__torch_function__` off."""
    while isinstance(tensor, torch.Tensor) and type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        tensor = getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))  # a DTensor, or a collective's result
    is_dense = isinstance(tensor, torch.Tensor) and _is_cpu(tensor) and tensor.layout is torch.strided
    return tensor if is_dense and not tensor.is_nested and torch._C._has_storage(tensor) else None


def marks_of(tensor: Any) -> dict[str, Any]:
    """The attributes of a tensor's storage. If it has no storage, what is written to them is lost."""
    with without_torch_function():
        try:
            local = local_tensor(tensor)
            marks: dict[str, Any] = {} if local is None else TensorBase.untyped_storage(local).__dict__
        except NotImplementedError:  # the wrappers of `vmap` and `grad`
            return {}
    return marks


def place_in(marks: dict[str, Any]) -> Place | None:
    return marks.get(_KEY)


def put(marks: dict[str, Any], place: Place) -> None:
    marks[_KEY] = place


def certain_place(tensor: Any) -> Place | None:
    place = place_in(marks_of(tensor))
    return place if place is not None and place.certain else None


def doubt(tensor: Any) -> None:
    """Something may have moved it on a GPU, and did not here."""
    if (place := place_in(marks := marks_of(tensor))) is not None and place.certain:
        put(marks, MAYBE_HOST if place.on_host else MAYBE_GPU)


def doubt_gpu(marks: dict[str, Any]) -> None:
    """A library may have moved it from another rank's GPU to this rank's."""
    if (place := place_in(marks)) is not None and place.gpu is not None and place.gpu != local_rank():
        put(marks, place._replace(gpu=None))
