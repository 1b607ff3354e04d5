"""The words for two errors of DDP's, with advice that fits the code that wrapped the model."""

from __future__ import annotations

from collections.abc import Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.systems.base import Wording
from zeroscope.formatting import names_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import HiddenAttribute, ReadyTwice
from zeroscope.trace.verdict import Advice, Place

OF_CHECKPOINTS = (FindingCause.CHECKPOINT_HIDES_USE, FindingCause.WEIGHT_IN_SEVERAL_BACKWARDS)
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def _wrapped_in(context: Context, module: int, *packages: str) -> bool:
    found = context.engine_of(context.model_of(module))
    return found is not None and any(frame.is_in(*packages) for frame in context.frames(found[0].stack))


def wrapping(context: Context, module: int) -> tuple[Place, ...]:
    found = context.engine_of(context.model_of(module))
    return (Place("wrapped", "by DDP", context.site(found[0].stack)),) if found else ()


def hidden_attribute(context: Context, fact: HiddenAttribute) -> Wording:
    name = fact.attribute
    if _wrapped_in(context, fact.module, "transformers"):
        text, model = "In a method of the `Trainer`, unwrap the model first:", "self.accelerator.unwrap_model(model)"
    elif _wrapped_in(context, fact.module, "accelerate"):
        text, model = "Unwrap the model first, which also works with one process:", "accelerator.unwrap_model(model)"
    elif _wrapped_in(context, fact.module, *_LIGHTNING) and not _wrapped_in(
        context, fact.module, "lightning.fabric", "lightning_fabric"
    ):
        text, model = "`trainer.model` is the wrapper. Ask for your own module:", "trainer.lightning_module"
    else:
        text, model = "Take it from the model inside the wrapper:", "model.module"
    training = Advice("Keep calling the wrapper itself for a training forward, or the gradients are not averaged.")
    return Wording(
        f"`{name}` was asked of the `{fact.wrapper}` wrapper, and not of the model",
        "the wrapper has no such attribute",
        because(FindingCause.ATTRIBUTE_HIDDEN_BY_WRAPPER, attribute=name, wrapper=fact.wrapper),
        (Advice(text, f"{model}.{name}"), training),
    )


def _without_reentry(context: Context, fact: ReadyTwice) -> Advice:
    callers = [frame for frame in context.frames(fact.checkpoint_stack) if not frame.is_in("torch")]
    if not callers or not callers[-1].is_in("transformers"):
        text = "Use the checkpoint of `torch.utils.checkpoint` that runs no backward of its own:"
        return Advice(text, "checkpoint(function, *inputs, use_reentrant=False)")
    setting = 'gradient_checkpointing_kwargs={"use_reentrant": False}'
    if _wrapped_in(context, fact.module, "transformers"):
        return Advice("Ask for the checkpoint that runs no backward of its own:", f"TrainingArguments(..., {setting})")
    return Advice(
        "Ask for the checkpoint that runs no backward of its own:", f"model.gradient_checkpointing_enable({setting})"
    )


def _without_search(context: Context, module: int) -> Advice:
    text = "Or, if the loss depends on every weight in every step, switch the search off:"
    if _wrapped_in(context, module, "transformers"):
        return Advice(text, "TrainingArguments(..., ddp_find_unused_parameters=False)")
    if _wrapped_in(context, module, "accelerate"):
        return Advice(text, "DistributedDataParallelKwargs(find_unused_parameters=False)")
    if _wrapped_in(context, module, *_LIGHTNING):
        return Advice(text, 'strategy="ddp"')
    return Advice(text, "DistributedDataParallel(model, find_unused_parameters=False)")


def ready_twice(context: Context, fact: ReadyTwice, names: Sequence[str]) -> Wording:
    title = f"DDP got the gradient of {names_text(names) or 'a weight'} twice"
    searches = bool(context.config(context.model_of(fact.module)).get("find_unused_parameters"))
    if searches:
        title = f"DDP had taken {names_text(names) or 'a weight'} for unused, and then got its gradient"
    if fact.reentrant and not (fact.earlier_backward and not fact.checkpoints):
        advice = [_without_reentry(context, fact)]
        advice += [_without_search(context, fact.module)] if searches and fact.checkpoints == 1 else []
        cause = FindingCause.CHECKPOINT_HIDES_USE if searches else FindingCause.WEIGHT_IN_SEVERAL_BACKWARDS
        label = "this runs a reentrant checkpoint" if fact.checkpoint_stack >= 0 else "DDP raised in this backward"
        return Wording(title, label, because(cause), tuple(advice))
    if fact.earlier_backward:
        title = f"DDP got the gradient of {names_text(names) or 'a weight'} twice"
        advice = [Advice("Add the losses up, and call backward once for each forward:", "(first + second).backward()")]
        return Wording(title, "a second backward", because(FindingCause.SECOND_BACKWARD_OF_FORWARD), tuple(advice))
    if searches:
        inside = Advice("Compute all that uses this weight inside the model's `forward`, and return it from there.")
        why = because(FindingCause.WEIGHT_USED_OUTSIDE_FORWARD)
        return Wording(title, "this backward reaches it", why, (inside, _without_search(context, fact.module)))
    return Wording(title, "DDP raised in this backward", because(FindingCause.UNKNOWN), ())
