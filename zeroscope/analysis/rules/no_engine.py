"""`no-engine`: a partitioned model was called with no engine's hooks on it."""

from __future__ import annotations

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.trace.events import Access, AnyDetail, Event, Route, Use
from zeroscope.trace.verdict import Place, Severity


class NoEngine(Rule):
    doc = KindDoc(
        "no-engine",
        "A partitioned model was called with no engine's hooks on it",
        "`zero.Init` partitions every model that is built inside it, and Transformers enters it by itself for each "
        "`from_pretrained` once a ZeRO-3 configuration is live. The hooks that gather weights come later, from "
        "`deepspeed.initialize`. A reference model, a teacher or a frozen encoder that never gets an engine is "
        "partitioned with nothing to gather it.\n\n"
        "Give it an engine of its own, which needs no optimizer, or build it where `zero.Init` is off.",
        wrong="with deepspeed.zero.Init(config_dict_or_path=config):\n    teacher = Net()\ntarget = teacher(x)",
        right="with deepspeed.zero.Init(config_dict_or_path=config):\n    teacher = Net()\n"
        "teacher, *_ = deepspeed.initialize(model=teacher, config=config)\ntarget = teacher(x)",
        messages=("'weight' must be 2-D", "weight should have at least three dimensions", "mat2 must be a matrix"),
    )
    takes = (Use,)

    def minds_order(self, detail: AnyDetail) -> bool:
        return False

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use) or use.engine or use.route is Route.EMPTY_COPY or not uses.is_empty(use):
            return False
        weight = self.context.weight(event)
        called = (
            self.context.weight(event).capabilities.has_placeholders
            and self.context.model_of(use.module) == weight.model
        )
        # A parametrisation is a module too, and reading its `weight` calls it.
        names = [frame.name for frame in self.context.frames(event.stack)]
        if "get_parametrized" in names and "forward" not in names[: names.index("get_parametrized")]:
            return False
        return called and use.access in (Access.READ, Access.SHAPE, Access.WRITE) and self.count(event, "called")

    def draft(self, evidence: Evidence) -> Draft:
        context, event = self.context, evidence.first
        model = context.weight(event).model
        label = context.catalog.models[model].label
        places = list(uses.places(context, event))
        users = [frame for frame in context.frames(event.stack) if frame.user]
        caller = next((frame for frame in reversed(users) if frame.name != "forward"), None)
        if caller is not None and caller != context.site(event.stack):
            places.insert(0, Place("called", "", caller))
        why, advice = self.provider(event).no_engine(context, event)
        return self.make(
            evidence,
            Severity.ERROR,
            f"{label} was called while partitioned, with no engine to gather it",
            label=self.provider(event).seen(context, event),
            why=why,
            places=tuple(places),
            advice=advice,
        )
