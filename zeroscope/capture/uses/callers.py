"""The role of the code that touches a weight. A sharding runtime may handle placeholders; other code may not."""

from __future__ import annotations

from enum import Enum, auto
from types import FrameType
from typing import Any

from zeroscope.origins import module_of


class CallerRole(Enum):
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


_LIBRARY_MODULES = {
    CallerRole.DISPATCH: "torch.overrides torch._tensor torch.utils._device",
    CallerRole.LINEAR: "deepspeed.runtime.zero.linear",
    CallerRole.RUNTIME: """deepspeed.runtime deepspeed.utils deepspeed.accelerator deepspeed.compile
        deepspeed.profiling torch.distributed.fsdp""",
    # DeepSpeed's helpers among these take any tensors, and know nothing of placeholders.
    CallerRole.CARRIER: """torch copy deepspeed.comm deepspeed.runtime.utils deepspeed.runtime.eigenvalue
        deepspeed.runtime.quantize deepspeed.runtime.weight_quantizer deepspeed.utils.zero_to_fp32""",
    CallerRole.SAFETENSORS: "safetensors.torch",
    # It computes inside constructors, which `zero.Init` wraps, and so would pass for the runtime's own work.
    CallerRole.PROGRAM: "torch.nn.utils.parametrizations",
}
_ROLES = {module: role for role, modules in _LIBRARY_MODULES.items() for module in modules.split()}
"""By dotted name. A module that is not here has the role of its package."""


class _RolesByFile(dict[str, CallerRole]):
    def __missing__(self, path: str) -> CallerRole:
        module = module_of(path)
        while module and module not in _ROLES:
            module = module.rpartition(".")[0]
        self[path] = role = _ROLES.get(module, CallerRole.PROGRAM)
        return role


caller_roles = _RolesByFile()


def declare_role(module: str, role: CallerRole) -> None:
    """For a module or package of ours whose frames stand between a caller and a tensor. It passes its `__name__`."""
    _ROLES[module] = role
    caller_roles.clear()


def caller_of(frame: Any) -> tuple[FrameType, CallerRole]:
    """The first frame, from this one outwards, that is not torch's dispatch."""
    caller_role = caller_roles[frame.f_code.co_filename]
    while caller_role is CallerRole.DISPATCH and frame.f_back is not None:
        frame = frame.f_back
        caller_role = caller_roles[frame.f_code.co_filename]
    return frame, caller_role


def for_runtime(frame: FrameType | None) -> bool:
    """The ZeRO runtime is the caller, perhaps through torch."""
    while frame is not None and caller_roles[frame.f_code.co_filename] in (CallerRole.CARRIER, CallerRole.DISPATCH):
        frame = frame.f_back
    return frame is not None and caller_roles[frame.f_code.co_filename] is CallerRole.RUNTIME


def saves_safetensors(frame: FrameType | None) -> bool:
    """Safetensors writes from a raw pointer, so its look at the size is all that there is to see."""
    while frame is not None and caller_roles[frame.f_code.co_filename] is CallerRole.SAFETENSORS:
        if frame.f_code.co_name.startswith("save"):
            return True
        frame = frame.f_back
    return False
