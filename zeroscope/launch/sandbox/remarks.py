"""The report's sentences on what a trial held back, and on what it could not guard."""

from __future__ import annotations

from collections.abc import Sequence

from zeroscope.simulate.sandbox.settings import FileGuard
from zeroscope.trace.trial import Effect, HeldBack

HELD_BACK = "Held back"
NOT_GUARDED = "Not guarded"
_MOST_TARGETS = 5
_PHRASES = {
    Effect.WRITE: "writes to {}",
    Effect.REMOVAL: "the removal of {}",
    Effect.UPLOAD: "uploads to {} on the hub",
    Effect.TRACKER: "logging to {}",
    Effect.REQUEST: "sending {}",
    Effect.CONNECTION: "connections to {}",
    Effect.SIGNAL: "signals to {}",
    Effect.CHILD: "any writes by {}",
}


def held_back_remarks(held_back: Sequence[HeldBack], guard: FileGuard) -> list[str]:
    parts = []
    for effect, phrase in _PHRASES.items():
        targets = [f"`{held.target}`" for held in held_back if held.effect is effect]
        if len(targets) > _MOST_TARGETS:
            targets[_MOST_TARGETS - 1 :] = [f"{len(targets) - _MOST_TARGETS + 1:,} more"]
        if targets:
            was_not_started = effect is Effect.CHILD and guard is FileGuard.REDIRECT
            listed = " and ".join(filter(None, [", ".join(targets[:-1]), targets[-1]]))
            parts.append(("starting {}" if was_not_started else phrase).format(listed))
    return [f"{HELD_BACK}, so that this run changed nothing: {'; '.join(parts)}."] if parts else []


def unguarded_remarks(guard: FileGuard, has_gate: bool) -> list[str]:
    gaps = []
    if guard is FileGuard.REDIRECT:
        gaps.append("files that native code writes by itself (there is no overlay mount and no Landlock)")
    if not has_gate:
        gaps.append("signals, and the connections of native code and of other programs (there is no seccomp listener)")
    return [f"{NOT_GUARDED} on this system: {'; '.join(gaps)}."] if gaps else []
