"""`lost-write`: a write went into a placeholder, or into a gather that drops it."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.explain import uses
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.tracking.writes import Loss, LostWrites, Writes
from zeroscope.formatting import names_text
from zeroscope.trace.events import Access, Cause, Event, GatherContext, Route, Use, WriteFate
from zeroscope.trace.verdict import Moment, Place, Severity


class LostWrite(Rule):
    doc = KindDoc(
        "lost-write",
        "A write was lost: the weight was not gathered, or the gathered copy was thrown away",
        "A ZeRO-3 weight is stored in its shards. A write into the empty placeholder changes nothing. A write into a "
        "gathered weight lasts only until the release, unless the gather has a `modifier_rank`: then that one rank's "
        "copy is sent to all and stored. After `deepspeed.initialize` in bf16 or fp16 there is a third copy, the "
        "optimizer's fp32 master, and each step writes it over the shards. Older releases of DeepSpeed keep "
        "that copy in fp32 training too.\n\n"
        "Write inside `GatheredParameters(..., modifier_rank=0)`, on rank 0 or on all ranks, and before "
        "`deepspeed.initialize` where you can. A lost write is not reported if a later write replaces its values.",
        wrong="torch.nn.init.zeros_(model.head.weight)  # zeroes the placeholder",
        right="with deepspeed.zero.GatheredParameters(model.head.weight, modifier_rank=0):\n"
        "    torch.nn.init.zeros_(model.head.weight)",
        messages=(
            "output with shape [0] doesn't match the broadcast shape",
            "Fan in and fan out can not be computed for tensor with fewer than 2 dimensions",
            "Initializing zero-element tensors is a no-op",
            "the shape in current model is torch.Size([0])",
        ),
    )

    @property
    def _writes(self) -> Writes:
        return self.context.tracker(Writes)

    takes = (Use, GatherContext, WriteFate)

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use):
            self._writes.fact(event)
        elif use.access is Access.WRITE and use.route is Route.EMPTY_COPY:
            return True
        elif use.access is Access.WRITE or (
            use.access is Access.SHAPE and uses.is_empty(use) and self._gives_up(event)
        ):
            self._writes.write(event)
            return True
        return False

    def _gives_up(self, event: Event) -> bool:
        """Torch's initialisers and `load_state_dict` look at the size first, and never get to write."""
        reader = self.context.innermost(event.stack)
        loads = reader.name == "_load_from_state_dict"
        return reader.is_in("torch.nn.init") or (reader.is_in("torch.nn.modules.module") and loads)

    def drafts(self) -> Iterator[Draft]:
        return (self._draft(lost) for lost in self._writes.by_line() if lost.loss is not Loss.LUCKY)

    def _draft(self, lost: LostWrites) -> Draft:
        context, evidence, event = self.context, lost.evidence, lost.evidence.first
        wording = self.provider(event).lost_write(context, lost)
        places = list(uses.places(context, event))
        if lost.end is not None:
            what = "undone" if lost.loss is Loss.MASTER else "dropped"
            cause = uses.cause_text(getattr(lost.end.detail, "cause", Cause.NONE))
            text = "on leaving the `with` block" if lost.block and lost.loss is not Loss.MASTER else cause
            places.append(Place(what, text, context.site(lost.end.stack), Moment(lost.end.rank, lost.end.position)))
        title = f"a write to {names_text(self.names(evidence))} {wording.title}"
        severity = Severity.NOTE if lost.loss is Loss.SCRATCH else Severity.ERROR
        return self.worded(evidence, severity, wording._replace(title=title), places=tuple(places))
