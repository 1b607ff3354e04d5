"""`stale-alias`: a view or cached tensor was read after its weight changed or its memory was freed."""

from __future__ import annotations

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import names_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import STALE_GATHER, Access, AnyDetail, Event, Route, Use
from zeroscope.trace.verdict import Advice, Severity


class StaleAlias(Rule):
    doc = KindDoc(
        "stale-alias",
        "A view or cached tensor was read after its weight changed or its storage was freed",
        "In plain PyTorch `weight.data`, `weight.detach()` and `weight.t()` share the weight's memory, so they follow "
        "its updates. Under ZeRO-3 each gather makes new memory. An alias that is kept points at the old gather for "
        "ever: it holds the values of that moment, and keeps a whole copy of the weight alive. Under FSDP2 the memory "
        "is freed beneath it.\n\n"
        "Take the alias anew at each use. If a snapshot is what you want, say so with `.clone()`.",
        wrong="with deepspeed.zero.GatheredParameters(model.head.weight):\n    table = model.head.weight.detach()\n"
        "train_one_step()\nnorm = table.norm()  # of the weight before the step",
        right="train_one_step()\nwith deepspeed.zero.GatheredParameters(model.head.weight):\n"
        "    norm = model.head.weight.detach().norm()",
        messages=("out of bounds for storage of size 0", "Segmentation fault"),
    )
    takes = (Use,)

    def minds_order(self, detail: AnyDetail) -> bool:
        return False

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use) or use.route is not Route.STALE_ALIAS or use.access is Access.WRITE:
            return False
        return use.shared or self.count(
            event, *self.context.line(use.origin_stack if use.origin_stack >= 0 else event.stack)
        )

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        use, names = uses.use_of(event), self.names(evidence)
        if use.operator == STALE_GATHER:
            return self.make(
                evidence,
                Severity.ERROR,
                f"{uses.subject(names)} used with old values: the shards changed after the gather",
                label="this forward finds the unit still gathered, and gathers nothing",
                why=because(FindingCause.ROOT_UNIT_STILL_GATHERED),
                places=uses.places(context, event),
                advice=(Advice("Reshard after each forward that has no backward:", "model.reshard()"),),
            )
        title, label, why = self.provider(event).stale_alias(event)
        certain = use.module >= 0 or self.context.weight(event).capabilities.frees_aliases
        return self.make(
            evidence,
            Severity.ERROR if certain else Severity.WARNING,
            f"an alias of {names_text(names)} was read {title}",
            label=label,
            why=why,
            places=uses.places(context, event),
            advice=(
                Advice("Do not keep the alias: take it from the weight at each use, while the weight is gathered."),
                Advice("If you want the values of that moment, add `.clone()` where the alias is taken."),
            ),
        )
