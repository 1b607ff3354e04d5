"""Knows a library's file by the folder that the library was imported from, whatever other folders are called."""

from __future__ import annotations

import os
import sys
from types import ModuleType

_PACKAGES = ("zeroscope", "torch", "deepspeed", "transformers", "safetensors")


def _attribute(name: str, attribute: str) -> object:
    """Not by `getattr`: lazy modules import on any access."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__").get(attribute) if issubclass(type(module), ModuleType) else None


def module_at(path: str) -> str:
    """The dotted name of a file of the libraries that verdicts tell apart. Empty for any other."""
    if path == _attribute("copy", "__file__"):
        return "copy"
    for name in _PACKAGES:
        file = _attribute(name, "__file__")
        if isinstance(file, str) and path.startswith(root := os.path.dirname(file) + os.sep):
            return ".".join((name, *path[len(root) :].removesuffix(".py").split(os.sep))).removesuffix(".__init__")
    return ""
