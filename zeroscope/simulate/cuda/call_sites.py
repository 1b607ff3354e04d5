"""Names of torch that can be stood in for only where the program itself spells them.

`torch.device` and `torch.Generator` are classes in C, which libraries test against. A tensor's `device` has to be the
true one, but for the program's own checks that it is on a GPU.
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
from zeroscope.patching.torch_compat import (
    TensorBase,
)
from zeroscope.simulate.cuda.state import Emulation, local_rank
from zeroscope.simulate.cuda.statements import stops
from zeroscope.simulate.cuda.tensors import HOST, is_gpu
from zeroscope.syntax.operands import value_of
from zeroscope.syntax.running import ancestors, running_node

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
        return HOST if args == ("cpu",) and not kwargs else device_class(*args, **kwargs)

    def generator(device: Any = "cpu") -> Any:
        if is_gpu(device):
            emulation.use("generators", partial(generator_class, device))
            device = "cpu"
        return generator_class(device)

    return {"device": device, "Generator": generator}


def _check_around(node: ast.AST) -> bool | None:
    """The truth that `node` must have for the check around it to pass; None if it stands in no check."""
    passes = True
    for parent, child in ancestors(node):
        if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
            passes = not passes
        elif isinstance(parent, ast.Assert) and child is parent.test:
            return passes
        elif isinstance(parent, ast.If) and child is parent.test and stops(parent.body[-1]):
            return not passes
        elif isinstance(parent, ast.stmt):
            break
    return None


def _compared_gpu(node: Any, frame: FrameType) -> Any:
    """The GPU that a check compares this device with, if it does so."""
    comparison = next((parent for parent, _ in ancestors(node) if isinstance(parent, ast.Compare)), None)
    if comparison is None or _check_around(comparison) is None:
        return None
    scope = {**frame.f_globals, **frame.f_locals}
    for part in ast.walk(comparison):
        value = value_of(part, scope)
        if isinstance(value, str | torch.device) and is_gpu(value):
            return value if isinstance(value, torch.device) else torch.device("cuda", local_rank())
    return None


def pass_device_checks(emulation: Emulation) -> None:
    """`assert x.is_cuda`, and `assert x.device == device`."""
    read_device, read_is_cuda = TensorBase.device.__get__, TensorBase.is_cuda.__get__

    def device(tensor: Any) -> Any:
        true = read_device(tensor)
        if torch.compiler.is_compiling() or not emulation.active or true.type != "cpu":
            return true
        node = _running_node(frame := sys._getframe(1))
        return true if node is None else _compared_gpu(node, frame) or true

    def is_cuda(tensor: Any) -> Any:
        if torch.compiler.is_compiling() or not emulation.active:
            return read_is_cuda(tensor)
        node = _running_node(sys._getframe(1))
        return node is not None and bool(_check_around(node)) and read_device(tensor).type == "cpu"

    for getter in (device, is_cuda):
        emulation.patches.set(torch.Tensor, getter.__name__, property(getter))
