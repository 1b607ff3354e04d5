"""Finds the node that a live frame is running, and the nodes around it.

`running_node` is exact for any expression, and parses the whole file as it is on disk. `locate` knows calls,
attributes, subscripts and arithmetic, and gives the `Tree` that values are followed in. For a frame in a trace, see
`tree.stored`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from executing import Source

from zeroscope.syntax.tree import Tree, parse

Located = tuple[Tree, ast.expr]


class Span(NamedTuple):
    """Of an instruction in its source. Columns are in bytes."""

    line: int | None = None
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None


def span_at(code: CodeType, offset: int) -> Span:
    return Span(*next(islice(code.co_positions(), max(offset, 0) // 2, None), ()))


def running_node(place: FrameType | TracebackType) -> Any:
    """The expression that is being evaluated, or None. Each node of its tree has a `parent`."""
    return Source.executing(place).node


def running_statements(frame: FrameType) -> list[ast.stmt]:
    """The frame's statement, or all those of its line if the instruction does not tell which."""
    return list(Source.executing(frame).statements or ())


def ancestors(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each node around one that `running_node` gave, innermost first, with its child on the way."""
    while (parent := getattr(node, "parent", None)) is not None:
        yield parent, node
        node = parent


def locate(code: CodeType, offset: int, lines: list[str], whole_file: bool) -> Located | None:
    """The expression at an instruction. Without `whole_file`, the tree may hold only the function around it."""
    tree = (None if whole_file else _function_around(code, lines)) or parse("".join(lines))
    span = span_at(code, offset)
    node = tree.ending_at(span.end_line, span.end_column, span.column) if tree is not None else None
    return None if tree is None or node is None else (tree, node)


def _function_around(code: CodeType, lines: list[str]) -> Tree | None:
    """A library's file can take a large part of a second to parse, and one function of it is enough."""
    name = code.co_qualname.partition(".<locals>")[0].rpartition(".")[2]
    heads = (f"def {name}(", f"async def {name}(")
    near = [*range(code.co_firstlineno - 1, -1, -1)] if "<locals>" in code.co_qualname else []
    near = near or [*range(code.co_firstlineno - 1, code.co_firstlineno + 50)]  # past the decorators
    start = next((at for at in near if at < len(lines) and lines[at].lstrip().startswith(heads)), None)
    if start is None:
        return None
    depth = len(lines[start]) - len(lines[start].lstrip())
    ends = (at for at in range(start + 1, len(lines)) if lines[at][: depth + 1].strip() not in ("", ")", "#"))
    return parse("".join(lines[start : next(ends, len(lines))]), start + 1)
