"""What a trial tried to change outside itself. A trial is a dry run, a twin or one of a fix's runs."""

from __future__ import annotations

from enum import StrEnum

from zeroscope.trace.catalog import Record


class Effect(StrEnum):
    WRITE = "write"
    REMOVAL = "removal"
    REQUEST = "request"
    """An HTTP request that is not a download."""
    CONNECTION = "connection"
    """Any other traffic to a service outside the trial."""
    UPLOAD = "upload"
    TRACKER = "tracker"
    SIGNAL = "signal"
    CHILD = "child"
    """A child process that was not started, or was not allowed to write."""


class HeldBack(Record, frozen=True):
    effect: Effect
    target: str
    """A path, a host, a repository, a tracker or a program."""
