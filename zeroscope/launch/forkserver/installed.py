"""Tells installed libraries from the user's own modules, in whichever folder they are."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path

LIBRARIES = frozenset(
    {"torch", "deepspeed", "transformers", "accelerate", "peft", "numpy", "safetensors", "cloudpickle"}
)
"""Importing these changes nothing for a program that does not use them. Any other library might patch
its neighbours, so the server holds it only where one of these imports it."""


def is_library_folder(folder: str) -> bool:
    """All in it is installed: it is the standard library, `site-packages`, or a folder that a package there adds."""
    parts = Path(folder).parts
    return "site-packages" in parts or "dist-packages" in parts or folder.startswith(os.path.dirname(os.__file__))


@lru_cache(maxsize=64)
def _recorded(folder: str, _modified: int) -> frozenset[str]:
    records = (record.read_text(errors="replace") for record in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(line.partition("/")[0].partition(".")[0] for text in records for line in text.splitlines())


def installed_in(folder: str) -> frozenset[str]:
    """The packages that an installer has put there, as `pip install --target` does."""
    try:
        return _recorded(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return frozenset()


def is_library(package: str, folder: str) -> bool:
    """Whether the top-level `package` in `folder` is one. A checkout of a known library counts."""
    if is_library_folder(folder) or package in installed_in(folder):
        return True
    return package in (*LIBRARIES, "zeroscope") and os.path.isfile(os.path.join(folder, package, "__init__.py"))
