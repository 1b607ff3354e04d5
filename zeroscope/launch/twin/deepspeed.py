"""DeepSpeed at stage 0, with what a program written for a higher stage asks of it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.patches import Function, Patches
from zeroscope.capture.torch_compat import without_torch_function
from zeroscope.capture.values.checking import Checking
from zeroscope.launch.twin.shard_access import HANDLES_SHARDS, doubting, offer

_KEPT_SETTINGS = ("stage3_gather_16bit_weights_on_model_save", "gather_16bit_weights_on_model_save")
_LOSSY_SETTINGS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
    "zenflow",
)
_ACCESSORS = "deepspeed.utils.tensor_fragment"


def switch_off_in_accelerate(patches: Patches, checking: Checking) -> None:
    """Transformers and TRL ask accelerate's objects for the stage, and then take ZeRO-3's paths."""
    config = sys.modules["accelerate.utils.deepspeed"].HfDeepSpeedConfig

    def deny(original: Function) -> Function:
        def is_zero3(self: Any) -> bool:
            if original(self) and sys._getframe(1).f_code.co_name == "is_deepspeed_zero3_enabled":
                checking.redrawn_at_first_use()
            return False

        return is_zero3

    def on_plugin(module: Any) -> None:
        stage = property(
            lambda plugin: (
                vars(plugin).get("zero_stage") if "hf_ds_config" not in vars(plugin) or _is_building() else 0
            ),
            lambda plugin, value: vars(plugin).__setitem__("zero_stage", value),
        )
        patches.set(module.DeepSpeedPlugin, "zero_stage", stage)

    patches.wrap(config, "is_zero3", deny)
    patches.when_imported("accelerate.utils.dataclasses", on_plugin)


def _is_building() -> bool:
    return sys._getframe(2).f_code.co_name == "__post_init__"


def switch_off(patches: Patches, checking: Checking) -> None:
    _Twin(patches, checking)


class _Twin:
    def __init__(self, patches: Patches, checking: Checking) -> None:
        from deepspeed.runtime import config
        from deepspeed.runtime.engine import DeepSpeedEngine
        from deepspeed.runtime.zero.partition_parameters import GatheredParameters, Init

        self._patches, self._checking = patches, checking
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()
        self._entered: list[Any] = []
        """The engines that a backward of the program's own has reached."""
        self._partitioned: IdentityTable[tuple[int, Any]] = IdentityTable()
        """The weights that ZeRO-3 would have, each with its number and its process group."""
        self._count = 0
        wrap = patches.wrap
        wrap(config, "get_zero_config", self._at_stage_0)
        wrap(config, "get_tensor_parallel_config", self._unsliced, optional=True)
        wrap(Init, "_zero_init_param", lambda _: self._broadcast)
        wrap(GatheredParameters, "__init__", self._gathering)
        wrap(GatheredParameters, "__exit__", self._scattering)
        wrap(DeepSpeedEngine, "__init__", self._initializing)
        wrap(DeepSpeedEngine, "get_data_types", lambda original: lambda engine: original(engine)[:1] * 2)
        wrap(DeepSpeedEngine, "_take_model_step", self._stepping)
        wrap(DeepSpeedEngine, "_backward_prologue", self._entering_backward, optional=True)
        wrap(torch.autograd, "backward", self._finishing_backward)
        for name in ("_consolidated_16bit_state_dict", "_zero3_consolidated_16bit_state_dict"):
            wrap(DeepSpeedEngine, name, lambda _: _whole_state, optional=True)
        for name in ("offload_states", "reload_states"):
            wrap(DeepSpeedEngine, name, lambda _: lambda *_, **__: None, optional=True)
        self._replace_accessors()
        self._offer_attributes()

    def _at_stage_0(self, original: Function) -> Function:
        def get_zero_config(settings: dict[str, Any]) -> Any:
            zero = settings.get("zero_optimization")
            zero = zero if isinstance(zero, dict) else {}
            for name in filter(zero.get, _LOSSY_SETTINGS):
                self._checking.doubt(f"`{name}` changes values by more than rounding")
            return original({"zero_optimization": {name: zero[name] for name in _KEPT_SETTINGS if name in zero}})

        return get_zero_config

    def _unsliced(self, original: Function) -> Function:
        def get_tensor_parallel_config(settings: dict[str, Any]) -> Any:
            if getattr(original(settings), "autotp_size", 0) > 1:
                self._checking.slices = True
                self._checking.doubt("AutoTP cuts fused weights in ways that are not followed")
            return original({})

        return get_tensor_parallel_config

    def _adopt(self, tensor: Any, group: Any) -> None:
        self._count += 1
        self._partitioned.put(tensor, (self._count, group))

    def _broadcast_from(self, tensor: Any, rank: int) -> None:
        group = self._partitioned.by_id[id(tensor)][1]
        with without_torch_function():
            values = tensor.data.contiguous()
            dist.broadcast(
                values.view(-1).view(torch.uint8), dist.get_global_rank(group or dist.group.WORLD, rank), group
            )
            tensor.data.copy_(values)

    @property
    def _broadcast(self) -> Function:
        """All that is left of `zero.Init`: its dtype, its device, and that every rank gets the first one's values."""

        def zero_init_param(init: Any, tensor: Any) -> None:
            if self._partitioned.get(tensor) is None and not tensor.is_meta:
                self._adopt(tensor, init.ds_process_group)
                self._broadcast_from(tensor, 0)

        return zero_init_param

    def _gathering(self, original: Function) -> Function:
        def initialize(
            block: Any, params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
        ) -> None:
            listed = list(params) if isinstance(params, Iterable) and not torch.is_tensor(params) else [params]
            original(block, listed, modifier_rank, fwd_module, False)
            members = {entry[0]: tensor for tensor in listed if (entry := self._partitioned.get(tensor))}
            block.modified = [members[one] for one in sorted(members) if enabled and modifier_rank is not None]
            block.modifier = modifier_rank

        return initialize

    def _scattering(self, original: Function) -> Function:
        def leave(block: Any, *failure: Any) -> None:
            for tensor in block.modified if failure[0] is None else ():
                self._broadcast_from(tensor, block.modifier)

        return leave

    def _initializing(self, original: Function) -> Function:
        def initialize(engine: Any, *args: Any, **kwargs: Any) -> None:
            original(engine, *args, **kwargs)
            self._engines.add(engine)
            engine._support_torch_style_backward = True
            zero = engine._config._param_dict.get("zero_optimization")
            if isinstance(zero, dict) and zero.get("stage") == 3:
                for tensor in engine.module.parameters():
                    if self._partitioned.get(tensor) is None:
                        self._adopt(tensor, engine.data_parallel_group)
            if "Muon" in type(engine.basic_optimizer).__name__ and engine.client_optimizer is None:
                self._checking.doubt("ZeRO applies DeepSpeed's Muon to gradients before the step")
            if engine.pipeline_parallelism:
                self._checking.doubt("pipeline parallelism is not switched off")

        return initialize

    def _stepping(self, original: Function) -> Function:
        """As in plain PyTorch, what was written to a weight stays: its master copy follows it."""
        from zeroscope.capture.adapters.deepspeed.optimizer import master_of

        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            with without_torch_function(), torch.no_grad():
                for tensor in engine.module.parameters():
                    if (master := master_of(engine.optimizer, tensor)) is not None:
                        values = tensor.data.reshape(-1)
                        master.copy_(torch.where(master.to(values.dtype) == values, master, values.to(master.dtype)))
            return original(engine, *args, **kwargs)

        return step

    def _entering_backward(self, original: Function) -> Function:
        def prologue(engine: Any) -> Any:
            if not engine._running_engine_backward and engine not in self._entered:
                self._entered.append(engine)
            return original(engine)

        return prologue

    def _finishing_backward(self, original: Function) -> Function:
        """ZeRO reduces the gradients of `loss.backward()` in a hook. Stage 0 has none."""

        def backward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            while self._entered and torch._C._current_graph_task_id() == -1:
                if (engine := self._entered.pop()).basic_optimizer is not None:
                    engine._backward_epilogue()
            return result

        return backward

    def _engine_of(self, tensor: Any) -> Any:
        return next((one for one in self._engines if any(tensor is own for own in one.module.parameters())), None)

    def _stepped(self, tensor: Any) -> tuple[Any, Any, int]:
        """The inner optimizer, the tensor in which it steps a weight, and the weight's offset there."""
        from zeroscope.capture.adapters.deepspeed.optimizer import master_parts

        engine = self._engine_of(tensor)
        inner = getattr(engine, "basic_optimizer", None)
        for stepped in (one for group in getattr(inner, "param_groups", ()) for one in group["params"]):
            for member, _, offset, _ in master_parts(engine.optimizer, stepped):
                if member is tensor:
                    return inner, stepped, offset
        return inner, tensor, 0

    def _kept(self, tensor: Any, state: str | None = None) -> Any:
        """A view of a weight's master copy, or of a state of its optimizer."""
        inner, stepped, offset = self._stepped(tensor)
        kept = stepped if state is None else inner.state[stepped][state]
        return kept.data.view(-1)[offset : offset + tensor.numel()].view(tensor.shape)

    def _replace_accessors(self) -> None:
        def set_weight(param: Any, value: Any) -> None:
            self._kept(param).copy_(value.view(param.shape))
            param.data.copy_(value.view(param.shape))

        def get_gradient(param: Any) -> Any:
            return None if param.grad is None else param.grad.float()

        whole: dict[str, Function] = {
            "get_{}_fp32_param": lambda param: self._kept(param).float().clone(),
            "set_{}_fp32_param": set_weight,
            "get_{}_optimizer_state": lambda param, optim_state_key: self._kept(param, optim_state_key).clone(),
            "set_{}_optimizer_state": lambda param, value, optim_state_key: self._kept(param, optim_state_key).copy_(
                value.view(param.shape)
            ),
            "get_{}_grad": get_gradient,
            "set_{}_grad": lambda param, value: param.grad.copy_(value.view(param.shape)),
        }

        def as_local(function: Function) -> Function:
            def local(*args: Any, **kwargs: Any) -> Any:
                self._checking.doubt(HANDLES_SHARDS)
                result = function(*args, **kwargs)
                return result.reshape(-1) if torch.is_tensor(result) else result

            return local

        for name, function in whole.items():
            for scope, replacement in (("full", function), ("local", as_local(function))):
                if hasattr(sys.modules[_ACCESSORS], accessor := f"safe_{name.format(scope)}"):
                    self._patches.wrap_everywhere(
                        _ACCESSORS, accessor, lambda _, own=replacement: lambda *a, **k: own(*a, **k)
                    )  # type: ignore[misc]

    def _offer_attributes(self) -> None:
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        checking = self._checking

        def if_partitioned(name: str, answer: Function) -> Function:
            def get(tensor: Any) -> Any:
                if self._partitioned.get(tensor) is None:
                    raise AttributeError(f"'Parameter' object has no attribute {name!r}")
                return answer(tensor)

            return get

        def status(_: Any) -> Any:
            """So that a program gathers what it would have gathered, and a modifier's values reach every rank."""
            checking.doubt_printed(HANDLES_SHARDS)
            return ZeroParamStatus.NOT_AVAILABLE

        answers: dict[str, Function] = {
            "ds_id": lambda tensor: self._partitioned.by_id[id(tensor)][0] - 1,
            "ds_shape": lambda tensor: tensor.shape,
            "ds_numel": lambda tensor: tensor.numel(),
            "ds_status": status,
            "ds_active_sub_modules": lambda _: set(),
            "ds_persist": doubting(checking, lambda _: False),
            "ds_tensor": doubting(checking, lambda tensor: tensor.data.view(-1)),
            "ds_summary": doubting(checking, lambda _: dict),
            "all_gather": lambda _: lambda *_, **__: None,
            "partition": lambda _: lambda *_, **__: None,
        }
        offer(self._patches, torch.nn.Parameter, {name: if_partitioned(name, one) for name, one in answers.items()})


def _whole_state(engine: Any, exclude_frozen_parameters: bool = False) -> Any:
    if dist.get_rank() != 0:
        return None
    frozen = {name for name, one in engine.module.named_parameters(remove_duplicate=False) if not one.requires_grad}
    copies: dict[int, Any] = {}  # Tied weights stay tied.
    return {
        name: copies.setdefault(id(tensor), tensor.detach().to("cpu", copy=True))
        for name, tensor in engine.module.state_dict(keep_vars=True).items()
        if not (exclude_frozen_parameters and name in frozen)
    }
