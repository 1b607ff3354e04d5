"""`not-sharded`: a model that is meant to be partitioned is not, or is never released."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from zeroscope.analysis.coverage import steps_of
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.memory.gathers import resident_models
from zeroscope.analysis.ranks.isolation import first_steps, may_share_training
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.systems.registry import PROVIDERS, provider_of_engine, providers_in
from zeroscope.formatting import bytes_text, ranks_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import FSDP1, Blind, Engine, Event, Reason, Unsharded
from zeroscope.trace.verdict import Advice, Severity

_TOY_BYTES = 100_000_000
"""Keeping less than this gathered costs no memory that matters."""
_LARGE_BYTES = 10_000_000_000
"""Eight ranks that each load so much take a good part of a machine's memory."""
_REASONS = {
    Reason.NEVER_RELEASED: (
        "gathered and never released",
        Severity.WARNING,
        because(FindingCause.NEVER_RELEASED),
        "",
    ),
    Reason.OUTSIDE_MODEL: (
        "used in forward without being part of the model",
        Severity.WARNING,
        because(FindingCause.MODULE_NOT_REGISTERED),
        "Keep layers in an `nn.ModuleList` or `nn.ModuleDict`. If this layer is meant to stay apart, freeze it.",
    ),
    Reason.ONE_UNIT: (
        "gathered all at once",
        Severity.WARNING,
        because(FindingCause.SINGLE_UNIT),
        "Call `fully_shard` on each of the model's blocks first, and then on the model.",
    ),
    Reason.LOADED_EARLY: (
        "loaded whole on every rank, and partitioned only later",
        Severity.WARNING,
        because(FindingCause.LOADED_BEFORE_REQUEST),
        "Make the `TrainingArguments` or the `Accelerator` before you call `from_pretrained`.",
    ),
    Reason.OUTSIDE_UNITS: (
        "left outside every FSDP2 unit",
        Severity.WARNING,
        because(FindingCause.OUTSIDE_UNITS),
        "Call `fully_shard` on the whole model as well, after its parts.",
    ),
}


class NotSharded(Rule):
    doc = KindDoc(
        "not-sharded",
        "A model meant to be partitioned is not, or is never released",
        "Sharding that does not happen raises no error: the model trains, and runs out of memory at a larger size. "
        "DeepSpeed ignores a misspelt `zero_optimization` key, and the `stage3_` settings below stage 3. A weight "
        "that is gathered by hand stays whole until somebody releases it. FSDP2 leaves alone the weights that no "
        "`fully_shard` call covers. The Trainer and accelerate fall back to DDP, and ranks that no process group "
        "joins each train a model of their own.\n\n"
        "Weights that stay resident because the configuration says so, by the persistence threshold, the reuse "
        "distance or the prefetch size, are a note. Under 100 MB, only `--format json` and the viewer show it.\n\n"
        "A model that `from_pretrained` loads before the `TrainingArguments` or the `Accelerator` is made is whole on "
        "every rank until training starts. That is a note, and from 10 GB a warning.",
        wrong="model.head.weight.all_gather()\nnorm = model.head.weight.norm()",
        right="with deepspeed.zero.GatheredParameters(model.head.weight):\n    norm = model.head.weight.norm()",
        messages=("CUDA out of memory",),
    )
    takes = (Unsharded, Engine)

    def see(self, event: Event) -> bool:
        detail = event.detail
        if isinstance(detail, Unsharded) and detail.parameters and detail.reason in _REASONS:
            self.by_cause[detail.reason, self.context.line(event.stack)].add(event, detail.parameters)
        elif isinstance(detail, Unsharded) and detail.reason is Reason.ASKED_FOR:
            self.by_cause[detail.reason, detail.system].add(event, ())
        elif isinstance(detail, Engine) and detail.module >= 0:
            self.by_cause["engine", detail.module].add(event, ())
        return False

    def drafts(self) -> Iterator[Draft]:
        unmet: list[Draft] = []
        for evidence in self.by_cause.values():
            detail = evidence.first.detail
            if isinstance(detail, Unsharded) and detail.reason is Reason.ASKED_FOR:
                unmet = [*unmet, *self._request(evidence, detail)]
            elif isinstance(detail, Unsharded):
                what, severity, why, advice = _REASONS[detail.reason]
                weights = [self.context.catalog.parameters[weight] for weight in evidence.weights]
                size = bytes_text(sum(weight.nbytes for weight in weights))
                when = " during forward and backward" if detail.reason is Reason.ONE_UNIT else ""
                if detail.reason is Reason.LOADED_EARLY and sum(weight.nbytes for weight in weights) < _LARGE_BYTES:
                    severity = Severity.NOTE
                yield self.make(
                    evidence,
                    severity,
                    f"{uses.subject(self.names(evidence))} {what}",
                    label=f"{size} are whole on each rank{when}",
                    why=why,
                    advice=(Advice(advice or PROVIDERS[weights[0].system].release_advice),),
                    minor=severity is Severity.NOTE and self._is_toy(list(evidence.weights)),
                )
            elif isinstance(detail, Engine) and (
                idle := provider_of_engine(detail.name).idle_engine(self.context, detail)
            ):
                severity, wording, numbers = idle
                minor = severity is Severity.NOTE and self._is_toy(numbers)
                yield self.worded(replace(evidence, weights=dict.fromkeys(numbers)), severity, wording, minor=minor)

        yield from unmet or self._trained_alone()
        yield from self._resident()

    def _resident(self) -> Iterator[Draft]:
        run = self.context.run
        if run is None or not run.ranks:
            return
        for event, numbers, _ in resident_models(run):
            weights, evidence = [self.context.catalog.parameters[number] for number in numbers], Evidence()
            evidence.add(event, numbers)
            if wording := PROVIDERS[weights[0].system].kept_resident(self.context, weights):
                yield self.worded(evidence, Severity.NOTE, wording, minor=self._is_toy(numbers))

    def _is_toy(self, weights: list[int]) -> bool:
        return sum(self.context.catalog.parameters[weight].nbytes for weight in weights) < _TOY_BYTES

    def _request(self, evidence: Evidence, request: Unsharded) -> Iterator[Draft]:
        """It is unmet once the program has trained, and the system has taken no model."""
        run, engines = self.context.run, [engine.name for _, engine in self.context.engines]
        if run is None or not any(map(steps_of, run.ranks)) or Blind(FSDP1) in run.catalog.details:
            return
        holding = [provider.engine or "" for provider in providers_in(run.catalog)]
        if any(name.startswith(request.system) for name in (*engines, *holding)):
            return
        first_step = first_steps(run)
        cause = FindingCause.OTHER_SYSTEM_TOOK_MODEL if engines else FindingCause.REQUEST_UNMET
        yield self.make(
            evidence if evidence.first.stack >= 0 or not first_step.firsts else first_step,
            Severity.ERROR,
            f"{request.system} was asked for, and the model trained without it",
            label="every rank keeps the whole model",
            why=because(cause, setting=request.by, system=request.system, other="".join(engines[:1])),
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
            why=because(FindingCause.NO_COMMUNICATION if in_groups else FindingCause.NO_PROCESS_GROUP),
            advice=(Advice(advice), Advice("If the program is meant for one process, run it with `-n 1`.")),
        )
