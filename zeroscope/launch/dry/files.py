"""Saves large tensors with no values as holes in their files, so that a checkpoint takes no time and no disk."""

from __future__ import annotations

import json
import os
import struct
import zipfile
from functools import partial
from types import ModuleType
from typing import Any

import torch

from zeroscope.capture.patches import Function, Patches
from zeroscope.launch.dry.storages import Content, Storages

_HOLE = 1 << 18
_LARGE_FILE = 1 << 26


def _writing_records(storages: Storages, original: Function) -> Function:
    def write_record(writer: Any, name: str, data: Any, size: int) -> Any:
        storage = storages.by_address.get(getattr(data, "_cdata", 0))
        if storage is not None and storage.content is Content.NONE and size >= _HOLE:
            return writer.write_record_metadata(name, size)
        return original(writer, name, data, size)

    return write_record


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
                name: one
                for name, one in tensors.items()
                if (storage := storages.of(one)) is not None and storage.content is Content.NONE and one.nbytes >= _HOLE
            }
            # The library writes the others, and one element of each of these, which gives their types their names.
            kept = {name: one.new_zeros(1) if name in absent else one for name, one in tensors.items()}
            original(kept, filename, metadata)
            if absent:
                _widen(filename, absent)

        return save_file

    patches.wrap_everywhere(module.__name__, "save_file", saving)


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
    patches.wrap(torch, "load", _loading)
    patches.when_imported("safetensors.torch", partial(_patch_safetensors, storages, patches))
