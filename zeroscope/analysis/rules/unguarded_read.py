"""`unguarded-read`: the values of a partitioned weight were computed with."""

from __future__ import annotations

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.trace.events import Access, AnyDetail, Event, Mixed, Use
from zeroscope.trace.verdict import Severity


class UnguardedRead(Rule):
    doc = KindDoc(
        "unguarded-read",
        "Code computed with a weight while the weight was partitioned",
        "ZeRO-3 keeps one slice of each weight on each rank, and leaves an empty tensor, the placeholder, in the "
        "module. A hook gathers the weight when its module is called and releases it afterwards. At any other moment "
        "the weight has shape [0]. Some operators then raise; sums, norms and loops see no elements and give a wrong "
        "number.\n\n"
        "Code that needs no gradient can gather the weight itself, on every rank. Code that is part of the loss "
        "belongs in the model's `forward`, since backward needs the weight again.",
        wrong="norm = model.head.weight.norm()  # 0.0: the placeholder's",
        right="with deepspeed.zero.GatheredParameters(model.head.weight):\n    norm = model.head.weight.norm()",
        messages=(
            "mat2 must be a matrix",
            "'weight' must be 2-D",
            "Dimension out of range (expected to be in range of [-1, 0], but got 1)",
            "The size of tensor a (16) must match the size of tensor b (0)",
            "returned an invalid gradient at index 0",
            "got mixed torch.Tensor and DTensor",
        ),
    )
    takes = (Use,)

    def minds_order(self, detail: AnyDetail) -> bool:
        return False

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use):
            return False
        # A DTensor that should have been gathered by now. One that stays a DTensor is `layout-mismatch`'s.
        of_weight = use.operator not in (Mixed.ACTIVATION, Mixed.GRADIENT, Mixed.CHECKPOINT)
        mixed = use.access is Access.MIX and of_weight and self.context.weight(event).capabilities.gathers
        return (mixed or (use.access is Access.READ and uses.is_empty(use))) and self.count(event)

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        provider = self.provider(event)
        label = provider.seen(context, event)
        if uses.use_of(event).access is Access.MIX:
            label = f"this mixes a plain tensor with this rank's shard, 1/{context.weight(event).shards} of the weight"
        return self.make(
            evidence,
            Severity.ERROR,
            f"{uses.subject(self.names(evidence))} used while partitioned",
            label=label,
            why=provider.why_ungathered(context, event),
            places=uses.places(context, event),
            advice=provider.read_advice(context, evidence),
        )
