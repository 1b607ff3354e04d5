"""`replaced-parameter`: a weight was swapped or untied while an engine or optimizer holds the old one."""

from __future__ import annotations

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.systems.registry import PROVIDERS
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import PARTITIONING, TO_EMPTY, Event, Replacement
from zeroscope.trace.verdict import Advice, Place, Severity


class ReplacedParameter(Rule):
    doc = KindDoc(
        "replaced-parameter",
        "A parameter was swapped or untied while an engine or optimizer holds the old one",
        "An engine, a DDP wrapper and an optimizer each take hold of the parameter objects that the model has at "
        "that moment. A layer that is swapped in later has no hooks, no shards and no optimizer state: it fails, or "
        "is silently never trained. `fully_shard` and `parallelize_module` replace every parameter that they shard, "
        "so an optimizer built before them steps tensors that the model no longer uses.\n\n"
        "Finish the model first, then shard it, then build the optimizer.",
        wrong="model = Net()\nengine = initialize(model)\nmodel.head = torch.nn.Linear(32, 3)\nengine(x)",
        right="model = Net()\nmodel.head = torch.nn.Linear(32, 3)\nengine = initialize(model)\nengine(x)",
        messages=("'Parameter' object has no attribute 'ds_active_sub_modules'", "object has no attribute 'ds_status'"),
    )
    takes = (Replacement,)

    def see(self, event: Event) -> bool:
        swap = event.detail
        if not isinstance(swap, Replacement) or event.subject < 0:
            return False
        return self.count(event, swap.by, swap.holder_stack) if swap.by else self.count(event)

    def draft(self, evidence: Evidence) -> Draft:
        swap = evidence.first.detail
        assert isinstance(swap, Replacement)
        for provider in PROVIDERS.values():
            if wording := provider.replaced(swap, self.names(evidence)):
                held = Place("old weight held", f"by {swap.holder}", self.context.site(swap.holder_stack))
                return self.worded(evidence, Severity.ERROR, wording, places=(held,))
        if swap.by == PARTITIONING:
            return self.make(
                evidence,
                Severity.ERROR,
                f"{uses.subject(self.names(evidence))} untied from {swap.attribute or 'the weight it was tied to'} by "
                "partitioning",
                label="each gets its own shards here",
                why=because(FindingCause.TIED_BY_MEMORY_ONLY),
                advice=(
                    Advice("Tie the parameters themselves, not their `.data`:", "decoder.weight = encoder.weight"),
                ),
            )
        if swap.by == TO_EMPTY:
            return self.make(
                evidence,
                Severity.ERROR,
                f"{uses.subject(self.names(evidence))} untied from {swap.attribute} by `to_empty`",
                label="each gets its own memory here",
                why=because(FindingCause.UNTIED_BY_TO_EMPTY),
                advice=(Advice("Tie them again after `to_empty`, and before the model is sharded."),),
            )
        is_engine = swap.holder.startswith("the ") or swap.holder == "DDP"
        holder = swap.holder if is_engine else f"the `{swap.holder}` optimizer"
        verb = "added" if swap.added else "untied" if swap.untied else "replaced"
        if swap.by:
            label = f"`{swap.by}` puts new parameters in the model"
            advice = f"Build the optimizer after the last call of `{swap.by}`."
        else:
            label = "the model has a new parameter from here on"
            making = {"DDP": "wrapping the model in DDP"}.get(swap.holder, "`deepspeed.initialize`")
            advice = f"Make this change before {making if is_engine else 'building the optimizer'}."
        if is_engine:
            why = because(FindingCause.UNKNOWN_TO_ENGINE, holder=holder)
        else:
            why = because(FindingCause.OPTIMIZER_HOLDS_OLD, holder=holder)
        return self.make(
            evidence,
            Severity.ERROR,
            f"{uses.subject(self.names(evidence))} {verb} after {holder} was given the model",
            label=label,
            why=why,
            places=(Place("old weight held", f"by {holder}", self.context.site(swap.holder_stack)),),
            advice=(Advice(advice),),
        )
