"""Tells the files that a rehearsal has written from those of the true job."""

from __future__ import annotations

import os
from pathlib import Path

from zeroscope.capture.recorder import Recorder
from zeroscope.simulate.sandbox.overlay import Overlay


class OwnFiles:
    def __init__(self, scratch: str, recorder: Recorder, began: float) -> None:
        self._overlay, self._recorder = Overlay(scratch), recorder
        self._began = began

    def _own(self, path: str | os.PathLike[str]) -> Path:
        return Path(self._overlay.own(os.path.realpath(path)))

    def has(self, path: str | os.PathLike[str]) -> bool:
        """The rehearsal has written this file, or a file in this folder."""
        own = self._own(path)
        return own.is_file() or any(inside.is_file() for inside in own.rglob("*"))

    def was_given(self, path: str, since: float) -> bool:
        """An earlier run of the rehearsal wrote this file, no sooner than `since`. It may be a redirected path."""
        own = Path(path) if path.startswith(self._overlay.files) else self._own(path)
        return own.is_file() and since <= own.stat().st_mtime < self._began

    def in_place_of(self, checkpoint: str | os.PathLike[str]) -> str | None:
        """The checkpoint to resume from. One of the true job's has the true size and is far along the schedule.

        So the rehearsal's own latest in that folder is taken, and None starts the job from its beginning.
        """
        if not os.path.exists(checkpoint) or self.has(checkpoint):
            return os.fspath(checkpoint)
        self._recorder.remark(
            "The job's own checkpoint was not read: the rehearsal resumes only from one that it saved."
        )
        real = Path(checkpoint)
        beside = [path for path in real.parent.iterdir() if path.is_dir() == real.is_dir() and self.has(path)]
        alike = [path for path in beside if path.name[:3] == real.name[:3]]
        return str(max(alike, key=os.path.getmtime)) if alike else None
