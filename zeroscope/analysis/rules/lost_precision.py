"""`lost-precision`: updates round away in the weights' dtype, or a cast rounded a buffer that must be exact."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable
from zeroscope.analysis.explain import rounding
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import counted, names_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Caster, Event, Harm, Movement, Rounded, StepSize
from zeroscope.trace.verdict import Place, Severity

_NARROW = ("bfloat16", "float16")
_MOST = 1 / 2
"""With a weight that never moves, a warning is due if no step changes this share of the values."""
_NEARLY_ALL = 1 / 10
"""The same where every weight moves a little."""


@dataclass
class _Optimizer:
    """Over all ranks."""

    rates: dict[int, float] = field(default_factory=dict)
    """The highest of its groups', by step."""
    driven: Counter[int] = field(default_factory=Counter)
    changed: Counter[int] = field(default_factory=Counter)

    @property
    def best_share(self) -> float:
        return max((self.changed[step] / count for step, count in self.driven.items() if count > 0), default=1.0)

    @property
    def may_be_warming_up(self) -> bool:
        *earlier, last = [rate for _, rate in sorted(self.rates.items())] or [0.0]
        return not earlier or last > max(earlier)


class LostPrecision(Rule):
    doc = KindDoc(
        "lost-precision",
        "Updates round away in the weights' dtype, or a cast rounded a buffer that forward needs exactly",
        "bfloat16 keeps 8 bits of a number, so an update of less than about 1/512 of a value changes nothing. At a "
        "fine-tuning rate that is most updates, and a norm's weights stay at 1 for ever. FSDP's mixed-precision policy "
        "keeps no float32 copy of a weight that it is given in bfloat16. zeroscope compares a sample of each weight, "
        "or of its master copy, before and after a step. It warns if no step changes half of the 16-bit values that "
        "have a gradient while some weight never moves, or if none changes a tenth. A weight that never moves among "
        "others that do is a note, and so is a run that ends during warm-up. Optimizers from outside torch, DeepSpeed "
        "and Transformers may make up for rounding, and are not judged.\n\n"
        "`model.to(torch.bfloat16)`, FSDP1's `buffer_dtype` and `zero.Init` round buffers too. That is harmless for "
        "one that is added to an activation or scales it. It is reported where the program goes on to need the lost "
        "digits: rotary frequencies that become angles, positions that became equal, a noise schedule in `1 - x`, "
        "the imaginary part of a complex table, and a counter.",
        wrong="model = nn.parallel.DistributedDataParallel(Net().bfloat16())\n"
        "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)\n"
        "for _ in range(3):\n    model(x.bfloat16()).sum().backward()\n    optimizer.step()",
        right="model = nn.parallel.DistributedDataParallel(Net())\n"
        "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)\nfor _ in range(3):\n"
        '    with torch.autocast("cpu", torch.bfloat16):\n        loss = model(x).sum()\n    loss.backward()\n'
        "    optimizer.step()",
    )
    takes = (StepSize, Movement, Rounded)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._optimizers: dict[int, _Optimizer] = defaultdict(_Optimizer)
        self._steps = EvidenceTable()
        self._moved: set[int] = set()
        self._stuck: set[int] = set()
        self._numbers: dict[object, set[int]] = defaultdict(set)
        self._names: dict[object, dict[str, None]] = defaultdict(dict)

    def see(self, event: Event) -> bool:
        fact, context = event.detail, self.context
        if isinstance(fact, StepSize):
            optimizer = self._optimizers[fact.optimizer]
            optimizer.rates[fact.step] = max((optimizer.rates.get(fact.step, 0.0), *fact.rates))
            optimizer.driven[fact.step] += fact.driven
            optimizer.changed[fact.step] += fact.changed
        elif isinstance(fact, Movement):
            self._moved.update(fact.moved)
            self._stuck.update(fact.stuck)
            if fact.plain and fact.dtype in _NARROW and (weights := (*fact.stuck, *fact.moved)):
                key: object = (context.catalog.parameters[weights[0]].model, fact.dtype, fact.allowed)
                self._steps[key].add(event, weights)
                self._numbers[key].add(fact.optimizer)
        elif isinstance(fact, Rounded):
            key = (fact.harm, fact.allowed, context.line(event.stack), context.line(fact.use_stack))
            self.by_cause[key].add(event, ())
            self._names[key].update(dict.fromkeys([fact.name] if fact.name else []))
        return isinstance(fact, (StepSize, Movement, Rounded))

    def drafts(self) -> Iterator[Draft]:
        for key, evidence in self.by_cause.items():
            yield self._of_buffers(evidence, list(self._names[key]))
        if self.context.run is not None:  # A running rank cannot know what a later step will move.
            for key, evidence in self._steps.items():
                if draft := self._of_updates(evidence, self._together(self._numbers[key])):
                    yield draft

    def _together(self, numbers: set[int]) -> _Optimizer:
        together = _Optimizer()
        for optimizer in map(self._optimizers.__getitem__, numbers):
            together.driven.update(optimizer.driven)
            together.changed.update(optimizer.changed)
            for step, rate in optimizer.rates.items():
                together.rates[step] = max(rate, together.rates.get(step, 0.0))
        return together

    def _of_buffers(self, evidence: Evidence, names: list[str]) -> Draft:
        context, fact = self.context, evidence.first.detail
        assert isinstance(fact, Rounded)
        use = context.site(fact.use_stack)
        # FSDP1 casts in its first forward, as it was told to when it wrapped the model.
        engine = context.engine_of(context.model_of(fact.module)) if fact.by is Caster.FSDP1 else None
        return self.worded(
            evidence,
            Severity.NOTE if fact.harm is Harm.COUNT_WILL_STOP else Severity.WARNING,
            rounding.rounded_buffer(fact, names_text(names, "buffer") or "a tensor"),
            stack=engine[0].stack if engine else None,
            model=context.catalog.models[context.model_of(fact.module)].label if fact.module >= 0 else None,
            parameters=tuple(names),
            places=(Place("needed", f"by `{fact.operator}`", use),) if use else (),
            times=1,
        )

    def _of_updates(self, evidence: Evidence, optimizer: _Optimizer) -> Draft | None:
        context, event, share = self.context, evidence.first, optimizer.best_share
        fact = event.detail
        assert isinstance(fact, Movement)
        stuck = [weight for weight in evidence.weights if weight in self._stuck and weight not in self._moved]
        is_serious = share < (_MOST if stuck else _NEARLY_ALL)
        if not (stuck or is_serious):
            return None
        # The weights that never moved come first.
        shown = replace(evidence, weights=dict.fromkeys([*stuck, *(evidence.weights if is_serious else ())]))
        never = f"{names_text(self.names(shown)[: len(stuck)])} never moved"
        title = f"{never}: updates round away in {fact.dtype}" if stuck else f"most updates round away in {fact.dtype}"
        rate = f"at most {max(optimizer.rates.values(), default=0.0):g}"
        rate += " so far, as in a warm-up" if optimizer.may_be_warming_up and len(optimizer.rates) > 1 else ""
        ratio = 2 * rounding.whole_up_to(fact.dtype)
        steps = counted(sum(count > 0 for count in optimizer.driven.values()), "measured step")
        places = [Place("changed", f"at most {share:.0%} of the values that had a gradient, in each of {steps}")]
        is_cast = fact.cast_stack >= 0
        places += [Place("stepped", f"by `{fact.class_name}`", context.site(event.stack))] if is_cast else []
        return self.make(
            shown,
            Severity.WARNING if is_serious and not optimizer.may_be_warming_up else Severity.NOTE,
            title,
            fact.cast_stack if is_cast else None,
            label=f"this casts the weights to {fact.dtype}" if is_cast else f"this steps {fact.dtype} weights",
            why=because(
                FindingCause.UPDATE_BELOW_SPACING, optimizer=fact.class_name, dtype=fact.dtype, ratio=ratio, rate=rate
            ),
            places=tuple(places),
            advice=rounding.for_updates(
                context, context.catalog.parameters[next(iter(shown.weights))].model, fact.dtype
            ),
            times=1,
        )
