"""Records the lines that ask Lightning for a collective which it issues only later, from its own loop."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Final

import torch

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function
from zeroscope.trace.events import SyncedLog

_MOST_METRICS: Final = 256


def watch_synced_logs(context: Context) -> None:
    seen: set[str] = set()

    def logging(original: Function) -> Function:
        def log(module: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            is_synced = not torch.compiler.is_compiling() and kwargs.get("sync_dist") is True
            if is_synced and name not in seen and len(seen) < _MOST_METRICS and not kwargs.get("rank_zero_only"):
                seen.add(name)
                context.recorder.fact(SyncedLog(str(name)), context.stacks.take())
            return original(module, name, *args, **kwargs)

        return log

    def patch(library: ModuleType) -> None:
        context.wrap_if_there(library.LightningModule, "log", logging, "metrics that Lightning reduces over ranks")

    for package in ("lightning.pytorch", "pytorch_lightning"):
        context.patches.when_imported(f"{package}.core.module", patch)
