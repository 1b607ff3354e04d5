"""`--ignore KIND[:PATTERN]`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from zeroscope.analysis.rules.registry import KINDS
from zeroscope.trace.verdict import Finding


def check(spec: str) -> None:
    kind, colon, pattern = spec.partition(":")
    if kind not in KINDS:
        close = difflib.get_close_matches(kind, KINDS, 1)
        hint = f"did you mean {close[0]}?" if close else f"the kinds are {', '.join(KINDS)}"
        raise ValueError(f"there is no finding kind {kind!r}; {hint}")
    if colon and not pattern:
        raise ValueError(f"{spec!r} has no pattern after its colon")


def _matches(text: str, pattern: str, separator: str) -> bool:
    return fnmatchcase(text, pattern) or fnmatchcase(text, f"*{separator}{pattern}")


def is_ignored(finding: Finding, weights: Iterable[tuple[str, ...]], specs: Iterable[str]) -> bool:
    """A pattern names the site as `FILE` or `FILE:LINE`, or the model, or with others all of the weights."""
    patterns = [pattern for kind, _, pattern in (spec.partition(":") for spec in specs) if kind == finding.kind]
    places = [finding.site.file, f"{finding.site.file}:{finding.site.line}"] if finding.site else []
    if any(
        not pattern or pattern == finding.model or any(_matches(place, pattern, "/") for place in places)
        for pattern in patterns
    ):
        return True
    named = [any(_matches(name, pattern, ".") for name in names for pattern in patterns) for names in weights]
    return bool(named) and all(named)
