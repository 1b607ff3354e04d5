"""Who may call whom, across all of the user's files. It goes by names, so it errs towards too many."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import PurePath

from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.source import Source
from zeroscope.syntax.tree import Function, called


@lru_cache(maxsize=64)
def _imports(source: Source) -> dict[str, tuple[str, bool]]:
    """For each name that an import binds: its name where it is defined, and whether that is in the user's code."""
    own = {part.removesuffix(".py") for other in source.with_others() for part in PurePath(other.name).parts[-3:]}
    found = {}
    for statement in source.tree.parents:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                module = getattr(statement, "module", None) or alias.name
                is_own = bool(getattr(statement, "level", 0)) or module.rpartition(".")[2] in own
                found[alias.asname or alias.name.partition(".")[0]] = (alias.name, is_own)
    return found


def is_from_library(source: Source, node: ast.AST) -> bool:
    """It is a dotted name, such as `torch.save`, that starts at an imported library."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and not _imports(source).get(node.id, ("", True))[1]


def _may_name(source: Source, node: ast.expr, home: Source, definition: Function | ast.ClassDef) -> bool:
    if is_from_library(source, node):
        return False
    is_method = isinstance(home.tree.parents[definition], ast.ClassDef)
    if isinstance(node, ast.Attribute):
        return node.attr == definition.name and (is_method or names.root(node) in _imports(source))
    if not isinstance(node, ast.Name) or is_method:
        return False
    if node.id in _imports(source):
        return _imports(source)[node.id][0] == definition.name
    sees_all = source.name == home.name or source.is_cell or "*" in _imports(source)
    return node.id == definition.name and sees_all


def _called_as(source: Source, function: Function) -> Function | ast.ClassDef:
    owner = source.tree.parents[function]
    return owner if function.name == "__init__" and isinstance(owner, ast.ClassDef) else function


def mentions_of(home: Source, function: Function) -> Iterator[tuple[Source, ast.expr]]:
    """Where a function is called, or handed to something that will call it."""
    definition = _called_as(home, function)
    for source in home.with_others():
        aliases = {alias for alias, (name, _) in _imports(source).items() if name == definition.name}
        for key in sorted({definition.name, f".{definition.name}", *aliases}):
            for node in source.tree.reads.get(key, ()):
                is_called = getattr(source.tree.parents[node], "func", None) is node
                if (is_called or definition is function) and _may_name(source, node, home, definition):
                    yield source, node


def definitions_of(source: Source, call: ast.Call) -> Iterator[tuple[Source, Function]]:
    """The user's functions that a call may run."""
    name = _imports(source).get(called(call), (called(call), False))[0]
    for home in source.with_others():
        for function in (*home.tree.functions.get(name, ()), *home.tree.functions.get("__init__", ())):
            if _may_name(source, call.func, home, _called_as(home, function)):
                yield home, function


def reachable_from(source: Source, calls: Iterable[ast.Call]) -> Iterator[tuple[Source, Function]]:
    """The user's functions that these calls may run, at any depth."""
    pending, seen = [(source, call) for call in calls], set[Function]()
    while pending:
        for home, function in definitions_of(*pending.pop()):
            if function not in seen:
                seen.add(function)
                yield home, function
                pending += ((home, node) for node in ast.walk(function) if isinstance(node, ast.Call))


def arguments_for(home: Source, name: ast.Name) -> Iterator[tuple[Source, ast.expr]]:
    """What the callers pass, if the name is a parameter of its function."""
    function = home.tree.scope(name)
    if not isinstance(function, Function):
        return
    positional = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
    if name.id not in (*positional, *(parameter.arg for parameter in function.args.kwonlyargs)):
        return
    positional = positional[positional[:1] in (["self"], ["cls"]) :]
    position = positional.index(name.id) if name.id in positional else -1
    for source, mention in mentions_of(home, function):
        call = source.tree.parents[mention]
        if isinstance(call, ast.Call) and call.func is mention and (given := names.argument(call, name.id, position)):
            yield source, given
