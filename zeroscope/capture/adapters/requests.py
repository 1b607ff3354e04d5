"""Records that a program asked the Trainer or accelerate for sharding, which they can leave undone in silence."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function
from zeroscope.trace.events import Reason, Unsharded


def record_request(context: Context, system: str, by: str) -> None:
    """`system` is `DeepSpeed` or `FSDP`."""
    context.recorder.fact(Unsharded((), Reason.ASKED_FOR, system, by), context.stacks.take())


def watch_for_requests(context: Context) -> None:
    def of_trainer(original: Function) -> Function:
        def post_init(arguments: Any) -> Any:
            for system in ("DeepSpeed", "FSDP"):
                if getattr(arguments, system.lower(), None):
                    record_request(context, system, f"`{system.lower()}` in the training arguments")
            return original(arguments)

        return post_init

    def of_accelerate(original: Function) -> Function:
        def init(state: Any, *args: Any, **kwargs: Any) -> Any:
            for system in ("DeepSpeed", "FSDP"):
                if kwargs.get(f"{system.lower()}_plugin") is not None:
                    record_request(context, system, f"accelerate's {system} plugin")
            return original(state, *args, **kwargs)

        return init

    def patch_trainer(module: ModuleType) -> None:
        context.patches.wrap(module.TrainingArguments, "__post_init__", of_trainer)

    def patch_accelerate(module: ModuleType) -> None:
        context.patches.wrap(module.AcceleratorState, "__init__", of_accelerate)

    context.patches.when_imported("transformers.training_args", patch_trainer)
    context.patches.when_imported("accelerate.state", patch_accelerate)
