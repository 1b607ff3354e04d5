"""Torch's checks of what the other ranks did, which a dry run has nothing to give to."""

from __future__ import annotations

from types import ModuleType

from zeroscope.capture.patches import Patches


def install(patches: Patches) -> None:
    def accept_one_ranks_plan(module: ModuleType) -> None:
        patches.wrap(module, "_validate_global_plan", lambda _: lambda *_: [], optional=True)

    patches.when_imported("torch.distributed.checkpoint.default_planner", accept_one_ranks_plan)
