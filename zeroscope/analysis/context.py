"""What every rule may look up while it sees an event."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from msgspec import structs

from zeroscope.analysis.ranks.final_state import FinalState, final_states
from zeroscope.trace.catalog import Frame, Parameter, innermost_user_frame
from zeroscope.trace.events import Access, AnyDetail, Cause, Change, Engine, Event, Kind, Raised, Use
from zeroscope.trace.run import About, Catalog, Run

T = TypeVar("T")


class Context:
    takes = (Engine, Raised)

    def __init__(self, catalog: Catalog, about: About, run: Run | None = None) -> None:
        self.catalog = catalog
        self.about = about
        self.run = run
        """None inside a running rank, which knows neither the future nor the other ranks."""
        self.engines: list[tuple[Event, Engine]] = []
        self.raised: dict[int, tuple[Event, Raised]] = {}
        """The exception that ended each rank."""
        self.at_limit: dict[int, tuple[Event, Raised]] = {}
        """In its place, for a rank that ended for want of a GPU."""
        self.repeats = 1
        """How many events the one that is being shown stands for. It is the last of them."""
        self._trackers: dict[object, Any] = {}
        self._stacks: dict[int, tuple[Frame, ...]] = {}
        self._sites: dict[int, Frame | None] = {}
        self._configs: dict[str, Any] = {}

    def see(self, event: Event) -> None:
        if isinstance(event.detail, Engine):
            self.engines.append((event, event.detail))
        elif isinstance(event.detail, Raised):
            is_limit = event.detail.is_limit or bool(self.about.rehearsal and self.about.rehearsal.limit)
            (self.at_limit if is_limit else self.raised)[event.rank] = (event, event.detail)

    def tracker(self, kind: Callable[[Context], T]) -> T:
        """The run's one instance of some state that several rules read."""
        if kind not in self._trackers:
            self._trackers[kind] = kind(self)
        found: T = self._trackers[kind]
        return found

    @cached_property
    def final_states(self) -> dict[int, FinalState]:
        return final_states(self.run) if self.run is not None else {}

    def frames(self, stack: int) -> tuple[Frame, ...]:
        if stack not in self._stacks:
            self._stacks[stack] = self.catalog.stack(stack)
        return self._stacks[stack]

    def site(self, stack: int) -> Frame | None:
        if stack not in self._sites:
            self._sites[stack] = innermost_user_frame(self.frames(stack))
        return self._sites[stack]

    def line(self, stack: int) -> tuple[str, int]:
        """What two events must share to count as one place."""
        site = self.site(stack)
        return (site.file, site.line) if site else ("", 0)

    def innermost(self, stack: int) -> Frame:
        frames = self.frames(stack)
        return frames[-1] if frames else Frame("", 0)

    def passes_through(self, stack: int, *functions: str, of: str = "") -> bool:
        """`of` is the package that the function must belong to."""
        return any(frame.name in functions and (not of or frame.is_in(of)) for frame in self.frames(stack))

    def weight(self, event: Event) -> Parameter:
        """A tied weight has that name first by which the event's line reached it."""
        weight, use = self.catalog.parameters[event.subject], event.detail
        if len(weight.names) > 1 and len(weight.names) == len(weight.owners) and isinstance(use, Use):
            at = next((weight.owners.index(owner) for owner in (use.named_by, use.module) if owner in weight.owners), 0)
            names, owners = weight.names, weight.owners
            return structs.replace(weight, names=names[at:] + names[:at], owners=owners[at:] + owners[:at])
        return weight

    def was_repaired(self, detail: object) -> bool:
        """A use is recorded before the ranks agree, and they may never do so."""
        if not isinstance(detail, Use) or not detail.repaired:
            return False
        gathers = (isinstance(detail, Change) and detail.cause is Cause.REPAIR for detail in self.catalog.details)
        return detail.access is Access.SHAPE or self.run is None or any(gathers)

    def module_name(self, module: int) -> str:
        return self.catalog.module_name(module) if module >= 0 else ""

    def lineage(self, module: int) -> list[int]:
        """A module and those above it, innermost first."""
        modules = self.catalog.modules
        found: list[int] = []
        while module >= 0 and len(found) < len(modules):
            found.append(module)
            module = modules[module].parent
        return found

    def behind_exception(self, rank: int) -> list[AnyDetail]:
        """The facts on the exception that ended a rank. They have its traceback as their stack."""
        if self.run is None or rank not in self.raised:
            return []
        own = self.run.rank(rank)
        positions = own.positions(Kind.FACT)
        alike = positions[own.rows["stack"][positions] == self.raised[rank][0].stack]
        return [event.detail for event in self.run.events(own, alike[-4:])]

    def engine_of(self, model: int) -> tuple[Event, Engine] | None:
        return next((pair for pair in reversed(self.engines) if self.model_of(pair[1].module) == model), None)

    def model_of(self, module: int) -> int:
        return self.catalog.modules[module].model if module >= 0 else -1

    def config(self, model: int) -> dict[str, Any]:
        found = self.engine_of(model)
        text = found[1].config if found else "{}"
        if text not in self._configs:
            self._configs[text] = json.loads(text)
        config = self._configs[text]
        return config if isinstance(config, dict) else {}

    def setting(self, model: int, name: str) -> int | None:
        """A number from the `zero_optimization` section of a model's engine."""
        section = self.config(model).get("zero_optimization")
        value = section.get(name) if isinstance(section, dict) else None
        return int(value) if isinstance(value, (int, float)) and abs(value) < 1e30 else None
