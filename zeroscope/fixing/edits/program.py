"""A program on its way through an edit of several steps. Each step works on the source that the last one left."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zeroscope.fixing.edits.comments import keeping_comments
from zeroscope.fixing.edits.source import Source, Splice, Unfit, spliced
from zeroscope.fixing.edits.spots import Spot, home_of
from zeroscope.syntax.tree import parse


class Edit(NamedTuple):
    title: str
    """A sentence with no full stop."""
    texts: Mapping[str, str]
    """The whole new text of each file or cell that it changes."""
    changes_result: str = ""
    """Why the edited program may rightly differ from the original run unsharded. Empty if it must not."""
    caveat: str = ""
    """What it costs or gives up, which no run at this size shows."""


def _alike(source: Source, home: tuple[str, ...], code: str) -> list[ast.expr]:
    kind = type(ast.parse(code, mode="eval").body)
    found = [node for node in source.tree.parents if isinstance(node, ast.expr) and type(node) is kind]
    found = [node for node in found if home_of(source, node) == home and ast.unparse(node) == code]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _mark(spot: Spot) -> ast.expr:
    """An expression by which the spot can be found again."""
    inside = (node for part in spot.running for node in ast.walk(part))
    loads = (
        node for node in inside if isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store)
    )
    if (mark := spot.node or next(loads, None)) is None:
        raise Unfit
    return mark


def _moved(spot: Spot, source: Source, code: str) -> Spot:
    old = ast.unparse(_mark(spot))
    before, after = _alike(spot.source, spot.home, old), _alike(source, spot.home, ast.unparse(ast.parse(code or old)))
    if code:
        earlier = _alike(spot.source, spot.home, ast.unparse(ast.parse(code)))
        after = after[sum(other.lineno < spot.statement.lineno for other in earlier) :][:1]
    elif len(before) == len(after):
        after = [after[before.index(_mark(spot))]]
    if len(after) != 1:
        raise Unfit
    return Spot(
        source, spot.frame, source.tree.statement(after[0]), after[0] if spot.node or code else None, spot.is_deferred
    )


def _sources(splices: Sequence[Splice]) -> dict[str, Source]:
    edited = {}
    for source in dict.fromkeys(splice.source for splice in splices):
        text = spliced(source.text, keeping_comments(source, [splice for splice in splices if splice.source is source]))
        if (tree := parse(text)) is None or source.name in edited:
            raise Unfit
        edited[source.name] = Source(source.name, text, tree, source.project)
    return edited


class Program(NamedTuple):
    stack: Sequence[Spot] = ()
    """The place that is being mended, innermost first."""
    texts: Mapping[str, str] = {}

    def after(self, splices: Sequence[Splice], now_at: str = "") -> Program:
        """`now_at` is the expression that the innermost spot has become, if the splices replace it."""
        edited = _sources(splices)
        stack = [
            _moved(spot, edited[spot.source.name], "" if level else now_at) if spot.source.name in edited else spot
            for level, spot in enumerate(self.stack)
        ]
        return Program(stack, {**self.texts, **{name: source.text for name, source in edited.items()}})

    def edit(self, title: str, splices: Sequence[Splice], changes_result: str = "", caveat: str = "") -> Edit:
        """The last step."""
        texts = {name: source.text for name, source in _sources(splices).items()}
        return Edit(title, {**self.texts, **texts}, changes_result, caveat)


def edit(title: str, splices: Sequence[Splice], changes_result: str = "", caveat: str = "") -> Edit:
    """An edit of one step."""
    return Program().edit(title, splices, changes_result, caveat)
