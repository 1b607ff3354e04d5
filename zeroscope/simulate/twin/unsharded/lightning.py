"""Lightning in the twin: its summary of a ZeRO-3 model asks each weight for its partition."""

from __future__ import annotations

import sys

from zeroscope.patching.patches import Patches
from zeroscope.simulate.twin.values.observer import Reference


def switch_off(patches: Patches, checking: Reference) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if (module := sys.modules.get(f"{package}.callbacks.model_summary")) and patches.has(module, "Summary"):
            patches.set(module, "DeepSpeedSummary", module.Summary)
