"""`wrong-gradient`: code came for a gradient that was absent or partial, or a step applied one that should be gone."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable
from zeroscope.analysis.explain import cut_gradients, ddp_errors
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.systems.registry import PROVIDERS, provider_of_engine
from zeroscope.formatting import names_text
from zeroscope.trace.catalog import System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    Collective,
    CutGradient,
    Event,
    Gradient,
    GradientUse,
    Intent,
    Kind,
    Phase,
    PhaseChange,
    ReadyTwice,
)
from zeroscope.trace.verdict import Advice, Place, Severity

_VERBS = {Intent.TEST: "looked for", Intent.EDIT: "edited", Intent.CLIP: "clipped", Intent.AVERAGE: "averaged"}
_STATES = {
    Gradient.MOVED: (
        "although `.grad` is empty",
        "`.grad` is None",
        because(FindingCause.GRADIENT_MOVED),
    ),
    Gradient.CONSUMED: (
        "after the step had consumed it",
        "the gradient is gone",
        because(FindingCause.GRADIENT_CONSUMED),
    ),
    Gradient.UNREDUCED: (
        "before it was reduced",
        "the gradient is not available yet",
        because(FindingCause.GRADIENT_NOT_REDUCED_YET),
    ),
    Gradient.PART: (
        "using only this rank's shard",
        "each rank computes its own shard's result, not the global result",
        because(FindingCause.GRADIENT_IS_A_SHARD),
    ),
    Gradient.COPY: (
        "in a copy that the step ignores",
        "this changes `.grad` only",
        because(FindingCause.STEP_USES_OTHER_COPY),
    ),
    Gradient.SCALED: (
        "while it was scaled",
        "the limit is applied to the gradient times the loss scale",
        because(FindingCause.GRADIENT_STILL_SCALED),
    ),
}


_CLIP_ONCE = (
    Advice(
        "Clip once for each step, after its last backward. Under accelerate, put the call under:",
        "if accelerator.sync_gradients:",
    ),
)


def _is_early_clip(use: GradientUse) -> bool:
    return use.intent is Intent.CLIP and use.state is Gradient.ACCUMULATED


def _use(event: Event) -> GradientUse:
    assert isinstance(event.detail, GradientUse)
    return event.detail


class WrongGradient(Rule):
    doc = KindDoc(
        "wrong-gradient",
        "Code used a gradient that was missing or was only this rank's shard; a collective cut one off; or a step "
        "applied a gradient that was meant to be cleared",
        "From stage 1 on, ZeRO moves gradients out of `.grad` as soon as it has reduced them. Code that clips, masks, "
        "logs or clears them there finds None, and most such code skips None in silence. `engine.step()` clears them "
        "for good, and accelerate calls it inside `accelerator.backward`. Under FSDP a rank has only its piece, so a "
        "norm is too small unless the ranks add theirs up. Under DDP's `no_sync` it is one rank's sum so far, so "
        "clip only after the step's last backward.\n\n"
        "Let the engine clip and clear. To read or edit a gradient, use DeepSpeed's `safe_get_full_grad` and "
        "`safe_set_full_grad` between backward and the step, on every rank. Code that only asks whether there is a "
        "gradient, or that goes on to one of those accessors, draws no warning.\n\n"
        "The collectives of `torch.distributed` carry no gradient. One is reported if its input needs a gradient and "
        "backward gets to its result, as with embeddings that are gathered for more negatives. It is not if the "
        "result is only logged, if you detach either of them, or if you put this rank's own tensor back among the "
        "gathered ones. `torch.distributed.nn.functional` has collectives with a backward.\n\n"
        "DDP takes one gradient for each weight after a forward. Its error for a second one gets its cause here: a "
        "reentrant checkpoint, a weight that is used outside forward under `find_unused_parameters`, or a second "
        "backward.",
        wrong="engine.backward(engine(x).sum())\ntorch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)\n"
        "engine.step()",
        right='engine.backward(engine(x).sum())\nengine.step()  # with "gradient_clipping": 0.1 in the configuration',
        messages=(
            "'NoneType' object has no attribute 'norm'",
            "'NoneType' object has no attribute 'data'",
            "Expected to have finished reduction in the prior iteration before starting a new one",
            "Expected to mark a variable ready only once",
            "Gradients are only available immediately after backward and before engine step",
        ),
    )
    takes = (CutGradient, ReadyTwice, GradientUse)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: dict[tuple[int, int], tuple[Event, Hashable]] = {}
        self._aware: set[Hashable] = set()
        """Lines whose function, finding no `.grad`, goes on to ask the engine."""
        self._cuts, self._ready_twice = EvidenceTable(), EvidenceTable()

    def see(self, event: Event) -> bool:
        use, context = event.detail, self.context
        if isinstance(use, CutGradient):
            self._cuts[use.operation, use.allowed, context.line(event.stack), context.line(use.use_stack)].add(
                event, ()
            )
        elif isinstance(use, ReadyTwice):
            self._ready_twice[use.module].add(event, use.parameters)
        if not isinstance(use, GradientUse):
            return False
        if use.state is Gradient.WHOLE:
            earlier, key = self._last.pop((event.rank, event.subject), (None, None))
            if earlier is not None and earlier.step == event.step and _use(earlier).intent is not Intent.CLIP:
                reader = context.innermost(earlier.stack)
                function = (reader.file, reader.function.partition(".<locals>")[0])
                if function in {(frame.file, frame.function) for frame in context.frames(event.stack)}:
                    self._aware.add(key)
            return True
        weights = use.parameters or ((event.subject,) if event.subject >= 0 else ())
        model = context.catalog.parameters[weights[0]].model if weights else -1
        # One loop tests and then uses each gradient, on several lines.
        reader = context.innermost(event.stack)
        place = (reader.file, reader.function) if reader.user and not use.operator else context.line(event.stack)
        key = (model, use.allowed, use.intent, use.state, place)
        self.by_cause[key].add(event, weights)
        self._last[event.rank, event.subject] = event, key
        return True

    def drafts(self) -> Iterator[Draft]:
        for key, evidence in self.by_cause.items():
            summed = _use(evidence.first).state is Gradient.PART and self._is_added_up(evidence.first)
            if key not in self._aware and not summed:
                yield self.draft(evidence)
        yield from map(self._of_ready_twice, self._ready_twice.values())
        if self.context.run is not None:  # Whether a reduction lost anything shows only beside the other ranks'.
            yield from filter(None, map(self._of_cut, self._cuts.values()))

    def _of_cut(self, evidence: Evidence) -> Draft | None:
        context, fact = self.context, evidence.first.detail
        assert isinstance(fact, CutGradient)
        if (wording := cut_gradients.wording(context, evidence)) is None:
            return None
        used = Place("used", "on the way to the loss", context.site(fact.use_stack))
        draft = self.worded(evidence, Severity.WARNING, wording, places=(used,) if used.frame else ())
        if fact.raised:
            ends = {rank: context.raised[rank][0] for rank in evidence.firsts if rank in context.raised}
            draft.explains = frozenset(
                rank
                for rank, end in ends.items()
                if fact.use_stack < 0 or context.line(end.stack) == context.line(fact.use_stack)
            )
        return draft

    def _of_ready_twice(self, evidence: Evidence) -> Draft:
        context, fact = self.context, evidence.first.detail
        assert isinstance(fact, ReadyTwice)
        wording = ddp_errors.ready_twice(context, fact, self.names(evidence))
        stack = fact.checkpoint_stack if wording.why.cause in ddp_errors.OF_CHECKPOINTS else -1
        places = ddp_errors.wrapping(context, fact.module)
        draft = self.worded(evidence, Severity.ERROR, wording, stack=stack if stack >= 0 else None, places=places)
        draft.explains = frozenset(evidence.firsts)
        return draft

    def _is_added_up(self, event: Event) -> bool:
        """The program issues a collective of its own before its next forward, which a running rank cannot know yet."""
        run = self.context.run
        if _use(event).intent is Intent.CLIP:
            return False
        if run is None:
            return True
        positions = run.rank(event.rank).positions(Kind.COLLECTIVE, Kind.PHASE)
        for later in run.events(run.rank(event.rank), positions[positions > event.position][:200]):
            if later.detail == PhaseChange(Phase.FORWARD):
                return False
            if isinstance(later.detail, Collective) and not later.detail.purpose and later.detail.numel:
                # DTensor's own collectives serve the operator that issued them.
                frames = self.context.frames(later.stack)
                if not any(frame.is_in("torch.distributed.tensor") for frame in frames):
                    return True
        return False

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        use, names = _use(event), self.names(evidence)
        weight = context.catalog.parameters[next(iter(evidence.weights))] if names else None
        engine = context.engine_of(weight.model) if weight else None
        provider = provider_of_engine(engine[1].name) if engine else PROVIDERS[System.DTENSOR]
        title, label, why = self._words(use, f"the gradient of {names_text(names)}" if names else "a gradient")
        places = []
        if use.backward_stack >= 0:
            places.append(Place("made", "by another engine's backward", context.site(use.backward_stack)))
        if use.step_stack >= 0:
            what = "consumed" if use.state is Gradient.CONSUMED else "applied"
            places.append(Place(what, "by the engine's step", context.site(use.step_stack)))
        raised = frozenset(rank for rank, last in evidence.lasts.items() if self._raised_there(last))
        severity = Severity.ERROR if raised else self._severity(use, weight.model if weight else -1)
        advice = _CLIP_ONCE if _is_early_clip(use) else provider.gradient_advice(context, use)
        draft = self.make(evidence, severity, title, label=label, why=why, places=tuple(places), advice=advice)
        draft.explains = raised
        return draft

    def _words(self, use: GradientUse, gradient: str) -> tuple[str, str, Why]:
        if use.state is Gradient.UNREDUCED and use.intent is Intent.STEP:
            why = because(FindingCause.DDP_WAITS_FOR_UNUSED_WEIGHT)
            return (
                f"{gradient} was never computed, so DDP did not average the other gradients",
                "this backward does not reach that weight",
                why,
            )
        if use.state is Gradient.KEPT and use.intent is Intent.CLEAR:
            why = because(FindingCause.CLEAR_MISSES_PARTITIONS)
            return f"{gradient} was cleared, and a step still applied it", "this clears nothing", why
        if use.state is Gradient.KEPT:
            why = because(FindingCause.OTHER_ENGINES_BACKWARD)
            return f"{gradient} was left by another engine's backward", "this gives gradients to both models", why
        if use.state is Gradient.ACCUMULATED and use.intent is Intent.CLEAR:
            why = because(FindingCause.CLEARED_DURING_ACCUMULATION)
            return f"{gradient} was cleared in the middle of an accumulation", "this drops earlier micro-batches", why
        if _is_early_clip(use):
            why = because(FindingCause.CLIPPED_DURING_ACCUMULATION)
            return f"{gradient} was clipped in the middle of an accumulation", "more micro-batches follow", why
        if use.state is Gradient.ACCUMULATED:
            why = because(FindingCause.ACCUMULATED_TWICE)
            return "both the loop and the engine accumulate gradients", "most of these calls update nothing", why
        if use.state is Gradient.MOVED and use.intent is Intent.CLIP:
            return f"clipping {gradient} did nothing", *_STATES[use.state][1:]
        when, label, why = _STATES.get(use.state, (f"while it was {use.state}", "", because(FindingCause.UNKNOWN)))
        return f"{gradient} was {_VERBS.get(use.intent, 'read')} {when}", label, why

    def _raised_there(self, last: Event) -> bool:
        context = self.context
        if last.rank not in context.raised or _use(last).state in (Gradient.KEPT, Gradient.ACCUMULATED, Gradient.PART):
            return False
        end, raised = context.raised[last.rank]
        if _use(last).intent is Intent.STEP:  # DDP complains at its next forward.
            return context.innermost(end.stack).is_in("torch.nn.parallel") and not raised.in_collective
        reader, own = context.innermost(last.stack), not (raised.in_collective or raised.out_of_memory)
        # None may have been put in a variable, a line or two before it is used.
        near = any(
            (frame.file, frame.function) == (reader.file, reader.function) and 0 <= frame.line - reader.line <= 3
            for frame in context.frames(end.stack)
        )
        of_none = raised.type_name in ("AttributeError", "TypeError", "ValueError", "AssertionError", "RuntimeError")
        near = near or (not reader.user and context.line(last.stack) == context.line(end.stack))
        return own and near and of_none and end.step == last.step

    def _severity(self, use: GradientUse, model: int) -> Severity:
        """By what the program loses."""
        if use.intent in (Intent.TEST, Intent.AVERAGE):
            return Severity.NOTE
        if _is_early_clip(use):
            return Severity.WARNING
        clipped_anyway = use.state is not Gradient.SCALED and use.limit == self.context.config(model).get(
            "gradient_clipping"
        )
        if use.intent is Intent.CLIP and clipped_anyway:
            return Severity.WARNING if use.result_used else Severity.NOTE
        if (use.intent is Intent.STEP and use.state is not Gradient.UNREDUCED) or (
            use.state is not Gradient.MOVED and use.intent in (Intent.READ, Intent.MEASURE)
        ):
            return Severity.WARNING
        return Severity.ERROR
