"""What became of each statement and call of a file under an edit, told from its two texts alone."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from zeroscope.fixing.edits.branches import early_exits
from zeroscope.fixing.edits.callers import reachable_from
from zeroscope.fixing.edits.project import Project
from zeroscope.fixing.edits.source import Source, Unfit
from zeroscope.fixing.edits.spots import Spot, home_of, spot_at
from zeroscope.fixing.edits.variation import is_rank_only, parts_of
from zeroscope.syntax.tree import lines_of

Node = ast.stmt | ast.Call


class Kept(NamedTuple):
    """A statement or a call that both texts have."""

    before: Node
    after: Node


class Conditions(NamedTuple):
    """The tests that decide, within its function, whether a statement runs."""

    by_rank: bool
    others: int


def _tests(spot: Spot) -> Iterator[ast.expr]:
    for statement in spot.enclosing:
        branch = spot.source.tree.parents[statement]
        if isinstance(branch, ast.If):
            yield from parts_of(branch.test, statement in branch.body)
        for earlier in early_exits(spot.source, statement):
            yield from parts_of(earlier.test, False)


def conditions_of(source: Source, node: Node) -> Conditions:
    by_rank = [is_rank_only(source, test) for test in _tests(spot_at(source, node))]
    return Conditions(any(by_rank), by_rank.count(False))


def _by_text(source: Source) -> dict[object, list[Node]]:
    """Calls, and statements that hold no others, by their function and their text."""
    found = defaultdict[object, list[Node]](list)
    nodes = (node for node in source.tree.parents if isinstance(node, Node))
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
        if not hasattr(node, "body") and not isinstance(node, ast.Match):
            found[home_of(source, node), ast.dump(node)].append(node)
    return found


class FileChange:
    def __init__(self, project: Project, edited: Project, name: str) -> None:
        before, after = project.source(name), edited.source(name)
        if before is None or after is None:
            raise Unfit
        self.before, self.after = before, after
        old, new = _by_text(before), _by_text(after)
        self.kept = [
            Kept(*pair)
            for key in old
            if len(old[key]) == len(new[key])
            for pair in zip(old[key], new[key], strict=True)
        ]
        self.added = [node for key in new if len(new[key]) > len(old[key]) for node in new[key]]
        self._recounted = [node for key in old if len(old[key]) != len(new[key]) for node in old[key]]

    def rank_test_lines(self) -> Iterator[tuple[str, int]]:
        """The old lines of the user's functions and decorators that only pick ranks, where an edit repeats or drops
        the test. How often they run says nothing of the program."""
        source = self.before
        calls = [node for node in self._recounted if isinstance(node, ast.Call) and is_rank_only(source, node)]
        for kept in filter(self._lost_decorator, self.kept):
            decorators = getattr(source.tree.scope(kept.before), "decorator_list", ())
            calls += (ast.Call(getattr(decorator, "func", decorator), [], []) for decorator in decorators)
        for home, function in reachable_from(source, calls):
            yield from ((home.name, line) for line in lines_of(function))

    def _lost_decorator(self, kept: Kept) -> bool:
        """An edit takes a decorator away only to trade it for a test of the rank."""
        before, after = self.before.tree.scope(kept.before), self.after.tree.scope(kept.after)
        return len(getattr(before, "decorator_list", ())) > len(getattr(after, "decorator_list", ()))

    @cached_property
    def rebranched(self) -> list[tuple[Kept, Conditions, Conditions]]:
        """Those that run under other tests than before, with the old conditions and the new."""
        found = []
        for kept in self.kept:
            pairs = ((self.before, kept.before), (self.after, kept.after))
            texts = [list(map(ast.unparse, _tests(spot_at(*pair)))) for pair in pairs]
            if texts[0] != texts[1] or self._lost_decorator(kept):
                before, after = (conditions_of(*pair) for pair in pairs)
                found.append((kept, before._replace(by_rank=before.by_rank or self._lost_decorator(kept)), after))
        return found

    @property
    def moved(self) -> list[Kept]:
        """Those that some ranks ran, and that every rank runs now."""
        return [kept for kept, before, after in self.rebranched if before.by_rank and not after.by_rank]

    @property
    def narrowed(self) -> list[Kept]:
        """Those that have come under a test of the rank."""
        return [kept for kept, before, after in self.rebranched if after.by_rank and not before.by_rank]
