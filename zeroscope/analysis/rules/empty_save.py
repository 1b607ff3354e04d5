"""`empty-save`: placeholders were saved or copied."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable, is_allowed
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import names_text, shape_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    BY_POINTER,
    KEPT_COPIES,
    OPTIMIZER_STATE,
    Access,
    AnyDetail,
    Event,
    Resaved,
    Route,
    Use,
)
from zeroscope.trace.verdict import Advice, Moment, Place, Severity


class EmptySave(Rule):
    doc = KindDoc(
        "empty-save",
        "Empty placeholders, or one rank's shards, were saved or copied in place of the weights",
        "`state_dict()`, `copy.deepcopy` and `.clone()` take each weight as it is at that moment. Under ZeRO-3 that is "
        "the empty placeholder, so the file is a few kilobytes of nothing and the copy has no weights. Nothing fails "
        "until somebody loads the file or calls the copy.\n\n"
        "Gather on every rank, and save or copy inside the gather. For a model too large to gather at once, use "
        "`engine.save_16bit_model` or `engine.save_checkpoint`, on every rank. A file that is later "
        "overwritten with whole weights is not reported.\n\n"
        "Under FSDP2 and tensor parallelism the values of `state_dict()` are DTensors. `torch.save` writes one rank's "
        "shards, and safetensors and `save_pretrained` raise. Take the whole weights on every rank first, with "
        "`get_model_state_dict` and `full_state_dict=True`.",
        wrong='if rank == 0:\n    torch.save(model.state_dict(), "model.pt")',
        right="with deepspeed.zero.GatheredParameters(model.parameters()):\n"
        '    if rank == 0:\n        torch.save(model.state_dict(), "model.pt")',
        messages=(
            "size mismatch for weight: copying a param with shape torch.Size([0]) from checkpoint",
            "mat2 must be a matrix",
            "Attempted to access the data pointer on an invalid python storage",
        ),
    )
    takes = (Use, Resaved)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._saves: dict[tuple[int, int], EvidenceTable] = {}
        """For a rank and a stack: the saves whose files still hold placeholders."""

    def minds_order(self, detail: AnyDetail) -> bool:
        return not isinstance(detail, Use) or detail.access is Access.SAVE

    def see(self, event: Event) -> bool:
        use, context = event.detail, self.context
        if isinstance(use, Resaved):
            self._saves.pop((event.rank, event.stack), None)
        if not isinstance(use, Use) or not uses.is_empty(use) or use.access is Access.ASK:
            return False
        if use.route is Route.EMPTY_COPY and self._was_kept(event, use):
            # A look at the copy's size by a library does not yet show that the copy matters.
            idle = use.access is Access.SHAPE and not context.innermost(event.stack).user
            return False if idle else self.count(event, *context.line(use.origin_stack))
        if use.access is Access.SAVE:
            cause = (context.weight(event).model, is_allowed(event), *context.line(event.stack))
            self._saves.setdefault((event.rank, event.stack), EvidenceTable())[cause].add(event)
            return True
        return use.access is Access.COPY and self.count(event)

    def _was_kept(self, event: Event, use: Use) -> bool:
        """A copy made to be kept, and not a cast on the way to a computation."""
        context = self.context
        if use.access is Access.SAVE or context.line(use.origin_stack) == context.line(event.stack):
            deep = any(frame.is_in("copy") for frame in context.frames(use.origin_stack))
            return use.access is not Access.SAVE and deep
        return use.copied_by in KEPT_COPIES

    def _was_asked_for(self, stack: int) -> bool:
        """The user's line made the copy, by itself or through torch. Other libraries make copies for their own ends."""
        frames = self.context.frames(stack)
        last_user = max((at for at, frame in enumerate(frames) if frame.user), default=-1)
        below = frames[last_user + 1 :]
        return last_user >= 0 and (all(frame.is_in("copy", "torch") for frame in below) or below[0].is_in("copy"))

    def drafts(self) -> Iterator[Draft]:
        by_cause = EvidenceTable()
        for table in (self.by_cause, *self._saves.values()):
            for cause, evidence in table.items():
                by_cause[cause].absorb(evidence)
        for evidence in by_cause.values():
            if uses.use_of(evidence.first).operator == OPTIMIZER_STATE:
                if uses.on_some_ranks(self.context, evidence):
                    yield self._of_state(evidence)
            elif uses.use_of(evidence.first).operator == BY_POINTER:
                yield self._of_refused(evidence)
            elif self.context.weight(evidence.first).capabilities.has_placeholders:
                yield self.draft(evidence)
            elif kept := self.provider(evidence.first).kept_shards(self.context, evidence):
                yield self.worded(evidence, *kept)
            elif uses.on_some_ranks(self.context, evidence):  # when each rank saves its own shard, nothing is lost
                yield self._of_shards(evidence)

    def _of_state(self, evidence: Evidence) -> Draft:
        return self.make(
            evidence,
            Severity.ERROR,
            f"the optimizer's state of {names_text(self.names(evidence))} was saved as one rank's shard only",
            label="`optimizer.state_dict()` gathers nothing",
            why=because(FindingCause.OPTIMIZER_SHARD_SAVED),
            advice=(
                Advice(
                    "Take the whole state on every rank with `torch.distributed.checkpoint.state_dict`, and load it "
                    "with `set_optimizer_state_dict`:",
                    "options = StateDictOptions(full_state_dict=True)\n"
                    "state = get_optimizer_state_dict(model, optimizer, options=options)",
                ),
            ),
        )

    def _of_refused(self, evidence: Evidence) -> Draft:
        event, weight = evidence.first, self.context.weight(evidence.first)
        advice = self.provider(event).save_advice(self.context, evidence, event.stack, saved=True)
        if self.context.passes_through(event.stack, "save_pretrained"):
            last = "if dist.get_rank() == 0:\n    model.save_pretrained(folder, state_dict=weights)"
            advice = tuple(Advice(one.text, f"{one.code}\n{last}") for one in advice)
        draft = self.make(
            evidence,
            Severity.ERROR,
            f"{uses.subject(self.names(evidence))} given to safetensors while sharded",
            label=f"saved shape {shape_text(uses.use_of(event).seen)}; {weight.name} is {shape_text(weight.shape)}",
            why=because(FindingCause.DTENSOR_GIVEN_TO_SAFETENSORS),
            advice=advice,
        )
        draft.explains = frozenset(evidence.firsts)
        return draft

    def _of_shards(self, evidence: Evidence) -> Draft:
        event, weight = evidence.first, self.context.weight(evidence.first)
        return self.make(
            evidence,
            Severity.ERROR,
            f"{uses.subject(self.names(evidence))} saved as one rank's shard only",
            label=f"saved shape {shape_text(uses.use_of(event).seen)}; {weight.name} is {shape_text(weight.shape)}",
            why=because(self.provider(event).shard_saved),
            advice=self.provider(event).save_advice(self.context, evidence, event.stack, saved=True),
        )

    def draft(self, evidence: Evidence) -> Draft:
        context, event, last = self.context, evidence.first, evidence.lasts[min(evidence.lasts)]
        use, names = uses.use_of(event), self.names(evidence)
        stack = event.stack if use.access in (Access.SAVE, Access.COPY) else use.origin_stack
        places = [
            place for place in uses.places(context, event) if place.frame != context.site(stack) or not place.frame
        ]
        used = uses.use_of(last).access is not Access.COPY
        if use.access is Access.SAVE:
            verb, severity = "saved", Severity.ERROR
            why = because(FindingCause.STATE_DICT_GATHERS_NOTHING)
        else:
            verb, why = "copied", because(FindingCause.COPY_GATHERS_NOTHING)
            severity = Severity.ERROR if used else Severity.WARNING
            if used:
                places.append(Place("copy used", "", context.site(last.stack), Moment(last.rank, last.position)))
            elif not self._was_asked_for(stack):
                severity = Severity.NOTE
        advice = self.provider(event).save_advice(context, evidence, stack, saved=use.access is Access.SAVE)
        label = f"{verb} shape {shape_text(use.seen)}; {names[0]} is {shape_text(context.weight(event).shape)}"
        title = f"{uses.subject(names)} {verb} empty"
        return self.make(
            evidence,
            severity,
            title,
            stack,
            label=label,
            why=why,
            places=tuple(places),
            advice=advice,
            minor=severity is Severity.NOTE,
        )
