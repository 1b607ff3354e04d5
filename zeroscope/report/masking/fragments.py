"""Parses source that may be only a part of a file, and gives each node's offsets in that text."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from zeroscope.syntax.tree import parse

_STRING_OR_COMMENT: Final = re.compile(
    r"""\#(.*) | "{3}((?:\\[\s\S]|"(?!"")|[^"\\])*+)(?:"{3})? | '{3}((?:\\[\s\S]|'(?!'')|[^'\\])*+)(?:'{3})?
    | "((?:\\[\s\S]|[^"\\\n])*+)"? | '((?:\\[\s\S]|[^'\\\n])*+)'?""",
    re.VERBOSE,
)
_LINE: Final = re.compile(r"[^\r\n]*+(?:\r\n?|\n|\Z)")


class Fragment:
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
        """Skips `case` patterns, and the parts of f-strings, whose positions Python 3.11 does not know."""
        pending: list[ast.AST] = [self.root]
        while pending:
            yield (node := pending.pop())
            if not isinstance(node, ast.JoinedStr | ast.pattern):
                pending += ast.iter_child_nodes(node)


def parse_fragments(text: str) -> tuple[list[Fragment], bool]:
    """The whole text and True, if it parses. Otherwise each line with a string that parses alone, and False."""
    if not text.startswith((" ", "\t")) and (tree := parse(text)):
        return [Fragment(tree.root, text)], True
    fragments = []
    for line in _LINE.finditer(text):
        code = line[0].strip()
        start = line.start() + len(line[0]) - len(line[0].lstrip())
        if re.search("[\"']", code):
            for before, after in (("", ""), ("", " pass"), ("f(", ")"), ("{", "}")):
                if tree := parse(whole := before + code + after):
                    fragments.append(Fragment(tree.root, whole, start - len(before)))
                    break
    return fragments, False


def free_text(code: str) -> Iterator[tuple[int, str]]:
    """What stands inside each string and comment, and where it starts."""
    for found in _STRING_OR_COMMENT.finditer(code):
        group = found.lastindex or 0
        yield found.start(group), found[group]
