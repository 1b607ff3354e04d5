"""The errors that are the user's to mend."""

from __future__ import annotations

from zeroscope.errors import LaunchError as LaunchError
from zeroscope.errors import LiveError as LiveError
from zeroscope.report.pieces.terminal import visible
from zeroscope.trace.limits import TraceError as TraceError


def one_line(error: Exception) -> str | None:
    """What to tell the user; None for a fault of ours."""
    if isinstance(error, OSError) and error.filename:
        return visible(f"{error.filename}: {error.strerror}")
    return visible(str(error)) if isinstance(error, LaunchError | TraceError | OSError) else None
