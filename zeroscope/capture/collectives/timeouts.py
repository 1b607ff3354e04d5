"""After how many seconds a wait for a collective raises by itself."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zeroscope.patching.patches import Function, Patches
from zeroscope.trace.catalog import GroupId


def given_timeout(arguments: Iterable[Any]) -> float:
    """The time-out among a call's arguments or in its options, or 0. Torch writes none as 0 or less."""
    for argument in arguments:
        if not isinstance(argument, (list, int, torch.Tensor)):
            timeout = argument if isinstance(argument, timedelta) else getattr(argument, "timeout", None)
            if isinstance(timeout, timedelta):
                return max(timeout.total_seconds(), 0.0)
    return 0.0


class GroupTimeouts:
    """Those of the groups' CPU backends. NCCL's does not raise: its watchdog aborts the process."""

    def __init__(self, patches: Patches) -> None:
        self.seconds: dict[GroupId, float] = {}
        patches.wrap(dist.distributed_c10d, "_set_pg_timeout", self._changing, optional=True)
        patches.wrap(dist.ProcessGroup, "set_timeout", self._changing, optional=True)

    def read(self, number: GroupId, group: Any) -> None:
        try:
            self.seconds[number] = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
        except (RuntimeError, AttributeError):  # no backend for the CPU, or one with no options
            self.seconds[number] = 0.0

    def _changing(self, original: Function) -> Function:
        def set_timeout(*args: Any, **kwargs: Any) -> Any:
            self.seconds.clear()
            return original(*args, **kwargs)

        return set_timeout
