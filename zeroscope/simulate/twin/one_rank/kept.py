"""The batches and random draws that the user's ranks keep for the one rank, in the comparison's private folder."""

from __future__ import annotations

import pickle
from collections import Counter
from pathlib import Path
from typing import Any, Final

import xxhash

from zeroscope.trace.twin_notes import Feeding

_MOST_BYTES: Final = 128 * 2**20
"""For one rank."""


def _path(folder: Path, rank: int, source: str, number: int | str) -> Path:
    return folder / f"kept-{rank}" / f"{xxhash.xxh3_64_hexdigest(source.encode())}-{number}"


class KeptWriter:
    """A *source* is a loader or a line that draws, by a name that is the same in both runs."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._counts: Counter[str] = Counter()
        self._bytes_left = _MOST_BYTES
        _path(folder, rank, "", 0).parent.mkdir(exist_ok=True)

    def keep(self, source: str, value: object) -> None:
        number = self._counts[source]
        self._counts[source] += 1
        if self._bytes_left <= 0:
            return
        try:
            data = pickle.dumps(value)
        except Exception:  # A batch can hold anything. The step's inputs will then differ, and it is not compared.
            return
        self._bytes_left -= len(data)
        if self._bytes_left >= 0:
            _path(self._folder, self._rank, source, number).write_bytes(data)

    def mark_as_training(self, source: str) -> None:
        _path(self._folder, self._rank, source, "trains").touch()


class KeptReader:
    def __init__(self, folder: Path, ranks: int, feeding: Feeding) -> None:
        self._folder, self._ranks, self._feeding = folder, ranks, feeding
        self._counts: Counter[str] = Counter()

    def is_training(self, source: str) -> bool:
        return _path(self._folder, 0, source, "trains").exists()

    def take(self, source: str) -> list[Any]:
        """The source's next value on every rank, or on the rank whose turn it is. Empty if one was not kept."""
        number = self._counts[source]
        self._counts[source] += 1
        if self._feeding is Feeding.IN_TURN:
            paths = [_path(self._folder, number % self._ranks, source, number // self._ranks)]
        else:
            paths = [_path(self._folder, rank, source, number) for rank in range(self._ranks)]
        return [pickle.loads(path.read_bytes()) for path in paths] if all(map(Path.exists, paths)) else []
