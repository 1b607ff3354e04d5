"""Works out, from recorded shapes, where a sharded layer and its neighbour stopped fitting each other."""

from __future__ import annotations

from typing import NamedTuple

from zeroscope.analysis.systems.registry import PROVIDERS
from zeroscope.trace.catalog import Shape
from zeroscope.trace.events import Call, Event, Kind
from zeroscope.trace.run import Run

_RECENT = 400


class Layer(NamedTuple):
    """A call of a module that has a matrix of its own."""

    event: Event
    width: int
    """The last dimension of its input (on entry) or of its output (on exit)."""
    weight: int
    local: Shape
    sharded: bool


class Misfit(NamedTuple):
    consumer: Layer | None
    """None when the code between layers failed, as a reshape to all the heads does."""
    expected: int
    producers: list[Layer]
    at: Event


def _layer(run: Run, event: Event) -> Layer | None:
    call = event.detail
    if not isinstance(call, Call) or call.backward or not call.shapes or not call.shapes[0]:
        return None
    weights = run.catalog.parameters
    own = [number for number, weight in enumerate(weights) if event.subject in weight.owners and weight.shape]
    if not own:
        return None
    number = max(own, key=lambda number: len(weights[number].shape))
    weight = weights[number]
    local = next((shard.shape for shard in run.rank(event.rank).shards if shard.parameter == number), weight.shape)
    width = call.shapes[0][-1]
    return Layer(event, width, number, *PROVIDERS[weight.system].in_forward(weight, local, width))


def _is_slice(width: int, other: int, world: int) -> bool:
    small, large = sorted((width, other))
    return 0 < small < large and large % small == 0 and world % (large // small) == 0


def misfit(run: Run, rank: int, module: int, end: int) -> Misfit | None:
    """Why the call of `module` that raised before position `end` did not fit, if sharding is why."""
    calls = run.rank(rank).positions(Kind.ENTER, Kind.EXIT)
    events = list(run.events(run.rank(rank), calls[calls < end][-_RECENT:]))
    entries = [index for index, event in enumerate(events) if event.kind is Kind.ENTER and event.subject == module]
    if not entries:
        return None
    entry, parent = events[entries[-1]], run.catalog.modules[module].parent
    inside = [layer for event in events[entries[-1] :] if event.kind is Kind.EXIT and (layer := _layer(run, event))]
    if inside:
        return Misfit(None, 0, inside, inside[-1].event) if any(layer.sharded for layer in inside) else None
    consumer = _layer(run, entry)
    if consumer is None:
        return None
    # `nn.Linear` keeps its matrix as [out, in]; other layers may keep it either way round.
    sides = consumer.local[-1:] if run.catalog.modules[module].class_name == "Linear" else consumer.local[::-1]
    expected = next((side for side in sides if _is_slice(side, consumer.width, run.about.world_size)), None)
    if expected is None or len(consumer.local) > 2:
        return None
    opened = max((index for index, event in enumerate(events[: entries[-1]]) if event.subject == parent), default=0)
    before = [
        layer for event in events[opened : entries[-1]] if event.kind is Kind.EXIT and (layer := _layer(run, event))
    ]
    producers = [layer for layer in before if layer.width == consumer.width and len(layer.local) > 1]
    return Misfit(consumer, expected, producers, entry)
