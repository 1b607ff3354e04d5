"""Python source as a syntax tree, with each node's place in the text."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from itertools import accumulate
from typing import Final

_STRING_OR_COMMENT: Final = re.compile(
    r"""\#(.*) | "{3}((?:\\[\s\S]|"(?!"")|[^"\\])*+)(?:"{3})? | '{3}((?:\\[\s\S]|'(?!'')|[^'\\])*+)(?:'{3})?
    | "((?:\\[\s\S]|[^"\\\n])*+)"? | '((?:\\[\s\S]|[^'\\\n])*+)'?""",
    re.VERBOSE,
)
_LINE: Final = re.compile(r"[^\r\n]*+(?:\r\n?|\n|\Z)")


def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class Tree:
    def __init__(self, root: ast.Module, text: str, offset: int = 0) -> None:
        """`text` is what was parsed, and `offset` where it starts in the whole."""
        self.root = root
        self._lines = _LINE.findall(text)
        self._starts = list(accumulate(map(len, self._lines), initial=offset))
        self._columns: dict[int, dict[int, int] | None] = {}

    def _position(self, line: int, byte: int) -> int:
        if line not in self._columns:
            text = self._lines[line - 1]
            sizes = accumulate((len(char.encode()) for char in text), initial=0)
            self._columns[line] = None if text.isascii() else {size: column for column, size in enumerate(sizes)}
        columns = self._columns[line]
        return self._starts[line - 1] + (byte if columns is None else columns.get(byte, byte))

    def span(self, node: ast.expr) -> tuple[int, int]:
        end = self._position(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return self._position(node.lineno, node.col_offset), end

    def nodes(self) -> Iterator[ast.AST]:
        """None from inside an f-string, whose places Python 3.11 does not know, or from a `case` pattern."""
        pending: list[ast.AST] = [self.root]
        while pending:
            yield (node := pending.pop())
            if not isinstance(node, ast.JoinedStr | ast.pattern):
                pending += ast.iter_child_nodes(node)

    def strings(self) -> Iterator[tuple[int, int]]:
        """The string literals that are values, each with those that are joined to it."""
        docstrings = set()
        for node in self.nodes():
            if isinstance(node, ast.Expr):
                docstrings.add(node.value)
            elif node not in docstrings and (
                isinstance(node, ast.JoinedStr)
                or (isinstance(node, ast.Constant) and isinstance(node.value, str | bytes))
            ):
                yield self.span(node)


def parse(text: str) -> tuple[list[Tree], bool]:
    """One tree for the whole and True; or else, as for a piece of a file, trees of the lines that make sense alone."""
    if root := _parse(text):
        return [Tree(root, text)], True
    trees = []
    for line in _LINE.finditer(text):
        code = line[0].strip()
        start = line.start() + len(line[0]) - len(line[0].lstrip())
        if re.search("[\"']", code):
            for before, after in (("", ""), ("", " pass"), ("f(", ")"), ("{", "}")):
                if root := _parse(whole := before + code + after):
                    trees.append(Tree(root, whole, start - len(before)))
                    break
    return trees, False


def free_text(code: str) -> Iterator[tuple[int, str]]:
    """What stands inside each string and comment, and where it starts."""
    for found in _STRING_OR_COMMENT.finditer(code):
        group = found.lastindex or 0
        yield found.start(group), found[group]
