"""How a file spells a library's name, and the import that it needs if it has none."""

from __future__ import annotations

import ast
import sys

from zeroscope.fixing.edits.source import Source, Splice

_Import = ast.Import | ast.ImportFrom


def _bound(statement: _Import) -> dict[str, str]:
    """Dotted names, by the name that each gets."""
    if isinstance(statement, ast.ImportFrom):
        return {alias.asname or alias.name: f"{statement.module}.{alias.name}" for alias in statement.names}
    packages = {alias.name.partition(".")[0] for alias in statement.names if not alias.asname}
    return {name: name for name in packages} | {alias.asname: alias.name for alias in statement.names if alias.asname}


def _in_force(source: Source, at: ast.stmt) -> list[_Import]:
    """The imports that have certainly run by the time that a statement does."""
    found: list[_Import] = []
    for node in (at, *source.tree.above(at)):
        if isinstance(node, ast.stmt):
            block = source.siblings(node)
            found += (earlier for earlier in block[: block.index(node)] if isinstance(earlier, _Import))
    return found


def _order(statement: _Import) -> tuple[bool, bool, str]:
    name = statement.names[0].name if isinstance(statement, ast.Import) else statement.module or "~"
    standard = name.partition(".")[0] in sys.stdlib_module_names
    return not standard, isinstance(statement, ast.ImportFrom), name.lower()


def _add(source: Source, at: ast.stmt, line: str) -> Splice:
    """In its sorted place in the last group of imports above, so that settings made between groups come first."""
    body, new = source.tree.root.body, ast.parse(line).body[0]
    assert isinstance(new, _Import)
    group: list[_Import] = []
    for statement in reversed(body[: body.index(source.top_level(at))]):
        if isinstance(statement, _Import):
            group.insert(0, statement)
        elif group:
            break
    if not group:
        first = body[ast.get_docstring(source.tree.root) is not None]
        start = source.lines_span([first])[0]
        return Splice(source, start, start, f"{line}\n\n")
    earlier = [other for other in group if _order(other) < _order(new)]
    later = group[group.index(earlier[-1]) + 1 :] if earlier else group
    if later and (not earlier or _order(earlier[-1])[0] != _order(new)[0] == _order(later[0])[0]):
        start = source.lines_span(later[:1])[0]
        return Splice(source, start, start, f"{line}\n")
    return source.after(earlier[-1], f"{line}\n")


def spell(source: Source, at: ast.stmt, dotted: str, by_name: bool = False) -> tuple[str, list[Splice]]:
    """`by_name` asks for `from a.b import c`, which also loads a submodule that its package does not."""
    package, (module, _, name) = dotted.partition(".")[0], dotted.rpartition(".")
    bound = {alias: full for statement in _in_force(source, at) for alias, full in _bound(statement).items()}
    for alias, full in sorted(bound.items(), key=lambda pair: -len(pair[1])):
        if full.startswith(f"{package}.") and full.endswith(f".{name}"):
            return alias, []
        if not by_name and dotted.startswith(f"{full}."):
            return alias + dotted.removeprefix(full), []
    if by_name:
        return name, [_add(source, at, f"from {module} import {name}")]
    imported = any(package in _bound(node) for node in source.tree.parents if isinstance(node, _Import))
    # A function of an earlier cell reaches the ranks with only the names that it uses.
    scope = source.tree.scope(at)
    used = any(scope in source.tree.above(read) for read in source.tree.reads.get(package, ()))
    runs_here = source.is_cell and source.text.startswith("\n") and package in source.tree.reads
    from_earlier_cell = source.is_cell and (used or runs_here) and not imported
    return dotted, [] if from_earlier_cell else [_add(source, at, f"import {package}")]


def drop(source: Source, name: str) -> list[Splice]:
    """Remove an import that binds only this name, whose one use is going."""
    alone = [
        statement
        for statement in source.tree.root.body
        if isinstance(statement, _Import) and list(_bound(statement)) == [name]
    ]
    needed = source.is_cell or len(source.tree.reads.get(name, ())) > 1
    return [] if needed else [source.rewrite([statement], "") for statement in alone]
