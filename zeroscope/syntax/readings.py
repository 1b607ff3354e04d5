"""Follows a weight's size or `ds_status` through the code that read it, to tell what becomes of it."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from zeroscope.syntax.emptiness import answer_when_empty, constant, is_true_size
from zeroscope.syntax.tree import Comprehension, Function, Tree, called, lines_of, targets
from zeroscope.syntax.variables import Variable
from zeroscope.trace.events import Reading


class Form(Enum):
    COUNT = auto()
    SHAPE = auto()
    DIMENSIONS = auto()
    STATUS = auto()
    ANSWER = auto()
    """Whether the weight is here."""
    TEXT = auto()


class Value(NamedTuple):
    form: Form
    many: bool = False
    """A collection that holds such values."""
    total: bool = False
    """A sum of sizes, which nobody takes for a placeholder's when it is printed."""


class Flow(NamedTuple):
    """What one function does with a value."""

    ends: frozenset[Reading]
    returned: frozenset[Value]
    checks: frozenset[int]
    """The lines of the `assert` and `raise` statements that the value decides."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FORMS = {
    **dict.fromkeys(_names("numel nelement nbytes __len__"), Form.COUNT),
    **dict.fromkeys(_names("shape size"), Form.SHAPE),
    **dict.fromkeys(_names("ndim dim ndimension"), Form.DIMENSIONS),
    "ds_status": Form.STATUS,
}
_OUTPUT = _names("print pprint display debug info warn warning error critical write print_rank_0 log_dist")
_TO_TEXT = _names("str repr format join dumps")
_SAME = _names("int float abs round tuple list set dict sorted reversed Size values items copy tolist item tensor")
_GROWING = _names("append add extend insert")
_ASSERTING = _names("assertEqual assertNotEqual assertGreater assertTrue assertFalse")
_GRAVEST_FIRST = (Reading.TAKEN, Reading.PAIRED, Reading.TESTED, Reading.SHOWN)


def value_read(operator: str, node: ast.expr) -> Value | None:
    """What the running expression gives. None where it computes with the size itself, as `zeros_like` does."""
    form, name = _FORMS.get(operator), node.attr if isinstance(node, ast.Attribute) else called(node)
    if form is None:
        return None
    if name == "size" and isinstance(node, ast.Call) and (node.args or node.keywords):
        return Value(Form.COUNT)
    if name in ("sum", "any", "all", "max", "list") and form is Form.COUNT:  # of a `map`
        return Value(form, many=name == "list", total=name == "sum")
    return Value(form) if _FORMS.get(name) is form or name in ("len", "getattr") else None


def reading_of(ends: Iterable[Reading]) -> Reading:
    return min(ends, key=_GRAVEST_FIRST.index, default=Reading.TAKEN)


def follow(tree: Tree, node: ast.expr, value: Value) -> Flow:
    follower = _Follower(tree)
    try:
        follower.follow(node, value)
    except RecursionError:
        follower.ends.add(Reading.TAKEN)
    return Flow(frozenset(follower.ends), frozenset(follower.returned), frozenset(follower.checks))


def unfollowed(value: Value) -> Reading:
    """For a value that goes where it cannot be followed."""
    if value.form is Form.ANSWER:
        return Reading.TESTED
    return Reading.SHOWN if value.form is Form.TEXT and not value.total else Reading.TAKEN


def through_callers(first: Flow, callers: Iterable[tuple[Tree, ast.expr] | None]) -> list[Flow]:
    """The flow in the reader, and in each caller that the value is returned to."""
    flows, outer = [first], iter(callers)
    while returned := flows[-1].returned:
        if (caller := next(outer, None)) is None:
            return [*flows, Flow(frozenset(map(unfollowed, returned)), frozenset(), frozenset())]
        parts = [follow(*caller, value) for value in returned]
        flows.append(
            Flow(
                frozenset(end for part in parts for end in part.ends),
                frozenset(value for part in parts for value in part.returned),
                frozenset(line for part in parts for line in part.checks),
            )
        )
    return flows


def _only_prints(block: list[ast.stmt]) -> bool:
    return all(isinstance(statement, ast.Expr) and called(statement.value) in _OUTPUT for statement in block)


class _Follower:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._seen: set[tuple[ast.AST, Value]] = set()
        self._calls: dict[ast.AST, list[ast.Call]] = {}
        """For each function of the file that the value was passed to, the calls that did."""
        self.ends: set[Reading] = set()
        self.returned: set[Value] = set()
        self.checks: set[int] = set()

    def follow(self, node: ast.AST, value: Value) -> None:
        if (node, value) not in self._seen:
            self._seen.add((node, value))
            if (end := self._step(node, self._tree.parents[node], value)) is not None:
                self.ends.add(end)

    def _step(self, node: ast.AST, parent: ast.AST, value: Value) -> Reading | None:
        """Where the value ends in `parent`, if it does."""
        if getattr(parent, "test", None) is node or node in getattr(parent, "ifs", ()):
            return self._decides(parent, value)
        match parent:
            case ast.Expr():
                return Reading.SHOWN
            case ast.Compare():
                return self._compared(node, parent, value)
            case ast.Call() if node is not parent.func:
                return self._passed(node, parent, value)
            case ast.keyword() if isinstance(call := self._tree.parents[parent], ast.Call):
                return self._passed(parent, call, value)
            case ast.Attribute():
                return self._member(parent, value)
            case ast.Subscript():
                return self._indexed(node, parent, value)
            case ast.BinOp():
                return self._computed(node, parent, value)
            case ast.BoolOp():
                return self._joined(node, parent, value)
            case ast.UnaryOp(op=ast.Not()):
                return self._truth(parent, value)
            case ast.IfExp() if is_true_size(self._tree, parent.orelse if node is parent.body else parent.body):
                return Reading.PAIRED
            case ast.Match() if value.form is Form.STATUS:
                return Reading.TESTED
            case ast.Assert() | ast.Raise():
                return Reading.SHOWN
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr():
                self._assigned(parent, value)
            case ast.For() | ast.comprehension() if value.many or value.form is Form.SHAPE:
                self._iterated(parent, value._replace(many=False) if value.many else Value(Form.COUNT))
            case _:
                return self._carried(node, parent, value)
        return None

    def _carried(self, node: ast.AST, parent: ast.AST, value: Value) -> Reading | None:
        if isinstance(parent, ast.IfExp | ast.Starred | ast.JoinedStr):
            self.follow(parent, value)
        elif isinstance(parent, ast.FormattedValue):
            return self._as_text(parent, value)
        elif isinstance(parent, ast.Tuple | ast.List | ast.Set | ast.Dict | Comprehension):
            self.follow(parent, value._replace(many=True))
        elif isinstance(parent, ast.Return) and (calls := self._calls.get(self._tree.scope(parent))):
            for call in calls:
                self.follow(call, value)
        elif isinstance(parent, ast.Return | ast.Lambda):
            self.returned.add(value)
        else:
            return unfollowed(value)
        return None

    def _beside_true_size(self, node: ast.AST) -> bool:
        return is_true_size(self._tree, self._tree.statement(node))

    def _as_text(self, node: ast.AST, value: Value) -> Reading | None:
        if value.total and self._beside_true_size(node):
            return Reading.PAIRED
        self.follow(node, Value(Form.TEXT, total=value.total))
        return None

    def _decides(self, parent: ast.AST, value: Value) -> Reading:
        if value.form not in (Form.COUNT, Form.ANSWER, Form.STATUS):
            return unfollowed(value)
        if isinstance(parent, ast.Assert):
            self.checks.update(lines_of(parent))
        elif isinstance(parent, ast.If):
            branches = [*parent.body, *parent.orelse]
            self.checks.update(
                line for branch in branches if isinstance(branch, ast.Raise) for line in lines_of(branch)
            )
            if _only_prints(branches):
                return Reading.SHOWN
        elif isinstance(parent, ast.IfExp) and all(
            isinstance(block, ast.Constant) and isinstance(block.value, str) for block in (parent.body, parent.orelse)
        ):
            return Reading.SHOWN
        return Reading.TESTED

    def _truth(self, node: ast.AST, value: Value) -> Reading | None:
        if value.form not in (Form.COUNT, Form.ANSWER):
            return unfollowed(value)
        self.follow(node, Value(Form.ANSWER))
        return None

    def _compared(self, node: ast.AST, test: ast.Compare, value: Value) -> Reading | None:
        tree, others = self._tree, [side for side in (test.left, *test.comparators) if side is not node]
        if value.form is Form.DIMENSIONS:
            # A placeholder is no scalar, like nearly every weight.
            if [constant(tree, other) for other in others] == [0]:
                return Reading.SHOWN
            both = tree.parents[test]
            parts = both.values if isinstance(both, ast.BoolOp) else []
            if not any(self._tests_for_empty(part) for part in parts if part is not test):
                return Reading.TAKEN
        elif value.form in (Form.COUNT, Form.SHAPE) and answer_when_empty(tree, test, node) is None:
            if value.many and all(set(constant(tree, other) or [1]) == {0} for other in others if _is_display(other)):
                return Reading.TESTED if all(map(_is_display, others)) else Reading.TAKEN
            return Reading.PAIRED if any(is_true_size(tree, other) for other in others) else Reading.TAKEN
        self.follow(test, Value(Form.ANSWER))
        return None

    def _tests_for_empty(self, test: ast.expr) -> bool:
        return isinstance(test, ast.Compare) and any(
            answer_when_empty(self._tree, test, side) is not None
            for side in (test.left, test.comparators[0])
            if any(_FORMS.get(getattr(part, "attr", "")) in (Form.COUNT, Form.SHAPE) for part in ast.walk(side))
        )

    def _joined(self, node: ast.AST, parent: ast.BoolOp, value: Value) -> Reading | None:
        others = [operand for operand in parent.values if operand is not node]
        if value.form is not Form.ANSWER and any(is_true_size(self._tree, other) for other in others):
            return Reading.PAIRED
        self.follow(parent, value)
        return None

    def _member(self, member: ast.Attribute, value: Value) -> Reading | None:
        call = self._tree.parents[member]
        if value.form is Form.STATUS and not value.many:
            self.follow(member, value)
        elif not isinstance(call, ast.Call) or call.func is not member:
            return unfollowed(value)
        elif value.many and member.attr in _GROWING:
            return None
        elif value.form is Form.TEXT or member.attr in _SAME:
            self.follow(call, value)
        elif value.form is Form.SHAPE and member.attr == "numel":
            self.follow(call, Value(Form.COUNT))
        else:
            return unfollowed(value)
        return None

    def _indexed(self, node: ast.AST, parent: ast.Subscript, value: Value) -> Reading | None:
        if node is parent.slice:
            return Reading.TESTED if value.form is Form.STATUS else unfollowed(value)
        if not isinstance(parent.ctx, ast.Load):
            return None
        if isinstance(parent.slice, ast.Slice):
            self.follow(parent, value)
        else:
            self.follow(parent, value._replace(many=False) if value.form is not Form.SHAPE or value.many else _COUNT)
        return None

    def _computed(self, node: ast.AST, parent: ast.BinOp, value: Value) -> Reading | None:
        other = parent.right if node is parent.left else parent.left
        if value.form is Form.TEXT or (isinstance(parent.op, ast.Mod) and _is_text(other)):
            return self._as_text(parent, value)
        if value.form not in (Form.COUNT, Form.ANSWER):
            return unfollowed(value)
        if isinstance(parent.op, ast.Div | ast.FloorDiv | ast.Sub) and is_true_size(self._tree, other):
            return Reading.PAIRED
        divided = isinstance(parent.op, ast.Div | ast.FloorDiv) and node is parent.left
        if (divided or isinstance(parent.op, ast.Mult)) and _is_unit(other):
            self.follow(parent, value)
        elif isinstance(parent.op, ast.Add | ast.BitOr | ast.BitAnd) and not _is_unit(other):
            self.follow(parent, value._replace(total=value.form is Form.COUNT))
        else:
            return unfollowed(value)
        return None

    def _passed(self, node: ast.AST, call: ast.Call, value: Value) -> Reading | None:
        name, others = called(call), [argument for argument in call.args if argument is not node]
        if self._into_function(node, call, value):
            return None
        if name in _OUTPUT:
            return (Reading.PAIRED if self._beside_true_size(call) else Reading.TAKEN) if value.total else Reading.SHOWN
        if name in _TO_TEXT or isinstance(self._tree.parents[call], ast.Raise):
            return self._as_text(call, value)
        if name in ("getattr", "max", *_ASSERTING) and is_true_size(self._tree, call):
            return Reading.PAIRED
        if name in _ASSERTING and all(constant(self._tree, other) in (0, (0,)) for other in others[:1]):
            self.checks.update(lines_of(call))
            return Reading.TESTED
        if name in ("bool", "any", "all"):
            return self._truth(call, _COUNT if value.form is Form.SHAPE and name != "bool" else value)
        if name in _GROWING and isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name):
            return self._stored(call.func.value.id, call, value._replace(many=True))
        if name in _SAME:
            self.follow(call, value)
        elif name == "len" and (value.many or value.form is Form.SHAPE):
            self.follow(call, Value(Form.TEXT if value.many else Form.DIMENSIONS))
        elif name in ("sum", "max", "min", "prod") and not others and (value.many or value.form is Form.SHAPE):
            form = value.form if value.many else Form.COUNT
            self.follow(call, Value(form, total=value.many and form is Form.COUNT))
        else:
            return unfollowed(value)
        return None

    def _into_function(self, node: ast.AST, call: ast.Call, value: Value) -> bool:
        """Go on inside the one function of this file that the call can mean."""
        functions, owner = self._tree.functions.get(called(call), []), getattr(call.func, "value", None)
        if len(functions) != 1 or (owner is not None and getattr(owner, "id", "") not in ("self", "cls")):
            return False
        function = functions[0]
        names = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
        names = names[1:] if owner is not None and names[:1] in (["self"], ["cls"]) else names
        if isinstance(node, ast.keyword):
            name = node.arg
        elif (index := [argument is node for argument in call.args].index(True)) < len(names):
            name = names[index]
        else:
            name, value = getattr(function.args.vararg, "arg", None), value._replace(many=True)
        if name is None:
            return False
        self._calls.setdefault(function, []).append(call)
        variable = Variable(self._tree, name)
        variable.through(function.body)
        self._read(variable, value)
        return bool(variable.reads)

    def _assigned(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr, value: Value) -> None:
        if isinstance(node, ast.NamedExpr):
            self.follow(node, value)
            variable = Variable(self._tree, node.target.id)
            if variable.through([statement := self._tree.statement(node)]):
                variable.after(statement)
            self._read(variable, value)
            return
        if isinstance(node, ast.AugAssign) and value.form is Form.COUNT and not value.many:
            value = value._replace(total=True)
        for target in targets(node):
            end: Reading | None = unfollowed(value)
            if isinstance(target, ast.Name):
                end = self._stored(target.id, node, value)
            elif isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
                end = self._stored(target.value.id, node, value._replace(many=True))
            elif isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                for part, given in zip(target.elts, node.value.elts, strict=False):
                    if isinstance(part, ast.Name) and (given, single := value._replace(many=False)) in self._seen:
                        end = self._stored(part.id, node, single)
            self.ends.update(filter(None, [end]))

    def _stored(self, name: str, node: ast.AST, value: Value) -> Reading | None:
        """A variable that nothing here reads is there for other code, such as the next cell."""
        variable = Variable(self._tree, name).after(self._tree.statement(node))
        self._read(variable, value)
        scope = self._tree.scope(node)
        shared = isinstance(scope, Function) and not _is_local(scope, name)
        return unfollowed(value) if shared or not (variable.reads or variable.corrected) else None

    def _iterated(self, loop: ast.For | ast.comprehension, value: Value) -> None:
        """Of several loop variables, as in `for name, size in`, the last is taken to hold the value."""
        names = [part.id for part in ast.walk(loop.target) if isinstance(part, ast.Name)]
        variable, whole = Variable(self._tree, "".join(names[-1:])), self._tree.parents[loop]
        if isinstance(loop, ast.For):
            variable.through(loop.body)
        else:
            for part in (*(child for child in ast.iter_child_nodes(whole) if child is not loop), *loop.ifs):
                variable.inside(part)
        self._read(variable, value)

    def _read(self, variable: Variable, value: Value) -> None:
        if variable.corrected:
            self.ends.add(Reading.PAIRED)
        for read in variable.reads:
            self.follow(read, value)


_COUNT = Value(Form.COUNT)


def _is_display(node: ast.expr) -> bool:
    return isinstance(node, ast.List | ast.Tuple | ast.Set)


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_unit(node: ast.expr) -> bool:
    """A factor that only changes the unit of a size: a number, or the bytes of an element."""
    if isinstance(node, ast.BinOp):
        return _is_unit(node.left) and _is_unit(node.right)
    return isinstance(node, ast.Constant) or called(node) == "element_size" or getattr(node, "attr", "") == "itemsize"


def _is_local(function: Function, name: str) -> bool:
    parts = list(ast.walk(function))
    if any(isinstance(part, ast.Global | ast.Nonlocal) and name in part.names for part in parts):
        return False
    return any(isinstance(part, ast.Name) and part.id == name and isinstance(part.ctx, ast.Store) for part in parts)
