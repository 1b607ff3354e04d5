"""Notes the loads that follow `to_empty`, and why each passed over a weight or a buffer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.unwritten.marks import local_memory
from zeroscope.capture.unwritten.slot import Slot, modules_of
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.trace.events import Load, Missed


def _stray_key(key: str, strays: Collection[str]) -> str:
    """A key that matched nothing, and is this one with a prefix more or less."""
    return next((stray for stray in strays if stray.endswith(f".{key}") or key.endswith(f".{stray}")), "")


class Loads:
    def __init__(self, context: Context, slots: dict[tuple[int, str], Slot]) -> None:
        self._context = context
        self._slots = slots
        self._is_loading = False
        when_imported = context.patches.when_imported
        when_imported("torch.distributed.checkpoint.state_dict", self._join_state_dicts)
        when_imported("torch.distributed.checkpoint.default_planner", self._join_planner)

    def watch(self, patches: Patches) -> None:
        patches.wrap(torch.nn.Module, "load_state_dict", self._loading)

    def _join_state_dicts(self, library: ModuleType) -> None:
        self._context.patches.wrap(library, "_load_model_state_dict", self._setting, optional=True)

    def _join_planner(self, library: ModuleType) -> None:
        self._context.patches.wrap(library.DefaultLoadPlanner, "set_up_planner", self._planning, optional=True)

    def _keyed(self, model: Any) -> dict[str, Slot]:
        prefixes = {id(module): prefix for prefix, module in modules_of(model)}
        return {prefixes[owner] + name: slot for (owner, name), slot in self._slots.items() if owner in prefixes}

    def _note(self, slots: dict[str, Slot], by: str, lacks: Callable[[str], bool], strays: Collection[str]) -> None:
        context, stack = self._context, self._context.stacks.take()
        for key, slot in slots.items():
            missed = Missed.NO_KEY if slot.is_saved and lacks(key) else Missed.UNKNOWN
            # A dict that `dcp.load` filled is put back with all its keys, whether it found them or not.
            if missed or not slot.missed:
                slot.loader, slot.load_stack, slot.missed = by, stack, missed
                slot.stray_key = _stray_key(key, strays) if missed else ""
        owners = {id(module): module for slot in slots.values() if (module := slot.module()) is not None}
        for top in {id(top): top for top in map(context.models.top, owners.values())}.values():
            context.recorder.fact(Load(context.models.number(top), by), stack)

    @contextmanager
    def _outermost(self) -> Iterator[None]:
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False

    def _loading(self, original: Function) -> Function:
        def load_state_dict(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_loading:
                return original(model, *args, **kwargs)
            with self._outermost():
                result = original(model, *args, **kwargs)
            missing = set(result.missing_keys)
            self._note(self._keyed(model), "load_state_dict", missing.__contains__, result.unexpected_keys)
            return result

        return load_state_dict

    def _setting(self, original: Function) -> Function:
        def load(model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._slots or self._is_loading:
                return original(model, state_dict, *args, **kwargs)
            given = {key for key in state_dict if isinstance(key, str)}  # it adds the model's own tensors to the dict
            with self._outermost():
                result = original(model, state_dict, *args, **kwargs)
            slots, names = self._keyed(model), _clean_names(model)
            strays = sorted(given - {names(key) for key in slots})
            keyed = {names(key): slot for key, slot in slots.items()}
            self._note(keyed, "set_model_state_dict", lambda key: bool(given) and key not in given, strays)
            return result

        return load

    def _planning(self, original: Function) -> Function:
        def set_up_planner(planner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(planner, *args, **kwargs)
            if self._slots and planner.metadata is not None:
                stored = planner.metadata.state_dict_metadata
                strays = [key for key in stored if key not in planner.state_dict]
                self._note(self._sharing(planner.state_dict), "dcp.load", lambda key: key not in stored, strays)
            return result

        return set_up_planner

    def _sharing(self, state_dict: Mapping[str, Any]) -> dict[str, Slot]:
        """The slots whose own memory a state dict holds, by its keys."""

        def address(tensor: Any) -> int:
            memory = local_memory(tensor)
            return 0 if memory is None else memory.data_ptr()

        with without_torch_function():
            slots = {address(slot.tensor): slot for slot in self._slots.values()}
            return {key: slots[at] for key, value in state_dict.items() if (at := address(value)) and at in slots}


def _clean_names(model: Any) -> Callable[[str], str]:
    """How `set_model_state_dict` spells a key: without the levels that wrappers add."""
    outer = "module." if isinstance(model, torch.nn.parallel.DistributedDataParallel) else ""
    return lambda key: key.removeprefix(outer).replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
