"""Transformers, and TRL and PEFT above it, on CPU ranks: bf16, tf32, flash attention and device maps."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.state import FLASH_ATTENTION, Emulation


def _patch_arguments(emulation: Emulation, module: ModuleType) -> None:
    def has_bf16() -> bool:
        """It is asked only by a program that wants bf16 on a GPU."""
        emulation.use("bf16")
        return True

    def noting_tf32(arguments: dict[str, Any]) -> None:
        if arguments["self"].tf32:
            emulation.use("tf32 (as fp32)")

    wrap = partial(emulation.patches.wrap, module, optional=True)
    wrap("is_torch_bf16_gpu_available", lambda _: has_bf16)
    wrap("is_torch_tf32_available", lambda _: lambda: emulation.active)
    emulation.edit_arguments(module.TrainingArguments, "__post_init__", noting_tf32)


def _patch_models(emulation: Emulation, module: ModuleType) -> None:
    from zeroscope.simulate.cuda.places.devices import is_gpu
    from zeroscope.simulate.cuda.places.marks import doubt

    def without_flash(arguments: dict[str, Any]) -> None:
        """With no choice made, a model takes SDPA if it has that."""
        if "flash" in (arguments.get("attn_implementation") or ""):
            emulation.use(FLASH_ATTENTION)
            arguments["attn_implementation"] = None

    def on_cpu(device: Any) -> Any:
        if is_gpu(device):
            emulation.use("devices")
            return "cpu"
        return device

    def loading(original: Function) -> Function:
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            if (places := kwargs.get("device_map")) is not None:
                is_table = isinstance(places, dict)
                kwargs["device_map"] = (
                    {key: on_cpu(place) for key, place in places.items()} if is_table else on_cpu(places)
                )
            model = original(*args, **kwargs)
            if places is not None or kwargs.get("tp_plan") or kwargs.get("device_mesh"):
                loaded = model[0] if isinstance(model, tuple) else model
                for tensor in (*loaded.parameters(), *loaded.buffers()):
                    doubt(tensor)
            return model

        return from_pretrained

    model, patches = module.PreTrainedModel, emulation.patches
    emulation.edit_arguments(model, "_check_and_adjust_attn_implementation", without_flash)
    patches.wrap(model, "from_pretrained", loading)


def install(emulation: Emulation) -> None:
    emulation.patches.when_imported("transformers.training_args", partial(_patch_arguments, emulation))
    emulation.patches.when_imported("transformers.modeling_utils", partial(_patch_models, emulation))
