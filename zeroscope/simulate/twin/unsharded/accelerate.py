"""Transformers and TRL ask accelerate's objects for the stage of ZeRO, and then take its paths. Here they hear 0."""

from __future__ import annotations

import sys
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.twin.values.observer import Reference


def transformers_would_shard() -> bool:
    """It would build its models under `zero.Init`."""
    reference = getattr(sys.modules.get("transformers.integrations.deepspeed"), "_hf_deepspeed_config_weak_ref", None)
    return getattr(reference and reference(), "_stage", 0) == 3


def _stage(plugin: Any) -> Any:
    """The plugin fills in its configuration from the true one."""
    return vars(plugin).get("zero_stage") if sys._getframe(1).f_code.co_name == "__post_init__" else 0


def switch_off(patches: Patches, checking: Reference) -> None:
    def deny(_: Function) -> Function:
        def is_zero3(_: Any) -> bool:
            if transformers_would_shard():
                checking.expect_other_initial_values()
            return False

        return is_zero3

    def on_plugin(module: Any) -> None:
        stage = property(_stage, lambda plugin, value: vars(plugin).update(zero_stage=value))
        patches.set(module.DeepSpeedPlugin, "zero_stage", stage)

    patches.wrap(sys.modules["accelerate.utils.deepspeed"].HfDeepSpeedConfig, "is_zero3", deny)
    patches.when_imported("accelerate.utils.dataclasses", on_plugin)
