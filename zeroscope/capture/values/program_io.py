"""What the program prints, saves and reads from clocks, and the points at which it has drawn initial values."""

from __future__ import annotations

import builtins
import inspect
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import msgspec
import torch

from zeroscope.capture.context import Context
from zeroscope.capture.patches import Function
from zeroscope.capture.stacks import is_ours, is_users
from zeroscope.capture.values.pieces import piece_of
from zeroscope.capture.values.probe import Probe
from zeroscope.capture.values.tape import Subject
from zeroscope.trace.twin_notes import Printed
from zeroscope.trace.verification import Quantity

_PRINTERS = ("logging", "accelerate.accelerator", "accelerate.state", "accelerate.logging", "lightning_utilities")
"""They print on the program's behalf."""
_TIMERS = ("transformers.trainer", "transformers.trainer_utils", "zeroscope.launch.emulation.cuda")
"""They hand times to the program."""
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "time_ns", "perf_counter_ns", "monotonic_ns")
_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_DRAWS = {
    "torch.optim": ("Optimizer.__init__",),
    "deepspeed": ("DeepSpeedEngine.__init__", "zero.Init.__exit__"),
    "transformers.modeling_utils": (
        "PreTrainedModel.post_init",
        "PreTrainedModel.from_pretrained",
        "PreTrainedModel._from_config",
        "PreTrainedModel.resize_token_embeddings",
    ),
}
"""When these return, initial values have been drawn, which sharding may do in another order."""
_LONGEST_TEXT = 2_000
_MOST_READINGS = 10_000


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def _caller(skipped: tuple[str, ...] = ()) -> str:
    frame: Any = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not is_ours(path) and not _module(frame).startswith(skipped):
            return str(path)
        frame = frame.f_back
    return "<none>"


def _tensors(value: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        value = dict(value.named_parameters())
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, one in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(one, f"{path}.{key}".lstrip("."), depth - 1)


def _in_sharded_checkpoint() -> bool:
    """Those files hold each system's own layout."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = _module(frame)
        if module.startswith(("torch.distributed.checkpoint", "torch.storage")) or (
            module.startswith("deepspeed.") and frame.f_code.co_name == "save_checkpoint"
        ):
            return True
        frame = frame.f_back
    return False


class _Builtin:
    """Stands for a built-in function: it pickles by name, and as a class's attribute it is no method."""

    def __init__(self, function: Function) -> None:
        update_wrapper(self, function)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__name__


class ProgramIo:
    def __init__(self, context: Context, probe: Probe, printed: Path) -> None:
        self._context, self._probe, self._observer = context, probe, probe.observer
        self._printed = os.open(printed, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._folders: dict[str, list[str]] = {}
        self._process, self._readings = os.getpid(), 0
        patches = context.patches
        patches.set(builtins, "print", _Builtin(patches.wrapper(print, self._printing)))
        patches.wrap(logging.Logger, "handle", self._logging)
        patches.wrap(torch, "save", partial(self._saving, "obj", "f"))
        saving = partial(self._saving, "tensors", "filename")
        patches.when_imported(
            "safetensors.torch", lambda _: patches.wrap_everywhere("safetensors.torch", "save_file", saving)
        )
        self._share_readings(time, _CLOCKS)
        context.unguarded_patches.wrap(torch.cuda.Event, "elapsed_time", partial(self._reading, "elapsed_time"))
        for module, methods in _DRAWS.items():
            patches.when_imported(module, partial(self._watch_draws, methods))
        self._align("start")

    def _is_active(self) -> bool:
        return not (torch.compiler.is_compiling() or self._context.local.inspecting) and os.getpid() == self._process

    def _share_readings(self, owner: Any, names: tuple[str, ...]) -> None:
        patches = self._context.unguarded_patches
        for name in names:
            if not isinstance(function := getattr(owner, name), _Builtin):
                patches.set(owner, name, _Builtin(patches.wrapper(function, partial(self._reading, name))))

    def _align(self, key: str) -> None:
        self._share_readings(torch.cuda, _COUNTERS)  # each time, as the stand-in for CUDA may have replaced them
        where = self._probe.where()
        with self._probe.reading():
            self._observer.align(key, where)

    def _watch_draws(self, methods: tuple[str, ...], module: Any) -> None:
        def make(method: str, original: Function) -> Function:
            def draw(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if self._is_active():
                    self._align(self._probe.nth(method))
                return result

            return draw

        patches = self._context.patches
        for method in methods:
            owner = module
            *path, name = method.split(".")
            for part in path:
                owner = getattr(owner, part)
            if isinstance(found := inspect.getattr_static(owner, name, None), classmethod):
                patches.set(owner, name, classmethod(patches.wrapper(found.__func__, partial(make, method))))
            else:
                patches.wrap(owner, name, partial(make, method), optional=True)

    def _note(self, text: str) -> None:
        printed = Printed(text[:_LONGEST_TEXT].encode(errors="replace").decode(), self._probe.where())
        os.write(self._printed, msgspec.json.encode(printed) + b"\n")

    def _printing(self, original: Function) -> Function:
        def print_(*args: Any, **kwargs: Any) -> Any:
            if not self._is_active() or not is_users(_caller(_PRINTERS)):
                return original(*args, **kwargs)
            words = self._context.boundary.forwarding(lambda: list(map(str, args)))()
            result = original(*words, **kwargs)
            self._note(" ".join(words))
            return result

        return print_

    def _logging(self, original: Function) -> Function:
        def handle(logger: Any, record: logging.LogRecord) -> Any:
            result = original(logger, record)
            if self._is_active() and is_users(_caller(_PRINTERS)):
                with self._context.inspecting():
                    text = str(record.__dict__.get("message", record.msg))
                self._note(text)
            return result

        return handle

    def _file(self, target: Any) -> str:
        """Temporary folders have other names in each run, so a folder is known by its turn."""
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        if not isinstance(path, str | os.PathLike):
            return ""
        folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        known = self._folders.setdefault(name, [])
        known += [folder] * (folder not in known)
        return f"{name.encode(errors='replace').decode()}|{known.index(folder)}"

    def _saving(self, first: str, second: str, original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            value, target = (*args, *(kwargs[name] for name in (first, second) if name in kwargs))[:2]
            if self._is_active() and not _in_sharded_checkpoint() and (file := self._file(target)):
                where, name = self._probe.where(), file.rpartition("|")[0]
                with self._probe.reading():
                    found = [(key, piece_of(tensor)) for key, tensor in _tensors(value) if tensor.is_floating_point()]
                    tensors = [
                        (Subject(Quantity.SAVED, f"{file}|{key}", name=key, file=name), piece)
                        for key, piece in found
                        if piece is not None
                    ]
                    self._observer.saved(file, tensors, where)
            return result

        return save

    def _reading(self, name: str, original: Function) -> Function:
        def read(*args: Any, **kwargs: Any) -> Any:
            value = original(*args, **kwargs)
            if torch.compiler.is_compiling():
                return value
            caller = sys._getframe(1).f_back or sys._getframe(1)
            is_programs = is_users(caller.f_code.co_filename) or _module(caller) in _TIMERS
            if is_programs and self._readings < _MOST_READINGS and self._is_active():
                self._readings += 1
                where = self._probe.where()
                with self._probe.reading():
                    return self._observer.reading(self._probe.nth(f"{name}|{where.step}"), value, where)
            return value

        return read
