"""Values from the launching process, as they reach a rank."""

from __future__ import annotations

import ast
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from zeroscope.patching.user_code import codes_in, recompiled


def unpack(data: bytes, namespace: dict[str, Any], edited: Sequence[CodeType] = ()) -> dict[str, Any]:
    """Each function gets the code in `edited` with the same file and name. Of several, it gets the nearest by line."""

    def load_code(packed: bytes) -> CodeType:
        old: CodeType = marshal.loads(packed)
        same = [code for code in edited if (code.co_filename, code.co_qualname) == (old.co_filename, old.co_qualname)]
        return recompiled(min(same, key=lambda code: abs(code.co_firstlineno - old.co_firstlineno), default=old))

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return load_code if (module, name) == ("marshal", "loads") else super().find_class(module, name)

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
    edited: tuple[str, ...] = ()
    """Cells whose text in `sources` is newer than the code of their functions in `data`."""

    def text(self) -> bytes:
        return "\n".join([self.outline, *self.sources.values()]).encode(errors="replace") + self.data

    def unpack(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """The values. Functions that lived in the sender's namespace now live in `namespace`."""
        sys.argv = sys.argv[:1]
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        for name, text in self.sources.items():
            # An entry without a modification time is never dropped from the cache.
            linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        codes: list[CodeType] = []
        for name in self.edited:
            tree = ast.parse(self.sources[name])
            codes += codes_in(compile(tree, name, "exec", dont_inherit=True))
            imports: list[ast.stmt] = [
                statement for statement in tree.body if isinstance(statement, ast.Import | ast.ImportFrom)
            ]
            exec(compile(ast.Module(imports, []), name, "exec", dont_inherit=True), namespace)
        return unpack(self.data, namespace, codes)
