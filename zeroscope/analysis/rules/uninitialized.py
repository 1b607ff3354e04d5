"""`uninitialized`: a weight, a buffer or an optimizer's state was used with values that nothing wrote or restored."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable, is_allowed
from zeroscope.analysis.explain import keys, uses
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import names_text, ranks_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    COMPILED,
    FROM_PRETRAINED,
    Event,
    Load,
    Lost,
    Missed,
    UnmatchedKeys,
    Unrestored,
    Unwritten,
)
from zeroscope.trace.verdict import Advice, Moment, Place, Severity

_UNSEEN_USES = {"": "at a line that was not seen; it got a gradient", COMPILED: "by compiled code"}


def _fact(event: Event) -> Unwritten:
    assert isinstance(event.detail, Unwritten)
    return event.detail


def _names(facts: list[Unwritten]) -> list[str]:
    return list(dict.fromkeys(fact.name for fact in facts))


def _without(facts: list[Unwritten], others: list[Unwritten]) -> list[Unwritten]:
    names = set(_names(others))
    return [fact for fact in facts if fact.name not in names]


def _listed(facts: list[Unwritten]) -> str:
    kinds = {"buffer" if fact.buffer else "weight" for fact in facts}
    return names_text(_names(facts), kinds.pop() if len(kinds) == 1 else "tensor")


def _spelled(name: str) -> str:
    """A dotted name as code."""
    return "model" + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in name.split("."))


class Uninitialized(Rule):
    doc = KindDoc(
        "uninitialized",
        "A weight, a buffer or an optimizer's state was used before anything initialised or loaded it",
        "A model that is built on the meta device has shapes and no values. `to_empty` and `skip_init` give it memory "
        "that holds whatever was there before: often zeros, so that a run may look right. Every weight and buffer must "
        "then be initialised or loaded, on every rank. Easily missed are a bare `nn.Parameter`, a non-persistent "
        "buffer, which is in no state dict, a key that a lenient load skips, and a tied weight, as `to_empty` undoes "
        "ties.\n\n"
        "A load with `strict=False` skips every key that it does not know, so a prefix such as `module.` or "
        "`_orig_mod.` leaves a model with its random weights. That is reported if no key matched, or if the unused "
        "keys are the missing weights under other names. A load of a backbone or an adapter alone is no finding, nor "
        "is one that a second load makes up for before the next forward.\n\n"
        "`dcp.load` fills only the entries that its dict already has, and a new optimizer has no state yet. So a "
        "resume can restore none, and raise nothing.\n\n"
        "zeroscope fills the new memory with a value that it can recognise. It reports what still holds that value "
        "when an operator reads it, in the first three calls of its module and of each module above.",
        wrong='with torch.device("meta"):\n    model = Net()\nmodel.to_empty(device="cpu")\n'
        "model.body.reset_parameters()\nmodel(x)",
        right='with torch.device("meta"):\n    model = Net()\nmodel.to_empty(device="cpu")\n'
        "model.body.reset_parameters()\nmodel.head.reset_parameters()\nmodel(x)",
    )
    takes = (Unwritten, Unrestored, UnmatchedKeys, Load)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._uses: dict[object, list[Event]] = {}
        self._loads: list[tuple[Event, Load]] = []
        self._resumes = EvidenceTable()
        self._unmatched = EvidenceTable()

    def see(self, event: Event) -> bool:
        fact, line = event.detail, self.context.line
        if isinstance(fact, Unwritten):
            key = (self.context.model_of(fact.module), fact.allowed, line(event.stack))
            self._uses.setdefault(key, []).append(event)
        elif isinstance(fact, Unrestored):
            self._resumes[fact.lost, is_allowed(event), line(event.stack)].add(event, fact.parameters)
        elif isinstance(fact, UnmatchedKeys):
            if keys.severity(fact) is not None:
                key = (self.context.model_of(fact.module), fact.allowed, line(event.stack))
                self._unmatched[key].add(event, fact.parameters)
        elif isinstance(fact, Load):
            self._loads.append((event, fact))
        return isinstance(fact, (Unwritten, Unrestored, UnmatchedKeys, Load))

    def drafts(self) -> Iterator[Draft]:
        yield from map(self._of_memory, self._uses.values())
        yield from map(self._of_resume, self._resumes.values())
        yield from filter(None, map(self._of_keys, self._unmatched.values()))

    def _of_keys(self, evidence: Evidence) -> Draft | None:
        context, event = self.context, evidence.first
        fact = event.detail
        assert isinstance(fact, UnmatchedKeys)
        unwritten = {context.model_of(_fact(events[0]).module) for events in self._uses.values()}
        if not evidence.weights or context.model_of(fact.module) in unwritten:
            return None  # The use of memory with no values is the finding, and tells of the load.
        if not fact.unused and len(evidence.firsts) < context.about.processes:
            return None  # The other ranks have the values, to send them.
        why, advice = keys.explain(context, event.stack, fact)
        title = f"{uses.subject(self.names(evidence))} not loaded from the checkpoint"
        severity = keys.severity(fact) or Severity.WARNING
        return self.make(evidence, severity, title, label=keys.label(fact), why=why, advice=advice)

    def _of_memory(self, events: list[Event]) -> Draft:
        context, evidence = self.context, Evidence()
        for event in events:
            evidence.add(event, [event.subject] if event.subject >= 0 else [])
        facts, first = list(map(_fact, events)), _fact(evidence.first)
        many, partly = len(_names(facts)) > 1, all(fact.partly for fact in facts)
        model = context.model_of(first.module)
        loads = [pair for pair in self._loads if context.model_of(pair[1].module) == model]
        loading = {event.rank for event, _ in loads}
        unwritten_despite_load = {_fact(event).name for event in events if event.rank in loading}
        left_out = [
            event
            for event in events
            if loads and _fact(event).saved and _fact(event).name not in unwritten_despite_load
        ]
        causes = list(self._causes(events, left_out))
        places = [Place("not loaded", f"by `{first.loader}`", context.site(first.load_stack))] if first.loader else []
        if left_out:
            load, fact = loads[0]
            text = f"on {ranks_text(loading)} only, by `{fact.by}`"
            places = [Place("loaded", text, context.site(load.stack), Moment(*load[:2]))]
        how = _UNSEEN_USES.get(first.operator, f"by `{first.operator}`")
        used = f"{first.name}, {how}" if many else how
        places.append(Place("first used", used, context.site(first.use_stack), Moment(*evidence.first[:2])))
        tied = [name for weight in evidence.weights for name in context.catalog.parameters[weight].names[1:]]
        kind = "the buffer " if first.buffer and not many else ""
        values = "partly uninitialised" if partly else "uninitialised"
        draft = self.make(
            evidence,
            Severity.WARNING if partly else Severity.ERROR,
            f"{kind}{_listed(facts)} {'were' if many else 'was'} used with {values} values",
            label=f"`{first.by}` allocates memory and does not fill it",
            why=Why(causes[0][0].cause, "; ".join(why.text for why, _ in causes)),
            places=tuple(places),
            advice=tuple(advice for _, advice in causes),
            parameters=tuple(dict.fromkeys([*_names(facts), *tied])),
            model=context.catalog.models[model].label if model >= 0 else None,
            count=1,
            times=1,
        )
        draft.explains = frozenset(event.rank for event in events if self._raised_there(event))
        return draft

    def _raised_there(self, event: Event) -> bool:
        """The line that read unwritten integers raised, as a look-up with such indices does."""
        end = self.context.raised.get(event.rank)
        if end is None or end[0].step != event.step or end[1].out_of_memory or not _fact(event).integer:
            return False
        return self.context.line(end[0].stack) == self.context.line(_fact(event).use_stack)

    def _causes(self, events: list[Event], left_out: list[Event]) -> Iterator[tuple[Why, Advice]]:
        """Each tensor goes under the first cause that the facts show for it. `left_out` were loaded elsewhere."""
        rest = _without(list(map(_fact, events)), list(map(_fact, left_out)))
        if rest and rest[0].by == FROM_PRETRAINED:
            yield (
                because(
                    FindingCause.SKIPPED_BY_FROM_PRETRAINED,
                    names=_listed(rest),
                    written="only some" if rest[0].partly else "none",
                ),
                Advice(f"Give {_listed(rest)} values in the model's `_init_weights`."),
            )
            return
        if left_out:
            yield (
                because(FindingCause.RANK_LOADED_NOTHING, ranks=ranks_text(event.rank for event in left_out)),
                Advice(
                    "Load on every rank. Or have every rank make this call, with the full state dict on rank 0 and "
                    "an empty one on the others:",
                    "set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, "
                    "broadcast_from_rank0=True))",
                ),
            )
        unwritten = set(_names(rest))
        if facts := [fact for fact in rest if fact.twin and fact.twin not in unwritten]:
            yield (
                because(FindingCause.TIE_UNDONE, allocator=facts[0].by, name=facts[0].name, tied_to=facts[0].twin),
                Advice(
                    f"Tie them again after `{facts[0].by}`, before the optimizer is built:",
                    "\n".join(dict.fromkeys(f"{_spelled(fact.name)} = {_spelled(fact.twin)}" for fact in facts)),
                ),
            )
        rest = _without(rest, facts)
        if facts := [fact for fact in rest if not fact.saved and not fact.partly]:
            yield (
                because(FindingCause.NON_PERSISTENT_BUFFER, names=_listed(facts)),
                Advice(
                    f"Compute {_listed(facts)} again after `{facts[0].by}`, on every rank, as the constructor does:",
                    f"{_spelled(facts[0].name)}.copy_(...)",
                ),
            )
        rest = _without(rest, facts)
        if facts := [fact for fact in rest if fact.missed is Missed.NO_KEY]:
            missing = {"loader": facts[0].loader, "names": _listed(facts)}
            if stray := next((fact.stray_key for fact in facts if fact.stray_key), ""):
                why = because(FindingCause.KEY_HAS_OTHER_PREFIX, key=stray, **missing)
                yield why, Advice("Rename the keys to the model's own names.")
            else:
                why = because(FindingCause.KEY_MISSING, **missing)
                yield why, Advice(f"Initialise what the checkpoint lacks, after `{facts[0].by}`, or add its keys.")
        if facts := _without(rest, facts):
            part = "a part of " if all(fact.partly for fact in facts) else ""
            advice = (
                f"Initialise or load {'all of ' if part else ''}{_listed(facts)} after `{facts[0].by}`, on every rank."
            )
            names = set(_names(facts))
            weights = [
                self.context.weight(event) for event in events if event.subject >= 0 and _fact(event).name in names
            ]
            if any(weight.placement for weight in weights):
                advice += " Write to the weight itself, as `nn.init` does: `full_tensor()` gives a copy."
            yield (
                because(FindingCause.NEVER_WRITTEN, names=part + _listed(facts), allocator=facts[0].by),
                Advice(advice),
            )

    def _of_resume(self, evidence: Evidence) -> Draft:
        event = evidence.first
        fact = event.detail
        assert isinstance(fact, Unrestored)
        names = ", ".join(f"`{name}`" for name in fact.names)
        lost = names if fact.lost is Lost.SETTINGS else "state"
        put_back = Advice(
            "Put the loaded dict back. One from `optimizer.state_dict()` goes to `optimizer.load_state_dict`. For one "
            "from `get_optimizer_state_dict`, make this call, with the same `options`:",
            'set_optimizer_state_dict(model, optimizer, state["optimizer"])',
        )
        if fact.lost is Lost.NOT_ASKED_FOR:
            label = f"this reads none of the checkpoint's {names}"
            why = because(FindingCause.OPTIMIZER_HAD_NO_STATE)
            advice = Advice(
                "Save and load the optimizer through `torch.distributed.checkpoint.state_dict`, which makes the state "
                "first. Do so while no weight has a gradient:",
                'state = {"optimizer": get_optimizer_state_dict(model, optimizer)}\n'
                "dcp.load(state, checkpoint_id=path)\n"
                'set_optimizer_state_dict(model, optimizer, state["optimizer"])',
            )
        elif fact.lost is Lost.COPY:
            label, advice = f"this reads {names} into a copy", put_back
            why = because(FindingCause.STATE_LOADED_INTO_COPY)
        else:
            label, advice = f"this reads another {names} into the dict only", put_back
            why = because(FindingCause.SETTINGS_NOT_PUT_BACK)
        return self.make(
            evidence,
            Severity.WARNING if fact.lost is Lost.SETTINGS else Severity.ERROR,
            f"`{fact.optimizer}` stepped without the {lost} in its checkpoint",
            label=label,
            why=why,
            places=(Place("first used", "by its step", self.context.site(fact.step_stack), Moment(*event[:2])),),
            advice=(advice,),
            count=1,
            times=1,
        )
