"""Which expressions in the user's code stand for a weight."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.spots import Spot, arguments, is_path
from zeroscope.syntax.tree import Tree, called, targets
from zeroscope.trace.catalog import Parameter

_NO_VALUES = ("requires_grad", "requires_grad_", "dtype", "device", "grad", "register_hook", "is_cuda")
_SAME_ITEMS = ("list", "tuple", "sorted", "reversed", "tqdm", "filter", "islice")
_DEEPEST = 6


class Weights:
    def __init__(self, weights: Iterable[Parameter], stack: Sequence[Spot]) -> None:
        paths = [name.split(".") for weight in weights for name in weight.names]
        self._leaves = {path[-1] for path in paths}
        self._lists = {path[-2] for path in paths if len(path) > 1 and path[-1].isdigit()}
        self._stack = stack

    def _given(self, name: ast.Name, level: int) -> ast.expr | None:
        """What the caller passed, if the name is an argument."""
        return arguments(*self._stack[level : level + 2]).get(name.id) if level + 1 < len(self._stack) else None

    def _items(self, items: ast.expr, target: ast.expr, name: str, level: int, depth: int) -> bool:
        """In `for target in items`, the variable `name` is a weight."""
        tree, function = self._stack[level].source.tree, called(items)
        parts, alone = getattr(target, "elts", []), getattr(target, "id", "") == name
        if depth > _DEEPEST:
            return False
        if isinstance(items, ast.Name):
            if (given := self._given(items, level)) is not None:
                return self._items(given, target, name, level + 1, depth + 1)
            return any(self._items(value, target, name, level, depth + 1) for value in tree.assigned(items))
        if isinstance(items, ast.List | ast.Tuple):
            return alone and any(self.is_one(item, level, depth + 1) for item in items.elts)
        if isinstance(items, ast.ListComp | ast.GeneratorExp):
            return alone and self.is_one(items.elt, level, depth + 1)
        if not isinstance(items, ast.Call):
            return alone and (getattr(items, "attr", "") in self._lists or ast.unparse(items).endswith("['params']"))
        if function == "zip":
            return any(self._items(*pair, name, level, depth + 1) for pair in zip(items.args, parts, strict=False))
        if function == "enumerate":
            return len(parts) == 2 and self._items(items.args[0], parts[1], name, level, depth + 1)
        if function in _SAME_ITEMS:
            return any(self._items(argument, target, name, level, depth + 1) for argument in items.args)
        if function in ("items", "values") and "keep_vars=True" in ast.unparse(items):
            function = "named_parameters" if function == "items" else "parameters"
        return (function == "parameters" and alone) or (
            function == "named_parameters" and names.bound(*parts[1:]) == {name}
        )

    def is_one(self, node: ast.AST, level: int = 0, depth: int = 0) -> bool:
        tree = self._stack[level].source.tree
        if isinstance(node, ast.Attribute):
            return node.attr in self._leaves and is_path(node.value)
        if isinstance(node, ast.Subscript):
            return getattr(node.value, "attr", "") in self._lists and is_path(node)
        if isinstance(node, ast.Call):
            return called(node) == "get_parameter" or (
                ast.unparse(node).startswith("next(") and bool(names.calls([node], "parameters"))
            )
        if not isinstance(node, ast.Name) or depth > _DEEPEST:
            return False
        for loop in names.loops_around(tree, node):
            if node.id in names.bound(loop.target):
                return self._items(loop.iter, loop.target, node.id, level, depth + 1)
        if (given := self._given(node, level)) is not None:
            return self.is_one(given, level + 1, depth + 1)
        return any(self.is_one(value, level, depth + 1) for value in tree.assigned(node))

    def among(self, nodes: Iterable[ast.AST]) -> list[ast.expr]:
        """Those whose values or size the code may use, in the order of the source."""
        tree = self._stack[0].source.tree
        found = [
            node
            for node in names.walk(nodes)
            if isinstance(node, ast.expr) and _is_used(tree, node) and self.is_one(node)
        ]
        return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _is_used(tree: Tree, node: ast.expr) -> bool:
    parent = tree.parents.get(node)
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return isinstance(parent, ast.AugAssign)
    if isinstance(parent, ast.Attribute):
        return parent.attr not in _NO_VALUES and not parent.attr.startswith("ds_")
    return not (isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot))


def derived(tree: Tree, node: ast.AST) -> Iterator[ast.AST]:
    """The node, then what indexing it and taking its `.data` or a view give."""
    yield node
    for above in tree.above(node):
        if (getattr(above, "value", None) is node and isinstance(above, ast.Attribute | ast.Subscript)) or (
            getattr(above, "func", None) is node and called(above) in ("detach", "view", "t", "narrow")
        ):
            yield (node := above)
        else:
            return


def _is_initialiser(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) or "init" in ast.unparse(call.func).split(".")


def is_written(tree: Tree, node: ast.expr) -> bool:
    """The statement assigns into it, calls an in-place method on it, or hands it to an initialiser."""
    for view in derived(tree, node):
        parent = tree.parents[view]
        if isinstance(parent, ast.Assign | ast.AugAssign) and view in targets(parent):
            return True
        is_initialised = isinstance(parent, ast.Call) and view in parent.args[:1] and _is_initialiser(parent)
        initialiser = called(parent) if is_initialised else ""
        function = (getattr(view, "attr", "") if view is not node else "") or initialiser
        if function.endswith("_") and not function.endswith("__") and function != "requires_grad_":
            return True
    return False
