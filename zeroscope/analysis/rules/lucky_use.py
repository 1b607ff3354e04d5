"""`lucky-use`: an unguarded use that works only because the weight happened to be resident."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable, is_allowed
from zeroscope.analysis.explain import uses
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.tracking.shape_reads import ShapeReads
from zeroscope.analysis.tracking.writes import Loss, Writes
from zeroscope.trace.events import Access, Event, Guard, Reading, Use
from zeroscope.trace.verdict import Advice, Moment, Place, Severity


class LuckyUse(Rule):
    doc = KindDoc(
        "lucky-use",
        "A weight was used with no gather, and happened to be gathered already: this breaks at another size",
        "To save traffic, ZeRO-3 leaves some weights gathered: those under `stage3_param_persistence_threshold` "
        "(100,000 elements by default), those needed again within `stage3_max_reuse_distance`, and those that it "
        "prefetched. In a small model that is nearly all of them, so a use with no gather works in the notebook and "
        "fails on the cluster.\n\n"
        "Gather the weight as if it were partitioned. To make such lines fail at once, set the threshold and the "
        "reuse distance to 0. `--strict` makes this warning fail the run. `--rehearse` and `--dry` go by the true "
        "sizes: there the use is an error on a large weight, and is not reported on a weight that stays persistent.",
        wrong="train_one_step()  # with the default settings\nnorm = model.head.weight.norm()",
        right="train_one_step()\nwith deepspeed.zero.GatheredParameters(model.head.weight):\n"
        "    norm = model.head.weight.norm()",
    )
    takes = (Use,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._shape_reads = ShapeReads(context)
        self._checked: dict[tuple[int, int], int] = {}
        """The step in which the program last tested whether a weight was gathered."""
        self._copies_used: dict[tuple[int, int], int] = {}
        """For a rank and a position: the stack that used a copy which is blamed where it was made."""
        self._is_large: dict[int, bool] = {}

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use) or use.access in (Access.WRITE, Access.MIX):
            return False
        key, reading = (event.rank, event.subject), uses.likely_reading(use)
        if use.access is Access.ASK:
            self._shape_reads.ask(event)
            if use.operator == "ds_status" and not uses.is_empty(use) and reading is Reading.TESTED:
                self._checked[key] = event.step
            return False
        if uses.is_empty(use):
            return False
        if use.access is Access.SHAPE and reading is Reading.TESTED:
            self._checked[key] = event.step
        is_copy = bool(use.copied_by) and use.origin_stack >= 0
        # A copy may be older than this step, and so may the test that it was made under.
        if use.guard is not Guard.NONE or self._checked.get(key) == event.step or (is_copy and key in self._checked):
            return True
        if self._stays_whole(event):
            return True
        if is_copy:
            self._copies_used[event.rank, event.position] = event.stack
            return self.count(event._replace(stack=use.origin_stack))
        if use.access is not Access.SHAPE:
            return self.count(event)
        if self.context.innermost(event.stack).user and reading in (Reading.TAKEN, Reading.PAIRED):
            self._shape_reads.read(event)
        return True

    def _stays_whole(self, event: Event) -> bool:
        """In a dry run or a rehearsal a weight is persistent as at the true size, unless most are, as in a toy."""
        weight, about = self.context.weight(event), self.context.about
        if (about.dry is None and about.rehearsal is None) or not weight.persistent:
            return False
        if weight.model not in self._is_large:
            own = [other for other in self.context.catalog.parameters if other.model == weight.model]
            self._is_large[weight.model] = sum(-other.numel if other.persistent else other.numel for other in own) > 0
        return self._is_large[weight.model]

    def drafts(self) -> Iterator[Draft]:
        by_line = EvidenceTable()
        for evidence in self._shape_reads.unaware():
            event = evidence.first
            by_line[self.context.weight(event).model, is_allowed(event), self.context.line(event.stack)].absorb(
                evidence
            )
        writes = [lost.evidence for lost in self.context.tracker(Writes).by_line() if lost.loss is Loss.LUCKY]
        writes = [evidence for evidence in writes if not self._stays_whole(evidence.first)]
        return map(self.draft, [*writes, *self.by_cause.values(), *by_line.values()])

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        access, provider = uses.use_of(event).access, self.provider(event)
        if access is Access.SHAPE:
            advice: tuple[Advice, ...] = (provider.size_advice(context, evidence),)
        elif access is Access.WRITE:
            advice = (provider.write_advice(context, evidence),)
        else:
            advice = provider.read_advice(context, evidence)
        why, when = provider.why_resident(context, event)
        verb = "written" if access is Access.WRITE else "used"
        places = [*uses.places(context, event), Place("will fail", when)]
        used = self._copies_used.get((event.rank, event.position), event.stack)
        if context.line(used) != context.line(event.stack):
            verb = "copied"
            places.insert(-1, Place("copy used", "", context.site(used), Moment(event.rank, event.position)))
        return self.make(
            evidence,
            Severity.WARNING,
            f"{uses.subject(self.names(evidence))} {verb} with no gather, which works only by luck",
            label="happened to be gathered; nothing here makes sure of that",
            why=why,
            advice=advice,
            places=tuple(places),
        )
