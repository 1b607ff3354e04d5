"""Transformers in a dry run: `from_pretrained` reads a model's configuration, and none of its weights."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

from zeroscope.capture.recorder import Recorder
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.dry.memory.parts import Parts
from zeroscope.trace.memory import Part

_NOT_READ = "`from_pretrained` read the configuration only, so its checkpoint was not checked against the model."


def _checkpoint_for(model: Any) -> dict[str, Any]:
    """What a complete checkpoint would hold. Tied weights are in it once."""
    tied = getattr(model, "all_tied_weights_keys", {})
    return {
        name: torch.empty(vars(tensor).get("ds_shape") or tensor.shape, dtype=tensor.dtype, device="cpu")
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name not in tied and isinstance(tensor, torch.Tensor)
    }


def _patch(patches: Patches, recorder: Recorder, parts: Parts, module: ModuleType) -> None:
    def resolving(original: Function) -> Function:
        def resolve(*args: Any, **kwargs: Any) -> Any:
            if sys._getframe(1).f_code.co_name != "from_pretrained" or not kwargs.get("pretrained_model_name_or_path"):
                return original(*args, **kwargs)
            recorder.remark(_NOT_READ)
            return _NoFiles(), None

        return resolve

    def choosing_dtype(original: Function) -> Function:
        def get_dtype(*args: Any, **kwargs: Any) -> Any:
            config = next(one for one in args if hasattr(one, "sub_configs"))
            if any(isinstance(one, _NoFiles) for one in args) and getattr(config, "dtype", None) is None:
                config.dtype = torch.get_default_dtype()
            return original(*args, **kwargs)

        return get_dtype

    def loading(original: Function) -> Function:
        def load(model: Any, state_dict: Any, files: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(files, _NoFiles):
                state_dict, files = _checkpoint_for(model), None
                parts.label(Part.PARAMETERS, state_dict)
                config = _unconverted(config)
            return original(model, state_dict, files, config, *args, **kwargs)

        return load

    patches.wrap(module, "_get_resolved_checkpoint_files", resolving)
    patches.wrap(module, "_get_dtype", choosing_dtype)
    patches.wrap(module.PreTrainedModel, "_load_pretrained_model", loading)


class _NoFiles(list[str]):
    """Stands for the files of a checkpoint that is not read."""


def _unconverted(config: Any) -> Any:
    """The checkpoint has the model's own names and layouts."""
    return replace(config, weight_mapping=[])


def install(patches: Patches, recorder: Recorder, parts: Parts) -> None:
    patches.when_imported("transformers.modeling_utils", partial(_patch, patches, recorder, parts))
