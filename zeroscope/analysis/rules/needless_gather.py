"""`needless-gather`: a run gathers more than it has to, or later than it could."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.memory.gathers import generations
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.systems.registry import PROVIDERS
from zeroscope.formatting import bytes_text, counted
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Event, Kind, OrderDropped, Skipped
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Advice, Severity

_STEPS_PER_DROP = 3
"""DeepSpeed spends a pass on recording each new order, so it can drop the order in every other step at most."""
_SAME_ORDER = (
    Advice("Call the same modules in the same order in every step."),
    Advice(
        "Or mark the module that chooses between children as a leaf, before `deepspeed.initialize`. All its weights "
        "are then gathered at once, and the order of calls inside it no longer matters:",
        "deepspeed.utils.set_z3_leaf_modules(model, [Block])",
    ),
)
_CHOOSES = """class Either(nn.Sequential):
    def forward(self, x):
        return self[step % 3 // 2](x)


model = nn.Sequential(nn.Linear(16, 8), Either(nn.Linear(8, 8), nn.Linear(8, 8)))"""
_TRAINS = "initialize(model)\nfor step in range(9):\n    train_one_step()"


class NeedlessGather(Rule):
    doc = KindDoc(
        "needless-gather",
        "A note on speed: prefetching keeps being switched off, or `generate` gathers the model for each token",
        "ZeRO-3 records the order in which modules run, and prefetches by it. When a pass leaves that order, it throws "
        "the order away: each module then waits for its own gather, for the rest of that pass and all of the next. "
        'DeepSpeed\'s words for this are "Invalidate trace cache". It is reported if it happens in at least a third '
        "of the steps.\n\n"
        "`generate` calls the model once for each token, and each call gathers every sharded weight.",
        wrong=f"{_CHOOSES}\n{_TRAINS}",
        right=f"{_CHOOSES}\ndeepspeed.utils.set_z3_leaf_modules(model, [Either])\n{_TRAINS}",
        messages=("Invalidate trace cache @ step",),
    )
    takes = (OrderDropped,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps: dict[int, set[int]] = {}
        """For each model, the steps in which its order was thrown away."""

    def see(self, event: Event) -> bool:
        if not isinstance(event.detail, OrderDropped) or event.detail.module < 0:
            return False
        model = self.context.model_of(event.detail.module)
        self.by_cause[model].add(event, ())
        self._steps.setdefault(model, set()).add(event.step)
        return True

    def drafts(self) -> Iterator[Draft]:
        run = self.context.run
        if run is not None and run.ranks and run.about.world_size > 1:
            yield from self._orders(run)
            yield from self._generations(run)

    def _orders(self, run: Run) -> Iterator[Draft]:
        rank = run.ranks[0]
        steps = len(np.unique(rank.rows["subject"][rank.positions(Kind.PHASE)])) - 1
        for model, dropped in self._steps.items():
            evidence, label = self.by_cause[model], run.catalog.models[model].label
            if len(dropped) > 1 and len(dropped) * _STEPS_PER_DROP >= steps:
                module = self.context.module_name(getattr(evidence.first.detail, "module", -1))
                yield self.make(
                    evidence,
                    Severity.NOTE,
                    f"the prefetch order of {label} was thrown away in {len(dropped):,} of {counted(steps, 'step')}, "
                    f"first when `{module}` ran in another order than recorded",
                    model=label,
                    why=because(FindingCause.PREFETCH_ORDER_DROPPED),
                    advice=_SAME_ORDER,
                )

    def _generations(self, run: Run) -> Iterator[Draft]:
        for event, numbers, times in generations(run):
            weights, evidence = [run.catalog.parameters[number] for number in numbers], Evidence()
            evidence.add(event, numbers)
            size = bytes_text(sum(weight.nbytes for weight in weights))
            over = "over " if any(isinstance(detail, Skipped) for detail in run.catalog.details) else ""
            yield self.make(
                evidence,
                Severity.NOTE,
                f"`generate` gathered {size} of {run.catalog.models[weights[0].model].label} {over}{times:,} times, "
                "anew for each token",
                why=because(FindingCause.GATHERED_FOR_EACH_TOKEN),
                advice=PROVIDERS[weights[0].system].gather_once,
            )
