"""`torch.distributed` in a dry run: meshes that are not on the host, and no checks of what other ranks did."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from zeroscope.patching.patches import Patches
from zeroscope.simulate.dry.places import DeviceName


def install(patches: Patches) -> None:
    def accept_one_ranks_plan(module: ModuleType) -> None:
        patches.wrap(module, "_validate_global_plan", lambda _: lambda *_: [], optional=True)
        # Every plan is a copy of rank 0's, and what is dealt to the other ranks is never written.
        patches.wrap(module, "dedup_save_plans", lambda dedup: lambda plans, *_: dedup(plans, True), optional=True)

    def name_the_device(module: ModuleType) -> None:
        true: Any = vars(module.DeviceMesh).get("device_type")

        def device_type(mesh: Any) -> str:
            return DeviceName(name) if (name := true.fget(mesh)) == "cpu" else str(name)

        if isinstance(true, property):
            patches.set(module.DeviceMesh, "device_type", property(device_type, true.fset))

    patches.when_imported("torch.distributed.device_mesh", name_the_device)
    patches.when_imported("torch.distributed.checkpoint.default_planner", accept_one_ranks_plan)
