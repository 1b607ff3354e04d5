"""Values from the launching process, as they reach a rank."""

from __future__ import annotations

import io
import linecache
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any


def unpack(data: bytes, namespace: dict[str, Any]) -> dict[str, Any]:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Any:
            return namespace

    file, values = io.BytesIO(data), {}
    unpacker = Unpacker(file)
    while file.tell() < len(data):
        name, value = unpacker.load()
        values[name] = value
    return values


@dataclass(frozen=True)
class Pickled:
    """Names and values from the process that launches, as `pickling` packed them."""

    data: bytes = b""
    sources: dict[str, str] = field(default_factory=dict)
    """The text of the cells that its code comes from."""
    outline: str = ""
    """Its imports and functions as source text, for the warm start to scan."""
    path: tuple[str, ...] = ()
    """The launching process's `sys.path`."""

    def text(self) -> bytes:
        return "\n".join([self.outline, *self.sources.values()]).encode(errors="replace") + self.data

    def unpack(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """The values. Functions that lived in the sender's namespace now live in `namespace`."""
        sys.argv = sys.argv[:1]
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        for name, text in self.sources.items():
            # An entry without a modification time is never dropped from the cache.
            linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        return unpack(self.data, namespace)
