"""Gives their cause to the exceptions for an input of another dtype, and for an FSDP unit of unlike weights."""

from __future__ import annotations

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.formatting import names_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import EngineName, InputDtype, UnlikeWeights
from zeroscope.trace.verdict import Advice, Finding, Place

_CASTERS = {
    EngineName.DEEPSPEED: ". DeepSpeed's 16-bit modes cast the weights, and neither cast inputs nor turn autocast on",
    EngineName.FSDP1: ". FSDP's mixed precision casts the weights, and only the inputs that it is told to",
    EngineName.FSDP2: ". FSDP's mixed precision casts the weights, and only the inputs that it is told to",
}


def _of_input(context: Context, finding: Finding, fact: InputDtype) -> Finding:
    engine = context.engine_of(context.model_of(fact.module)) if fact.module >= 0 else None
    by_engine = engine is not None and fact.given == "float32" and fact.weights != "float64"
    layer = f"`{context.catalog.module_name(fact.module)}`" if fact.module >= 0 else "a layer"
    caster = _CASTERS.get(engine[1].name, "") if engine and by_engine else ""
    why = because(FindingCause.INPUT_OF_OTHER_DTYPE, layer=layer, given=fact.given, weights=fact.weights, by=caster)
    text = (
        "Cast the batch's floating-point inputs to the weights' dtype before the call, and leave integers as they are:"
        if fact.from_caller
        else f"This input is made inside forward. Cast it to the weights' dtype before it goes into {layer}:"
    )
    advice = [Advice(text, f"x = x.to(torch.{fact.weights})")]
    if fact.weights in ("bfloat16", "float16"):
        advice.append(Advice("Or call the model under autocast:", f"torch.autocast(device_type, torch.{fact.weights})"))
    cast = context.site(fact.cast_stack)
    places = (Place("cast", f"the weights to {fact.weights}", cast),) if cast else ()
    return structs.replace(
        finding, cause=why.cause, why=why.text, places=(*places, *finding.places), advice=tuple(advice)
    )


def _of_unit(context: Context, finding: Finding, fact: UnlikeWeights) -> Finding:
    weights = [context.catalog.parameters[number] for number in fact.parameters]
    names = names_text([f"`{weight.name}`" for weight in weights])
    apart = "make the modules that hold these weights a separate unit each, with the wrapping policy or `fully_shard`"
    if fact.by_training:
        why = because(FindingCause.UNIT_PARTLY_FROZEN, names=names, odd=fact.odd, usual=fact.usual)
        advice = (Advice("Let FSDP1 keep each weight's own flag:", "use_orig_params=True"), Advice(f"Or {apart}."))
    else:
        why = because(FindingCause.UNIT_OF_SEVERAL_DTYPES, names=names, odd=fact.odd, usual=fact.usual)
        text = "Cast the model to one dtype before it is wrapped, and leave 16 bits to the mixed-precision policy:"
        advice = (Advice(text, "model.float()"), Advice(f"Or, to save memory, {apart}."))
    return structs.replace(
        finding,
        model=context.catalog.models[context.model_of(fact.module)].label,
        parameters=tuple(name for weight in weights for name in weight.names),
        parameter_ids=fact.parameters,
        cause=why.cause,
        why=why.text,
        advice=advice,
    )


def reword(context: Context, finding: Finding) -> Finding:
    """For a `crash`."""
    for fact in context.behind_exception(finding.ranks[0]) if finding.ranks else ():
        if isinstance(fact, InputDtype):
            return _of_input(context, finding, fact)
        if isinstance(fact, UnlikeWeights):
            return _of_unit(context, finding, fact)
    return finding
