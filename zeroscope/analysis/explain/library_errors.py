"""Looks an exception, or the text of one, up in the table of errors with which the libraries refuse a call."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.explain.library_error_table import ERRORS, LibraryError
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.verdict import Advice, Finding


class Explained(NamedTuple):
    message: str
    """The words that matched."""
    why: str
    advice: tuple[Advice, ...]


def _explained(error: LibraryError, message: str) -> Explained | None:
    found = re.search(error.pattern, " ".join(message.split()))
    if found is None:
        return None
    facts = {**found.groupdict(), **(error.derive(found) if error.derive else {})}
    advice = tuple(Advice(one.text.format(**facts), one.code.format(**facts)) for one in error.advice)
    return Explained(found[0], error.why.format(**facts), advice)


def errors_in(text: str) -> Iterator[Explained]:
    """For a text with no trace. It leaves out the errors whose words other code uses too."""
    return filter(None, (_explained(error, text) for error in ERRORS.values() if error.own_words))


def reword(context: Context, finding: Finding) -> Finding:
    """For a `crash` that has no cause yet."""
    if finding.cause is not FindingCause.EXCEPTION or not finding.ranks or finding.ranks[0] not in context.raised:
        return finding
    end, raised = context.raised[finding.ranks[0]]
    below_user = list(takewhile(lambda frame: not frame.user, reversed(context.frames(end.stack))))
    engines = {engine.name for _, engine in context.engines}
    is_everywhere = (
        sum(other.type_name == raised.type_name for _, other in context.raised.values()) == context.about.processes
    )
    for error in ERRORS.values():
        if error.type_name != raised.type_name or (error.engine and error.engine not in engines):
            continue
        functions = {frame.name for frame in below_user if frame.is_in(*error.modules)}
        is_there = (functions or not error.modules) and error.function in ("", *functions)
        if is_there and not (error.on_some_ranks and is_everywhere) and (found := _explained(error, raised.message)):
            why = because(FindingCause.REFUSED_BY_LIBRARY, reason=found.why)
            return structs.replace(finding, cause=why.cause, why=why.text, advice=found.advice)
    return finding
