"""DDP, and ZeRO's stages 0 to 2: every rank keeps every weight."""

from __future__ import annotations

from zeroscope.analysis.systems.base import Provider
from zeroscope.trace.catalog import System
from zeroscope.trace.events import (
    EngineName,
)


class Replicated(Provider):
    system = System.REPLICATED
    engine = EngineName.DDP
    described = "replicated"
