"""A cell's run with edits made to it, or to the functions that it takes from earlier cells."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace

from zeroscope.errors import LaunchError
from zeroscope.launch.program.targets import Cell


def _outside_functions(text: str) -> str:
    tree = ast.parse(text)
    tree.body = [statement for statement in tree.body if not isinstance(statement, ast.Import | ast.ImportFrom)]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = []
    return ast.dump(tree)


def edited_cell(cell: Cell, texts: Mapping[str, str]) -> Cell:
    """An earlier cell has run in the kernel, and is not run again: only the code of its functions is exchanged."""
    sources = cell.pickled.sources
    earlier = {name: sources[name] for name in texts if name != cell.name}
    for name, before in earlier.items():
        if _outside_functions(before) != _outside_functions(texts[name]):
            raise LaunchError(f"it changes what {name[1:-1]} has already done in the kernel, so it cannot be tested")
    return replace(cell, pickled=replace(cell.pickled, sources={**sources, **texts}, edited=tuple(earlier)))
