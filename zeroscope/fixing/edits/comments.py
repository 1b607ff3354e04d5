"""Keeps the comments of lines that an edit writes anew."""

from __future__ import annotations

import io
import tokenize
from collections import Counter
from collections.abc import Sequence

from zeroscope.fixing.edits.source import Source, Splice, Unfit, spliced


def _comments(text: str) -> list[tokenize.TokenInfo]:
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (tokenize.TokenError, SyntaxError):
        raise Unfit from None
    return [token for token in tokens if token.type == tokenize.COMMENT]


def keeping_comments(source: Source, splices: Sequence[Splice]) -> list[Splice]:
    """A comment that would be lost goes on a line of its own, above what takes the place of its statement."""
    if not any("#" in source.text[splice.start : splice.end] for splice in splices):
        return list(splices)
    before = _comments(source.text)
    lost = Counter(comment.string for comment in before) - Counter(
        comment.string for comment in _comments(spliced(source.text, splices))
    )
    kept = []
    for splice in dict.fromkeys(splices):
        first, last = (source.text.count("\n", 0, at) + 1 for at in (splice.start, splice.end - 1))
        line, above = source.lines[first - 1 : first], ""
        for comment in before:
            if (
                first <= comment.start[0] <= last
                and comment.string in source.text[splice.start : splice.end]
                and lost[comment.string]
            ):
                if source.text[splice.start - 1 : splice.start] not in ("", "\n"):
                    raise Unfit
                lost[comment.string] -= 1
                above += f"{line[0][: len(line[0]) - len(line[0].lstrip())]}{comment.string}\n"
        kept.append(splice._replace(text=above + splice.text))
    return kept
