"""Packs a function, or the names that a cell uses from earlier cells, for ranks that have never seen them."""

from __future__ import annotations

import ast
import contextlib
import inspect
import io
import linecache
import marshal
import sys
import textwrap
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.machinery import PathFinder
from typing import Any

import cloudpickle

from zeroscope.errors import LaunchError
from zeroscope.launch.program.pickled import Pickled
from zeroscope.origins import is_installed

CellName = Callable[[str], str | None]
"""From the file name that a shell compiled a cell under to `<cell N>`; None for any other file."""


def _renamed(code: types.CodeType, file: str) -> types.CodeType:
    constants = tuple(
        _renamed(constant, file) if isinstance(constant, types.CodeType) else constant for constant in code.co_consts
    )
    return code.replace(co_filename=file, co_consts=constants)


class _Packer(cloudpickle.Pickler):
    def __init__(self, namespace: dict[str, Any] | None, cell_name: CellName, withheld: Collection[str]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.sources: dict[str, str] = {}
        self.imports: dict[str, None] = {}
        self.functions: list[types.FunctionType] = []
        self.needed: dict[str, tuple[Any, str]] = {}
        """The globals of the functions packed so far, each with a function that uses it."""
        self.defined: dict[str, Any] = {}
        """The namespace's classes and functions among what was packed."""
        self._namespace, self._cell_name, self._withheld = namespace, cell_name, withheld
        self._stand_in: dict[str, Any] = {}
        # cloudpickle would give these functions a private copy of their globals.
        self.globals_ref[id(namespace)] = self._stand_in

    def persistent_id(self, value: Any) -> str | None:
        return "namespace" if value is self._stand_in else None

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would drop the file's name, and with it the source lines of every frame.
        if isinstance(value, types.CodeType):
            if name := self._cell_name(value.co_filename):
                self.sources[name] = "".join(linecache.getlines(value.co_filename))
            return marshal.loads, (marshal.dumps(_renamed(value, name) if name else value),)
        if isinstance(value, types.ModuleType):
            self.imports[value.__name__] = None
        if isinstance(value, type | types.FunctionType):
            own_name = value.__name__
            if (self._namespace or {}).get(own_name) is value:
                self.defined[own_name] = value
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and isinstance(value, type | types.FunctionType):
            self.imports[value.__module__] = None
        elif isinstance(value, types.FunctionType):
            self.functions.append(value)
            used = reduced[2][1]["__globals__"]
            for name in [name for name in used if name in self._withheld and value.__globals__ is self._namespace]:
                del used[name]
            self.needed.update({name: (used_value, value.__qualname__) for name, used_value in used.items()})
        return reduced


def _outline(packer: _Packer) -> str:
    lines = [f"import {name}" for name in packer.imports if name and all(map(str.isidentifier, name.split(".")))]
    for function in packer.functions:
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            text = textwrap.dedent(inspect.getsource(function))
            ast.parse(text)
            lines.append(text)
    return "\n".join(lines)


class Unsendable(LaunchError):
    def __init__(self, name: str, culprit: str, value: Any, user: str, cause: BaseException) -> None:
        used = f", which `{user}` uses," if user else ""
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        super().__init__(
            f"`{culprit}` (a {type(value).__name__}){used} cannot be sent to the ranks: {reason}. "
            "Create it in the code that the ranks run."
        )
        self.name, self.culprit = name, culprit


def _blame(name: str, value: Any, packer: Callable[[Collection[str]], _Packer], cause: Exception) -> Unsendable:
    """Follow the failure down through functions to the global that is at fault."""
    culprit, user, seen = name, "", {name}
    while True:
        attempt = packer(seen - {culprit})
        with contextlib.suppress(Exception):
            attempt.dump(value)
        for inner, (inner_value, function) in attempt.needed.items():
            try:
                if inner not in seen:
                    packer(seen).dump(inner_value)
            except Exception:
                culprit, value, user = inner, inner_value, function
                seen.add(inner)
                break
        else:
            return Unsendable(name, culprit, value, user, cause)


def pack(
    values: Mapping[str, Any],
    namespace: dict[str, Any] | None = None,
    cell_name: CellName = lambda _: None,
    withheld: Collection[str] = (),
) -> tuple[Pickled, dict[str, Any], list[types.FunctionType]]:
    """Returns the pickled values, all the names that it sets, and the functions whose code it holds.

    Functions that live in `namespace` will live in the ranks' `__main__`, where they find `withheld` for themselves.
    """
    packer = _Packer(namespace, cell_name, withheld)
    for name, value in values.items():
        try:
            packer.dump((name, value))
        except Exception as error:
            raise _blame(name, value, lambda more: _Packer(namespace, cell_name, {*withheld, *more}), error) from None
    # An instance can be pickled, as by `torch.save`, only if its class is found under its name.
    defined = {name: value for name, value in packer.defined.items() if name not in {*withheld, *values}}
    for pair in defined.items():
        packer.dump(pair)
    sent = {name: value for name, (value, _) in packer.needed.items()} | defined | dict(values)
    return Pickled(packer.file.getvalue(), packer.sources, _outline(packer), tuple(sys.path)), sent, packer.functions


@contextlib.contextmanager
def by_value_unless_importable(function: Callable[..., object]) -> Iterator[None]:
    """Test runners and loaders make modules that another process could not import by name."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    package = module.__name__.partition(".")[0] if module else "__main__"
    file = getattr(module, "__file__", None)
    installed = not file or is_installed(file, program=file)
    by_value = package != "__main__" and not installed and PathFinder.find_spec(package) is None
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
