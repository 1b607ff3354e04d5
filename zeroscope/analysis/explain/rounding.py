"""The words and the advice for updates that round away, and for buffers that a cast rounded."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.systems.base import Wording
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Caster, EngineName, Harm, Rounded
from zeroscope.trace.verdict import Advice

_WHOLE_UP_TO = {"float16": 2048, "bfloat16": 256}
_CAUSES = {
    Harm.FREQUENCIES: FindingCause.ROUNDED_FREQUENCIES,
    Harm.ANGLES: FindingCause.ROUNDED_ANGLES,
    Harm.WHOLE_NUMBERS: FindingCause.ROUNDED_WHOLE_NUMBERS,
    Harm.CANCELLATION: FindingCause.ROUNDING_MAGNIFIED,
    Harm.IMAGINARY: FindingCause.IMAGINARY_PART_DROPPED,
    Harm.COUNT_STOPPED: FindingCause.COUNTER_IN_NARROW_FLOAT,
    Harm.COUNT_WILL_STOP: FindingCause.COUNTER_IN_NARROW_FLOAT,
}
_AS_ATTRIBUTE = (
    "keep it as a plain attribute and not as a buffer, as no cast takes those. Move it to the input's device in "
    "forward, and cast only what is computed from it."
)
_FOR_BUFFERS = {
    Caster.MODULE: (
        Advice(
            "Cast only the weights, and in forward cast what is computed from the buffer:",
            "for weight in model.parameters():\n    weight.data = weight.data.to(torch.{dtype})",
        ),
        Advice("Or leave the model in float32, and get the speed from autocast or a mixed-precision policy."),
    ),
    Caster.FSDP1: (
        Advice(
            "Leave `buffer_dtype` out of the policy, and in forward cast what is computed from the buffer:",
            "MixedPrecision(param_dtype=torch.{dtype})",
        ),
        Advice(
            "Under accelerate, which makes the policy, put this before `prepare`. Under the Trainer, put it before "
            "`train`, with `trainer.accelerator`:",
            "accelerator.state.fsdp_plugin.set_mixed_precision(torch.{dtype}, buffer_autocast=True, override=True)",
        ),
    ),
    Caster.ENGINE: (Advice(f"This release of DeepSpeed casts every buffer with the model. So {_AS_ATTRIBUTE}"),),
    Caster.ENGINE_SETTING: (
        Advice(
            "Take `buffer_dtype` out of `data_types` in DeepSpeed's configuration, and in forward cast what is "
            "computed from the buffer."
        ),
    ),
    Caster.ZERO_INIT: (
        Advice(
            "`zero.Init` casts every float tensor that is made inside it with no dtype. Start from integers, and "
            "convert those:",
            "torch.arange(0, size, dtype=torch.int64).float()",
        ),
        Advice("For other values, give the constructor `dtype=torch.float32`."),
    ),
}
_AS_INTEGER = Advice("Keep it in an integer dtype, which no cast of the model changes:", "dtype=torch.int64")


def whole_up_to(dtype: str) -> int:
    return _WHOLE_UP_TO.get(dtype, 16)


def rounded_buffer(fact: Rounded, buffers: str) -> Wording:
    limit = whole_up_to(fact.dtype)
    facts = {"operator": fact.operator, "error": fact.error, "dtype": fact.dtype, "limit": limit}
    why = because(_CAUSES.get(fact.harm, FindingCause.UNKNOWN), **facts)
    general = _FOR_BUFFERS.get(fact.by, (Advice(f"To keep its dtype, {_AS_ATTRIBUTE}"),))
    advice = tuple(Advice(own.text, own.code.format(dtype=fact.dtype)) for own in general)
    label = f"this casts it to {fact.dtype}" if fact.by else ""
    if fact.harm in (Harm.COUNT_STOPPED, Harm.COUNT_WILL_STOP):
        when = "has passed" if fact.harm is Harm.COUNT_STOPPED else "will go wrong at"
        return Wording(f"{buffers} counts in {fact.dtype}, and {when} {limit:,}", label, why, (_AS_INTEGER,))
    if fact.harm is Harm.IMAGINARY:
        return Wording(f"a cast to {fact.dtype} dropped the imaginary part of {buffers}", label, why, advice)
    return Wording(f"a cast to {fact.dtype} rounded {buffers}, which must be exact", label, why, advice)


def for_updates(context: Context, model: int, dtype: str) -> tuple[Advice, ...]:
    found = context.engine_of(model)
    engine, keep = found[1].name if found else None, "Keep the weights that train in float32, and let"
    compensate = Advice("Or use an optimizer with Kahan summation or stochastic rounding.")
    if engine is EngineName.DEEPSPEED:
        section = "fp16" if dtype == "float16" else "bf16"
        text = "Have DeepSpeed keep master copies in float32: use these settings, and none for 16-bit master weights:"
        stage = max(found[1].stage, 1) if found else 1
        return (Advice(text, f'"{section}": {{"enabled": true}}, "zero_optimization": {{"stage": {stage}}}'),)
    if engine is EngineName.FSDP2:
        text = f"{keep} the policy cast them for forward. It keeps no float32 copy of a {dtype} weight:"
        code = f"fully_shard(model.float(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.{dtype}))"
    elif engine is EngineName.FSDP1:
        text = f"{keep} the policy cast them for forward. It keeps no float32 copy of a {dtype} weight:"
        code = f"FullyShardedDataParallel(model.float(), mixed_precision=MixedPrecision(param_dtype=torch.{dtype}))"
    else:
        scaler = ", with a `GradScaler`" if dtype == "float16" else ""
        text = f"{keep} autocast{scaler} or your trainer's mixed precision compute in {dtype}:"
        code = f"model.float()  # before it is wrapped\nwith torch.autocast(device_type, torch.{dtype}):\n    ..."
    return Advice(text, code), compensate
