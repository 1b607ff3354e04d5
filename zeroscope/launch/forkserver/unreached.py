"""Which parts of a program's source cannot run, as far as that source tells."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

Code = tuple[Path | None, ast.AST]
"""A node with its file."""


def constant_test(test: ast.expr, is_main: bool) -> bool | None:
    """The value of an `if`'s test, where that is the same in every run."""
    if isinstance(test, ast.Constant):
        return bool(test.value)
    match ast.unparse(test):
        case "TYPE_CHECKING" | "typing.TYPE_CHECKING":
            return False
        case "__name__ == '__main__'" | "'__main__' == __name__" if not is_main:
            return False
    return None


def reaches_by_computed_name(node: ast.AST, modules: Container[str]) -> bool:
    """It may reach a function that the source never names. `modules` are the variables that hold the user's."""
    match node:
        case ast.Subscript(value=ast.Call(func=ast.Name(id="globals" | "vars")), slice=key):
            return not isinstance(key, ast.Constant)
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, key, *_]) if not isinstance(key, ast.Constant):
            return (text := ast.unparse(owner)) in modules or "module" in text
        case ast.Call(func=ast.Name(id="Fire") | ast.Attribute(attr="Fire"), args=[]):
            return True
        case ast.Call(func=ast.Name(id="eval" | "exec")) | ast.Attribute(value=ast.Call(func=ast.Name(id="globals"))):
            return True
        case ast.Attribute(attr="__subclasses__") | ast.FunctionDef(name="__init_subclass__"):
            return True
    return False


class Unnamed:
    """A module's functions, and its classes' methods, until code that can run names the function or the class."""

    def __init__(self) -> None:
        self._needs: dict[ast.AST, str] = {}
        self._waiting: dict[str, list[Code]] = defaultdict(list)
        self._named: set[str] = set()
        self._all_named = False

    def add_module(self, tree: ast.Module) -> None:
        """A decorator or a metaclass may call what it is given, and Python calls a module's `__getattr__`."""
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.decorator_list and not node.keywords:
                self._needs |= {one: node.name for one in node.body if isinstance(one, ast.FunctionDef)}
            elif isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.name.startswith("__"):
                self._needs[node] = node.name

    def hold(self, file: Path | None, node: ast.AST) -> bool:
        """False if it may run already."""
        name = self._needs.pop(node, None)
        if name is None or self._all_named or name in self._named:
            return False
        self._waiting[name].append((file, node))
        return True

    def name(self, name: str) -> list[Code]:
        self._named.add(name)
        return self._waiting.pop(name, [])

    def name_all(self) -> list[Code]:
        self._all_named = True
        return [one for name in list(self._waiting) for one in self.name(name)]
