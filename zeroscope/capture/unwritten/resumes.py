"""Notices a `dcp.load` that was asked for an optimizer's state, which the optimizer then steps without."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from torch.optim import optimizer as optimizers

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.unwritten.marks import local_memory
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import StackId
from zeroscope.trace.events import Lost, Unrestored

_DEEPEST = 6


class _Resume(NamedTuple):
    lost: Lost
    names: tuple[str, ...]
    stack: StackId
    allowed: bool
    groups: object
    """The optimizer's `param_groups`, which `load_state_dict` replaces."""
    before: object
    """What the optimizer had of the lost part. If the program changes that, it has taken charge."""


def _optimizer_dicts(value: Any, path: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Each dict in the form of `Optimizer.state_dict`, with the prefix of its keys in a checkpoint."""
    if isinstance(value, Mapping) and "param_groups" in value and isinstance(value.get("state"), Mapping):
        yield path, value
    elif depth and isinstance(value, (Mapping, list)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _optimizer_dicts(item, f"{path}{key}.", depth - 1)


def _addresses(state: Any) -> set[int]:
    """Of all but the step counts, which stay on the host and so are shared even with an offloaded copy."""
    memories = [local_memory(tensor) for tensor in tensors_in(dict(state))]
    return {memory.data_ptr() for memory in memories if memory is not None and memory.dim() and memory.numel()}


def _settings(groups: Any) -> list[dict[str, float]]:
    return [{name: value for name, value in group.items() if type(value) is float} for group in groups]


def _present(optimizer: Any, lost: Lost) -> object:
    if lost is Lost.SETTINGS:
        return _settings(optimizer.param_groups)
    return [(id(tensor), tensor._version) for tensor in tensors_in(dict(optimizer.state))]


class Resumes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """The `param_groups` of each optimizer's last state dict, by which that dict is known again."""
        self._resumes: weakref.WeakKeyDictionary[Any, _Resume] = weakref.WeakKeyDictionary()
        self._stored: list[str] = []
        """The keys of the checkpoint that is being loaded."""
        context.patches.when_imported("torch.distributed.checkpoint", self._join)

    def _join(self, library: ModuleType) -> None:
        context, patches = self._context, self._context.patches
        what = "whether `dcp.load` restores an optimizer"
        patches.wrap(optimizers.Optimizer, "state_dict", self._taking)
        context.light.lifts_hook(patches.hook(optimizers.register_optimizer_step_pre_hook, self._before_step))
        context.wrap_if_there(library.DefaultLoadPlanner, "set_up_planner", self._planning, what)
        context.wrap_if_there(library.state_dict_loader, "_load_state_dict", self._loading, what)
        patches.when_imported(
            "torch.distributed.checkpoint.state_dict",
            lambda module: context.wrap_if_there(module, "_get_optim_state_dict", self._getting, what),
        )

    def _taking(self, original: Function) -> Function:
        def state_dict(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(optimizer, *args, **kwargs)
            self._groups[optimizer] = result.get("param_groups")
            return result

        return state_dict

    def _getting(self, original: Function) -> Function:
        def get(model: Any, stepping: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(model, stepping, *args, **kwargs)
            if len(stepping) == 1:
                for optimizer in stepping:
                    # Accelerate's wrapper leaves the step to the optimizer inside it.
                    self._groups[getattr(optimizer, "optimizer", optimizer)] = result.get("param_groups")
            return result

        return get

    def _planning(self, original: Function) -> Function:
        def set_up_planner(planner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(planner, *args, **kwargs)
            self._stored = list(getattr(planner.metadata, "state_dict_metadata", ()))
            return result

        return set_up_planner

    def _loading(self, original: Function) -> Function:
        def load(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            owners = {id(groups): optimizer for optimizer, groups in self._groups.items() if groups is not None}
            asked = [
                (owners.get(id(saved["param_groups"])), path, saved) for path, saved in _optimizer_dicts(state_dict)
            ]
            self._stored = []
            result = original(state_dict, *args, **kwargs)
            with self._context.inspecting():
                for optimizer, path, loaded in asked:
                    if optimizer is not None:
                        self._compare(optimizer, path, loaded)
            return result

        return load

    def _compare(self, optimizer: Any, path: str, loaded: Any) -> None:
        """What the optimizer lacks now. `load_state_dict` may still bring it."""
        self._resumes.pop(optimizer, None)
        names = {key.rpartition(".")[2] for key in self._stored if key.startswith(f"{path}state.")}
        theirs = _addresses(loaded["state"])
        if names and not any(loaded["state"].values()):
            lost = Lost.NOT_ASKED_FOR
        elif theirs and theirs.isdisjoint(_addresses(optimizer.state)):
            lost = Lost.COPY
        else:
            pairs = zip(_settings(optimizer.param_groups), _settings(loaded["param_groups"]), strict=False)
            lost, names = Lost.SETTINGS, {name for own, new in pairs for name in own if new.get(name) != own[name]}
        if names:
            stack, groups, before = self._context.stacks.take(), optimizer.param_groups, _present(optimizer, lost)
            self._resumes[optimizer] = _Resume(lost, tuple(sorted(names)), stack, allowed.get(), groups, before)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        context = self._context
        if not self._resumes or (resume := self._resumes.pop(optimizer, None)) is None:
            return
        if resume.lost is not Lost.NOT_ASKED_FOR and optimizer.param_groups is not resume.groups:
            return
        with context.inspecting():
            if _present(optimizer, resume.lost) != resume.before:
                return
        context.models.refresh()
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        weights = tuple(weight.id for tensor in tensors if (weight := context.models.weights.get(tensor)) is not None)
        kind, step = type(optimizer).__name__, context.stacks.take()
        context.recorder.fact(Unrestored(kind, weights, resume.lost, resume.names, step, resume.allowed), resume.stack)
