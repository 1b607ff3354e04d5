"""Which statements act on the world outside the rank, and so must stay with the ranks that ran them."""

from __future__ import annotations

import ast

from zeroscope.fixing.edits import names
from zeroscope.syntax.tree import called

_OUTPUT = (
    "print", "pprint", "open", "write", "write_text", "write_bytes", "save", "savefig", "save_file", "dump", "to_csv",
    "makedirs", "mkdir", "set_description", "set_postfix", "add_text", "add_image", "writerow",
    "log", "log_metric", "log_metrics", "debug", "info", "warning", "error", "add_scalar", "add_histogram",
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
    return is_output(statement) or (bool(name) and name not in _INWARD and not name.endswith("_"))


def opens_output(statement: ast.stmt) -> bool:
    """It keeps what it opened in a variable, so it can neither run on every rank nor go under a branch alone."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    arguments = (part for call in names.calls([statement], "open") for part in ast.walk(call))
    modes = (one.value for one in arguments if isinstance(one, ast.Constant) and isinstance(one.value, str))
    writes = any(set(mode) <= set("wax+bt") and set(mode) & set("wax") for mode in modes)
    return writes or bool(names.calls([statement], *_MAKE_FILES))
