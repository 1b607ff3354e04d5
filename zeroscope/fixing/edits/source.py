"""One file or cell of the user's, and the splices that change it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, count
from typing import NamedTuple

from zeroscope.fixing.edits.layout import dedented, indented
from zeroscope.syntax.tree import Tree, parse
from zeroscope.trace.hunks import split_lines


class Unfit(Exception):
    """An edit does not apply, or cannot be made on code of this shape. A message is a reason to give the user."""


class Splice(NamedTuple):
    source: Source
    start: int
    end: int
    text: str


def spliced(text: str, splices: Iterable[Splice], offset: int = 0) -> str:
    pieces, done = [], 0
    for _, start, end, new in sorted(dict.fromkeys(splices), key=lambda splice: (splice.start, splice.end)):
        if start - offset < done:
            raise Unfit
        pieces += [text[done : start - offset], new]
        done = end - offset
    return "".join([*pieces, text[done:]])


class Source:
    """Code that goes in or comes out is whole lines with no indentation, unless it is an expression."""

    def __init__(self, name: str, text: str, tree: Tree, project: Iterable[Source] = ()) -> None:
        self.name, self.text, self.tree = name, text.removesuffix("\n") + "\n", tree
        self.lines = split_lines(self.text)
        self._starts = list(accumulate(map(len, self.lines), initial=0))
        self.project = project

    def with_others(self) -> list[Source]:
        """This one first, and then the user's other files and cells."""
        return [self, *(other for other in self.project if other.name != self.name)]

    @property
    def is_cell(self) -> bool:
        return self.name.startswith("<cell ")

    def _offset(self, line: int | None, byte: int | None) -> int:
        line = line or 1
        return self._starts[line - 1] + len(self.lines[line - 1].encode()[:byte].decode(errors="ignore"))

    def span(self, node: ast.expr | ast.stmt | ast.alias) -> tuple[int, int]:
        line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        return self._offset(line, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def text_of(self, node: ast.expr | ast.stmt) -> str:
        return self.text[slice(*self.span(node))]

    def _line_start(self, offset: int) -> int:
        return self.text.rfind("\n", 0, offset) + 1

    def _prefix(self, statement: ast.stmt) -> str:
        start = self.span(statement)[0]
        return self.text[self._line_start(start) : start]

    def siblings(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (field for _, field in ast.iter_fields(self.tree.parents[statement]) if isinstance(field, list))
        return next(field for field in fields if statement in field)

    def run(self, first: ast.stmt, last: ast.stmt) -> list[ast.stmt]:
        """Two statements of one block, and those between them."""
        block = self.siblings(first)
        return block[block.index(first) : block.index(last) + 1]

    def is_elif(self, statement: ast.stmt) -> bool:
        return isinstance(statement, ast.If) and self.text.startswith("elif", self.span(statement)[0])

    @cached_property
    def unit(self) -> str:
        """One level of indentation."""
        bodies = (getattr(statement, "body", None) for statement in self.tree.root.body)
        return next((indent for body in bodies if body and (indent := self._prefix(body[0])).isspace()), "    ")

    def expression(self, node: ast.expr) -> str:
        """On one line, and as the user wrote it where that is so."""
        text = self.text_of(node) if node in self.tree.parents and node.lineno == node.end_lineno else ""
        same = text and (tree := parse(text)) is not None and ast.unparse(tree.root) == ast.unparse(node)
        return text if same else ast.unparse(node)

    def _logical_line(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        """With the statements that semicolons join to them."""
        block = self.siblings(statements[0])
        first, last = block.index(statements[0]), block.index(statements[-1])
        while first and block[first - 1].end_lineno == block[first].lineno:
            first -= 1
        while last + 1 < len(block) and block[last + 1].lineno == block[last].end_lineno:
            last += 1
        return block[first : last + 1]

    def has_own_lines(self, statements: Sequence[ast.stmt]) -> bool:
        return not self._prefix(statements[0]).strip() and len(self._logical_line(statements)) == len(statements)

    def lines_span(self, statements: Sequence[ast.stmt], comments: bool = False) -> tuple[int, int]:
        """`comments` takes in the comment lines just above."""
        start = self._line_start(self.span(statements[0])[0])
        block = self.siblings(statements[0])
        floor = self.span(block[block.index(statements[0]) - 1])[1] if block[0] is not statements[0] else 0
        while comments and (above := self._line_start(start - 1)) > floor and start:
            if not self.text[above:start].lstrip().startswith("#"):
                break
            start = above
        return start, self._starts[statements[-1].end_lineno or 0]

    def code(self, statements: Sequence[ast.stmt], inner: Iterable[Splice] = (), comments: bool = False) -> str:
        """Consecutive statements, with those of the splices made that lie in them."""
        if not statements:
            return ""
        own = self.has_own_lines(statements)
        start, end = self.lines_span(statements, comments) if own else self.span(statements[0])
        if not own and len(statements) > 1:
            inner = list(inner)
            return "".join(self.code([statement], inner) for statement in statements)
        text = spliced(self.text[start:end], (splice for splice in inner if self._holds(start, end, splice)), start)
        indent = self._prefix(statements[0])
        return f"{text}\n" if not own else dedented(text, indent) if indent else text

    def comments(self, statement: ast.stmt) -> str:
        """The comment lines just above it."""
        start, end = (self.lines_span([statement], comments)[0] for comments in (True, False))
        own = self.has_own_lines([statement])
        return "".join(line.lstrip() for line in split_lines(self.text[start:end])) if own else ""

    def _holds(self, start: int, end: int, splice: Splice) -> bool:
        return splice.source is self and start <= splice.start < end and splice.end <= end

    def header(self, statement: ast.If | ast.For | ast.While | ast.With) -> str:
        """A compound statement as far as its colon, with a comment that follows that."""
        body = statement.body
        end = self.span(body[0])[0] if self._prefix(body[0]).strip() else self.lines_span(body, comments=True)[0]
        return self.text[self.span(statement)[0] : end].rstrip()

    def nest(self, header: str, code: str) -> str:
        return f"{header}\n{indented(code, self.unit)}"

    def rewrite(self, statements: Sequence[ast.stmt], code: str, comments: bool = False) -> Splice:
        """Statements that share a line with others, or with their `if`, get lines of their own."""
        if self.is_elif(statements[0]):
            raise Unfit
        if len(statements) == len(self.siblings(statements[0])):
            code = code or "pass\n"
        if self.has_own_lines(statements):
            indent = self._prefix(statements[0])
            return Splice(self, *self.lines_span(statements, comments), indented(code, indent) if indent else code)
        line = self._logical_line(statements)
        before, after = line[: line.index(statements[0])], line[line.index(statements[-1]) + 1 :]
        code, prefix, (start, end) = (
            self.code(before) + code + self.code(after),
            self._prefix(line[0]),
            self.lines_span(line),
        )
        head, remark = "", self.text[self.span(line[-1])[1] : end].lstrip("; \t").rstrip()
        if prefix.strip():
            head, prefix = f"{prefix.rstrip()}\n", prefix[: -len(prefix.lstrip())] + self.unit
        code = f"{code[:-1]}  {remark}\n" if remark else code
        return Splice(self, start, end, head + (indented(code, prefix) if prefix else code))

    def before(self, statement: ast.stmt, code: str) -> Splice:
        """It goes above the statement's comments."""
        if not self.has_own_lines([statement]):
            return self.rewrite([statement], code + self.code([statement]))
        whole = self.rewrite([statement], code, comments=True)
        return whole._replace(end=whole.start)

    def after(self, statement: ast.stmt, code: str) -> Splice:
        if not self.has_own_lines([statement]):
            return self.rewrite([statement], self.code([statement]) + code)
        whole = self.rewrite([statement], code)
        return whole._replace(start=whole.end)

    def replace(self, node: ast.expr, text: str) -> Splice:
        """Python 3.11 misplaces some expressions inside f-strings, so the text there is checked."""
        try:
            found = ast.parse(f"({self.text_of(node)})", mode="eval").body
        except SyntaxError:
            raise Unfit from None
        if ast.unparse(found) != ast.unparse(node):
            raise Unfit
        return Splice(self, *self.span(node), text)

    def set_keyword(self, call: ast.Call, name: str, value: str) -> Splice:
        for keyword in call.keywords:
            if keyword.arg == name:
                return self.replace(keyword.value, value)
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        close = self.span(call)[1] - 1
        end = max((self.span(argument)[1] for argument in given), default=close)
        if end > close:  # a generator expression, whose brackets are the call's
            raise Unfit
        end += len(re.findall(r"^(?:\s*\))*", self.text[end:close])[0])
        return Splice(self, end, end, f"{', ' * bool(given)}{name}={value}")

    def unused_name(self, stem: str) -> str:
        names: Iterator[str] = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        taken = {node.id for node in self.tree.parents if isinstance(node, ast.Name)} | self.tree.functions.keys()
        taken |= {node.arg for node in self.tree.parents if isinstance(node, ast.arg)}
        return next(name for name in names if name not in taken)

    def top_level(self, node: ast.AST) -> ast.stmt:
        statements = [above for above in (node, *self.tree.above(node)) if isinstance(above, ast.stmt)]
        return statements[-1]
