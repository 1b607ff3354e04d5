"""Tells DeepSpeed's own handling of placeholders, which is its job, from everybody else's."""

from __future__ import annotations

from enum import Enum, auto
from types import FrameType
from typing import Any

from zeroscope.origins import module_of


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


_MODULES = {
    Origin.DISPATCH: """torch.overrides torch._tensor torch.utils._device zeroscope.capture.boundary
        zeroscope.capture.uses.subclass zeroscope.capture.uses.saved_files zeroscope.capture.training.saved_state
        zeroscope.simulate.twin.values.printing zeroscope.simulate.twin.values.saving zeroscope.simulate.cuda.tensors
        zeroscope.simulate.cuda.call_sites zeroscope.simulate.cuda.generators
        zeroscope.simulate.cuda.operators zeroscope.simulate.dry.places zeroscope.simulate.dry.questions
        zeroscope.simulate.dry.kernels zeroscope.simulate.dry.files""",
    Origin.LINEAR: "deepspeed.runtime.zero.linear",
    Origin.RUNTIME: """deepspeed.runtime deepspeed.utils deepspeed.accelerator deepspeed.compile deepspeed.profiling
        torch.distributed.fsdp zeroscope.capture.adapters.deepspeed zeroscope.simulate.dry.libraries.deepspeed""",
    # DeepSpeed's helpers among these take any tensors, and know nothing of placeholders.
    Origin.CARRIER: """torch copy deepspeed.comm deepspeed.runtime.utils deepspeed.runtime.eigenvalue
        deepspeed.runtime.quantize deepspeed.runtime.weight_quantizer deepspeed.utils.zero_to_fp32
        zeroscope.capture.collectives.c10d zeroscope.simulate.cuda.optimizer_kernels
        zeroscope.simulate.cuda.distributed""",
    Origin.SAFETENSORS: "safetensors.torch",
}
_ORIGINS = {module: origin for origin, modules in _MODULES.items() for module in modules.split()}
"""By dotted name. A module that is not here has the origin of its package."""


class _Origins(dict[str, Origin]):
    def __missing__(self, path: str) -> Origin:
        module = module_of(path)
        while module and module not in _ORIGINS:
            module = module.rpartition(".")[0]
        self[path] = origin = _ORIGINS.get(module, Origin.PROGRAM)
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
