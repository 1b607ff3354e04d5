"""DeepSpeed engines: their making, their configuration, their steps and their checkpoints."""

from __future__ import annotations

import json
import sys
import weakref
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from torch.compiler import is_compiling

from zeroscope.capture.calls import Calls
from zeroscope.capture.holders import Holder, Holders
from zeroscope.capture.models import slots
from zeroscope.capture.patches import Function
from zeroscope.capture.probe import Probe
from zeroscope.capture.uses.disguise import unreported
from zeroscope.capture.uses.watch import Watch
from zeroscope.capture.weight import REPLICATED, Weight
from zeroscope.capture.zero import optimizer as kept
from zeroscope.capture.zero.hooks import Hooks
from zeroscope.capture.zero.parameters import Parameters
from zeroscope.trace.catalog import StackId, System
from zeroscope.trace.events import Cause, Engine, Fate, Memory, Phase, WriteFate

_SETTINGS = {
    "stage3_param_persistence_threshold": "param_persistence_threshold",
    "stage3_model_persistence_threshold": "model_persistence_threshold",
    "stage3_max_reuse_distance": "max_reuse_distance",
    "stage3_max_live_parameters": "max_live_parameters",
    "stage3_prefetch_bucket_size": "prefetch_bucket_size",
    "stage3_gather_16bit_weights_on_model_save": "gather_16bit_weights_on_model_save",
    **{name: name for name in ("reduce_bucket_size", "overlap_comm", "reduce_scatter", "contiguous_gradients")},
}


def _configuration(engine: Any) -> str:
    """What the user gave, with the values that DeepSpeed took for the settings that matter here."""
    given, effective = engine._config._param_dict, engine._config.zero_config
    stage = int(engine.zero_optimization_stage())
    chosen = {key: name for key, name in _SETTINGS.items() if stage == 3 or not key.startswith("stage3")}
    zero = given.get("zero_optimization")
    zero = {**(zero if isinstance(zero, dict) else {}), "stage": stage}
    zero.update({key: getattr(effective, name) for key, name in chosen.items() if hasattr(effective, name)})
    merged = {**given, "zero_optimization": zero, "gradient_accumulation_steps": engine.gradient_accumulation_steps()}
    return json.dumps(merged, default=str, skipkeys=True)


class Engines:
    def __init__(self, probe: Probe, calls: Calls, holders: Holders, watch: Watch) -> None:
        self._probe = probe
        self._holders = holders
        self._watch = watch
        self._held: weakref.WeakKeyDictionary[Any, Holder] = weakref.WeakKeyDictionary()
        self._parameters = Parameters(probe, watch)
        Hooks(probe, self._parameters)
        kept.name_reductions(probe)
        wrap = probe.patches.wrap
        wrap(DeepSpeedEngine, "__init__", self._initializing)
        wrap(DeepSpeedEngine, "forward", self._forwarding)
        wrap(DeepSpeedEngine, "backward", calls.as_backward)
        wrap(DeepSpeedEngine, "_take_model_step", self._stepping)
        wrap(DeepSpeedEngine, "load_checkpoint", self._loading)
        for name in ("save_checkpoint", "save_16bit_model", "_zero3_consolidated_16bit_state_dict"):
            wrap(DeepSpeedEngine, name, probe.caused_by(Cause.CHECKPOINT), optional=True)

    def _initializing(self, original: Function) -> Function:
        probe = self._probe

        def initialize(engine: Any, *args: Any, **kwargs: Any) -> None:
            model = kwargs["model"] if "model" in kwargs else args[1]
            stack = probe.stacks.take(sys._getframe(1))
            probe.models.claim(model)
            probe.models.settle()
            for *_, tensor in slots(model):  # now, as a move to the device or a cast gives them other memory
                if (weight := probe.models.weights.get(tensor)) is not None and weight.layout.system is System.PLAIN:
                    self._watch.elders.note(weight, tensor)
            self._parameters.stack = stack
            try:
                with probe.because(Cause.INITIALIZE):
                    original(engine, *args, **kwargs)
            finally:
                self._parameters.stack = None
                probe.models.touch(model)
            self._watch.adopt_elders()
            self._hold(engine, stack)

        return initialize

    def _hold(self, engine: Any, stack: StackId) -> None:
        probe, model, stage = self._probe, engine.module, int(engine.zero_optimization_stage())
        probe.models.settle()
        holder = self._held[engine] = Holder(self._holders, "the DeepSpeed engine", model, stack, gathers=stage == 3)
        shards = kept.Shards(engine.optimizer) if stage == 3 and engine.optimizer is not None else None
        for weight in holder.weights:
            if stage == 3:
                weight.engine, weight.optimizer, weight.updated = holder, shards, False
            elif weight.layout.system is System.PLAIN:
                weight.layout = REPLICATED
        probe.journal.fact(Engine("DeepSpeed", probe.models.number(model), stage, _configuration(engine)), stack)
        if "PipelineEngine" in {base.__name__ for base in type(engine).__mro__}:
            probe.blind(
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
        probe = self._probe

        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            holder = self._held.get(engine)
            if holder is None:
                return original(engine, *args, **kwargs)
            stack = probe.stacks.take(sys._getframe(1))
            holder.check()
            probe.enter_phase(Phase.OPTIMIZER, stack)
            for weight in holder.weights:
                if weight.updated:
                    self._compare_with_master(weight, stack)
            measured = self._gradient_bytes(engine) if engine.global_steps < kept.MEASURED_STEPS else None
            self._parameters.stack = stack
            try:
                with probe.because(Cause.STEP):
                    result = original(engine, *args, **kwargs)
            finally:
                self._parameters.stack = None
            for weight in holder.weights:
                weight.changes += probe.journal.catalog.parameters[weight.id].trainable
            if measured is not None:
                self._tell_memory(engine, holder, measured, stack)
            probe.stepped(engine)
            return result

        return step

    def _compare_with_master(self, weight: Weight, stack: StackId) -> None:
        """The step ends by copying the master over the shard, whatever a gather had put there."""
        weight.updated = False
        shard, master = weight.local("weight"), weight.local("master")
        if master is not None and shard.shape == master.shape:
            size = weight.shard().stop - weight.shard().start
            ours, theirs = shard[:size], master[:size].to(shard)
            if ((ours != theirs) & ~ours.isnan()).any():
                self._probe.journal.fact(WriteFate(Fate.OVERWRITTEN, Cause.STEP), stack, weight.id)

    def _gradient_bytes(self, engine: Any) -> int:
        with self._probe.looking(), unreported():
            return kept.gradient_bytes(engine)

    def _tell_memory(self, engine: Any, holder: Holder, gradients: int, stack: StackId) -> None:
        seen: set[int] = set()
        with self._probe.looking(), unreported():
            # A persistent weight is gathered again by the step, and then lies beside its shard.
            whole = [tensor.data for *_, tensor in slots(engine.module)]
            weights = kept.bytes_in([whole, [weight.local("weight") for weight in holder.weights]], seen)
        master = kept.bytes_in(kept.masters(engine.optimizer), seen)
        state = kept.bytes_in(kept.states(engine.optimizer), seen)
        module = self._probe.models.node(engine.module).id
        self._probe.journal.fact(Memory(module, weights, gradients, master, state, kept.bucket_bytes(engine)), stack)

    def _loading(self, original: Function) -> Function:
        probe = self._probe

        def load(engine: Any, *args: Any, **kwargs: Any) -> Any:
            with probe.because(Cause.CHECKPOINT):
                result = original(engine, *args, **kwargs)
            for weight in self._held[engine].weights if result[0] is not None and engine in self._held else ():
                weight.changes += 1
                weight.updated = False
                probe.journal.fact(WriteFate(Fate.LOADED, Cause.CHECKPOINT), probe.stacks.take(), weight.id)
            return result

        return load
