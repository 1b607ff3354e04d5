"""The errors that users can fix themselves, and how they are printed."""

from __future__ import annotations

from zeroscope.errors import LaunchError as LaunchError
from zeroscope.errors import LiveError as LiveError
from zeroscope.report.pieces.terminal import visible
from zeroscope.trace.limits import TraceError as TraceError


def one_line(error: Exception) -> str | None:
    """The message for the user, or None if the error is a bug in zeroscope."""
    if isinstance(error, OSError) and error.filename:
        return visible(f"{error.filename}: {error.strerror}")
    return visible(str(error)) if isinstance(error, LaunchError | TraceError | OSError) else None
