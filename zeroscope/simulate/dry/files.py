"""A dry run's files. Large tensors with no values are holes in them, so a checkpoint takes no time and no disk."""

from __future__ import annotations

import builtins
import contextlib
import io
import json
import os
import re
import struct
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.dry.storages import Content, Storages
from zeroscope.simulate.sandbox.overlay import Overlay

declare_role(__name__, CallerRole.DISPATCH)

_HOLE = 1 << 18
_LARGE_FILE = 1 << 26


def _writing_records(storages: Storages, original: Function) -> Function:
    def write_record(writer: Any, name: str, data: Any, size: int) -> Any:
        storage = storages.by_address.get(getattr(data, "_cdata", 0))
        if storage is not None and storage.content is Content.NONE and size >= _HOLE:
            return writer.write_record_metadata(name, size)
        return original(writer, name, data, size)

    return write_record


class _Skipping:
    """Torch seeks over a hole, which not every stream can do: the one of `torch.distributed.checkpoint` cannot."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.write, self.flush = stream, stream.write, getattr(stream, "flush", None)

    def seek(self, count: int, whence: int) -> None:
        for stream in (self._stream, getattr(self._stream, "raw", None)):
            with contextlib.suppress(AttributeError, OSError):
                stream.seek(count, whence)  # type: ignore[union-attr]
                return
        for start in range(0, count, _HOLE):
            self.write(bytes(min(_HOLE, count - start)))


def _writing_streams(original: Function) -> Function:
    return lambda writer, stream: original(writer, _Skipping(stream) if hasattr(stream, "write") else stream)


def _loading(original: Function) -> Function:
    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        if is_path and os.path.getsize(f) > _LARGE_FILE and zipfile.is_zipfile(f):
            kwargs["mmap"] = True
        return original(f, *args, **kwargs)

    return load


def _patch_safetensors(storages: Storages, patches: Patches, module: ModuleType) -> None:
    def saving(original: Function) -> Function:
        def save_file(tensors: dict[str, Any], filename: Any, metadata: Any = None) -> Any:
            absent = {
                name: tensor
                for name, tensor in tensors.items()
                if (storage := storages.of(tensor)) is not None
                and storage.content is Content.NONE
                and tensor.nbytes >= _HOLE
            }
            # The library writes the others, and one element of each of these, which gives their types their names.
            kept = {name: tensor.new_zeros(1) if name in absent else tensor for name, tensor in tensors.items()}
            original(kept, filename, metadata)
            if absent:
                _widen(filename, absent)

        return save_file

    original = module.save_file
    patches.wrap(module, "save_file", saving)
    for other in [loaded for loaded in list(sys.modules.values()) if isinstance(loaded, ModuleType)]:
        for alias in [name for name, value in vars(other).items() if value is original]:  # such as `safe_save_file`
            patches.set(other, alias, module.save_file)


def _widen(filename: Any, absent: dict[str, Any]) -> None:
    with open(filename, "r+b") as file:
        header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        data, end, pieces = file.read(), 0, []
        for name in sorted(header.keys() - {"__metadata__"}, key=lambda name: header[name]["data_offsets"]):
            entry = header[name]
            start, stop = entry["data_offsets"]
            if name in absent:
                entry["shape"], stop = list(absent[name].shape), start + absent[name].nbytes
            else:
                pieces.append((end, data[start:stop]))
            entry["data_offsets"] = [end, end := end + stop - start]
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file.truncate(file.seek(0))
        start = file.write(struct.pack("<Q", len(text)) + text)
        for offset, piece in pieces:
            file.seek(start + offset)
            file.write(piece)
        file.truncate(start + end)


def leave_holes(storages: Storages, patches: Patches) -> None:
    patches.wrap(torch._C.PyTorchFileWriter, "write_record", partial(_writing_records, storages))
    patches.wrap(torch.serialization._open_zipfile_writer_buffer, "__init__", _writing_streams)
    patches.wrap(torch, "load", _loading)
    patches.when_imported("safetensors.torch", partial(_patch_safetensors, storages, patches))


class OtherRanksFiles:
    """Where the program reads a file that another rank would have written, it gets the one that rank 0 wrote."""

    def __init__(self, patches: Patches, scratch: str, ranks: int, remark: Callable[[str], None]) -> None:
        self._overlay, self._ranks, self._remark = Overlay(scratch), ranks, remark
        for owner in (builtins, io):
            patches.wrap(owner, "open", self._opening)

    def stand_in(self, path: str) -> str:
        """A file of this run whose name has a 0 where `path` has another rank's number; else `path`."""
        folder, name = os.path.split(os.path.abspath(path))
        if not os.path.exists(path):
            for number in re.finditer(r"\d{1,9}", name):
                if 0 < int(number[0]) < self._ranks:
                    for zero in ("0", "0" * len(number[0])):
                        own = os.path.join(
                            os.path.realpath(folder), name[: number.start()] + zero + name[number.end() :]
                        )
                        if self._overlay.to_read(own) != own and os.path.isfile(own):
                            self._remark("Rank 0's files stood in for those that the other ranks would have written.")
                            return own
        return path

    def _opening(self, original: Function) -> Function:
        def open_(file: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(file, *args, **kwargs)
            except FileNotFoundError:
                mode = args[0] if args else kwargs.get("mode", "r")
                is_read = set(mode) <= set("rbt") and isinstance(file, str | os.PathLike)
                if not is_read or (own := self.stand_in(os.fsdecode(file))) == os.fsdecode(file):
                    raise
            return original(own, *args, **kwargs)

        return open_
