"""Names of torch that can be stood in for only where the program itself spells them.

`torch.device` and `torch.Generator` are classes in C, which libraries test against.
"""

from __future__ import annotations

import ast
import sys
import warnings
from functools import partial
from types import FrameType
from typing import Any

import torch

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.places.devices import HOST, is_cpu_literal, is_gpu
from zeroscope.simulate.cuda.state import Emulation
from zeroscope.syntax.running import running_node

declare_role(__name__, CallerRole.DISPATCH)


def _running_node(frame: FrameType) -> Any:
    """The expression that a frame of the program is evaluating; None for any other frame."""
    return running_node(frame) if is_users(frame.f_code.co_filename) else None


def replace_constructors(emulation: Emulation, makers: dict[str, Function]) -> None:
    """`torch.NAME(...)` in the program calls a maker, and every other mention of the name gets the class."""
    classes = {name: vars(torch).pop(name) for name in makers}
    emulation.patches.later(lambda: vars(torch).update(classes))
    deprecated = vars(torch).get("_deprecated_attrs", ())

    def make(original: Function) -> Function:
        def __getattr__(name: str) -> Any:
            if name in deprecated:
                # Torch blames its caller, and silences the warning only where that is torch itself.
                with warnings.catch_warnings(record=True, action="always") as caught:
                    value = original(name)
                for warning in caught:
                    warnings.warn(warning.message, stacklevel=2)
                return value
            if name not in classes:
                return original(name)
            node = _running_node(sys._getframe(1))
            is_callee = isinstance(node, ast.Attribute) and getattr(node.parent, "func", None) is node  # type: ignore[attr-defined]
            return makers[name] if is_callee else classes[name]

        return __getattr__

    emulation.patches.wrap(torch, "__getattr__", make)


def constructors(emulation: Emulation) -> dict[str, Function]:
    device_class, generator_class = torch.device, torch.Generator

    def device(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not isinstance(args[0], device_class) and str(args[0]).isdecimal():
            return device_class("cuda", int(args[0]))
        if len(args) == 1 and not kwargs and (args[0] is HOST or is_cpu_literal(args[0])):
            return HOST
        return device_class(*args, **kwargs)

    def generator(device: Any = "cpu") -> Any:
        if is_gpu(device):
            emulation.use("generators", partial(generator_class, device))
            device = "cpu"
        return generator_class(device)

    return {"device": device, "Generator": generator}
