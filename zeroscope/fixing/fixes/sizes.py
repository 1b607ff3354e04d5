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


def _true_size(source: Source, node: ast.expr) -> Splice:
    """The same line may meet a weight that is not partitioned: at another stage, or in another model."""
    weight, name = source.expression(given(_subject(node))), called(node) or getattr(node, "attr", "")
    shape = f'getattr({weight}, "ds_shape", {weight}.shape)'
    given_values = [*getattr(node, "args", ()), *(keyword.value for keyword in getattr(node, "keywords", ()))]
    if name in ("numel", "nelement"):
        text = f'getattr({weight}, "ds_numel", {weight}.numel())'
    elif name in ("ndim", "dim", "ndimension"):
        text = f"len({shape})"
    elif name in _LIKE:
        text = f"{weight}.{_LIKE[name]}({', '.join([shape, *map(ast.unparse, getattr(node, 'keywords', ()))])})"
    elif name == "len":
        text = f"{shape}[0]"
    else:
        text = shape + "".join(f"[{source.expression(value)}]" for value in given_values)
    # Before Python 3.12 an f-string cannot hold its own kind of quote.
    quoted = [
        source.text_of(above).rstrip()[-1] for above in source.tree.above(node) if isinstance(above, ast.JoinedStr)
    ]
    return source.replace(node, text.replace('"', "'") if '"' in quoted else text)


def read_true_size(fault: Fault) -> Edit:
    require(fault.weight.capabilities.has_placeholders and fault.use.access is Access.SHAPE)
    spot = fault.stack[0]
    weights, own = Weights(fault.weights, fault.stack), ast.unparse(given(spot.node and _subject(spot.node)))
    reads = [node for node in names.walk(spot.running) if isinstance(node, ast.expr) and _subject(node) is not None]
    reads = [read for read in reads if weights.is_one(subject := given(_subject(read))) or ast.unparse(subject) == own]
    splices = [_true_size(spot.source, read) for read in reads]
    return edit("Read the size that DeepSpeed keeps on the weight, which needs no gather", splices)
