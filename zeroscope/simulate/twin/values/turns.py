"""Has a sharded run and a twin take turns, step by step, so that only two steps' values are on disk."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Final

from zeroscope.trace.twin_notes import ended_marker

_POLL_SECONDS: Final = 0.005
_PATIENCE_SECONDS: Final = 30.0
"""If some ranks of a run finish a step this much later than others, they may be waiting for those."""


class Turns:
    """Each rank publishes the step that it has reached, as the length of a file."""

    def __init__(self, folder: Path, rank: int, ranks: int, is_twin: bool) -> None:
        self._folder, self._ranks = folder, ranks
        self._own = self._path(is_twin, rank).open("ab", buffering=0)
        self._has_given_up = False

    def _path(self, is_twin: bool, rank: int) -> Path:
        return self._folder / f"step-{'twin' if is_twin else 'sharded'}-{rank}"

    def _steps(self, is_twin: bool) -> list[float]:
        if ended_marker(self._folder, is_twin).exists():
            return [math.inf]
        paths = (self._path(is_twin, rank) for rank in range(self._ranks))
        return [path.stat().st_size if path.exists() else 0 for path in paths]

    def wait_for_sharded_run(self, step: int) -> None:
        """In a twin that begins `step`: wait until that step is on every tape."""
        self._own.truncate(step)
        while min(self._steps(is_twin=False)) <= step:
            time.sleep(_POLL_SECONDS)

    def wait_for_twin(self, step: int) -> bool:
        """In a sharded run that begins `step`: wait until the twin has finished the one before, and tell if it has.

        Ranks that do not step together, as when only some of them train, would wait for ever. They stop waiting.
        """
        self._own.truncate(step)
        in_step_at = time.monotonic()
        while not self._has_given_up and min(twin := self._steps(is_twin=True)) < step:
            if min(self._steps(is_twin=False)) >= step > max(twin):
                in_step_at = time.monotonic()
            self._has_given_up = time.monotonic() - in_step_at > _PATIENCE_SECONDS
            time.sleep(_POLL_SECONDS)
        return not self._has_given_up
