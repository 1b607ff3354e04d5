"""`torch.distributed` in a dry run: no checks of what other ranks did."""

from __future__ import annotations

from types import ModuleType

from zeroscope.patching.patches import Patches


def install(patches: Patches) -> None:
    def accept_one_ranks_plan(module: ModuleType) -> None:
        patches.wrap(module, "_validate_global_plan", lambda _: lambda *_: [], optional=True)
        # Every plan is a copy of rank 0's, and what is dealt to the other ranks is never written.
        patches.wrap(module, "dedup_save_plans", lambda dedup: lambda plans, *_: dedup(plans, True), optional=True)

    patches.when_imported("torch.distributed.checkpoint.default_planner", accept_one_ranks_plan)
