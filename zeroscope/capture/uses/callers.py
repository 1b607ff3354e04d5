"""Tells DeepSpeed's own handling of placeholders, which is its job, from everybody else's."""

from __future__ import annotations

from enum import Enum, auto
from types import FrameType
from typing import Any


class Origin(Enum):
    PROGRAM = auto()
    RUNTIME = auto()
    """The runtime of ZeRO or FSDP2, which partitions and gathers."""
    LINEAR = auto()
    """DeepSpeed's stand-in for `F.linear`. It computes, on behalf of its caller."""
    DISPATCH = auto()
    """Torch's hand-over to `__torch_function__`."""
    CARRIER = auto()
    """It acts for whoever called it."""
    SAFETENSORS = auto()


_ORIGINS = (
    (
        ("/torch/overrides.py", "/torch/_tensor.py", "/torch/utils/_device.py", "/capture/uses/subclass.py"),
        Origin.DISPATCH,
    ),
    (("/zeroscope/capture/boundary.py",), Origin.DISPATCH),
    (("/zeroscope/launch/emulation/tensors.py", "/zeroscope/launch/emulation/call_sites.py"), Origin.DISPATCH),
    (("/zeroscope/launch/emulation/generators.py", "/zeroscope/launch/emulation/operators.py"), Origin.DISPATCH),
    (
        ("/zeroscope/launch/emulation/optimizer_kernels.py", "/zeroscope/launch/emulation/distributed.py"),
        Origin.CARRIER,
    ),
    (("/deepspeed/runtime/zero/linear.py",), Origin.LINEAR),
    (("/deepspeed/runtime/", "/deepspeed/utils/", "/deepspeed/accelerator/", "/deepspeed/compile/"), Origin.RUNTIME),
    (("/deepspeed/profiling/", "/zeroscope/capture/adapters/deepspeed/", "/torch/distributed/fsdp/"), Origin.RUNTIME),
    (("-packages/torch/", "/deepspeed/comm/", "/copy.py", "/zeroscope/capture/collectives/c10d.py"), Origin.CARRIER),
    (("/safetensors/torch.py",), Origin.SAFETENSORS),
)


class _Origins(dict[str, Origin]):
    def __missing__(self, path: str) -> Origin:
        found = (origin for parts, origin in _ORIGINS if any(part in path for part in parts))
        self[path] = origin = next(found, Origin.PROGRAM)
        return origin


origins = _Origins()


def caller_of(frame: Any) -> tuple[FrameType, Origin]:
    """The first frame, from this one outwards, that is not torch's dispatch."""
    origin = origins[frame.f_code.co_filename]
    while origin is Origin.DISPATCH and frame.f_back is not None:
        frame = frame.f_back
        origin = origins[frame.f_code.co_filename]
    return frame, origin


def for_runtime(frame: FrameType | None) -> bool:
    """The ZeRO runtime is the caller, perhaps through torch."""
    while frame is not None and origins[frame.f_code.co_filename] in (Origin.CARRIER, Origin.DISPATCH):
        frame = frame.f_back
    return frame is not None and origins[frame.f_code.co_filename] is Origin.RUNTIME


def saves_safetensors(frame: FrameType | None) -> bool:
    """Safetensors writes from a raw pointer, so its look at the size is all that there is to see."""
    while frame is not None and origins[frame.f_code.co_filename] is Origin.SAFETENSORS:
        if frame.f_code.co_name.startswith("save"):
            return True
        frame = frame.f_back
    return False
