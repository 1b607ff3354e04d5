"""Copies what a running trial has written, so that another trial can start on those files."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from zeroscope.launch.sandbox.changes import file_changes
from zeroscope.simulate.sandbox.overlay import Overlay
from zeroscope.trace.trial import Effect


def _copy_file(source: str, target: str) -> None:
    """Sockets and pipes belong to the trial that made them, and a temporary file may be gone by now."""
    if os.path.isfile(source) or os.path.islink(source):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(source, target, follow_symlinks=False)


def copy_changes(scratch: Path, copy: Path) -> None:
    """Both are overlays' folders. What `copy` held before is removed."""
    shutil.rmtree(copy, ignore_errors=True)
    source, target = Overlay(scratch), Overlay(copy)
    for effect, path in file_changes(source):
        path = path.rstrip(os.sep)
        if effect is Effect.REMOVAL:
            target.hide(path)
            continue
        os.makedirs(os.path.dirname(target.own(path)), exist_ok=True)
        if os.path.isdir(source.own(path)) and not os.path.islink(source.own(path)):
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(source.own(path), target.own(path), True, copy_function=_copy_file, dirs_exist_ok=True)
        else:
            _copy_file(source.own(path), target.own(path))
