"""A partitioned model with no engine, and an engine that partitions less than it seems to."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.systems.base import Wording
from zeroscope.analysis.systems.zero3 import snippets
from zeroscope.formatting import bytes_text, counted
from zeroscope.trace.catalog import Parameter, System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    Engine,
    Event,
)
from zeroscope.trace.verdict import Advice, Severity

_KEEP_RESIDENT = ("stage3_max_reuse_distance", "stage3_prefetch_bucket_size")
_KEPT_SETTINGS = ("offload_param", "stage3_param_persistence_threshold")


def frozen_config(context: Context, weight: Parameter) -> dict[str, str]:
    """An engine's settings for a model that is not trained, each as code. The trained model's may name an optimizer."""
    others = [context.config(context.model_of(engine.module)) for _, engine in context.engines]
    given = next((zero for config in others if isinstance(zero := config.get("zero_optimization"), dict)), {})
    zero = {"stage": 3} | {key: value for key, value in given.items() if key in _KEPT_SETTINGS}
    precision = {"bfloat16": "bf16", "float16": "fp16"}.get(weight.dtype.removeprefix("torch."))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    config |= {precision: {"enabled": True}} if precision else {}
    return {key: repr(value).replace("'", '"') for key, value in config.items()}


def no_engine(context: Context, event: Event) -> tuple[Why, tuple[Advice, ...]]:
    model = context.weight(event).model
    label = context.catalog.models[model].label
    late = context.engine_of(model)
    if late is not None and late[1].stage == 3:
        why = because(FindingCause.CALLED_BEFORE_INITIALIZE)
        advice = [
            Advice(
                "Move this call below `deepspeed.initialize`, or gather the model for it, on every rank:",
                f"with {snippets.GATHER}(model.parameters()):\n    ...",
            )
        ]
    elif late is None and any(frame.function == "DeepSpeedEngine.forward" for frame in context.frames(event.stack)):
        why = because(FindingCause.NOT_A_SUBMODULE)
        advice = [
            Advice(
                "Make it an attribute of the model before `deepspeed.initialize`, in an `nn.ModuleList` "
                "or `nn.ModuleDict` if it is one of many."
            )
        ]
    elif late is not None:
        why = because(FindingCause.ENGINE_BELOW_STAGE_3, stage=late[1].stage)
        advice = [Advice('Set `"stage": 3` in the engine\'s configuration, or build the model outside `zero.Init`.')]
    else:
        why = because(FindingCause.NEVER_GIVEN_TO_ENGINE)
        name = label.partition("(")[2].rstrip(")") or "model"
        settings = ", ".join(
            f'"{key}": {value}' for key, value in frozen_config(context, context.weight(event)).items()
        )
        advice = [
            Advice(
                "Give this model an engine of its own. One that is not trained needs no optimizer:",
                f"{name}, *_ = deepspeed.initialize(model={name}, config={{{settings}}})",
            )
        ]
        if dict(context.about.versions).keys() & {"accelerate", "transformers"}:
            advice.append(
                Advice(
                    "Or keep it whole on every rank: load it before the `Accelerator`, "
                    "`TrainingArguments` or `HfDeepSpeedConfig` is made."
                )
            )
    return why, tuple(advice)


def kept_resident(context: Context, weights: Sequence[Parameter]) -> Wording | None:
    model, numel = weights[0].model, sum(weight.numel for weight in weights)
    causes = {name: limit for name in _KEEP_RESIDENT if 2 * (limit := context.setting(model, name) or 0) >= numel}
    if not causes:
        return None
    size, label = bytes_text(sum(weight.nbytes for weight in weights)), context.catalog.models[model].label
    limits = " and ".join(f"`{name}` is {limit:,}" for name, limit in causes.items())
    settings_text = " and ".join(f"`{name}`" for name in causes) + (" is" if len(causes) == 1 else " are")
    settings = f'"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": {numel // 20:_}'
    return Wording(
        f"most of {label} ({size}) stays gathered at once, because {settings_text} large for this model",
        "",
        because(FindingCause.SETTINGS_EXCEED_MODEL, limits=limits, numel=numel),
        (Advice("For less memory and more traffic, put this in `zero_optimization`:", settings),),
    )


def idle_engine(context: Context, engine: Engine) -> tuple[Severity, Wording, list[int]] | None:
    model, everywhere = context.model_of(engine.module), "every rank keeps the whole model"
    label, config = context.catalog.models[model].label, context.config(model)
    weights = {number: weight for number, weight in enumerate(context.catalog.parameters) if weight.model == model}
    zero = config.get("zero_optimization")
    misspelt = difflib.get_close_matches("zero_optimization", config.keys() - {"zero_optimization"}, 1, 0.8)
    misplaced = [key for key in ("stage", "zero_stage") if config.get(key) == 3]
    idle = [key for key in zero if key.startswith("stage3_")] if isinstance(zero, dict) else []
    sharded = [weight for weight in weights.values() if weight.system is System.ZERO3]
    if engine.stage == 0 and (misspelt or misplaced or idle):
        wording = Wording(
            f"{label} is not partitioned: its engine runs ZeRO stage 0",
            everywhere,
            because(FindingCause.STAGE_NOT_SET, key=(misspelt or misplaced or idle)[0]),
            (Advice("Set the stage here:", '"zero_optimization": {"stage": 3}'),),
        )
        return Severity.ERROR if misspelt or misplaced else Severity.WARNING, wording, list(weights)
    tensor_parallel = config.get("tensor_parallel")
    slices = tensor_parallel.get("autotp_size") if isinstance(tensor_parallel, dict) else None
    if sharded and context.about.world_size not in (1, slices) and all(weight.shards == 1 for weight in sharded):
        wording = Wording(
            f"{label} is partitioned over one rank, of {context.about.world_size}",
            everywhere,
            because(FindingCause.GROUP_OF_ONE),
            (Advice("Call `deepspeed.init_distributed()` before the model is built, and check its group."),),
        )
        return Severity.WARNING, wording, list(weights)
    if sharded and 2 * sum(weight.numel for weight in sharded if weight.persistent) > sum(
        weight.numel for weight in sharded
    ):
        persistent = [number for number, weight in weights.items() if weight.persistent]
        limit = context.setting(model, "stage3_param_persistence_threshold") or 0
        advice = Advice(
            "To make a small model behave like a large one, put this in `zero_optimization`:",
            '"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0',
        )
        wording = Wording(
            f"most of {label} ({counted(len(persistent), 'weight')}) stays gathered, because of "
            "`stage3_param_persistence_threshold`",
            "",
            because(FindingCause.MOSTLY_PERSISTENT, limit=limit),
            (advice,),
        )
        return Severity.NOTE, wording, persistent
    return None
