"""Pieces of the user's own code, for the snippets in advice."""

from __future__ import annotations

import ast
import re

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.syntax.tree import stored
from zeroscope.trace.catalog import Frame


def running_call(context: Context, frame: Frame) -> ast.Call | None:
    found = stored(frame, context.catalog.sources)
    return found[1] if found is not None and isinstance(found[1], ast.Call) else None


def receiver(call: ast.Call | None) -> ast.expr | None:
    """The object whose method is called."""
    return call.func.value if call is not None and isinstance(call.func, ast.Attribute) else None


def _line_and_model(context: Context, evidence: Evidence, stack: int | None) -> tuple[str, str]:
    """The user's line, and what it likely calls the model."""
    site = context.site(evidence.first.stack if stack is None else stack)
    label = context.catalog.models[context.weight(evidence.first).model].label.partition(" ")[0]
    return site.text[:400] if site else "", "self" if site and f"{label}." in site.function else "model"


def all_weights(context: Context, evidence: Evidence, stack: int | None = None) -> str:
    """The parameters of the module that the user's line names, or else of the model."""
    text, model = _line_and_model(context, evidence, stack)
    owner = re.search(
        r"(?<![\w.\]])([A-Za-z_][\w.\[\]]{0,120})\.(?:parameters|state_dict|forward|load_state_dict)\(", text
    )
    return f"{owner[1] if owner else model}.parameters()"


def expression(context: Context, evidence: Evidence, stack: int | None = None) -> str:
    """How the user's line spells the weight, or the nearest that can be told."""
    if len(evidence.weights) != 1:
        return all_weights(context, evidence, stack)
    (text, model), weight = _line_and_model(context, evidence, stack), context.weight(evidence.first)
    attribute = re.escape(weight.name.rpartition(".")[2])
    spelled = list(dict.fromkeys(re.findall(rf"(?<![\w.\]])[A-Za-z_][\w.\[\]-]{{0,120}}\.{attribute}\b", text)))
    return spelled[0] if len(spelled) == 1 else f"{model}." + re.sub(r"\.(\d+)", r"[\1]", weight.name).lstrip(".")


def statement(context: Context, stack: int) -> str:
    """The user's line if it is a statement by itself, else an ellipsis."""
    site = context.site(stack)
    text = site.text.strip() if site else ""
    whole = text and not text.startswith(tuple("+-*/@.)")) and not text.endswith((":", ",", "\\"))
    balanced = all(text.count(left) == text.count(right) for left, right in ("()", "[]", "{}"))
    return text if whole and balanced else "..."
