"""Finds the tensors that the program saves, in each format that it may save them in."""

from __future__ import annotations

import inspect
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from zeroscope.capture.context import Context
from zeroscope.capture.model.regions import TensorPiece, piece_of, piece_of_weight
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.simulate.twin.values.calling import calling_user, module_name
from zeroscope.simulate.twin.values.probe import Probe
from zeroscope.simulate.twin.values.tape import Destination
from zeroscope.trace.catalog import System

declare_role(__name__, CallerRole.DISPATCH)

_BACKGROUND_SAVERS = "torch.distributed.checkpoint._async"
"""These modules call `dcp.save` a second time, on another thread."""
_Saved = tuple[Any, Any]
"""A value, and the path or open file that it is saved to."""


def _torch_save(obj: Any, f: Any, *_: Any, **__: Any) -> _Saved:
    return obj, f


def _pickle_dump(obj: Any, file: Any, *_: Any, **__: Any) -> _Saved:
    return (obj, file) if calling_user() else (None, None)


def _with_ending(file: Any, ending: str) -> Any:
    return f"{os.fspath(file).removesuffix(ending)}{ending}" if isinstance(file, str | os.PathLike) else file


def _numpy_save(file: Any, arr: Any, *_: Any, **__: Any) -> _Saved:
    return arr, _with_ending(file, ".npy")


def _numpy_savez(file: Any, *unnamed: Any, **named: Any) -> _Saved:
    return {f"arr_{index}": array for index, array in enumerate(unnamed)} | named, _with_ending(file, ".npz")


def _safetensors_save(*_: Any, **__: Any) -> _Saved:
    """Libraries import `save_file` under names of their own, so the patch is on the function that it calls."""
    frame = _frame_of(lambda frame: frame.f_code.co_name == "save_file")
    if frame is None:
        return None, None
    return frame.f_locals.get("tensors", frame.f_locals.get("tensor_dict")), frame.f_locals["filename"]


def _frame_of(matches: Callable[[FrameType], bool]) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not matches(frame):
        frame = frame.f_back
    return frame


def _writes_own_layout(frame: FrameType) -> bool:
    """Such files hold a system's own layout. The tensors are noted where the checkpoint is asked for."""
    module = module_name(frame)
    return module.startswith(("torch.distributed.checkpoint", "torch.storage")) or (
        module.startswith("deepspeed.") and frame.f_code.co_name == "save_checkpoint"
    )


def _key_text(key: Any) -> str:
    return str(next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)))


def float_tensors(value: Any, prefix: str = "") -> dict[str, Any]:
    """By dotted name. NumPy's arrays become tensors, and a module stands for its weights."""
    found: dict[str, Any] = {}
    for path, leaf in pytree.tree_flatten_with_path(value)[0]:
        name = ".".join(filter(None, [prefix, *map(_key_text, path)]))
        if isinstance(leaf, torch.nn.Module):
            found |= float_tensors(dict(leaf.named_parameters()), name)
        elif isinstance(leaf, Mapping):  # pytree goes into `dict` and `OrderedDict`, and not into their subclasses
            found |= float_tensors(dict(leaf), name)
        elif type(leaf) is np.ndarray and leaf.dtype in (np.float16, np.float32, np.float64):
            found[name] = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        elif isinstance(leaf, torch.Tensor) and leaf.dtype.is_floating_point:
            found[name] = leaf
    return found


class Saving:
    def __init__(self, context: Context, probe: Probe) -> None:
        self._context, self._probe = context, probe
        self._folders: dict[str, list[str]] = {}
        patches = context.patches
        patches.wrap(torch, "save", partial(self._saving, _torch_save))
        patches.wrap(pickle, "dump", partial(self._saving, _pickle_dump))
        patches.wrap(np, "save", partial(self._saving, _numpy_save))
        for name in ("savez", "savez_compressed"):
            patches.wrap(np, name, partial(self._saving, _numpy_savez))
        for module in ("safetensors.torch", "safetensors.numpy"):
            patches.when_imported(
                module, lambda found: patches.wrap(found, "serialize_file", partial(self._saving, _safetensors_save))
            )
        patches.when_imported(
            "torch.distributed.checkpoint.state_dict_saver",
            lambda saver: patches.wrap(saver, "_stateful_to_state_dict", self._saving_distributed),
        )
        patches.when_imported(
            "deepspeed", lambda deepspeed: patches.wrap(deepspeed.DeepSpeedEngine, "save_checkpoint", self._saving_zero)
        )

    def _note(self, target: Any, pieces: Callable[[], dict[str, TensorPiece | None]], merges: bool = False) -> None:
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        if not isinstance(path, str | os.PathLike) or not self._probe.is_active():
            return
        path = os.path.abspath(os.fsdecode(path)).encode(errors="replace").decode()
        # Temporary folders have other names in each run, so a folder is known by its order of use.
        folder, name = os.path.split(path)
        if folder not in (known := self._folders.setdefault(name, [])):
            known.append(folder)
        destination, where = Destination(f"{name}|{known.index(folder)}", path, merges), self._probe.where()
        with self._probe.unobserved():
            tensors = {name: piece for name, piece in pieces().items() if piece is not None}
            self._probe.observer.saved(destination, tensors, where)

    def _note_value(self, value: Any, target: Any, merges: bool = False) -> None:
        self._note(target, lambda: {name: piece_of(tensor) for name, tensor in float_tensors(value).items()}, merges)

    def _saving(self, read_arguments: Callable[..., _Saved], original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not _frame_of(_writes_own_layout):
                self._note_value(*read_arguments(*args, **kwargs))
            return result

        return save

    def _saving_distributed(self, original: Function) -> Function:
        """`dcp.save` and `dcp.async_save` both call this function, on the program's own thread."""

        def resolve(*args: Any, **kwargs: Any) -> Any:
            state_dict = original(*args, **kwargs)
            frame = _frame_of(lambda frame: frame.f_code.co_name in ("save", "async_save") and _is_saver(frame))
            if frame and not _frame_of(lambda frame: module_name(frame).startswith(_BACKGROUND_SAVERS)):
                given = frame.f_locals
                self._note_value(
                    state_dict, given["checkpoint_id"] or getattr(given["storage_writer"], "path", 0), True
                )
            return state_dict

        return resolve

    def _saving_zero(self, original: Function) -> Function:
        def save_checkpoint(engine: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(engine, *args, **kwargs)
            given = inspect.signature(original).bind(engine, *args, **kwargs).arguments
            tag = given.get("tag")
            folder = os.path.join(given["save_dir"], f"global_step{engine.global_steps}" if tag is None else str(tag))
            self._note(folder, partial(self._in_zero_checkpoint, engine, given), merges=True)
            return result

        return save_checkpoint

    def _in_zero_checkpoint(self, engine: Any, given: Mapping[str, Any]) -> dict[str, TensorPiece | None]:
        """ZeRO-3 saves a trained weight's master copy, which lacks what the program has written since the last step."""
        others = float_tensors([dict(engine.module.named_buffers()), given.get("client_state", {})])
        pieces = {name.partition(".")[2]: piece_of(tensor) for name, tensor in others.items()}
        for name, tensor in engine.module.named_parameters():
            weight = self._context.models.weights.get(tensor)
            if weight is None or (given.get("exclude_frozen_parameters") and not tensor.requires_grad):
                continue
            master = piece_of_weight(weight, "master") if weight.layout.system is System.ZERO3 else None
            pieces[name] = master._replace(values=master.values.to(tensor.dtype)) if master else piece_of_weight(weight)
        return pieces


def _is_saver(frame: FrameType) -> bool:
    return module_name(frame) == "torch.distributed.checkpoint.state_dict_saver"
