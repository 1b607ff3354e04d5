"""Runs a program on edited copies of its source files, which lie in its overlay."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.sandbox.overlay import Overlay


def put_sources(folder: Path, files: Mapping[str, bytes]) -> None:
    """`files` are by their real paths."""
    overlay = Overlay(folder)
    for path, data in files.items():
        Path(overlay.to_write(path, keep=False)).write_bytes(data)


def load_sources_from(patches: Patches, folder: str) -> None:
    """Python's loader opens files by itself, where no redirection of `open` reaches."""
    overlay = Overlay(folder)

    def copy_of(path: str) -> str:
        real = os.path.realpath(path) if path.endswith(".py") else ""
        return own if real and os.path.isfile(own := overlay.own(real)) else ""

    def reading(original: Function) -> Function:
        return lambda loader, path: original(loader, copy_of(path) or path)

    def dating(original: Function) -> Function:
        def path_stats(loader: Any, path: str) -> Any:
            if copy_of(path):
                raise OSError  # The loader then neither reads nor writes cached bytecode.
            return original(loader, path)

        return path_stats

    patches.wrap(SourceFileLoader, "get_data", reading)
    patches.wrap(SourceFileLoader, "path_stats", dating)
