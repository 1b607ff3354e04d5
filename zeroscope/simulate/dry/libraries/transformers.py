"""Transformers in a dry run: `from_pretrained` reads a model's configuration, and none of its weights."""

from __future__ import annotations

import inspect
import sys
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

from zeroscope.capture.recorder import Recorder
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.releases import release_of
from zeroscope.simulate.dry.memory.parts import BlockLabeller
from zeroscope.trace.memory import Part

_NOT_READ = "`from_pretrained` read the configuration only, so its checkpoint was not checked against the model."


def _checkpoint_for(model: Any) -> dict[str, Any]:
    """What a complete checkpoint would hold. Tied weights are in it once."""
    tied = getattr(model, "all_tied_weights_keys", None)
    if tied is None:  # Transformers 4 has tied them by now.
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return {
        name: torch.empty(vars(tensor).get("ds_shape") or tensor.shape, dtype=tensor.dtype, device="cpu")
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name not in tied and isinstance(tensor, torch.Tensor)
    }


def _patch(patches: Patches, recorder: Recorder, parts: BlockLabeller, module: ModuleType) -> None:
    def resolving(original: Function) -> Function:
        def resolve(*args: Any, **kwargs: Any) -> Any:
            if sys._getframe(1).f_code.co_name != "from_pretrained" or not kwargs.get("pretrained_model_name_or_path"):
                return original(*args, **kwargs)
            recorder.remark(_NOT_READ)
            # Transformers 4 looks at the first name, and takes an empty one for no file.
            return _NoFiles([""] if release_of("transformers") < (5,) else []), None

        return resolve

    def choosing_dtype(original: Function) -> Function:
        def get_dtype(*args: Any, **kwargs: Any) -> Any:
            config = next(argument for argument in args if hasattr(argument, "sub_configs"))
            if any(isinstance(argument, _NoFiles) for argument in args) and getattr(config, "dtype", None) is None:
                config.dtype = torch.get_default_dtype()
            return original(*args, **kwargs)

        return get_dtype

    def loading(original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(original).bind(*args, **kwargs)
            given = bound.arguments
            if isinstance(given["checkpoint_files"], _NoFiles):
                given.update(state_dict=_checkpoint_for(given["model"]), checkpoint_files=None)
                parts.label(Part.PARAMETERS, given["state_dict"])
                # The checkpoint has the model's own names and layouts, so nothing is converted.
                if "load_config" in given:
                    given["load_config"] = replace(given["load_config"], weight_mapping=[])
                else:
                    given["key_mapping"] = None
            return original(*bound.args, **bound.kwargs)

        return load

    patches.wrap(module, "_get_resolved_checkpoint_files", resolving)
    patches.wrap(module, "_get_dtype", choosing_dtype)
    patches.wrap(module.PreTrainedModel, "_load_pretrained_model", loading)


class _NoFiles(list[str]):
    """Stands for the files of a checkpoint that is not read."""


def install(patches: Patches, recorder: Recorder, parts: BlockLabeller) -> None:
    patches.when_imported("transformers.modeling_utils", partial(_patch, patches, recorder, parts))
