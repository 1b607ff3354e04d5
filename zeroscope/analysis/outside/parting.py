"""Finds where two stacks part, and the branch or the loop of the user's code that holds only one of them."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec import structs

from zeroscope.formatting import ranks_text
from zeroscope.syntax.branches import Loop, enclosing
from zeroscope.syntax.rank_names import names_rank
from zeroscope.syntax.tree import parse
from zeroscope.trace.catalog import Frame, innermost_user_frame


class Way(Enum):
    BRANCH = auto()
    LOOP = auto()
    """One side is still in a loop that the other has left."""
    LINES = auto()
    INSIDE_CALL = auto()
    """The user's lines are the same."""


class Parting(NamedTuple):
    way: Way
    site: Frame
    text: str
    side: int = 0
    """Which of the two is in the branch or the loop, or on the line."""


def _statement(source: str, lines: Sequence[int]) -> tuple[Way, int, int] | None:
    """The way, the side and the line. A loop that both are inside may have brought one side back above the other."""
    if (tree := parse(source)) is None:
        return None
    around = [enclosing(tree, line) for line in lines]
    repeats = any(isinstance(guard.node, Loop) for guard in around[0] if guard in around[1])
    found = []
    for side in (0, 1):
        for node in (guard.node for guard in around[side] if guard not in around[1 - side]):
            if not isinstance(node, Loop):
                found.append((Way.BRANCH, side, node.lineno))
            elif not repeats and lines[1 - side] > (node.end_lineno or 0):
                found.append((Way.LOOP, side, node.lineno))
    return min(found, key=lambda candidate: candidate[0] is not Way.LOOP, default=None)


def _test_of_rank(source: str, line: int) -> int | None:
    """The line of the outermost branch around this one that tests the rank."""
    guards = enclosing(tree, line) if (tree := parse(source)) else []
    branches = (guard.node for guard in guards if isinstance(guard.node, ast.If))
    return next((branch.lineno for branch in branches if names_rank(branch.test)), None)


def _on_line(frame: Frame, source: str, line: int) -> Frame:
    return structs.replace(frame, line=line, text="".join(source.split("\n")[line - 1 : line]).rstrip())


def parting(
    stacks: Sequence[Sequence[Frame]], ranks: Sequence[Sequence[int]], sources: Mapping[str, str]
) -> Parting | None:
    """For two sets of ranks, the odd one first. None where one of them has no stack."""
    pairs = list(zip(*stacks, strict=False))
    if not pairs:
        return None
    depth = next(
        (at for at, (ours, theirs) in enumerate(pairs) if (ours.name, ours.line) != (theirs.name, theirs.line)), None
    )
    frames, who = pairs[-1 if depth is None else depth], [ranks_text(members) for members in ranks]
    if depth is None or not (frames[0].user and frames[1].user and frames[0].name == frames[1].name):
        # A library such as a trainer has called back into the user's code on one side only.
        below = [[frame for frame in stack[depth:] if frame.user] if depth is not None else [] for stack in stacks]
        if bool(below[0]) != bool(below[1]):
            side = int(bool(below[1]))
            frame, elsewhere = below[side][-1], f"{who[1 - side]} outside this function"
            if line := _test_of_rank(source := sources.get(frame.file, ""), frame.line):
                return Parting(
                    Way.BRANCH, _on_line(frame, source, line), f"{who[side]} in this branch, {elsewhere}", side
                )
            return Parting(Way.LINES, frame, f"{who[side]} here, {elsewhere}", side)
        site = innermost_user_frame(tuple(stacks[0][: None if depth is None else depth])) or frames[0]
        shared = depth is not None and frames[0].name == frames[1].name and not frames[0].is_in("torch", "deepspeed")
        inside = f", at {frames[0].place} and line {frames[1].line}" if shared else ""
        same = depth is None and len(stacks[0]) == len(stacks[1])
        text = "both sides are in this call" if same else f"the ranks' paths part inside this call{inside}"
        return Parting(Way.INSIDE_CALL, site, text)
    source = sources.get(frames[0].file, "")
    if (statement := _statement(source, [frame.line for frame in frames])) is not None:
        way, side, line = statement
        site = _on_line(frames[side], source, line)
        if way is Way.LOOP:
            return Parting(way, site, f"{who[1 - side]} left this loop, and {who[side]} did not", side)
        return Parting(way, site, f"{who[side]} took this branch, and {who[1 - side]} did not", side)
    side = int(frames[1].line < frames[0].line and len(ranks[0]) == len(ranks[1]))
    return Parting(Way.LINES, frames[side], f"{who[side]} here, {who[1 - side]} on line {frames[1 - side].line}", side)
