"""`not-sharded`: a model that is meant to be partitioned is not, or is never released."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from zeroscope.analysis.coverage import steps_of
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.formatting import bytes_text, counted, ranks_text
from zeroscope.analysis.ranks.isolation import first_steps, may_share_training
from zeroscope.analysis.rules.base import Draft, Evidence, KindDoc, Rule
from zeroscope.trace.catalog import Parameter, System
from zeroscope.trace.events import ASKED_FOR, FSDP1, Blind, Engine, Event, Unsharded
from zeroscope.trace.verdict import Advice, Severity

_REASONS = {
    "never released": (
        "gathered and never released",
        Severity.WARNING,
        "nothing ends this gather, so every rank keeps the whole of it",
        f"Gather in a `with {uses.GATHER}(...)` block, which releases at its end.",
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


def _is_fsdp2(weight: Parameter) -> bool:
    return weight.system is System.FSDP2


class NotSharded(Rule):
    doc = KindDoc(
        "not-sharded",
        "A model meant to be partitioned is not, or is never released",
        "Sharding that does not happen raises no error: the model trains, and runs out of memory at a larger size. "
        "DeepSpeed ignores a misspelt `zero_optimization` key, and the `stage3_` settings below stage 3. A weight "
        "that is gathered by hand stays whole until somebody releases it. FSDP2 leaves alone the weights that no "
        "`fully_shard` call covers. The Trainer and accelerate fall back to DDP, and ranks that no process group "
        "joins each train a model of their own.\n\n"
        "Weights that stay resident because the configuration says so, by the persistence threshold, are a note.",
        wrong="model.head.weight.all_gather()\nnorm = model.head.weight.norm()",
        right="with deepspeed.zero.GatheredParameters(model.head.weight):\n    norm = model.head.weight.norm()",
        messages=("CUDA out of memory",),
    )

    def see(self, event: Event) -> bool:
        detail = event.detail
        if isinstance(detail, Unsharded) and detail.parameters and detail.reason in _REASONS:
            self.by_cause[detail.reason, self.context.line(event.stack)].add(event, detail.parameters)
        elif isinstance(detail, Unsharded) and detail.reason == ASKED_FOR:
            self.by_cause[ASKED_FOR, detail.system].add(event, ())
        elif isinstance(detail, Engine) and detail.name == "DeepSpeed":
            self.by_cause["engine", detail.module].add(event, ())
        return False

    def drafts(self) -> Iterator[Draft]:
        unmet: list[Draft] = []
        for evidence in self.by_cause.values():
            detail = evidence.first.detail
            if isinstance(detail, Unsharded) and detail.reason == ASKED_FOR:
                unmet = [*unmet, *self._request(evidence, detail)]
            elif isinstance(detail, Unsharded):
                what, severity, why, advice = _REASONS[detail.reason]
                size = bytes_text(sum(self.context.catalog.parameters[weight].nbytes for weight in evidence.weights))
                yield self.make(
                    evidence,
                    severity,
                    f"{uses.subject(self.names(evidence))} {what}",
                    label=f"{size} stay whole on each rank",
                    why=why,
                    advice=(Advice(advice),),
                )
            elif isinstance(detail, Engine):
                yield from self._engine(evidence, detail)

        yield from unmet or self._trained_alone()

    def _request(self, evidence: Evidence, request: Unsharded) -> Iterator[Draft]:
        """It is unmet once the program has trained, and the system has taken no model."""
        run, engines = self.context.run, [engine.name for _, engine in self.context.engines]
        if run is None or not any(map(steps_of, run.ranks)) or Blind(FSDP1) in run.catalog.details:
            return
        if any(name.startswith(request.system) for name in engines) or any(map(_is_fsdp2, run.catalog.parameters)):
            return
        first_step = first_steps(run)
        yield self.make(
            evidence if evidence.first.stack >= 0 or not first_step.firsts else first_step,
            Severity.ERROR,
            f"{request.system} was asked for, and the model trained without it",
            label="every rank keeps the whole model",
            why=f"{request.by} asks for {request.system}, but no model was given to it"
            + (f"; {engines[0]} took the model in its place" if engines else ""),
            advice=(
                Advice(
                    "Train with the Trainer, or pass the model and the optimizer through `accelerator.prepare`. "
                    "Leave `use_cpu` and `cpu=True` out, as they switch sharding off."
                ),
            ),
        )

    def _trained_alone(self) -> Iterator[Draft]:
        run = self.context.run
        if run is None or len((evidence := first_steps(run)).firsts) < 2 or may_share_training(run):
            return
        in_groups = any(len(group.ranks) > 1 for group in run.catalog.groups)
        advice = (
            "Wrap the model in `DistributedDataParallel`, or give it to `fully_shard`, `deepspeed.initialize` or "
            "`accelerator.prepare`, after the process group is made from the launcher's variables."
        )
        yield self.make(
            evidence,
            Severity.ERROR,
            f"{ranks_text(evidence.firsts)} each trained a model alone",
            label="this step used one rank's gradients only",
            why="no collective carried weights, gradients or activations between the ranks"
            if in_groups
            else "no process group joins the ranks",
            advice=(Advice(advice), Advice("If the program is meant for one process, run it with `-n 1`.")),
        )

    def _engine(self, evidence: Evidence, engine: Engine) -> Iterator[Draft]:
        context, model = self.context, self.context.model_of(engine.module)
        if model < 0:
            return
        label, config = context.catalog.models[model].label, context.config(model)
        weights = {number: weight for number, weight in enumerate(context.catalog.parameters) if weight.model == model}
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
                Severity.ERROR if misspelt or misplaced else Severity.WARNING,
                f"{label} is not partitioned: its engine runs ZeRO stage 0",
                label="every rank keeps the whole model",
                why=f"DeepSpeed takes no stage from `{wrong}`",
                advice=(Advice("Set the stage here:", '"zero_optimization": {"stage": 3}'),),
            )
        elif sharded and context.about.world_size > 1 and all(weight.shards == 1 for weight in sharded):
            yield self.make(
                whole,
                Severity.WARNING,
                f"{label} is partitioned over one rank, of {context.about.world_size}",
                label="every rank keeps the whole model",
                why="the process group that it was partitioned over has one member",
                advice=(Advice("Call `deepspeed.init_distributed()` before the model is built, and check its group."),),
            )
        elif sharded and 2 * sum(one.numel for one in sharded if one.persistent) > sum(one.numel for one in sharded):
            whole.weights = {number: None for number, weight in weights.items() if weight.persistent}
            limit = context.setting(model, "stage3_param_persistence_threshold") or 0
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
