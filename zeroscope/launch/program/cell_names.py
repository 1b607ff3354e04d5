"""Which names a cell needs from the notebook, and which it makes for itself."""

from __future__ import annotations

import ast
import dis
import inspect
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from zeroscope.errors import LaunchError
from zeroscope.launch.program import pickling
from zeroscope.launch.program.targets import Cell

_RUN_AT_ONCE = ("<module>", "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def _uses(code: types.CodeType, late: bool = False) -> Iterator[tuple[str, str]]:
    """Each global name with `read`, `read late` (in a function's body) or `bound`."""
    is_function = bool(code.co_flags & 1)
    late = late or (is_function and code.co_name not in _RUN_AT_ONCE)
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name in ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            yield instruction.argval, "read late" if late else "read"
        elif name == "STORE_NAME" and code.co_name == "<module>":
            yield instruction.argval, "bound"
        elif name == "STORE_GLOBAL":
            yield instruction.argval, "bound late"
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _uses(constant, late)


class Names:
    def __init__(self, tree: ast.Module) -> None:
        self.bound: set[str] = set()
        """The names that the cell binds anywhere, perhaps only on some paths."""
        self._read: dict[str, None] = {}
        self._read_late: dict[str, None] = {}
        certain = self._walk(tree.body, set())
        self.needed = [*self._read, *(name for name in self._read_late if name not in certain)]
        """The names that may be read before the cell binds them."""
        self.read_later = set(self._read_late)
        """Those that its functions read, whenever they are called."""

    def _simple(self, statement: ast.stmt, known: set[str]) -> None:
        if isinstance(statement, ast.Break | ast.Continue):
            return
        module = ast.fix_missing_locations(ast.Module([statement], []))
        try:
            uses = list(_uses(compile(module, "", "exec", dont_inherit=True)))
        except SyntaxError:  # a `match` that breaks out of its loop
            uses = [(node.id, "read") for node in ast.walk(statement) if isinstance(node, ast.Name)]
        for name, use in uses:
            if use.startswith("read") and name not in known:
                (self._read if use == "read" else self._read_late)[name] = None
        self.bound.update(name for name, use in uses if use.startswith("bound"))
        if not isinstance(statement, ast.Match):
            known.update(name for name, use in uses if use == "bound")

    def _bind(self, target: ast.expr | None, value: ast.expr, known: set[str]) -> None:
        statement = ast.Assign([target], value) if target else ast.Expr(value)
        self._simple(ast.copy_location(statement, value), known)

    def _walk(self, body: list[ast.stmt], before: set[str]) -> set[str]:
        """Returns the names that are certainly bound afterwards."""
        known = set(before)
        for statement in body:
            if isinstance(statement, ast.With):
                for item in statement.items:
                    self._bind(item.optional_vars, item.context_expr, known)
                known = self._walk(statement.body, known)
            elif isinstance(statement, ast.If):
                self._bind(None, statement.test, known)
                known = self._walk(statement.body, known) & self._walk(statement.orelse, known)
            elif isinstance(statement, ast.For | ast.While):
                inside = set(known)
                if isinstance(statement, ast.For):
                    self._bind(statement.target, statement.iter, inside)
                else:
                    self._bind(None, statement.test, inside)
                self._walk(statement.body, inside)
                self._walk(statement.orelse, known)
            elif isinstance(statement, ast.Try | ast.TryStar):
                self._walk(statement.body + statement.orelse, known)
                for handler in statement.handlers:
                    self._bind(None, handler.type or ast.copy_location(ast.Constant(None), handler), known)
                    self._walk(handler.body, known | {handler.name or ""})
                known = self._walk(statement.finalbody, known)
            else:
                self._simple(statement, known)
        return known


def _submodules(tree: ast.Module, values: dict[str, Any]) -> list[types.ModuleType]:
    """After `import a.b`, the name `a` alone would not bring `a.b` along."""
    found: dict[str, None] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if isinstance(package := values.get(root), types.ModuleType):
                found[f"{package.__name__}.{rest}"] = None
    modules = [(name, sys.modules.get(name)) for name in found]
    return [module for name, module in modules if type(module) is types.ModuleType and module.__name__ == name]


def definitions_in(expression: str, namespace: dict[str, Any]) -> set[str]:
    """The notebook's imports, functions and classes that an expression names."""
    try:
        needed = Names(ast.parse(expression.strip())).needed
    except (SyntaxError, ValueError):  # the ranks will say so
        return set()
    tests = inspect.ismodule, inspect.isroutine, inspect.isclass
    return {name for name in needed if any(test(namespace.get(name)) for test in tests)}


def make_cell(
    name: str,
    text: str,
    namespace: dict[str, Any],
    cell_name: pickling.CellName,
    withheld: Collection[str] = (),
    also: Collection[str] = (),
) -> tuple[Cell, dict[str, Any], set[str]]:
    """The cell with its pickled values, the names that these set, and the globals that all its functions read.

    `also` are names that it may need without naming them.
    """
    try:
        tree = ast.parse(text, name)
        compile(tree, name, "exec", dont_inherit=True)
    except SyntaxError as error:
        magic = (error.text or "").lstrip().startswith(("%", "!"))
        hint = "; the ranks run plain Python, without magics or shell commands" if magic else ""
        raise LaunchError(f"{name[1:-1]}, line {error.lineno}: {error.msg}{hint}") from None
    names, withheld = Names(tree), set(withheld)
    while True:
        wanted = [
            variable
            for variable in [*names.needed, *also]
            if variable in namespace and variable not in withheld and not variable.startswith("__")
        ]
        values = {variable: namespace[variable] for variable in wanted}
        if submodules := _submodules(tree, values):
            values["__submodules__"] = submodules
        try:
            pickled, sent, functions = pickling.pack(values, namespace, cell_name, withheld)
            codes = [function.__code__ for function in functions if function.__globals__ is namespace]
            read = names.read_later | {used for code in codes for used, use in _uses(code) if use.startswith("read")}
            return Cell(name, replace(pickled, sources=pickled.sources | {name: text})), sent, read
        except pickling.Unsendable as error:
            # The cell has a variable of its own by that name, and most likely means that one.
            if error.culprit not in names.bound or error.culprit in withheld:
                raise
            withheld.add(error.culprit)
