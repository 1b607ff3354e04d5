"""DeepSpeed at stage 0, with what a program written for a higher stage asks of it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from zeroscope.capture.identity import IdentityTable
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.twin.unsharded.accelerate import transformers_would_shard
from zeroscope.simulate.twin.unsharded.broadcasting import broadcast
from zeroscope.simulate.twin.unsharded.deepspeed_accessors import Accessors
from zeroscope.simulate.twin.unsharded.deepspeed_checkpoints import Checkpoints
from zeroscope.simulate.twin.unsharded.deepspeed_stage_zero import StageZero, configured_stage
from zeroscope.simulate.twin.unsharded.shard_access import add_attributes, reads_shard, replaced_by
from zeroscope.simulate.twin.values.observer import Reference
from zeroscope.trace.twin_notes import HANDLES_SHARDS

_KEPT_SETTINGS = ("stage3_gather_16bit_weights_on_model_save", "gather_16bit_weights_on_model_save")
_LOSSY_SETTINGS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
    "zenflow",
)


def switch_off(patches: Patches, checking: Reference) -> None:
    _Twin(patches, checking)


class _Twin:
    def __init__(self, patches: Patches, checking: Reference) -> None:
        from deepspeed.runtime import config
        from deepspeed.runtime.engine import DeepSpeedEngine
        from deepspeed.runtime.zero import partition_parameters
        from deepspeed.runtime.zero.partition_parameters import GatheredParameters, Init

        self._patches, self._checking = patches, checking
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()
        self._partitioned: IdentityTable[tuple[int, Any]] = IdentityTable()
        """The weights that ZeRO-3 would have, each with its number and its process group."""
        self._count = 0
        wrap = patches.wrap
        wrap(config, "get_zero_config", self._at_stage_0)
        wrap(config, "get_tensor_parallel_config", self._unsliced, optional=True)
        wrap(Init, "_zero_init_param", replaced_by(self._zero_init_param))
        # Older releases word a log line of `zero.Init` from the attributes that partitioning gives.
        wrap(partition_parameters, "debug_param2name_id_shape", replaced_by(lambda _: ""), optional=True)
        wrap(GatheredParameters, "__init__", self._gathering)
        wrap(GatheredParameters, "__exit__", self._scattering)
        wrap(DeepSpeedEngine, "__init__", self._initializing)
        StageZero(patches)
        Checkpoints(patches)
        for name in ("_consolidated_16bit_state_dict", "_zero3_consolidated_16bit_state_dict"):
            wrap(DeepSpeedEngine, name, replaced_by(_whole_state), optional=True)
        for name in ("offload_states", "reload_states"):
            wrap(DeepSpeedEngine, name, replaced_by(lambda *_, **__: None), optional=True)
        Accessors(patches, checking, self._engines)
        self._add_attributes()

    def _at_stage_0(self, original: Function) -> Function:
        def get_zero_config(settings: dict[str, Any]) -> Any:
            zero = settings.get("zero_optimization")
            zero = zero if isinstance(zero, dict) else {}
            for name in filter(zero.get, _LOSSY_SETTINGS):
                self._checking.cannot_reproduce(f"`{name}` changes values by more than rounding")
            return original({"zero_optimization": {name: zero[name] for name in _KEPT_SETTINGS if name in zero}})

        return get_zero_config

    def _unsliced(self, original: Function) -> Function:
        def get_tensor_parallel_config(settings: dict[str, Any]) -> Any:
            if getattr(original(settings), "autotp_size", 0) > 1:
                self._checking.has_tensor_parallelism = True
                self._checking.cannot_reproduce("AutoTP splits fused weights in ways that zeroscope does not follow")
            return original({})

        return get_tensor_parallel_config

    def _adopt(self, tensor: Any, group: Any) -> None:
        self._count += 1
        self._partitioned.put(tensor, (self._count, group))

    def _entry(self, tensor: Any) -> tuple[int, Any] | None:
        if (
            self._partitioned.get(tensor) is None
            and isinstance(tensor, torch.nn.Parameter)
            and transformers_would_shard()
        ):
            self._adopt(tensor, None)
        return self._partitioned.get(tensor)

    def _broadcast_from(self, tensor: Any, rank: int) -> None:
        broadcast(tensor, self._partitioned.by_id[id(tensor)][1], rank)

    def _zero_init_param(self, init: Any, tensor: Any) -> None:
        """All that is left of `zero.Init`: its dtype, its device, and that every rank gets rank 0's values."""
        if self._partitioned.get(tensor) is None and not tensor.is_meta:
            self._adopt(tensor, init.ds_process_group)
            self._broadcast_from(tensor, 0)

    def _gathering(self, original: Function) -> Function:
        def initialize(
            block: Any, params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
        ) -> None:
            listed = list(params) if isinstance(params, Iterable) and not torch.is_tensor(params) else [params]
            original(block, listed, modifier_rank, fwd_module, False)
            members = {entry[0]: tensor for tensor in listed if (entry := self._entry(tensor))}
            block.modified = (
                [members[number] for number in sorted(members)] if enabled and modifier_rank is not None else []
            )
            block.modifier = modifier_rank

        return initialize

    def _scattering(self, original: Function) -> Function:
        def leave(block: Any, *failure: Any) -> None:
            if failure[0] is not None:
                return
            for tensor in block.modified:
                self._broadcast_from(tensor, block.modifier)

        return leave

    def _initializing(self, original: Function) -> Function:
        def initialize(engine: Any, *args: Any, **kwargs: Any) -> None:
            original(engine, *args, **kwargs)
            self._engines.add(engine)
            if configured_stage(engine) == 3:
                for tensor in engine.module.parameters():
                    if self._partitioned.get(tensor) is None:
                        self._adopt(tensor, engine.data_parallel_group)
            if "Muon" in type(engine.basic_optimizer).__name__ and engine.client_optimizer is None:
                self._checking.cannot_reproduce("under ZeRO, DeepSpeed's Muon changes the gradients before the step")
            if engine.pipeline_parallelism:
                self._checking.cannot_reproduce("the unsharded run still uses pipeline parallelism")

        return initialize

    def _add_attributes(self) -> None:
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        checking = self._checking

        def if_partitioned(name: str, answer: Function) -> Function:
            def get(tensor: Any) -> Any:
                if self._entry(tensor) is None:
                    raise AttributeError(f"'Parameter' object has no attribute {name!r}")
                return answer(tensor)

            return get

        def status(_: Any) -> Any:
            """So that a program gathers what it would have gathered, and a modifier's values reach every rank."""
            checking.cannot_reproduce_printing(HANDLES_SHARDS)
            return ZeroParamStatus.NOT_AVAILABLE

        answers: dict[str, Function] = {
            "ds_id": lambda tensor: self._partitioned.by_id[id(tensor)][0] - 1,
            "ds_shape": lambda tensor: tensor.shape,
            "ds_numel": lambda tensor: tensor.numel(),
            "ds_status": status,
            "ds_active_sub_modules": lambda _: set(),
            "ds_persist": reads_shard(checking, lambda _: False),
            "ds_tensor": reads_shard(checking, lambda tensor: tensor.data.view(-1)),
            "ds_summary": reads_shard(checking, lambda _: dict),
            "all_gather": lambda _: lambda *_, **__: None,
            "partition": lambda _: lambda *_, **__: None,
        }
        answers = {name: if_partitioned(name, answer) for name, answer in answers.items()}
        add_attributes(self._patches, torch.nn.Parameter, answers)


def _whole_state(engine: Any, exclude_frozen_parameters: bool = False) -> Any:
    if dist.get_rank() != 0:
        return None
    weights = engine.module.named_parameters(remove_duplicate=False)
    frozen = {name for name, weight in weights if not weight.requires_grad}
    copies: dict[int, Any] = {}  # Tied weights stay tied.
    return {
        name: copies.setdefault(id(tensor), tensor.detach().to("cpu", copy=True))
        for name, tensor in engine.module.state_dict(keep_vars=True).items()
        if not (exclude_frozen_parameters and name in frozen)
    }
