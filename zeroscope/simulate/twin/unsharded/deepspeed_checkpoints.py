"""Lets the twin's stage 0 resume from a checkpoint that ZeRO wrote, by putting its partitions together."""

from __future__ import annotations

import copy
import inspect
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.simulate.twin.unsharded.deepspeed_stage_zero import configured_stage, stepped_places

_MODEL_FILE = r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt"
_OPTIMIZER_FILE = r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt"
_MASTER = "master copy"
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _files(folder: str, pattern: str) -> list[str]:
    """In order of rank."""
    by_rank = {int(found[1]): name for name in os.listdir(folder) if (found := re.fullmatch(pattern, name))}
    return [os.path.join(folder, by_rank[rank]) for rank in sorted(by_rank)]


def _load_each_rank(folder: str, pattern: str) -> list[Any]:
    """These are the user's own files, which DeepSpeed would unpickle in the same way."""
    return [torch.load(file, "cpu", weights_only=False) for file in _files(folder, pattern)]


class _Fragment(NamedTuple):
    """One rank's part of a weight, in one of that rank's flat groups."""

    name: str
    group: int
    start: int
    length: int


def _fragments(saved: dict[str, Any], shapes: list[dict[str, Any]], ranks: int) -> Iterator[_Fragment]:
    if "fp32_flat_groups" not in saved:  # Stages 1 and 2 cut each group as a whole.
        for group, addresses in enumerate(saved["param_slice_mappings"]):
            yield from (_Fragment(name, group, place.start, place.numel) for name, place in addresses.items())
        return
    for group, members in enumerate(shapes):
        start = 0
        for name, shape in members.items():
            length = -(-math.prod(shape) // ranks)
            yield _Fragment(name, group, start, length)
            start += length


class _ZeroCheckpoint:
    """The whole weights of a checkpoint of stage 1, 2 or 3, and each weight's flat optimizer state, by name."""

    def __init__(self, folder: str, model_state: dict[str, Any], ranks: int) -> None:
        shapes = {name: shape for group in model_state["param_shapes"] for name, shape in group.items()}
        pieces: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self.states: dict[str, dict[str, Any]] = defaultdict(dict)
        for file in _load_each_rank(folder, _OPTIMIZER_FILE)[:ranks]:
            saved = file["optimizer_state_dict"]
            masters = saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]
            optimizer = saved.get("optimizer_state_dict") or saved["base_optimizer_state"]
            self.param_groups, self.loss_scaler = optimizer["param_groups"], saved.get("loss_scaler")
            for name, group, start, length in _fragments(saved, model_state["param_shapes"], ranks):
                for key, value in {_MASTER: masters[group].detach(), **optimizer["state"].get(group, {})}.items():
                    if torch.is_tensor(value) and value.dim():
                        pieces[name][key].append(value[start : start + length])
                    else:
                        self.states[name][key] = value
        for name, by_key in pieces.items():
            self.states[name] |= {key: _joined(parts, [math.prod(shapes[name])]) for key, parts in by_key.items()}
        self.weights = {name: state.pop(_MASTER).view(shapes[name]) for name, state in self.states.items()}
        frozen = model_state.get("frozen_param_shapes") or {}
        files = _load_each_rank(folder, _MODEL_FILE)[:ranks] if frozen else []
        for name, shape in frozen.items():
            self.weights[name] = _joined(
                [file["frozen_param_fragments"][name] for file in files or [model_state]], shape
            )


def _joined(parts: list[Any], shape: Any) -> Any:
    """Without the padding at the end."""
    return torch.cat([part.reshape(-1) for part in parts])[: math.prod(shape)].view(shape)


def _state_of(values: list[Any], stepped: Any) -> Any:
    """One entry of the optimizer's state for a tensor, from those of the weights in it. A step count is shared."""
    if torch.is_tensor(values[0]) and values[0].dim():
        return _joined(values, stepped.shape)
    return copy.deepcopy(values[0])


def _restore_optimizer(engine: Any, checkpoint: _ZeroCheckpoint) -> None:
    members: dict[int, list[str]] = defaultdict(list)
    for weight, (stepped, _) in stepped_places(engine).items():
        members[id(stepped)].append(engine.param_names[weight])
    optimizer, states = engine.basic_optimizer, {}
    for index, stepped in enumerate(tensor for group in optimizer.param_groups for tensor in group["params"]):
        saved = [checkpoint.states.get(name, {}) for name in members[id(stepped)]]
        if saved and all(saved):
            states[index] = {key: _state_of([state[key] for state in saved], stepped) for key in saved[0]}
    own_groups = optimizer.state_dict()["param_groups"]
    groups = [saved | {"params": own["params"]} for saved, own in zip(checkpoint.param_groups, own_groups, strict=True)]
    optimizer.load_state_dict({"state": states, "param_groups": groups})
    scaler = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    for field in _SCALER_FIELDS:
        if engine.fp16_enabled() and hasattr(checkpoint.loss_scaler, field):
            setattr(scaler, field, getattr(checkpoint.loss_scaler, field))


def _restore_weights(engine: Any, checkpoint: _ZeroCheckpoint) -> None:
    """ZeRO makes the 16-bit weights anew from the master copies."""
    for weight, (stepped, offset) in stepped_places(engine).items():
        if (values := checkpoint.weights.get(engine.param_names[weight])) is not None:
            stepped.data.view(-1)[offset : offset + weight.numel()] = values.reshape(-1)
            weight.data.copy_(values)


class Checkpoints:
    """A checkpoint that the twin wrote itself is one of stage 0, and loads as it is."""

    def __init__(self, patches: Patches) -> None:
        from deepspeed.runtime.engine import DeepSpeedEngine

        patches.wrap(DeepSpeedEngine, "_get_all_ckpt_names", self._finding)
        patches.wrap(DeepSpeedEngine, "_load_checkpoint", self._loading)
        patches.wrap(DeepSpeedEngine, "load_module_state_dict", self._loading_module)
        patches.when_imported(
            "deepspeed.utils.zero_to_fp32",
            lambda module: patches.wrap(module, "_get_fp32_state_dict_from_zero_checkpoint", _consolidating),
        )
        self._checkpoint: _ZeroCheckpoint | None = None
        """The one that is being loaded."""

    def _finding(self, original: Function) -> Function:
        def find(engine: Any, folder: Any, tag: Any) -> list[str]:
            rank = torch.distributed.get_rank(engine.data_parallel_group)
            of_stage_3 = os.path.join(folder, str(tag), f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
            return original(engine, folder, tag) or ([of_stage_3] if os.path.exists(of_stage_3) else [])

        return find

    def _loading(self, original: Function) -> Function:
        def load(engine: Any, load_dir: Any, tag: Any, **options: Any) -> Any:
            files = engine._get_all_ckpt_names(load_dir, tag) if configured_stage(engine) else []
            model_state = torch.load(files[0], "cpu", weights_only=False) if len(files) == 1 else {}
            if not model_state.get("param_shapes") or not _files(os.path.dirname(files[0]), _OPTIMIZER_FILE):
                return original(engine, load_dir, tag, **options)
            checkpoint = _ZeroCheckpoint(os.path.dirname(files[0]), model_state, model_state["dp_world_size"])
            self._checkpoint = checkpoint
            try:
                path, client_state = original(engine, load_dir, tag, **options | {"load_optimizer_states": False})
            finally:
                self._checkpoint = None
            with without_torch_function(), torch.no_grad():
                _restore_weights(engine, checkpoint)
                if options.get("load_optimizer_states", True) and not options.get("load_module_only"):
                    _restore_optimizer(engine, checkpoint)
                    client_state.pop("optimizer", None)
            return path, client_state

        return load

    def _loading_module(self, original: Function) -> Function:
        """ZeRO-3 saves a placeholder under each weight's name, and each of a tied weight's names."""

        def load_module(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if self._checkpoint is not None:
                saved = inspect.signature(original).bind(engine, *args, **kwargs).arguments["checkpoint"]
                for name, weight in engine.module.named_parameters(remove_duplicate=False):
                    whole = self._checkpoint.weights.get(engine.param_names.get(weight, name))
                    if whole is not None and name in saved["module"]:
                        saved["module"][name] = whole
                saved["frozen_param_fragments"] = None
            return original(engine, *args, **kwargs)

        return load_module


def _consolidating(original: Function) -> Function:
    """For `zero_to_fp32` on a checkpoint that the twin wrote, whose weights are whole already."""

    def consolidate(folder: str, *args: Any, **kwargs: Any) -> Any:
        file = os.path.join(folder, "mp_rank_00_model_states.pt")
        saved = torch.load(file, "cpu", weights_only=False) if os.path.exists(file) else None
        if saved is None or saved.get("param_shapes"):
            return original(folder, *args, **kwargs)
        return {name: tensor.float() for name, tensor in saved["module"].items()}

    return consolidate
