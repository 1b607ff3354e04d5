"""`flat.data = ...`: FSDP1 points a flat parameter at its own shard again after each gather, which undoes that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zeroscope.capture.adapters.fsdp1.layout import Unit
from zeroscope.capture.uses.aliases import storage_of
from zeroscope.patching.torch_compat import without_tracing


def _is_on_shard(unit: Unit, tensor: Any) -> bool:
    with without_tracing():
        return storage_of(tensor) == storage_of(unit.shard())


def note_assignment(unit: Unit, value: Any, record: Callable[[], None]) -> None:
    """Call it before the assignment. Nothing is lost if the program puts the shard back after one gather."""
    if _is_on_shard(unit, value) or not unit.has_started:
        unit.record_loss = None
    else:
        check_assignment(unit)
        unit.record_loss = record


def check_assignment(unit: Unit) -> None:
    """The flat parameter is about to be used. Record the last assignment if it has been undone."""
    if unit.record_loss is not None and not unit.flat_is_whole and _is_on_shard(unit, unit.flat):
        record, unit.record_loss = unit.record_loss, None
        record()
