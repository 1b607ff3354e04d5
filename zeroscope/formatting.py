"""Numbers, ranks and shapes as reports word them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby


def ranks_text(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def bytes_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    """`1 weight`, `1,024 weights`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def names_text(names: Sequence[str], noun: str = "weight") -> str:
    """`a`, `a and b`, or `a and 7 more weights`."""
    if len(names) <= 2:
        return " and ".join(names)
    return f"{names[0]} and {counted(len(names) - 1, f'more {noun}')}"


def seconds_text(seconds: float) -> str:
    """`0.5 s`, `42 s`, `12 min`, `3.5 h`."""
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 0.95 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
