"""The places that read a variable while it still holds a placeholder's size."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from zeroscope.syntax.emptiness import branch_when_empty, is_true_size
from zeroscope.syntax.tree import Comprehension, Function, Tree, targets


class Variable:
    def __init__(self, tree: Tree, name: str) -> None:
        self._tree = tree
        self._name = name
        self.reads: list[ast.Name] = []
        self.corrected = False
        """The true size takes its place."""

    def after(self, statement: ast.stmt) -> Variable:
        """From this statement to the end of its function, and in the functions that can see the variable."""
        tree, scope = self._tree, self._tree.scope(statement)
        for node in (statement, *tree.above(statement)):
            if node is scope:
                break
            if not self.through(tree.block(node)):
                return self
        for node in ast.walk(scope):
            if isinstance(node, Function | ast.Lambda) and node is not scope and node.lineno < statement.lineno:
                self.inside(node)
        return self

    def through(self, block: list[ast.stmt]) -> bool:
        """False if the value does not outlive the block."""
        return all(map(self._statement, block))

    def inside(self, node: ast.AST) -> None:
        self.reads += self._reads(node)

    def _statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            self.inside(node.test)
            branch = branch_when_empty(self._tree, node.test, self._name)
            if branch is not None:
                return self.through(node.body if branch else node.orelse)
            if any(map(self._corrects, (*node.body, *node.orelse))):
                self.corrected = True
                return False
            outlives = self.through(node.body), self.through(node.orelse)
            return any(outlives)
        if isinstance(node, ast.With):
            for item in node.items:
                self.inside(item)
            return self.through(node.body)
        if isinstance(node, ast.Try) and any(map(self._corrects, node.body)):
            self.corrected = True
            return False
        if isinstance(node, ast.For) and self._binds(node.target):
            self.inside(node.iter)
            return False
        self.inside(node)
        if isinstance(node, ast.AugAssign) and self._binds(node.target) and isinstance(node.target, ast.Name):
            self.corrected |= is_true_size(self._tree, node.value, depth=0)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and any(map(self._binds, targets(node))):
            self.corrected |= self._corrects(node)
            return False
        return not isinstance(node, ast.Return | ast.Raise | ast.Continue)

    def _corrects(self, node: ast.stmt) -> bool:
        replaces = isinstance(node, ast.Assign) and any(map(self._binds, node.targets))
        return (replaces or isinstance(node, ast.Return)) and is_true_size(self._tree, node, depth=0)

    def _binds(self, node: ast.AST) -> bool:
        return any(
            (isinstance(part, ast.Name) and part.id == self._name and isinstance(part.ctx, ast.Store))
            or (isinstance(part, ast.arg) and part.arg == self._name)
            for part in ast.walk(node)
        )

    def _reads(self, node: ast.AST) -> Iterator[ast.Name]:
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and node.id == self._name and isinstance(node.ctx, ast.Load):
            yield node
        elif isinstance(node, Function | ast.Lambda) and self._binds(node):
            return
        elif isinstance(node, Comprehension) and any(self._binds(loop.target) for loop in node.generators):
            parts = [node.generators[0].iter]
        elif (
            isinstance(node, ast.IfExp) and (branch := branch_when_empty(self._tree, node.test, self._name)) is not None
        ):
            parts = [node.test, node.body if branch else node.orelse]
        for part in parts:
            yield from self._reads(part)
