"""The names by which programs know their rank."""

from __future__ import annotations

import ast
import re

RANK = re.compile(
    r"(?:(?:get|is|my|local|global|world|node|d?dp|slurm)_)*rank_?(?:0|zero|id)?|rank_zero_only|on_main_process"
    r"|(?:local_)?process_index|is_\w*(?:main|master|zero|chief)(?:_process)?|(?:main|master)_process"
    r"|should_save",
    re.IGNORECASE,
)


def word_of(node: ast.AST) -> str:
    word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return word if isinstance(word, str) and len(word) < 60 else ""


def names_rank(node: ast.AST) -> bool:
    return any(RANK.fullmatch(word_of(part)) for part in ast.walk(node))
