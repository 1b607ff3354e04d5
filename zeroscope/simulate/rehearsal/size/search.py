"""Finds the smallest proposal that builds the same architecture and runs. All of it is for a forked copy of a rank."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from zeroscope.simulate.rehearsal.size import configs, proposals
from zeroscope.simulate.rehearsal.size.proposals import Changes, numbers_in
from zeroscope.trace.rehearsal import Cut, ShrunkModel
from zeroscope.trace.rehearsal_notes import Kept

_MOST_TO_RUN = 150_000_000
"""Elements. A larger proposal is only built, as testing it would take longer than its rehearsal."""
_TOKENS = 8


@dataclass(frozen=True)
class Shrinking:
    changes: dict[str, Changes]
    """By the path of each part of the configuration."""
    summary: ShrunkModel


@dataclass(frozen=True)
class TrueSizes:
    numels: dict[str, int]
    """By the names of the small model's weights."""
    left_out: dict[str, int]
    """For each list of layers: the elements of the layers that the small model lacks."""


def _leave_sharding() -> None:
    unset_hf_deepspeed_config()
    if partitioning := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
        partitioning.shutdown_init_context()


def class_for(config: Any) -> Any:
    """The class that the configuration's checkpoint was saved from, or else its base model. None for remote code."""
    for name in config.architectures or ():
        if getattr(named := getattr(transformers, name, None), "config_class", None) is type(config):
            return named
    base = transformers.MODEL_MAPPING.get(type(config), None)
    return base[0] if isinstance(base, tuple) else base


def _build(model_class: Any, config: Any, device: str = "meta") -> Any:
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    torch.default_generator.manual_seed(0)
    with torch.device(device):
        return model_class(config)


def _layer_kind(layer: Any) -> object:
    return [
        (
            type(module).__name__,
            [tuple(weight.shape) for weight in module.parameters(recurse=False)],
            [name for name, value in vars(module).items() if value is True or value is None],
        )
        for module in layer.modules()
    ]


def _stacks(model: Any) -> list[list[object]]:
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)]
    # Members with no parts of their own are the steps of one layer.
    lists = [layers for layers in lists if all(next(layer.children(), None) is not None for layer in layers)]
    return [[_layer_kind(layer) for layer in layers] for layers in lists]


def architecture(model: Any) -> set[tuple[str, ...]]:
    """The kinds of module and weight, and the ties between weights, without the layers' numbers."""
    names: dict[int, set[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(weight) if weight.numel() else 0, set()).add(re.sub(r"\d+", "#", name))
    modules = {(re.sub(r"\d+", "#", path), type(module).__name__) for path, module in model.named_modules()}
    return {*modules, *(tuple(sorted(tied)) for tied in names.values())}


def _inputs(model: Any) -> dict[str, Any]:
    config, tokens = model.config, torch.arange(3, 3 + _TOKENS).unsqueeze(0)
    side = max(numbers_in(getattr(config, "image_size", None)), default=224)
    frames = 2 * getattr(config, "max_source_positions", 32)
    shapes = {
        "pixel_values": (1, getattr(config, "num_channels", 3), side, side),
        "input_values": (1, 16_000),
        "input_features": (1, getattr(config, "num_mel_bins", 80), frames),
    }
    name = model.main_input_name
    inputs = {name: torch.randn(shapes[name]) if name in shapes else tokens}
    return inputs | ({"decoder_input_ids": tokens} if getattr(config, "is_encoder_decoder", False) else {})


def _error_in_forward(model_class: Any, config: Any) -> str:
    try:
        model = _build(model_class, config, "cpu").eval()
        with torch.no_grad():
            model(**_inputs(model))
    except Exception as error:
        return repr(error)
    return ""


def _proposals(config: Any, true_model: Any, ranks: int, kept: Kept) -> Iterator[dict[str, Changes]]:
    # The language model comes first, as a tower's output has to follow its width.
    parts = sorted(configs.parts_of(config).items(), key=lambda part: "vocab_size" not in vars(part[1]))
    fields = {path: vars(part) for path, part in parts if not configs.is_settled(part)}
    stacks = _stacks(true_model)
    shallow = {path: proposals.shallower(own, stacks) for path, own in fields.items()}
    for depths in [{}] if kept.depth else [shallow, {}]:
        for narrowing in proposals.NARROWINGS:
            changes, hidden_sizes = {}, dict[int, int]()
            for path, whole in fields.items():
                own = whole | depths.get(path, {})
                changes[path] = proposals.narrowed(own, narrowing, ranks, hidden_sizes)
                hidden_sizes.setdefault(proposals.hidden_size(own), proposals.hidden_size({**own, **changes[path]}))
            narrowed = (numbers_in(fields[path][name]) for path, own in changes.items() for name in own)
            if all(map(kept.sizes.isdisjoint, narrowed)):
                yield {path: depths.get(path, {}) | own for path, own in changes.items()}


def _numel(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _summary(config: Any, changes: dict[str, Changes], true_model: Any, model: Any) -> ShrunkModel:
    parts, widths, depths = configs.parts_of(config), list[Cut](), list[Cut]()
    for path, own in changes.items():
        for name, value in own.items():
            true = vars(parts[path])[name]
            if len(numbers_in(true)) == len(numbers_in(value)) > 0:
                cut = Cut(path + name, max(numbers_in(true)), max(numbers_in(value)))
                (depths if proposals.is_depth(name) else widths).append(cut)
    return ShrunkModel(type(model).__name__, _numel(true_model), _numel(model), tuple(widths), tuple(depths))


def find_shrinking(config: Any, model_class: Any, ranks: int, kept: Kept) -> Shrinking | None:
    """None if no class is given and none is known."""
    _leave_sharding()
    if (model_class := model_class or class_for(config)) is None:
        return None
    true_model = _build(model_class, config)
    wanted, tried, errors = architecture(true_model), list[object](), set[str]()
    built: list[Shrinking] = []
    for changes in _proposals(config, true_model, ranks, kept):
        if changes in tried:
            continue
        tried.append(changes)
        small = configs.changed(config, changes)
        try:
            type(small)(**small.to_dict())  # A checkpoint's configuration must pass the class's own checks.
            model = _build(model_class, small)
        except Exception:
            continue
        if architecture(model) != wanted:
            continue
        built.append(Shrinking(changes, _summary(config, changes, true_model, model)))
        if _numel(model) <= _MOST_TO_RUN:
            errors.add(error := _error_in_forward(model_class, small))
            if not error:
                return built[-1]
        elif len(errors) > 1:
            return built[-1]  # The errors changed with the sizes, so the sizes caused them.
    # The model wants other inputs than ours.
    return built[0] if built else Shrinking({}, _summary(config, {}, true_model, true_model))


def true_sizes(config: Any, model_class: Any) -> TrueSizes:
    _leave_sharding()
    model, true_model = _build(model_class, config), _build(model_class, configs.at_true_size(config))
    names, true_modules = dict(model.named_parameters(remove_duplicate=False)), dict(true_model.named_modules())
    numels = {name: weight.numel() for name, weight in true_model.named_parameters(remove_duplicate=False)}
    left_out = {
        path: _numel(true_modules[path][len(layers) :])
        for path, layers in model.named_modules()
        if isinstance(layers, torch.nn.ModuleList) and len(true_modules.get(path, ())) > len(layers) > 0
    }
    return TrueSizes({name: numel for name, numel in numels.items() if name in names}, left_out)


def make_up_checkpoint(config: Any, model_class: Any, path: Path) -> None:
    """Random weights, the same in every run. A head that the true checkpoint lacks is lacking here too."""
    _leave_sharding()
    own_class = class_for(config) if config.architectures else None
    is_named = own_class is not None and own_class.__name__ in config.architectures
    model = _build(own_class if is_named else model_class, config, "cpu")
    tensors, seen = {}, set[int]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
    save_file(tensors, path, {"format": "pt"})
