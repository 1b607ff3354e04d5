"""The word by which the ranks of one launch know each other, agreed through the job's rendezvous store.

The store outlives restarts, and torchrun's count of them cannot tell launches apart: each node's agent counts only the
restarts that its own workers caused. So a rank joins the latest meeting unless that is one of an earlier launch.
"""

from __future__ import annotations

import secrets
import time
from typing import Protocol


class Store(Protocol):
    def add(self, key: str, amount: int, /) -> int: ...

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...


def agree(store: Store, turn: int, rank: int, size: int, restarts: int, started: float) -> str:
    """Never blocks on other ranks. `turn` counts this process's earlier meetings; `started` is its start time."""
    prefix = f"zeroscope/meeting{turn}"
    # An earlier process of this rank ended before it met, so its place in that launch's meeting is still free.
    missed = store.add(f"{prefix}/rank{rank}", 1) <= restarts
    own = f"{secrets.token_hex(5)} {size} {time.time()}"
    latest = store.compare_set(prefix, "", own).decode()
    while True:
        word, their_size, opened = latest.split()
        earlier = latest != own and (int(their_size) != size or (missed and float(opened) < started))
        if not earlier and store.add(f"{prefix}/{word}/rank{rank}", 1) == 1:
            return word
        missed = False  # whichever rank replaces that meeting is of this launch
        latest = store.compare_set(prefix, latest, own).decode()
