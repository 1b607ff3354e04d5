"""`weight_norm` and its like on a partitioned weight, where the usual advice to gather around the line cannot work."""

from __future__ import annotations

import re

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Use
from zeroscope.trace.verdict import Advice

_MODULES = tuple(f"torch.nn.utils.{name}" for name in ("parametrizations", "weight_norm", "spectral_norm"))
_FUNCTIONS = ("weight_norm", "spectral_norm", "orthogonal")


def reword(context: Context, draft: Draft) -> Draft:
    first = draft.evidence.first
    if not isinstance(first.detail, Use) or not context.weight(first).capabilities.has_placeholders:
        return draft
    calls = (frame for frame in context.frames(first.stack) if frame.is_in(*_MODULES) and frame.name in _FUNCTIONS)
    if (call := next(calls, None)) is not None:
        # The weight may have its new name by now, such as `parametrizations.weight.original` or `weight_orig`.
        attribute = re.sub(r"\.original\d*$|_orig$", "", context.weight(first).name).rpartition(".")[2]
        why = because(FindingCause.REPARAMETRIZED_WHILE_PARTITIONED, function=call.name)
        advice = (
            Advice(
                f"Build the layer first, and gather its weight for `{call.name}`, on every rank:",
                f"with deepspeed.zero.GatheredParameters(layer.{attribute}, modifier_rank=0):\n"
                f"    layer = {call.name}(layer)",
            ),
            Advice(
                "Or build the model outside `zero.Init`. `deepspeed.initialize` then partitions the finished model."
            ),
        )
        draft.finding = structs.replace(draft.finding, cause=why.cause, why=why.text, advice=advice)
    return draft
