"""An operator that met both DTensors and plain tensors."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.systems.base import Wording, owner_name
from zeroscope.formatting import names_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Mixed
from zeroscope.trace.verdict import Advice

_WHY = because(FindingCause.DTENSOR_MIXED_WITH_TENSOR)
_LOAD = Advice(
    "Load before the model is sharded. Or, on every rank, use `torch.distributed.checkpoint.state_dict`:",
    "set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))",
)
_CLIP = Advice(
    "Take the norm of each gradient by itself, and clip by their total. On every rank:",
    "norms = [p.grad.norm() for p in model.parameters() if p.grad is not None]\n"
    'total = torch.stack([n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms]).norm()\n'
    "for p in model.parameters():\n"
    "    torch.nn.utils.clip_grads_with_norm_(p, max_norm, total)",
)


def describe(context: Context, evidence: Evidence, names: list[str]) -> Wording:
    weight, what = context.weight(evidence.first), uses.use_of(evidence.first).operator
    if what == Mixed.CHECKPOINT:
        title = f"{uses.subject(names)} loaded from plain tensors"
        return Wording(title, "the model has DTensors, and this checkpoint does not", _WHY, (_LOAD,))
    if what == Mixed.GRADIENT:
        title = f"the plain gradient of {names_text(names)} was combined with gradients that are DTensors"
        return Wording(
            title, "only weights that tensor parallelism or FSDP2 shards have DTensor gradients", _WHY, (_CLIP,)
        )
    if what == Mixed.ACTIVATION:
        title = f"the output of {owner_name(context, weight)} is a DTensor, and was combined with a plain tensor"
        advice = "Take `.to_local()` of that output, or convert the other operand with `DTensor.from_local`."
        return Wording(title, "one operand was computed from a tensor-parallel weight", _WHY, (Advice(advice),))
    if weight.capabilities.shards:
        title, label = (
            f"{uses.subject(names)} combined with a plain tensor",
            f"the weight is a DTensor ({weight.placement})",
        )
        advice = "Call the module, whose hooks convert its input, or convert the operand with `DTensor.from_local`."
    else:
        title, label = (
            f"{uses.subject(names)} combined with a DTensor",
            "this weight is a plain tensor: no tensor-parallel plan covers it",
        )
        advice = "Give its module a style in the plan, such as `SequenceParallel()`, or make the input plain."
    return Wording(title, label, _WHY, (Advice(advice),))
