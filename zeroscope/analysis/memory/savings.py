"""Changes that would lower a dry run's peak, each with an estimate.

A change is a function of one sample of memory. Applying it to every sample shows where the peak moves to, so a change
that empties backward gets no credit for a peak in the optimizer's step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.memory.facts import MemoryFacts
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Call, EngineName, Kind, Memory, Phase, PhaseChange, Sample
from zeroscope.trace.run import Run

_SMALL_BUCKET = 50_000_000
_SMALL_PREFETCH = 10_000_000
_MOST_RANKS = 16
"""Times the present number."""


class Saving(NamedTuple):
    """A change to the job that lowers its memory."""

    text: str
    code: str
    apply: Callable[[Sample], Sample]


def peak_with(samples: Sequence[Sample], savings: Sequence[Saving]) -> int:
    for saving in savings:
        samples = [saving.apply(sample) for sample in samples]
    return max(sample.device.total for sample in samples)


def _with(sample: Sample, **sizes: float) -> Sample:
    parts = {name: max(int(size), 0) for name, size in sizes.items()}
    return structs.replace(sample, device=structs.replace(sample.device, **parts))


class Savings:
    """The changes that suit one run, the least costly first."""

    def __init__(self, context: Context, run: Run) -> None:
        self._context, self._run = context, run
        facts = context.tracker(MemoryFacts)
        self.samples, self._layers = facts.samples, max((footprint.layers for footprint in facts.footprints), default=0)
        weights = [weight for weight in run.catalog.parameters if not weight.replaced]
        trained = max(
            (weight for weight in weights if weight.trainable), key=lambda weight: weight.nbytes, default=None
        )
        self._model = trained.model if trained else -1
        self._weights = [weight for weight in weights if weight.model == self._model]
        found = context.engine_of(self._model)
        self._stage = found[1].stage if found and found[1].name == EngineName.DEEPSPEED else -1
        self._is_fsdp2 = trained is not None and trained.system is System.FSDP2
        self._is_sharded = trained is not None and trained.capabilities.gathers
        self._config = context.config(self._model) if self._stage >= 0 else {}
        self._largest = max((weight.nbytes for weight in self._weights), default=0)
        in_forward = [sample for sample in self.samples if sample.phase is Phase.FORWARD] or self.samples
        self._idle_buffers = min((sample.device.buffers for sample in in_forward), default=0)
        self._idle_gradients = min((sample.device.gradients for sample in in_forward), default=0)

    def changes(self) -> list[Saving]:
        return [
            *self._bucket(), *self._prefetch(), *self._checkpointing(), *self._batch(), *self._sharding(),
            *self._sharded_building(), *self._offload(),
        ]  # fmt: skip

    def _recomputes(self) -> bool:
        rank, details = self._run.ranks[0], self._run.catalog.details
        phases, entries = rank.positions(Kind.PHASE), rank.positions(Kind.ENTER)
        backward = [code for code, detail in enumerate(details) if detail == PhaseChange(Phase.BACKWARD)]
        forward = [code for code, detail in enumerate(details) if isinstance(detail, Call) and not detail.backward]
        calls = entries[np.isin(rank.rows["detail"][entries], forward)]
        in_backward = np.append(False, np.isin(rank.rows["detail"][phases], backward))
        return bool(in_backward[np.searchsorted(phases, calls)].any())

    def _checkpointing(self) -> Iterator[Saving]:
        """Backward holds one layer's activations at a time, and begins with none."""
        inside = max((sample.in_layers for sample in self.samples), default=0)
        if self._layers < 2 or not any(sample.phase is Phase.BACKWARD for sample in self.samples) or self._recomputes():
            return

        def apply(sample: Sample) -> Sample:
            kept = 0 if sample.in_layers > inside * 0.999 else min(sample.in_layers, inside // self._layers)
            lighter = _with(sample, activations=sample.device.activations - sample.in_layers + kept)
            return structs.replace(lighter, in_layers=kept)

        is_transformers = any(frame.is_in("transformers") for frame in self._run.catalog.frames)
        code = "model.gradient_checkpointing_enable()" if is_transformers else (
            "x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)"
        )  # fmt: skip
        yield Saving("Checkpoint each layer, at the cost of a second forward", code, apply)

    def _batch(self) -> Iterator[Saving]:
        size = self._config.get("train_micro_batch_size_per_gpu")
        rank, catalog = self._run.ranks[0], self._run.catalog
        firsts = [
            event.detail.shapes[0][0]
            for event in self._run.events(rank, rank.positions(Kind.ENTER)[:1])
            if isinstance(event.detail, Call) and event.detail.shapes and len(event.detail.shapes[0]) > 1
        ]
        if not catalog.modules or not firsts or firsts[0] < 2 or (type(size) is int and firsts[0] % max(size, 1)):
            return
        size = size if type(size) is int else firsts[0]
        if size > 1:
            yield Saving(
                f"Lower the micro-batch from {size:,} to 1, and accumulate {size:,} times as many",
                "",
                lambda sample: _with(sample, activations=sample.device.activations / size),
            )

    def _bucket(self) -> Iterator[Saving]:
        elements = self._context.setting(self._model, "reduce_bucket_size") or 0
        held = max((detail.buffers for detail in self._run.catalog.details if isinstance(detail, Memory)), default=0)
        if self._stage < 2 or elements <= _SMALL_BUCKET:
            return
        saved = held * (1 - _SMALL_BUCKET / elements)

        def apply(sample: Sample) -> Sample:
            buffers = sample.device.buffers
            return _with(sample, buffers=buffers - saved) if buffers >= held else sample

        yield Saving("Reduce gradients in smaller buckets", f'"reduce_bucket_size": {_SMALL_BUCKET:_}', apply)

    def _prefetch(self) -> Iterator[Saving]:
        if self._stage != 3:
            return
        itemsize = max(weight.itemsize for weight in self._weights)
        needed = (
            sum(weight.nbytes for weight in self._weights if weight.persistent)
            + self._largest
            + _SMALL_PREFETCH * itemsize
        )
        yield Saving(
            "Keep fewer weights gathered, at the cost of more traffic",
            f'"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": {_SMALL_PREFETCH:_}',
            lambda sample: _with(sample, gathered=min(sample.device.gathered, needed)),
        )

    def _divided(self, times: float, stage: int) -> Callable[[Sample], Sample]:
        """What a stage shards, over `times` as many ranks. The step's temporary tensors go with the state."""

        def apply(sample: Sample) -> Sample:
            parts, in_step = sample.device, sample.phase is Phase.OPTIMIZER
            sharded = parts.gradients if in_step or self._stage != 3 else min(parts.gradients, self._idle_gradients)
            temporary = max(parts.buffers - self._idle_buffers, 0) * in_step
            share = 1 - 1 / times
            return _with(
                sample,
                optimizer=parts.optimizer / times,
                buffers=parts.buffers - temporary * share,
                gradients=parts.gradients - sharded * share * (stage >= 2 or in_step),
                parameters=parts.parameters / (times if stage == 3 and not self._is_whole(sample) else 1),
            )

        return apply

    def _is_whole(self, sample: Sample) -> bool:
        """The model is on the device, and not yet partitioned."""
        whole = sum(weight.nbytes for weight in self._weights)
        return self._stage == 3 and sample.phase is Phase.SETUP and sample.device.parameters > 0.75 * whole

    def more_ranks(self) -> Iterator[Saving]:
        ranks, stage = self._run.about.world_size, 3 if self._is_sharded else self._stage
        times = 2
        while stage >= 1 and times <= _MOST_RANKS:
            yield Saving(f"Train on {ranks * times:,} ranks", "", self._divided(times, stage))
            times *= 2

    def _sharding(self) -> Iterator[Saving]:
        ranks = self._run.about.world_size
        if self._is_sharded or ranks == 1 or not self._weights or any(weight.shards > 1 for weight in self._weights):
            return
        whole = sum(weight.nbytes for weight in self._weights)
        share = sum(weight.nbytes for weight in self._weights if weight.trainable) / ranks

        def apply(sample: Sample) -> Sample:
            lighter = self._divided(ranks, 3)(sample) if self._stage < 1 else sample
            in_step = sample.phase is Phase.OPTIMIZER
            return _with(
                lighter,
                parameters=sample.device.parameters - max(min(sample.device.parameters, whole) - whole / ranks, 0),
                gradients=max(lighter.device.gradients, share) if in_step else share + self._largest,
                gathered=0 if in_step else min(whole, 2 * self._largest + 2_000_000_000),
            )

        code = '"zero_optimization": {"stage": 3}' if self._stage >= 0 else "fully_shard(layer)  # each, then the model"
        yield Saving("Shard the weights and their gradients as well", code, apply)

    def _sharded_building(self) -> Iterator[Saving]:
        ranks = self._run.about.world_size

        def apply(sample: Sample) -> Sample:
            parameters = sample.device.parameters
            return _with(sample, parameters=parameters / ranks + self._largest) if self._is_whole(sample) else sample

        if ranks > 1 and any(map(self._is_whole, self.samples)):
            yield Saving(
                "Partition the model as it is built, so that it is never whole. For Transformers, make the "
                "`TrainingArguments` or an `HfDeepSpeedConfig` first; otherwise build it in this block",
                "with deepspeed.zero.Init(config_dict_or_path=config):",
                apply,
            )

    def _offload(self) -> Iterator[Saving]:
        def without_optimizer(sample: Sample) -> Sample:
            parts, in_backward = sample.device, sample.phase is Phase.BACKWARD
            in_flight = parts.gradients - self._idle_gradients if self._stage == 3 else parts.gradients
            in_flight = in_flight if self._stage in (1, 3) else min(in_flight, self._largest)
            buffers = min(parts.buffers, self._idle_buffers) if sample.phase is Phase.OPTIMIZER else parts.buffers
            return _with(sample, optimizer=0, gradients=in_flight * in_backward, buffers=buffers)

        def without_shards(sample: Sample) -> Sample:
            return sample if self._is_whole(sample) else _with(sample, parameters=0)

        zero = self._config.get("zero_optimization")
        places = (
            {name: value for name, value in zero.items() if isinstance(value, dict)} if isinstance(zero, dict) else {}
        )
        offloaded = {name for name, value in places.items() if value.get("device", "none") != "none"}
        if self._stage >= 1 and "offload_optimizer" not in offloaded:
            yield Saving(
                "Keep the optimizer on the host, with DeepSpeed's own `AdamW` as the `optimizer` in its configuration",
                '"offload_optimizer": {"device": "cpu"}',
                without_optimizer,
            )
        if self._stage == 3 and "offload_param" not in offloaded:
            yield Saving("Keep the shards on the host", '"offload_param": {"device": "cpu"}', without_shards)
        if self._is_fsdp2:
            yield Saving(
                "Keep the shards, their gradients and the optimizer on the host",
                "fully_shard(..., offload_policy=CPUOffloadPolicy())",
                lambda sample: without_shards(without_optimizer(sample)),
            )
