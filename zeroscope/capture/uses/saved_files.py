"""Remembers the files that placeholders were saved to, and tells when whole weights have taken their place."""

from __future__ import annotations

import json
import math
import os
import zipfile
from types import FrameType, TracebackType
from typing import Any

import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.origins import module_of
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import Frame, StackId
from zeroscope.trace.events import Resaved

declare_role(__name__, CallerRole.DISPATCH)

_DESTINATIONS = {("torch.serialization", "save"): "f", ("safetensors.torch", "save_file"): "filename"}
_WRITERS = ("safetensors", "transformers", "accelerate", "huggingface_hub", "diffusers", "peft")
_POINTERS = ("data_ptr", "_data_ptr", "storage_ptr", "id_tensor_storage")
_POINTER_DEPTH = 3
_LONGEST_HEADER = 100_000_000


def _destination(frame: FrameType | None) -> str:
    """The file that the running save writes. Empty if it is no file, or not known."""
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("save", "save_file") and (
            argument := _DESTINATIONS.get((module_of(code.co_filename), code.co_name))
        ):
            given = frame.f_locals.get(argument)
            path = given if isinstance(given, str | os.PathLike) else getattr(given, "name", None)
            return os.path.abspath(path) if isinstance(path, str | os.PathLike) else ""
        frame = frame.f_back
    return ""


def saved_by_pointer(entries: list[TracebackType], kind: type) -> dict[str, Any]:
    """The tensors of a class that a save to safetensors was given, if a traceback ends in asking for a pointer."""
    frames = [entry.tb_frame for entry in entries]
    if not any(frame.f_code.co_name in _POINTERS for frame in frames[-_POINTER_DEPTH:]):
        return {}
    for frame in frames:
        module = module_of(frame.f_code.co_filename)
        if module.partition(".")[0] in _WRITERS and frame.f_code.co_name.startswith("save"):
            dicts = [value for value in frame.f_locals.values() if isinstance(value, dict)]
            found = {key: value for state in dicts for key, value in dict.items(state) if isinstance(value, kind)}
            if found:
                return found
    return {}


def _tensor_sizes(path: str) -> list[int]:
    """The bytes of each tensor in a file of torch or of safetensors, from its table of contents alone."""
    try:
        if not os.path.isfile(path):
            return []
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return [entry.file_size for entry in archive.infolist() if entry.filename.split("/")[-2:-1] == ["data"]]
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length)) if length < _LONGEST_HEADER else {}
        spans = [entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"]
        return [stop - start for start, stop in spans]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile):
        return []


class SavedFiles:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._hollow: dict[StackId, dict[str, dict[int, int]]] = {}
        """For each saving line and each of its files: the number of elements of each weight that it lacks."""
        self._stacks: dict[tuple[Frame, ...], StackId] = {}
        self._patched = False
        context.at_any_end.append(self._look)

    def note(self, weight: Weight, frame: FrameType, stack: StackId) -> None:
        # Stacks that differ in zeroscope's own frames alone become one in the trace.
        stack = self._stacks.setdefault(self._context.recorder.catalog.stack(stack), stack)
        files = self._hollow.setdefault(stack, {})
        files.setdefault(_destination(frame), {})[weight.id] = math.prod(weight.layout.shape(weight.tensor))
        if not self._patched:  # A file in a temporary folder is gone by the end of the program.
            self._patched = True
            self._context.patches.wrap(torch, "save", self._saving)

    def _saving(self, original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            given = args[1] if len(args) > 1 else kwargs.get("f")
            if isinstance(given, str | os.PathLike):
                self._look(os.path.abspath(given))
            return result

        return save

    def _look(self, only: str = "") -> None:
        for stack, files in list(self._hollow.items()):
            for path in [path for path in files if only in ("", path)]:
                sizes = _tensor_sizes(path)
                if sizes and all(sizes) and sum(sizes) >= 2 * sum(files[path].values()):  # in 16 bits at least
                    del files[path]
            if not files:
                del self._hollow[stack]
                self._context.recorder.fact(Resaved(), stack)
