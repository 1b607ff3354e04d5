"""Puts calls into the user's syntax tree: around loops, in periodic tests and assertions, and before some lines."""

from __future__ import annotations

import ast
import os
import re
from typing import Any, Final, NamedTuple

from zeroscope.privacy.shortening import shorten
from zeroscope.trace.catalog import Frame

TURNS: Final = "__zeroscope_turns__"
"""`for item in TURNS(site, items)`. A `while` loop becomes `for _ in TURNS(site)`, with its test inside."""
IS_DUE: Final = "__zeroscope_is_due__"
"""`IS_DUE(site, step, period, remainder, ...)` stands for `step % period == remainder`, or for `!=`."""
RAN: Final = "__zeroscope_ran__"
LACKS_ROWS: Final = "__zeroscope_lacks_rows__"
"""`assert test or LACKS_ROWS(site)`, where the test compares a length with a number that is not written out."""

_TOUCHES: Final = re.compile(
    r"model|engine|optimi[sz]er|trainer|accelerator\.(?!print)|state_dict|parameters|\.weight|checkpoint|ckpt|"
    r"save|(?<![a-z])load(?!er|s|_dataset)|dist\.(?!get_|is_)|barrier|gather|all_reduce|broadcast|reduce_scatter",
    re.IGNORECASE,
)
_ONLY_TALKS: Final = re.compile(r"print$|(^|\.)(log(ger|ging)?|warnings|parser|os\.path)\.|^(isinstance|hasattr|len)$")
_SAVES: Final = re.compile(r"save|state_dict|checkpoint|ckpt", re.IGNORECASE)
_CHANGES_TRAINING: Final = re.compile(r"\blr\b|schedul|param_groups|requires_grad|freeze|\.step\(", re.IGNORECASE)


class Site(NamedTuple):
    frame: Frame
    last_line: int


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)


def _touches(statement: ast.stmt) -> bool:
    """By the names in its calls, as nothing else is known of a line that never ran."""
    if isinstance(statement, ast.Raise | ast.Assert | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    heads = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr | ast.withitem)]
    for call in (node for head in heads for node in ast.walk(head) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func)
        names = [argument.id for argument in call.args if isinstance(argument, ast.Name)]
        if not _ONLY_TALKS.search(function) and any(map(_TOUCHES.search, [function, *names])):
            return True
    return False


def _compares_lengths(test: ast.expr) -> bool:
    if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], ast.Eq):
        return False
    sides = [test.left, *test.comparators]
    is_length = (isinstance(side, ast.Call) and ast.unparse(side.func) == "len" for side in sides)
    return any(is_length) and not any(isinstance(side, ast.Constant) for side in sides)


def _is_remainder(node: ast.AST) -> bool:
    is_modulo = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)
    return is_modulo and not isinstance(getattr(node, "left", None), ast.Constant | ast.JoinedStr)


class Sites:
    """The places that have a probe. A probe names its place by its index here."""

    def __init__(self) -> None:
        self.all: list[Site] = []
        self.worth_running: set[int] = set()
        self._numbers: dict[object, int] = {}

    def number(self, kind: str, site: Site) -> int:
        if (kind, site) not in self._numbers:
            self._numbers[kind, site] = len(self.all)
            self.all.append(site)
        return self._numbers[kind, site]

    def add_probes(self, tree: ast.Module, file: str, text: str) -> None:
        ast.fix_missing_locations(_Probing(self, _shown(file), text.split("\n")).visit(tree))


class _Probing(ast.NodeTransformer):
    def __init__(self, sites: Sites, file: str, lines: list[str]) -> None:
        self._sites, self._file, self._lines = sites, file, lines
        self._is_suspendable = False
        self._may_take_early = True

    def _call(self, name: str, node: ast.stmt | ast.expr, *arguments: ast.expr) -> ast.Call:
        frame = Frame(self._file, node.lineno, "", True, shorten(self._lines[node.lineno - 1].rstrip(), 400))
        number = self._sites.number(f"{name}{node.col_offset}", Site(frame, node.end_lineno or node.lineno))
        if name == RAN:
            self._sites.worth_running.add(number)
        call = ast.Call(ast.Name(name, ast.Load()), [ast.Constant(number), *arguments], [])
        return ast.copy_location(call, node if name == IS_DUE else arguments[0] if arguments else _first_word(node))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt) and _touches(node):
            return [ast.copy_location(ast.Expr(self._call(RAN, node)), _first_word(node)), super().visit(node)]
        return super().visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        """A generator's loop is open while its caller trains, and ending it would take the caller's data away."""
        outer = self._is_suspendable
        self._is_suspendable = any(isinstance(inner, ast.Yield | ast.YieldFrom | ast.Await) for inner in ast.walk(node))
        self.generic_visit(node)
        self._is_suspendable = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def _can_end(self, loop: ast.For | ast.While) -> bool:
        """Ending a loop that has an `else` would run code that is meant for a search that failed."""
        return not loop.orelse and not self._is_suspendable

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if self._can_end(node):
            node.iter = self._call(TURNS, node, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        if not self._can_end(node):
            return node
        leave = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        turn = ast.Name("__zeroscope_turn__", ast.Store())
        return ast.copy_location(ast.For(turn, self._call(TURNS, node), [leave, *node.body], []), node)

    def visit_If(self, node: ast.If) -> ast.AST:
        """A resumed job may compute from its step what such a branch has done, as with a decay of the rate."""
        body, test, outer = "\n".join(map(ast.unparse, node.body)), node.test, self._may_take_early
        self._may_take_early = bool(_SAVES.search(body)) or not _CHANGES_TRAINING.search(body)
        test = self.visit(self._as_comparison(test))
        self._may_take_early, node.test = outer, ast.Constant(True)
        self.generic_visit(node)
        node.test = test
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if _compares_lengths(node.test):
            node.test = ast.copy_location(ast.BoolOp(ast.Or(), [node.test, self._call(LACKS_ROWS, node)]), node.test)
        return node

    def _as_comparison(self, test: ast.expr) -> ast.expr:
        if not _is_remainder(test):
            return test
        return ast.copy_location(ast.Compare(test, [ast.NotEq()], [ast.Constant(0)]), test)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            node.operand = self._as_comparison(node.operand)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        left, [operator, *more] = node.left, node.ops
        if more or not _is_remainder(left) or not isinstance(operator, ast.Eq | ast.NotEq):
            return node
        assert isinstance(left, ast.BinOp)
        flags = [ast.Constant(isinstance(operator, ast.Eq)), ast.Constant(self._may_take_early)]
        return self._call(IS_DUE, node, left.left, left.right, node.comparators[0], *flags)


def _first_word(node: ast.stmt | ast.expr) -> ast.AST:
    """A place on the statement's first line, so that a probe adds no line to a count of lines."""
    return ast.Pass(
        lineno=node.lineno, col_offset=node.col_offset, end_lineno=node.lineno, end_col_offset=node.col_offset
    )
