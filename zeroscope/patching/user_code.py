"""Edits of the user's syntax tree, made as their code is compiled. Lines and columns stay as they are."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterator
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


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])


def recompiled(code: CodeType) -> CodeType:
    """A function's code that was compiled in another process, with the edits if its source is at hand."""
    name = code.co_filename
    if not _edits or not is_users(name) or code.co_name.startswith("<"):
        return code
    try:
        tree = ast.parse(text := "".join(linecache.getlines(name)))
    except SyntaxError:  # a cell with a magic in it
        return code
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    own: list[ast.stmt] = [function for function in functions if _first_line(function) == code.co_firstlineno]
    for edit in _edits:
        edit(ast.Module(own, []), name, text)
    identity = code.co_qualname, code.co_firstlineno, code.co_freevars
    codes = codes_in(compile(tree, name, "exec", dont_inherit=True))
    return next((new for new in codes if (new.co_qualname, new.co_firstlineno, new.co_freevars) == identity), code)
