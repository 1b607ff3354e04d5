"""Knows a library's file by the folder that the library was imported from, whatever other folders are called."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import ModuleType

_PACKAGES = ("zeroscope", "torch", "deepspeed", "transformers", "safetensors")
_LIBRARIES = ("torch", "deepspeed", "transformers", "safetensors", "accelerate", "peft", "trl")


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


@cache
def is_in_known_library(path: str) -> bool:
    """Also where the library runs from a checkout, as after `pip install -e`."""
    files = (_attribute(name, "__file__") for name in _LIBRARIES)
    roots = (os.path.split(file) for file in files if isinstance(file, str))
    return any(name == "__init__.py" and path.startswith(root + os.sep) for root, name in roots)
