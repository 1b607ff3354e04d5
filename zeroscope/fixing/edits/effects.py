"""Which statements act on the world outside the rank, and so must stay with the ranks that ran them."""

from __future__ import annotations

import ast

from zeroscope.fixing.edits import names
from zeroscope.syntax.tree import Tree, called

_OUTPUT = (
    "print", "pprint", "open", "write", "write_text", "write_bytes", "save", "savefig", "save_file", "dump", "to_csv",
    "makedirs", "mkdir", "set_description", "set_postfix", "add_text", "add_image", "writerow",
    "log", "log_metric", "log_metrics", "debug", "info", "warning", "error", "add_scalar", "add_histogram",
)  # fmt: skip
_ALSO_COMPUTE = ("open", "log", "error", "info")
"""These are output only where their result is dropped: `x.log()` is a logarithm."""
COLLECTIVES = (
    "all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_to_all", "barrier", "broadcast",
    "broadcast_object_list", "gather_object", "reduce_scatter", "reduce_scatter_tensor", "wait_for_everyone",
)  # fmt: skip
_INWARD = (
    "append", "extend", "update", "add", "insert", "setdefault", "pop", "clear", "sort", "reset", "setattr",
    "eval", "train", "to", "cuda", "zero_grad", "apply", "load_state_dict", "manual_seed", "set_epoch",
)  # fmt: skip
"""Calls that are made for what they do to the rank's own objects."""
_MAKE_FILES = ("SummaryWriter", "FileHandler", "NamedTemporaryFile", "mkdtemp", "Popen", "system", "post")


def is_output(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        return bool(names.calls(statement.items, "open"))
    return isinstance(statement, ast.Expr) and called(statement.value) in _OUTPUT


def may_be_output(statement: ast.stmt) -> bool:
    """A call whose result is dropped is made for an effect, and an effect that is not known may be on the outside."""
    name = called(statement.value) if isinstance(statement, ast.Expr) else ""
    return is_output(statement) or (bool(name) and name not in (*_INWARD, *COLLECTIVES) and not name.endswith("_"))


def _makes_file(call: ast.Call) -> bool:
    modes = (part.value for part in ast.walk(call) if isinstance(part, ast.Constant) and isinstance(part.value, str))
    writes = any(set(mode) <= set("wax+bt") and set(mode) & set("wax") for mode in modes)
    return called(call) in _MAKE_FILES or (called(call) == "open" and writes)


def opens_output(statement: ast.stmt) -> bool:
    """It keeps what it opened in a variable, so it can neither run on every rank nor go under a branch alone."""
    calls = names.calls([statement], "open", *_MAKE_FILES)
    return isinstance(statement, ast.Assign | ast.AnnAssign) and any(map(_makes_file, calls))


def acts_outside(tree: Tree, call: ast.Call, is_known: bool) -> bool:
    """`is_known`: it runs a model, or a function of the user's that is judged by its own calls."""
    statement = tree.parents[call]
    if isinstance(statement, ast.Expr) and (is_output(statement) or (may_be_output(statement) and not is_known)):
        return True
    return _makes_file(call) or (called(call) in _OUTPUT and called(call) not in _ALSO_COMPUTE)
