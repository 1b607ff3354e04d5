"""What is known about a run that zeroscope did not record, and read from outside."""

from __future__ import annotations

from enum import StrEnum

from zeroscope.trace.catalog import Record


class Source(StrEnum):
    STACKS = "stacks"
    """Samples of the running ranks' stacks."""
    LOG = "log"
    FLIGHT_RECORDER = "flight recorder"


class Outside(Record, frozen=True):
    source: Source
    unnumbered: tuple[int, ...] = ()
    """Processes whose rank the source does not tell. Each was given a number that was free."""
    ended_by: str = ""
    """What ended the whole job before any rank had failed, such as `SIGHUP`."""
