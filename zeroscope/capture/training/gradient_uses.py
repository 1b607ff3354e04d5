"""Records where a program reads or sets a `.grad` that is not the whole gradient of the coming step."""

from __future__ import annotations

from types import FrameType
from typing import Any

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.training.intent import intent_of, is_discarded
from zeroscope.capture.uses.callers import for_runtime
from zeroscope.origins import is_users
from zeroscope.trace.catalog import NO_STACK, StackId
from zeroscope.trace.events import Gradient, GradientUse, Intent


class GradientHolder:
    """Whoever holds a weight's gradient in some other way than whole, in its `.grad`."""

    def state(self, weight: Weight, value: Any, intent: Intent) -> Gradient | None:
        """What is wrong with `value`, the weight's `.grad`, for code with this intent."""
        return None

    def cleared(self, weight: Weight, value: Any, frame: FrameType) -> None:
        """The program clears `.grad`, which holds `value`."""

    def consumed_at(self, state: Gradient) -> StackId:
        return NO_STACK


class ShardedGradients(GradientHolder):
    """`.grad` is this rank's piece, so only what treats each element by itself is right."""

    def state(self, weight: Weight, value: Any, intent: Intent) -> Gradient | None:
        return Gradient.PART if value is not None and intent in (Intent.MEASURE, Intent.CLIP) else None


def touch_gradient(context: Context, weight: Weight, value: Any, frame: FrameType) -> None:
    holder: GradientHolder | None = weight.gradients
    if holder is None or for_runtime(frame):
        return
    intent = intent_of(frame)
    if intent is Intent.CLEAR:
        holder.cleared(weight, value, frame)
    elif _may_lose(intent, frame) and (state := holder.state(weight, value, intent)) is not None:
        more = _clipping(frame) if intent is Intent.CLIP else {}
        if state is not Gradient.PART or more.get("operator") != "clip_grad_value_":
            if len(together := weight.layout.changed_by(weight, weight.tensor)) > 1:
                more["parameters"] = tuple(member.id for member in together)
            use = GradientUse(intent, state, step_stack=holder.consumed_at(state), allowed=allowed.get(), **more)
            context.recorder.fact(use, context.stacks.take(frame), weight.id)


def _may_lose(intent: Intent, frame: FrameType) -> bool:
    """Libraries look at `.grad` all the time, and are ready for None. Only their arithmetic is the user's loss."""
    if is_users(frame.f_code.co_filename):
        return intent is not Intent.NONE
    return intent in (Intent.MEASURE, Intent.EDIT, Intent.CLIP)


def _clipping(frame: Any) -> dict[str, Any]:
    """Which of torch's helpers was called, with which limit, and whether its caller keeps the norm."""
    module, operator, limit = frame.f_globals, "", None
    while frame.f_globals is module:
        if frame.f_code.co_name.startswith("clip_"):
            operator, limit = frame.f_code.co_name, frame.f_locals.get("max_norm")
        frame = frame.f_back
    return {
        "operator": operator,
        "limit": min(float(limit), 1e300) if isinstance(limit, (int, float)) else -1.0,
        "result_used": not (is_users(frame.f_code.co_filename) and is_discarded(frame)),
    }
