"""`released-before-backward`: backward needed a weight that nothing gathered again."""

from __future__ import annotations

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Access, AnyDetail, Cause, Event, Phase, Route, Use
from zeroscope.trace.verdict import Advice, Place, Severity


class ReleasedBeforeBackward(Rule):
    doc = KindDoc(
        "released-before-backward",
        "Backward needed a weight that nothing gathered again",
        "Autograd saves the weight itself, not its values, and ZeRO-3 empties it after the forward. To gather it "
        "again in time, DeepSpeed puts a hook on each tensor that the module returns. A gradient that reaches the "
        "weight by another way finds the placeholder: through a tensor inside a dataclass or other object, through "
        "one that the module stored on itself, or from a `GatheredParameters` block that has ended.\n\n"
        "Compute with the weight inside a module's forward, and return the results as tensors, tuples or dicts.",
        wrong="with deepspeed.zero.GatheredParameters(model.head.weight):\n"
        "    penalty = model.head.weight.pow(2).sum()\nengine.backward(engine(x).sum() + penalty)",
        right="def add_penalty(module, inputs, output):  # or write it into the model's forward\n"
        "    return output.sum() + module.weight.pow(2).sum()\n\n\n"
        "model.head.register_forward_hook(add_penalty, prepend=True)\nengine.backward(engine(x))",
        messages=(
            "Recomputed values for the following tensors have different metadata",
            "mat2 must be a matrix",
            "The size of tensor a (0) must match the size of tensor b",
        ),
    )
    takes = (Use,)

    def minds_order(self, detail: AnyDetail) -> bool:
        return False

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use) or use.route is Route.EMPTY_COPY or not uses.is_empty(use):
            return False
        # A custom autograd function. A hook on a gradient that looks at a weight is a plain unguarded read.
        in_function = use.phase is Phase.BACKWARD and self._in_custom_backward(event)
        needed = use.access is Access.BACKWARD or (use.access is Access.READ and in_function)
        return (needed or self._is_recomputed(event)) and self.count(event)

    def _in_custom_backward(self, event: Event) -> bool:
        frames = self.context.frames(event.stack)
        return any(frame.is_in("torch.autograd.function") for frame in frames) and frames[-1].name == "backward"

    def _is_recomputed(self, event: Event) -> bool:
        """Non-reentrant checkpointing compares what it saved with what it recomputed, and finds a placeholder."""
        use = uses.use_of(event)
        checking = self.context.innermost(event.stack).is_in("torch.utils.checkpoint")
        return checking and use.phase is Phase.BACKWARD and use.access is Access.SHAPE

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        use, weight = uses.use_of(event), context.weight(event)
        module = f"`{context.module_name(use.module if use.module >= 0 or not weight.owners else weight.owners[0])}`"
        if self._is_recomputed(event):
            why = because(FindingCause.FROZEN_AND_RECOMPUTED)
            advice = "Checkpoint with `use_reentrant=True`, or move to a DeepSpeed release that holds such weights."
        elif use.opaque:
            why = because(FindingCause.OUTPUT_HIDES_TENSORS, module=module, output_class=use.opaque)
            advice = f"Make `{use.opaque}` a `NamedTuple`, or return a tuple, list or dict of tensors."
        elif use.module < 0 and use.access is Access.BACKWARD:
            ended = "block that gathered it" if use.gathered_by is Cause.CONTEXT else "gather"
            why = because(FindingCause.USED_OUTSIDE_MODULES, gather=ended)
            advice = "Move this computation into the model's `forward`, and return its result with the output."
        else:
            why = because(FindingCause.TENSOR_NOT_RETURNED, module=module)
            advice = f"Return that tensor from the `forward` of {module} instead of storing it on an object."
        places = uses.places(context, event)
        if use.access is Access.BACKWARD:
            places = (Place("needed", "by backward", context.site(use.origin_stack)), *places)
        return self.make(
            evidence,
            Severity.ERROR,
            f"{uses.subject(self.names(evidence))} released, and then needed by backward",
            label=f"the backward of this `{use.operator}` {self.provider(event).seen(context, event)}",
            why=why,
            places=places,
            advice=(Advice(advice),),
        )
