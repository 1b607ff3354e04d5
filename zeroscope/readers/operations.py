"""Turns a backend's name for a collective, such as `_ALLGATHER_BASE`, into the trace's."""

from __future__ import annotations

from typing import Final

from zeroscope.trace.catalog import GroupId
from zeroscope.trace.events import Collective

_OPERATIONS: Final = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
"""NCCL's barrier is an `all_reduce_barrier`."""
_UNEVEN: Final = ("all_to_all", "scatter", "send", "recv", "coalesced")
"""Ranks may rightly put different numbers of elements into these."""


def collective_of(group: GroupId, name: str, numel: int, dtype: str = "") -> Collective:
    letters = name.lower().replace("_", "")
    operation = next((known for known in _OPERATIONS if known.replace("_", "") in letters), name.lower().strip("_"))
    if operation == "barrier":
        return Collective(group, operation)
    return Collective(group, operation, -1 if operation in _UNEVEN else numel, dtype)
