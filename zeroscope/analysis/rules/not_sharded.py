"""`not-sharded`: a model that is meant to be partitioned is not, or is never released."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from zeroscope.analysis import story
from zeroscope.analysis.rule import Claim, Evidence, Lesson, Rule
from zeroscope.analysis.words import bytes_text, counted
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Engine, Event, Unsharded
from zeroscope.trace.verdict import Advice, Severity

_REASONS = {
    "never released": (
        "gathered and never released",
        Severity.WARNING,
        "nothing ends this gather, so every rank keeps the whole of it",
        f"Gather in a `with {story.GATHER}(...)` block, which releases at its end.",
    ),
    "outside the model": (
        "used in forward without being part of the model",
        Severity.WARNING,
        "a module in a plain list or dict is not among its parent's modules, so it is neither sharded nor trained",
        "Keep layers in an `nn.ModuleList` or `nn.ModuleDict`. If this one is meant to stay apart, freeze it.",
    ),
    "outside every unit": (
        "left outside every FSDP2 unit",
        Severity.WARNING,
        "FSDP2 neither shards such a weight nor averages its gradient, so each rank trains its own",
        "Call `fully_shard` on the whole model as well, after its parts.",
    ),
}


class NotSharded(Rule):
    lesson = Lesson(
        "not-sharded",
        "A model meant to be partitioned is not, or is never released",
        "Sharding that does not happen raises no error: the model trains, and runs out of memory at a larger size. "
        "DeepSpeed ignores a misspelt `zero_optimization` key, and the `stage3_` settings below stage 3. A weight "
        "that is gathered by hand stays whole until somebody releases it. FSDP2 leaves alone the weights that no "
        "`fully_shard` call covers.\n\n"
        "Weights that stay resident because the configuration says so, by the persistence threshold, are a note.",
        wrong="model.head.weight.all_gather()\nnorm = model.head.weight.norm()",
        right="with deepspeed.zero.GatheredParameters(model.head.weight):\n    norm = model.head.weight.norm()",
        messages=("CUDA out of memory",),
    )

    def see(self, event: Event) -> bool:
        detail = event.detail
        if isinstance(detail, Unsharded) and detail.parameters and detail.reason in _REASONS:
            self.tally[detail.reason, self.scene.line(event.stack)].add(event, detail.parameters)
        elif isinstance(detail, Engine) and detail.name == "DeepSpeed":
            self.tally["engine", detail.module].add(event, ())
        return False

    def claims(self) -> Iterator[Claim]:
        for evidence in self.tally.values():
            detail = evidence.first.detail
            if isinstance(detail, Unsharded):
                what, severity, why, advice = _REASONS[detail.reason]
                size = bytes_text(sum(self.scene.catalog.parameters[weight].nbytes for weight in evidence.weights))
                yield self.make(
                    evidence,
                    severity,
                    f"{story.subject(self.names(evidence))} {what}",
                    label=f"{size} stay whole on each rank",
                    why=why,
                    advice=(Advice(advice),),
                )
            elif isinstance(detail, Engine):
                yield from self._engine(evidence, detail)

    def _engine(self, evidence: Evidence, engine: Engine) -> Iterator[Claim]:
        scene, model = self.scene, self.scene.model_of(engine.module)
        if model < 0:
            return
        label, config = scene.catalog.models[model].label, scene.config(model)
        weights = {number: weight for number, weight in enumerate(scene.catalog.parameters) if weight.model == model}
        whole = Evidence(evidence.firsts, evidence.lasts, dict.fromkeys(weights), evidence.count)
        zero = config.get("zero_optimization")
        others = [key for key in config if key != "zero_optimization"]
        misspelt = difflib.get_close_matches("zero_optimization", others, 1, 0.8)
        misplaced = [key for key in ("stage", "zero_stage") if config.get(key) == 3]
        idle = [key for key in zero if key.startswith("stage3_")] if isinstance(zero, dict) else []
        sharded = [weight for weight in weights.values() if weight.system is System.ZERO3]
        if engine.stage == 0 and (misspelt or misplaced or idle):
            wrong = (misspelt or misplaced or idle)[0]
            yield self.make(
                whole,
                Severity.WARNING,
                f"{label} is not partitioned: its engine runs ZeRO stage 0",
                label="every rank keeps the whole model",
                why=f"DeepSpeed takes no stage from `{wrong}`",
                advice=(Advice("Set the stage here:", '"zero_optimization": {"stage": 3}'),),
            )
        elif sharded and scene.about.world_size > 1 and all(weight.shards == 1 for weight in sharded):
            yield self.make(
                whole,
                Severity.WARNING,
                f"{label} is partitioned over one rank, of {scene.about.world_size}",
                label="every rank keeps the whole model",
                why="the process group that it was partitioned over has one member",
                advice=(Advice("Call `deepspeed.init_distributed()` before the model is built, and check its group."),),
            )
        elif sharded and 2 * sum(one.numel for one in sharded if one.persistent) > sum(one.numel for one in sharded):
            whole.weights = {number: None for number, weight in weights.items() if weight.persistent}
            limit = scene.setting(model, "stage3_param_persistence_threshold") or 0
            yield self.make(
                whole,
                Severity.NOTE,
                f"most of {label} ({counted(len(whole.weights), 'weight')}) is persistent, and stays gathered",
                why=f"weights within `stage3_param_persistence_threshold` ({limit:,} elements) are not released",
                advice=(
                    Advice(
                        "To make a small model behave like a large one, put this in `zero_optimization`:",
                        '"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0',
                    ),
                ),
            )
