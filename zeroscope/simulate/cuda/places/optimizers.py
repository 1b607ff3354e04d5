"""The fused optimizers of DeepSpeed and apex have kernels only for weights on a GPU. Torch's own have both."""

from __future__ import annotations

import sys
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from zeroscope.patching.patches import Patches
from zeroscope.simulate.cuda.places.marks import certain_place
from zeroscope.simulate.cuda.places.tracker import Places
from zeroscope.trace.events import GpuRule

_FUSED = ("FusedAdam", "FusedLamb", "FusedLion")


def install(patches: Patches, places: Places) -> None:
    def check(optimizer: Any, *_: Any) -> None:
        if not (places.is_awake and places.checks):
            return
        kinds = [kind for kind in type(optimizer).__mro__ if kind.__module__.startswith(("deepspeed.", "zeroscope."))]
        for name in {kind.__name__ for kind in kinds}.intersection(_FUSED):
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                place = certain_place(weight)
                if (
                    place
                    and place.on_host
                    and weight.grad is not None
                    and not places.is_doubtful(place, sys._getframe())
                ):
                    error = RuntimeError("expected input to be on cuda")
                    places.refusals.refuse(GpuRule.WEIGHTS_ON_GPU, error, name, weight)

    patches.later(register_optimizer_step_pre_hook(check).remove)
