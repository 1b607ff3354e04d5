"""How to reach the gradients that a DeepSpeed engine keeps, at any stage."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.trace.events import Gradient, GradientUse, Intent
from zeroscope.trace.verdict import Advice

_GET = "gradient = deepspeed.utils.safe_get_full_grad(weight)"
_SET = "deepspeed.utils.safe_set_full_grad(weight, gradient)"
_PAD = "gradient = torch.nn.functional.pad(gradient.flatten(), (0, engine.world_size))  # for the last shard"
_BETWEEN = "between `engine.backward` and `engine.step`, on every rank"
_FREEZE = Advice(
    "Keep the other engine's backward from giving these weights gradients. Around that forward and "
    "backward, freeze this model, and call the model itself, as its engine raises in a backward that gives it nothing:",
    "model.requires_grad_(False)\n...\nmodel.requires_grad_(True)",
)


def _setting(context: Context) -> str:
    """At stage 3 the setter raises for a weight whose size the ranks do not divide."""
    padded = any(
        weight.capabilities.has_placeholders and weight.numel % weight.shards for weight in context.catalog.parameters
    )
    return f"{_PAD}\n{_SET}" if padded else _SET


def _clipping(context: Context, use: GradientUse) -> tuple[Advice, ...]:
    if use.operator == "clip_grad_value_":
        return (Advice(f"Clamp each gradient {_BETWEEN}:", f"{_GET}.clamp(-limit, limit)\n{_setting(context)}"),)
    setting = Advice(
        "Remove this call, and have the engine clip. In its configuration:",
        f'"gradient_clipping": {use.limit if use.limit >= 0 else 1.0}',
    )
    norm = Advice("The norm is known after `engine.step()`:", "norm = engine.get_global_grad_norm()")
    return (setting, norm) if use.result_used else (setting,)


def _dropping(context: Context, use: GradientUse) -> tuple[Advice, ...]:
    stages = {engine.stage for _, engine in context.engines}
    if stages == {3}:
        return (Advice("Clear the gradients where DeepSpeed keeps them:", "engine.optimizer.zero_grad()"),)
    if use.intent is Intent.STEP or use.backward_stack >= 0:
        return (_FREEZE,)
    return (Advice("Decide before backward, on all ranks together, and leave out the backward of a bad batch."),)


def advise(context: Context, use: GradientUse) -> tuple[Advice, ...]:
    if use.intent is Intent.CLIP:
        return _clipping(context, use)
    if use.state is Gradient.KEPT:
        return _dropping(context, use)
    if use.state is Gradient.ACCUMULATED and use.intent is Intent.STEP:
        return (Advice("Call `engine.step()` after every `engine.backward`. It knows when to update."),)
    if use.state is Gradient.ACCUMULATED:
        return (Advice("Remove this call. `engine.step()` clears the gradients when it has applied them."),)
    if use.state is Gradient.UNREDUCED:
        return (Advice("Ask only after the last micro-batch:", "if engine.is_gradient_accumulation_boundary():"),)
    code = f"{_GET}\n...\n{_setting(context)}" if use.intent is Intent.EDIT else _GET
    advice = [Advice(f"Ask DeepSpeed for the gradient, {_BETWEEN}:", code)]
    if use.state is Gradient.CONSUMED and use.intent is not Intent.EDIT:
        advice.append(
            Advice("The total norm is still available after the step:", "norm = engine.get_global_grad_norm()")
        )
    return tuple(advice)
