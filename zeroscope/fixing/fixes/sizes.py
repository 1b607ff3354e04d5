"""Reads a weight's true size from DeepSpeed, in place of the placeholder's."""

from __future__ import annotations

import ast

from zeroscope.analysis.explain.advice import receiver
from zeroscope.fixing.edits import names
from zeroscope.fixing.edits.program import Edit, edit
from zeroscope.fixing.edits.source import Source, Splice
from zeroscope.fixing.edits.weights import Weights
from zeroscope.fixing.fault import Fault, given, require
from zeroscope.syntax.tree import called
from zeroscope.trace.events import Access

_LIKE = {"zeros_like": "new_zeros", "ones_like": "new_ones", "empty_like": "new_empty"}


def _subject(node: ast.AST) -> ast.expr | None:
    """The tensor whose size an expression reads."""
    found = None
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "ndim"):
        found = node.value
    elif isinstance(node, ast.Call) and called(node) in ("size", "numel", "nelement", "dim", "ndimension"):
        found = node.args[0] if node.args and called(node) == "numel" else receiver(node)
    elif isinstance(node, ast.Call) and called(node) in ("len", *_LIKE) and len(node.args) == 1:
        found = node.args[0]
    while getattr(found, "attr", "") == "data" or called(found) == "detach":
        found = receiver(found) if isinstance(found, ast.Call) else getattr(found, "value", None)
    return found


def _true_size(source: Source, node: ast.expr, any_weight: bool) -> Splice:
    weight, name = source.expression(given(_subject(node))), called(node) or getattr(node, "attr", "")
    shape = f'getattr({weight}, "ds_shape", {weight}.shape)' if any_weight else f"{weight}.ds_shape"
    given_values = [*getattr(node, "args", ()), *(one.value for one in getattr(node, "keywords", ()))]
    if name in ("numel", "nelement"):
        text = f'getattr({weight}, "ds_numel", {weight}.numel())' if any_weight else f"{weight}.ds_numel"
    elif name in ("ndim", "dim", "ndimension"):
        text = f"len({shape})"
    elif name in _LIKE:
        text = f"{weight}.{_LIKE[name]}({', '.join([shape, *map(ast.unparse, getattr(node, 'keywords', ()))])})"
    elif name == "len":
        text = f"{shape}[0]"
    else:
        text = shape + "".join(f"[{source.expression(one)}]" for one in given_values)
    # Before Python 3.12 an f-string cannot hold its own kind of quote.
    quoted = [source.text_of(one).rstrip()[-1] for one in source.tree.above(node) if isinstance(one, ast.JoinedStr)]
    return source.replace(node, text.replace('"', "'") if '"' in quoted else text)


def _read_true_size(fault: Fault, any_weight: bool) -> Edit:
    require(fault.weight.capabilities.has_placeholders and fault.use.access is Access.SHAPE)
    spot = fault.stack[0]
    weights, own = Weights(fault.weights, fault.stack), ast.unparse(given(spot.node and _subject(spot.node)))
    reads = [one for one in names.walk(spot.running) if isinstance(one, ast.expr) and _subject(one) is not None]
    reads = [one for one in reads if weights.is_one(subject := given(_subject(one))) or ast.unparse(subject) == own]
    splices = [_true_size(spot.source, one, any_weight) for one in reads]
    return edit("Read the size that DeepSpeed keeps on the weight, which needs no gather", splices)


def read_true_size(fault: Fault) -> Edit:
    return _read_true_size(fault, any_weight=False)


def read_true_size_of_any_weight(fault: Fault) -> Edit:
    """For code that also meets weights which are not partitioned."""
    return _read_true_size(fault, any_weight=True)
