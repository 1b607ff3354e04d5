"""DeepSpeed engines: their making, their configuration, their steps and their checkpoints."""

from __future__ import annotations

import json
import sys
import weakref
from contextlib import nullcontext
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from torch.compiler import is_compiling
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from zeroscope.capture.adapters.deepspeed import optimizer as kept
from zeroscope.capture.adapters.deepspeed.gradients import Ledgers
from zeroscope.capture.adapters.deepspeed.hooks import Hooks
from zeroscope.capture.adapters.deepspeed.layout import layout_of
from zeroscope.capture.adapters.deepspeed.parameters import Parameters
from zeroscope.capture.adapters.deepspeed.replicas import Replicas
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import Calls
from zeroscope.capture.model.parameter import WHOLE, Weight
from zeroscope.capture.model.registry import slots
from zeroscope.capture.model.replacements import Replacements, WrappedModel
from zeroscope.capture.training.updates import Updates
from zeroscope.capture.uses.torch_function import UseTracer
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import (
    without_tracing,
)
from zeroscope.trace.catalog import StackId
from zeroscope.trace.events import Cause, Engine, EngineName, Fate, Memory, Phase, WriteFate

_SETTINGS = {
    "stage3_param_persistence_threshold": "param_persistence_threshold",
    "stage3_model_persistence_threshold": "model_persistence_threshold",
    "stage3_max_reuse_distance": "max_reuse_distance",
    "stage3_max_live_parameters": "max_live_parameters",
    "stage3_prefetch_bucket_size": "prefetch_bucket_size",
    "stage3_gather_16bit_weights_on_model_save": "gather_16bit_weights_on_model_save",
    **{name: name for name in ("reduce_bucket_size", "overlap_comm", "reduce_scatter", "contiguous_gradients")},
}
_SEARCH_EVERY = 16
"""Light steps. The search is for weights that were swapped behind the registration hooks' back."""


def _configuration(engine: Any) -> str:
    """What the user gave, with the values that DeepSpeed took for the settings that matter here."""
    given, effective = engine._config._param_dict, engine._config.zero_config
    stage = int(engine.zero_optimization_stage())
    chosen = {key: name for key, name in _SETTINGS.items() if stage == 3 or not key.startswith("stage3")}
    zero = given.get("zero_optimization")
    zero = {**(zero if isinstance(zero, dict) else {}), "stage": stage}
    zero.update({key: getattr(effective, name) for key, name in chosen.items() if hasattr(effective, name)})
    merged = {**given, "zero_optimization": zero}
    merged.update({name: getattr(engine, name)() for name in ("gradient_accumulation_steps", "gradient_clipping")})
    return json.dumps(merged, default=str, skipkeys=True)


def _updated(weights: list[Weight]) -> list[Weight]:
    """Those in whose shards a gather has stored new values since this was last asked."""
    found = [weight for weight in weights if getattr(weight.layout, "updated", False)]
    for weight in found:
        layout_of(weight).updated = False
    return found


class Engines:
    def __init__(
        self,
        context: Context,
        calls: Calls,
        replacements: Replacements,
        tracer: UseTracer,
        collectives: Collectives,
        updates: Updates,
    ) -> None:
        self._flat_steps = updates.flat_steps
        self._context = context
        self._replacements = replacements
        self._tracer = tracer
        self._held: weakref.WeakKeyDictionary[Any, WrappedModel] = weakref.WeakKeyDictionary()
        self._parameters = Parameters(context, tracer)
        Hooks(context, self._parameters)
        kept.name_reductions(context)
        context.master_parts.append(self._master_parts)
        wrap = context.patches.wrap
        wrap(DeepSpeedEngine, "__init__", self._initializing)
        wrap(DeepSpeedEngine, "forward", self._forwarding)
        wrap(DeepSpeedEngine, "backward", calls.as_backward)
        self._ledgers = Ledgers(context)
        self._replicas = Replicas(context, tracer, collectives)
        wrap(DeepSpeedEngine, "_take_model_step", self._stepping)
        wrap(DeepSpeedEngine, "load_checkpoint", self._loading)
        for name in ("save_checkpoint", "save_16bit_model", "_zero3_consolidated_16bit_state_dict"):
            context.wrap_if_there(
                DeepSpeedEngine,
                name,
                context.caused_by(Cause.CHECKPOINT),
                "which gathers are made to save a checkpoint",
            )

    def _master_parts(self, master: Any) -> list[tuple[Any, int, int, int]]:
        return [part for engine in list(self._held) for part in kept.master_parts(engine.optimizer, master)]

    def _initializing(self, original: Function) -> Function:
        context = self._context

        def initialize(engine: Any, *args: Any, **kwargs: Any) -> None:
            model = kwargs["model"] if "model" in kwargs else args[1]
            stack = context.stacks.take(sys._getframe(1))
            context.models.own_tree(model)
            context.models.refresh()
            if isinstance(optimizer := kwargs.get("optimizer"), Optimizer):  # while it still has the model's weights
                self._replacements.check_optimizer(optimizer)
            for *_, tensor in slots(model):  # now, as a move to the device or a cast gives them other memory
                if (weight := context.models.weights.get(tensor)) is not None and weight.layout is WHOLE:
                    self._tracer.early_aliases.note(weight, tensor)
            with context.inspecting():
                shapes = {name: tuple(tensor.shape) for name, *_, tensor in slots(model) if not is_lazy(tensor)}
            self._parameters.stack = stack
            try:
                with context.because(Cause.INITIALIZE):
                    original(engine, *args, **kwargs)
            finally:
                self._parameters.stack = None
                context.models.mark_changed(model)
            self._tracer.trace_early_aliases()
            self._hold(engine, shapes, stack)

        return initialize

    def _hold(self, engine: Any, shapes: dict[str, tuple[int, ...]], stack: StackId) -> None:
        context, model, stage = self._context, engine.module, int(engine.zero_optimization_stage())
        context.models.refresh()
        holder = self._held[engine] = WrappedModel(
            self._replacements, "the DeepSpeed engine", model, stack, gathers=stage == 3
        )
        shards = kept.Shards(engine.optimizer) if stage == 3 and engine.optimizer is not None else None
        if stage == 3:
            for weight in holder.weights:
                weight.engine, weight.optimizer = holder, shards
            _updated(holder.weights)
        if stage < 3:
            self._replicas.hold(engine, holder.weights, shapes, stack)
        self._ledgers.add(engine, holder.weights, stack)
        context.recorder.fact(
            Engine(EngineName.DEEPSPEED, context.models.number(model), stage, _configuration(engine)), stack
        )
        if "PipelineEngine" in {base.__name__ for base in type(engine).__mro__}:
            context.not_seen(
                "pipeline parallelism: its schedule and the stages' weights were not checked against each other"
            )

    def _forwarding(self, original: Function) -> Function:
        """Older releases fail on a swapped layer before the model itself is called."""

        def forward(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and (holder := self._held.get(engine)) is not None:
                holder.check_if_edited()
            return original(engine, *args, **kwargs)

        return forward

    def _stepping(self, original: Function) -> Function:
        context = self._context

        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            holder = self._held.get(engine)
            if holder is None:
                return original(engine, *args, **kwargs)
            stack = context.stacks.take(sys._getframe(1))
            if context.light.is_light and context.recorder.step % _SEARCH_EVERY:
                holder.check_if_edited()
            else:
                holder.check()
            context.enter_phase(Phase.OPTIMIZER, stack)
            for weight in _updated(holder.weights):
                self._compare_with_master(weight, stack)
            self._replicas.before_update(engine, stack)
            if (ledger := self._ledgers.of.get(engine)) is not None:
                ledger.before_update(stack)
            first = ledger.trained if ledger and not ledger.updates else []
            if first:
                context.light.go_full()
            measured = self._gradient_bytes(engine) if engine.global_steps < kept.MEASURED_STEPS else None
            self._parameters.stack = stack
            try:
                with (
                    context.because(Cause.STEP),
                    self._flat_steps.watching(engine.basic_optimizer, first) if first else nullcontext(),
                    context.light.unwatched(stack),
                ):
                    result = original(engine, *args, **kwargs)
            finally:
                self._parameters.stack = None
            described = context.recorder.catalog.parameters
            for weight in holder.weights:
                weight.changes += described[weight.id].trainable
            if ledger is not None:
                ledger.after_update(stack, bool(getattr(engine.optimizer, "overflow", False)))
            if measured is not None:
                self._record_memory(engine, holder, measured, stack)
            context.stepped(engine)
            return result

        return step

    def _compare_with_master(self, weight: Weight, stack: StackId) -> None:
        """The step ends by copying the master over the shard, whatever a gather had put there."""
        shard, master = weight.local("weight"), weight.local("master")
        if master is not None and shard.shape == master.shape:
            size = weight.shard().stop - weight.shard().start
            ours, theirs = shard[:size], master[:size].to(shard)
            if ((ours != theirs) & ~ours.isnan()).any():
                self._context.recorder.fact(WriteFate(Fate.OVERWRITTEN, Cause.STEP), stack, weight.id)

    def _gradient_bytes(self, engine: Any) -> int:
        with self._context.inspecting(), without_tracing():
            return kept.gradient_bytes(engine)

    def _record_memory(self, engine: Any, holder: WrappedModel, gradients: int, stack: StackId) -> None:
        seen: set[int] = set()
        with self._context.inspecting(), without_tracing():
            # A persistent weight is gathered again by the step, and then lies beside its shard.
            whole = [tensor.data for *_, tensor in slots(engine.module)]
            weights = kept.bytes_in([whole, [weight.local("weight") for weight in holder.weights]], seen)
        master = kept.bytes_in(kept.masters(engine.optimizer), seen)
        state = kept.bytes_in(kept.states(engine.optimizer), seen)
        module = self._context.models.node(engine.module).id
        self._context.recorder.fact(Memory(module, weights, gradients, master, state, kept.bucket_bytes(engine)), stack)

    def _loading(self, original: Function) -> Function:
        context = self._context

        def load(engine: Any, *args: Any, **kwargs: Any) -> Any:
            with context.because(Cause.CHECKPOINT):
                result = original(engine, *args, **kwargs)
            if result[0] is not None and engine in self._held:
                _updated(self._held[engine].weights)
                for weight in self._held[engine].weights:
                    weight.changes += 1
                    context.recorder.fact(WriteFate(Fate.LOADED, Cause.CHECKPOINT), context.stacks.take(), weight.id)
            return result

        return load
