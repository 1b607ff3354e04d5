"""Tells a name that a release never had from one that it has lost.

A release that is older than a function does not do that function's work, so nothing goes unseen for lack of it.
"""

from __future__ import annotations

import re
import sys
from types import ModuleType

Release = tuple[int, ...]

# A name is given with the last part of its owner's, as classes move between modules. A whole module is given likewise.
_ADDED_IN: dict[str, dict[str, Release]] = {
    "deepspeed": {
        "DeepSpeedEngine.offload_states": (0, 16),
        "DeepSpeedEngine.reload_states": (0, 16),
        "tensor_fragment.safe_set_full_grad": (0, 16),
        "tensor_fragment.safe_set_local_grad": (0, 16),
        "BF16_Optimizer.zero_grad": (0, 18),
        "DeepSpeedEngine._backward_prologue": (0, 18),
        "DeepSpeedEngine._consolidated_16bit_state_dict": (0, 18),
        "config.get_tensor_parallel_config": (0, 18),
        "layers.GatherReplacedLayerParams": (0, 18),
        "stage3.count_used_parameters_in_backward": (0, 18, 3),
        "DeepSpeedZeRoOffload.release_backward_leftovers": (0, 19, 3),
    },
    # Earlier releases build buffers with their values, and have no such step.
    "transformers": {
        "PreTrainedModel._move_missing_keys_from_meta_to_device": (5,),
        "PreTrainedModel._finalize_model_loading": (5, 27),
    },
    "torch": {"cuda.is_tf32_supported": (2, 8), "cuda.get_memory_info": (2, 13), "ProcessGroup.set_timeout": (2, 13)},
    "trl": {"commands.training": (1,)},
}
"""The oldest release that is known to have each name. It may have come a few releases earlier."""
_LAST_SEEN_IN: dict[str, dict[str, Release]] = {
    "huggingface_hub": {"HfApi.upload_large_folder": (0, 36, 2)},
}
"""Likewise for functions that were removed with nothing in their place."""


def dotted_name(owner: object) -> str:
    """Of a module or a class."""
    return owner.__name__ if isinstance(owner, ModuleType) else f"{owner.__module__}.{getattr(owner, '__name__', '')}"


def release_name(package: str) -> str:
    return f"{package} {getattr(sys.modules.get(package), '__version__', 'of unknown version')}"


def release_of(package: str) -> Release:
    """Empty if the imported package does not tell."""
    library = sys.modules.get(package)
    if package == "deepspeed" and hasattr(library, "__version_major__"):
        return tuple(getattr(library, f"__version_{part}__") for part in ("major", "minor", "patch"))
    numbers = re.match(r"\d+(\.\d+)*", str(getattr(library, "__version__", "")))
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def is_declared_absent(dotted: str) -> bool:
    """Whether the tables say that the imported release does without this name."""
    package, *_ = parts = dotted.split(".")
    name, release = ".".join(parts[-2:]), release_of(package)
    if not release:
        return False
    first, last = _ADDED_IN.get(package, {}).get(name, ()), _LAST_SEEN_IN.get(package, {}).get(name, release)
    return not first <= release <= last
