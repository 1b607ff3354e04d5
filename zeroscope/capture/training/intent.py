"""What the code that asks for `.grad` means to do with it. It may get None, so only its syntax tree can tell."""

from __future__ import annotations

import ast
from types import CodeType, FrameType
from typing import Any

from zeroscope.syntax.running import ancestors, running_node
from zeroscope.syntax.tree import called
from zeroscope.trace.events import Intent

_WEAKEST_FIRST = (Intent.TEST, Intent.CLEAR, Intent.READ, Intent.MEASURE, Intent.EDIT, Intent.AVERAGE)
_CLEARING = frozenset({"zero_", "detach_", "requires_grad_", "grad_fn", "_foreach_zero_"})
_MEASURING = frozenset(
    "norm vector_norm _foreach_norm get_total_norm sum mean max min amax amin std var any all dot histc".split()  # noqa: SIM905
)
_DESCRIBING = frozenset({"dtype", "device", "is_sparse", "layout"})
_SCOPES = (ast.For, ast.FunctionDef, ast.Lambda)
_TORCH = {
    "Module.zero_grad": Intent.CLEAR,
    "Optimizer.zero_grad": Intent.CLEAR,
    "Module._apply": Intent.NONE,
}
_known: dict[tuple[CodeType, int], Intent] = {}


def intent_of(frame: FrameType) -> Intent:
    key = (frame.f_code, frame.f_lasti)
    if key not in _known:
        _known[key] = _classify(frame)
    return _known[key]


def _classify(frame: FrameType) -> Intent:
    module = frame.f_globals.get("__name__") or ""
    if module == "torch.nn.utils.clip_grad":
        return Intent.CLIP
    if module.startswith("torch.") and frame.f_code.co_qualname in _TORCH:
        return _TORCH[frame.f_code.co_qualname]
    if module.startswith(("torch.optim.", "torch.distributed.checkpoint.", "torch._dynamo.", "torch._subclasses.")):
        return Intent.NONE  # An optimizer's step has its own check.
    node = running_node(frame)
    return Intent.READ if node is None else classify(node)


def classify(node: Any) -> Intent:
    """The most that is done to any gradient in the loop around a node, or else in its function or its statement."""
    above = [parent for parent, _ in ancestors(node)]
    scope = next(ancestor for kinds in (_SCOPES, ast.stmt) for ancestor in above if isinstance(ancestor, kinds))
    gradients = [node, *(part for part in ast.walk(scope) if isinstance(part, ast.Attribute) and part.attr == "grad")]
    named = {name for gradient in gradients if (name := _assigned_to(gradient))}
    gradients += [part for part in ast.walk(scope) if isinstance(part, ast.Name) and part.id in named]
    return max(map(_use, gradients), key=_WEAKEST_FIRST.index)


def is_discarded(frame: FrameType) -> bool:
    """The call that a frame is making is a statement by itself."""
    return isinstance(getattr(running_node(frame), "parent", None), ast.Expr)


def _assigned_to(node: Any) -> str:
    parent = node.parent
    if isinstance(parent, (ast.Assign, ast.NamedExpr)) and parent.value is node:
        target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
        return target.id if isinstance(target, ast.Name) else ""
    return ""


def _use(node: Any) -> Intent:
    parent = node.parent
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return Intent.EDIT if isinstance(parent, ast.AugAssign) else Intent.TEST
    if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        value = getattr(parent, "value", ast.Constant(None))
        return Intent.CLEAR if isinstance(value, ast.Constant) and value.value is None else Intent.EDIT
    if _assigned_to(node) or (isinstance(parent, ast.Compare) and isinstance(parent.ops[0], (ast.Is, ast.IsNot))):
        return Intent.TEST
    return _fate(node)


def _fate(node: Any) -> Intent:
    """Follow the value outwards through its expression, to the first operation that tells."""
    itself = True
    while isinstance(parent := node.parent, (ast.expr, ast.keyword)):
        if isinstance(getattr(parent, "ctx", None), ast.Store):
            return Intent.EDIT if itself else Intent.READ
        name = ""
        if isinstance(parent, ast.Attribute):
            name = parent.attr
        elif isinstance(parent, ast.Call) and node is not parent.func:
            name = called(parent)
            itself = itself and parent.args[:1] == [node]
            if isinstance(parent.func, ast.Name) and name in _MEASURING:
                name = ""  # Python's own `sum` or `max`, over the weights
        if name in _DESCRIBING:
            return Intent.TEST
        if name in _MEASURING:
            return Intent.MEASURE
        if itself and name in _CLEARING:
            return Intent.CLEAR
        if itself and name == "all_reduce":
            return Intent.AVERAGE
        if itself and name.endswith("_") and not name.endswith("__"):
            return Intent.EDIT
        itself = itself and name not in ("clone", "cpu") and not isinstance(parent, ast.BinOp)
        node = parent
    return Intent.READ
