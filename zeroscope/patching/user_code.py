"""Edits of the user's syntax tree, made as their code is compiled. Lines and columns stay as they are."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import CodeType
from typing import Any

from zeroscope.origins import is_users
from zeroscope.patching.patches import Function, Patches

TreeEdit = Callable[[ast.Module, str, str], object]
"""Is given a tree to change in place, the name of its file, and its text."""
_edits: list[TreeEdit] = []


def edit_user_code(patches: Patches, edit: TreeEdit) -> None:
    def getting(original: Function) -> Function:
        def get_code(loader: Any, name: str) -> Any:
            code = original(loader, name)
            return compiled(loader.get_data(loader.path), loader.path) if is_users(loader.path) else code

        return get_code

    _edits.append(edit)
    patches.later(lambda: _edits.remove(edit))
    patches.wrap(SourceFileLoader, "get_code", getting)


def compiled(source: str | bytes, name: str, tree: ast.Module | None = None) -> CodeType:
    """A module's code. `tree` is the part of the source that is to run, if that is not all."""
    if _edits:
        tree = tree or ast.parse(source, name)
        for edit in _edits:
            edit(tree, name, decode_source(source) if isinstance(source, bytes) else source)
    return compile(tree or source, name, "exec", dont_inherit=True)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


@lru_cache(maxsize=64)
def _functions(text: str, name: str) -> list[CodeType]:
    try:
        return list(codes_in(compiled(text, name)))
    except SyntaxError:  # a cell with a magic in it
        return []


def recompiled(code: CodeType) -> CodeType:
    """A function's code that was compiled in another process, with the edits if its source is at hand."""
    if not _edits or not is_users(code.co_filename) or code.co_name.startswith("<"):
        return code
    functions = _functions("".join(linecache.getlines(code.co_filename)), code.co_filename)
    identity = code.co_qualname, code.co_firstlineno, code.co_freevars
    return next((new for new in functions if (new.co_qualname, new.co_firstlineno, new.co_freevars) == identity), code)
