"""The systems. A new one is a member of `System`, an adapter in `capture/adapters/` and a provider here."""

from __future__ import annotations

from zeroscope.analysis.systems.base import Provider
from zeroscope.analysis.systems.dtensor import DTensors
from zeroscope.analysis.systems.fsdp1 import Fsdp1
from zeroscope.analysis.systems.fsdp2 import Fsdp2
from zeroscope.analysis.systems.replicated import Replicated
from zeroscope.analysis.systems.sliced import AutoTp, Experts
from zeroscope.analysis.systems.zero3.provider import Zero3
from zeroscope.trace.catalog import System
from zeroscope.trace.events import EngineName
from zeroscope.trace.run import Catalog

PROVIDERS: dict[System, Provider] = {
    kind.system: kind() for kind in (Zero3, Fsdp1, Fsdp2, DTensors, Replicated, AutoTp, Experts, Provider)
}


def provider_of_engine(name: EngineName) -> Provider:
    return next((provider for provider in PROVIDERS.values() if provider.engine == name), PROVIDERS[System.PLAIN])


def providers_in(catalog: Catalog) -> list[Provider]:
    """The providers of the systems that hold a weight of this run."""
    present = {weight.system for weight in catalog.parameters}
    return [provider for system, provider in PROVIDERS.items() if system in present]
