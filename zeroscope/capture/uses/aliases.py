"""Tensors that were made from a weight, and how each relates to the weight now."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.stacks import Mark
from zeroscope.trace.events import Route, State

Step = Callable[[Any], Any]


@dataclass(slots=True)
class Alias:
    weight: Weight
    origin: Mark | None
    """None for an alias that is older than the partitioning."""
    state: State
    """The weight's, when the alias was made."""
    gathers: int
    changes: int
    copy: bool = False
    """It has memory of its own."""
    guarded: bool = False
    snapshot: bool = False
    """It went through `.cpu()` or the like, so its owner takes it for a copy."""
    recipe: tuple[Step, ...] = ()
    """The operators that made it, for `--keep-going` to apply to the whole weight."""
    copied_by: str = ""
    circumstances: dict[str, Any] | None = None
    """For a copy of a weight that was whole by luck: the fields of a `Use` as they were when it was made."""
    taken: Mark | None = None
    """For a copy of an alias: that alias's origin."""

    def route(self) -> Route:
        if self.state is not State.GATHERED:
            return Route.EMPTY_COPY if self.copy else Route.EMPTY_ALIAS
        weight = self.weight
        if self.copy or self.gathers == weight.gathers:
            return Route.ALIAS
        if weight.layout.capabilities.frees_aliases:
            return Route.ALIAS if weight.state is State.GATHERED else Route.STALE_ALIAS
        return Route.RELEASED_ALIAS if self.snapshot or self.changes == weight.changes else Route.STALE_ALIAS


def storage_of(tensor: Any) -> int:
    """A number that is equal for tensors that share memory, empty ones included."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):  # sparse tensors have none
        return id(tensor)
