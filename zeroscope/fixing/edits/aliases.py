"""Follows a variable that shares a weight's memory, such as `w = layer.weight.data`, through its block."""

from __future__ import annotations

import ast
from typing import NamedTuple

from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.spots import Spot
from zeroscope.fixing.edits.weights import Weights, derived, is_written
from zeroscope.syntax.tree import Tree


class Aliased(NamedTuple):
    after: int
    """How many statements after the spot's reach the last use of an alias."""
    weights: list[ast.expr]
    writes: bool


def _alias_made(tree: Tree, statement: ast.stmt, sources: list[ast.expr]) -> set[str]:
    is_made = isinstance(statement, ast.Assign) and any(statement.value in derived(tree, source) for source in sources)
    return names.bound(statement) if is_made else set()


def _reads(statement: ast.stmt, variables: set[str]) -> list[ast.expr]:
    return [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id in variables]


def aliased(spot: Spot, weights: Weights) -> Aliased | None:
    """None unless the spot makes an alias. One that is made on the way is followed too, as blocks cannot overlap."""
    tree, block = spot.source.tree, [spot.statement, *spot.source.tree.block(spot.statement)]
    variables, last, at = _alias_made(tree, spot.statement, weights.among(block[:1])), 0, 0
    if not variables:
        return None
    while at <= last:
        variables |= _alias_made(tree, block[at], weights.among([block[at]]) + _reads(block[at], variables))
        last = max(index for index, later in enumerate(block) if _reads(later, variables))
        at += 1
    run = block[: last + 1]
    writes = any(is_written(tree, read) for statement in run[1:] for read in _reads(statement, variables))
    return Aliased(
        last, [weight for weight in weights.among(run) if not names.read(weight) & names.bound(*run)], writes
    )
