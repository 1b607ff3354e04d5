"""CUDA's autocast table, for the CPU's autocast. It is read from the header that torch builds its own from."""

from __future__ import annotations

import re
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.places.refusals import Refusals
from zeroscope.simulate.cuda.places.rules import tensors_among
from zeroscope.trace.events import GpuRule

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_BANNED = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Use torch.nn.functional.binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss."
)


class Policy(Enum):
    """By the names of the header's lists."""

    LOWER = "LOWER_PRECISION_FP"
    FP32 = "FP32"
    FP32_RESULT = "FP32_SET_OPT_DTYPE"
    """The operator is given `dtype=torch.float32`, unless the call has a dtype."""
    WIDEST = "PROMOTE"


def _operator(name: str, overload: str = "") -> Any:
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def table() -> dict[Any, Policy]:
    """Empty for a build of torch without its headers."""
    header = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"
    text, policies = header.read_text() if header.exists() else "", {}
    for policy in Policy:
        for entries in re.findall(rf"#define AT_FORALL_{policy.value}\(_\)((?:.*\\\n)+.*)", text):
            for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", entries):
                policies[_operator(name, overload)] = policy
    if policies:  # The header has these in another form.
        policies |= {_operator("norm", overload): Policy.FP32 for overload in ("Scalar", "ScalarOpt_dim")}
    return policies


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64


def _cast(value: Any, dtype: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(member, dtype) for member in value)
    return value.to(dtype) if _is_eligible(value) and value.dtype is not dtype else value


def _run(operator: Any, policy: Policy, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_KEY), torch._C.DisableTorchFunction():
        if policy is Policy.FP32_RESULT:
            at = [argument.name for argument in operator._schema.arguments].index("dtype")
            if _is_eligible(args[0]) and (args[at] if at < len(args) else kwargs.get("dtype")) is None:
                args, kwargs = args[:at], {**kwargs, "dtype": torch.float32}
            return operator(*args, **kwargs)
        dtype = torch.float32 if policy is Policy.FP32 else torch.get_autocast_dtype("cpu")
        if policy is Policy.WIDEST and any(tensor.dtype is torch.float32 for tensor in tensors_among(args)):
            dtype = torch.float32
        return operator(*_cast(args, dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


def kernels(refusals: Refusals) -> dict[Any, Function]:
    """For each operator that the CPU's autocast treats otherwise. Both run products in the lower precision."""
    if not (policies := table()):
        return {}

    def refuse(*_: Any, **__: Any) -> None:
        refusals.refuse(GpuRule.AUTOCAST, RuntimeError(_BANNED), "binary_cross_entropy")

    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    cpus = {_operator(*name.removeprefix("aten::").split(".")) for name in registered if name.startswith("aten::")}
    onednn = {operator for operator in cpus if "mkldnn" in operator.name()}
    found: dict[Any, Function] = dict.fromkeys(cpus - onednn - policies.keys(), torch.library.fallthrough_kernel)
    for operator, policy in policies.items():
        if policy is not Policy.LOWER or operator not in cpus:
            found[operator] = partial(_run, operator, policy)
    return found | {_operator("binary_cross_entropy"): refuse}
