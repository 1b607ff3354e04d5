"""`lucky-use`: an unguarded use that works only because the weight happened to be resident."""

from __future__ import annotations

import re
from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain import uses
from zeroscope.analysis.rules.base import Draft, Evidence, EvidenceTable, KindDoc, Rule, is_allowed
from zeroscope.analysis.rules.placeholder_shape import true_size
from zeroscope.analysis.rules.unguarded_read import how_to_guard
from zeroscope.analysis.tracking.shape_reads import ShapeReads, is_only_looking
from zeroscope.trace.events import Access, Cause, Event, Guard, Use
from zeroscope.trace.verdict import Advice, Place, Severity

_COMPARISON = re.compile(r"==|!=|\bis\b")


def what_kept_it(context: Context, event: Event) -> tuple[str, str]:
    """Why the weight was resident, and when it will not be."""
    use, weight = uses.use_of(event), context.weight(event)

    def setting(name: str) -> str:
        value = context.setting(weight.model, name)
        return f"`{name}`" if value is None else f"`{name}` ({value:,})"

    if use.access is Access.WRITE and use.shared:
        return "on one rank the gathered weight is the shard itself, so the write stays", "on 2 ranks or more"
    if weight.persistent:
        limit = context.setting(weight.model, "stage3_param_persistence_threshold") or weight.numel
        return (
            f"it is persistent: its {weight.numel:,} elements are within "
            f"{setting('stage3_param_persistence_threshold')}",
            f"once the weight has more than {limit:,} elements, with a threshold below {weight.numel:,}, "
            "or before the first optimizer step",
        )
    if use.gathered_by is Cause.PREFETCH:
        return (
            f"a prefetch within {setting('stage3_prefetch_bucket_size')} had gathered it ahead of its module",
            "when the model outgrows that bucket or `stage3_max_reuse_distance`, or its modules run in another order",
        )
    if use.gathered_by in (Cause.FORWARD, Cause.BACKWARD):
        return (
            f"its hook left it gathered, as its next use is within {setting('stage3_max_reuse_distance')} elements",
            "when more elements than that lie between its forward and its backward, or with the setting at 0",
        )
    return (
        f"it was gathered {uses.cause_text(use.gathered_by)} and not yet released",
        "as soon as that use moves or goes",
    )


class LuckyUse(Rule):
    doc = KindDoc(
        "lucky-use",
        "Unguarded, but resident through persistence, prefetch or reuse: it breaks at another size",
        "To save traffic, ZeRO-3 leaves some weights gathered: those under `stage3_param_persistence_threshold` "
        "(100,000 elements by default), those needed again within `stage3_max_reuse_distance`, and those that it "
        "prefetched. In a small model that is nearly all of them, so an unguarded use works in the notebook and "
        "fails on the cluster.\n\n"
        "Guard the use as if the weight were partitioned. To make such lines fail at once, set the threshold and "
        "the reuse distance to 0. `--strict` makes this warning fail the run.",
        wrong="train_one_step()  # with the default settings\nnorm = model.head.weight.norm()",
        right="train_one_step()\nwith deepspeed.zero.GatheredParameters(model.head.weight):\n"
        "    norm = model.head.weight.norm()",
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._shape_reads = ShapeReads(context)
        self._checked: dict[tuple[int, int], int] = {}
        """The step in which the program last tested whether a weight was gathered."""

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use) or uses.is_empty(use) or use.access in (Access.WRITE, Access.MIX):
            return False
        reader, key = self.context.innermost(event.stack), (event.rank, event.subject)
        if use.access is Access.ASK:
            self._shape_reads.ask(event)
            if use.operator == "ds_status" and _COMPARISON.search(reader.text):
                self._checked[key] = event.step
            return False
        if use.access is Access.SHAPE and reader.tests_for_empty:
            self._checked[key] = event.step
        if use.guard is not Guard.NONE or self._checked.get(key) == event.step:
            return True
        if use.access is not Access.SHAPE:
            return self.count(event)
        if reader.user and not is_only_looking(reader):
            self._shape_reads.read(event)
        return True

    def drafts(self) -> Iterator[Draft]:
        rank_sets = EvidenceTable()
        for evidence in self._shape_reads.unaware():
            event = evidence.first
            rank_sets[self.context.weight(event).model, is_allowed(event), self.context.line(event.stack)].absorb(
                evidence
            )
        return map(self.draft, [*self.by_cause.values(), *rank_sets.values()])

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        access = uses.use_of(event).access
        if access is Access.SHAPE:
            advice: tuple[Advice, ...] = (true_size(context, evidence),)
        elif access is Access.WRITE:
            advice = (
                Advice("Write inside a gather that keeps it:", uses.gathered(context, evidence, ", modifier_rank=0")),
            )
        else:
            advice = how_to_guard(context, evidence)
        why, when = what_kept_it(context, event)
        verb = "written" if access is Access.WRITE else "used"
        return self.make(
            evidence,
            Severity.WARNING,
            f"{uses.subject(self.names(evidence))} {verb} unguarded, which works only by luck",
            label="whole this time, though nothing gathered it for this line",
            why=why,
            advice=advice,
            places=(*uses.places(context, event), Place("will fail", when)),
        )
