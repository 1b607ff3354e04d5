"""Names a weight before the old `weight_norm` or `spectral_norm` takes it out of its module and reads it."""

from __future__ import annotations

from typing import Any

from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function


def name_before_norms(context: Context) -> None:
    def make(original: Function) -> Function:
        def apply(*args: Any, **kwargs: Any) -> Any:
            context.models.refresh(adopt=False)
            return original(*args, **kwargs)

        return apply

    for norm in (WeightNorm, SpectralNorm):
        context.patches.wrap(norm, "apply", make)
