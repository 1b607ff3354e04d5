"""A run's events and weights as sequences that also convert to data frames."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from zeroscope.analysis.explain.event_text import tell
from zeroscope.formatting import counted, shape_text
from zeroscope.trace.catalog import Parameter, innermost_user_frame
from zeroscope.trace.events import MODULE_KINDS, PARAMETER_KINDS, Event, Kind
from zeroscope.trace.run import ROW, Run

if TYPE_CHECKING:
    from pandas import DataFrame

_DETAIL_COLUMNS = ("state", "cause", "phase", "operation", "operator", "nbytes")


def _data_frame(columns: Any) -> DataFrame:
    try:
        from pandas import DataFrame
    except ImportError as error:
        raise ImportError("to_pandas() needs pandas: pip install pandas") from error
    return DataFrame(columns)


def _lookup(values: Sequence[object], indices: Any) -> Any:
    """`values[index]` for each index, and None for -1."""
    return np.array([*values, None], object)[indices]


class Events(Sequence[Event]):
    """Every event, rank after rank. They are made into objects only as they are asked for."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._starts = np.cumsum([0, *(len(rank.rows) for rank in run.ranks)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"the trace has {counted(len(self), 'event')}, so it has no event {index}")
        index %= len(self)
        which = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._run.event(self._run.ranks[which].rank, index - int(self._starts[which]))

    def __iter__(self) -> Iterator[Event]:
        for rank in self._run.ranks:
            yield from self._run.events(rank)

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'event')} on {counted(len(self._run.ranks), 'rank')}>"

    def tell(self, event: Event | int) -> str:
        """An event, or the event at an index, in a plain sentence."""
        return tell(self._run, event if isinstance(event, Event) else self[event])

    def to_pandas(self) -> DataFrame:
        """One row for each event; `time` is in microseconds."""
        ranks, catalog = self._run.ranks, self._run.catalog
        rows = np.concatenate([np.empty(0, ROW), *(rank.rows for rank in ranks)])
        positions = [np.arange(len(rank.rows)) for rank in ranks]
        nothing = np.empty(0, int)
        details = catalog.details
        in_detail = np.array([*(getattr(detail, "module", -1) for detail in details), -1])[rows["detail"]]
        modules = np.where(np.isin(rows["kind"], MODULE_KINDS), rows["subject"], in_detail)
        weights = np.where(np.isin(rows["kind"], PARAMETER_KINDS), rows["subject"], -1)
        sites = [innermost_user_frame(catalog.stack(stack)) for stack in range(len(catalog.stacks))]
        return _data_frame(
            {
                "rank": np.repeat([rank.rank for rank in ranks], np.diff(self._starts)),
                "position": np.concatenate([nothing, *positions]),
                "time": rows["time"],
                "step": np.concatenate(
                    [nothing, *(rank.steps(own) for rank, own in zip(ranks, positions, strict=True))]
                ),
                "kind": _lookup([kind.name.lower() for kind in Kind], rows["kind"] - 1),
                "type": _lookup([type(detail).__name__ for detail in details], rows["detail"]),
                "parameter": _lookup([weight.name for weight in catalog.parameters], weights),
                "module": _lookup([catalog.module_name(number) for number in range(len(catalog.modules))], modules),
                **{
                    name: _lookup([_scalar(getattr(detail, name, None)) for detail in details], rows["detail"])
                    for name in _DETAIL_COLUMNS
                },
                "site": _lookup([site and site.place for site in sites], rows["stack"]),
            }
        ).astype({"nbytes": "Int64"})


def _scalar(value: object) -> object:
    return str(value) if isinstance(value, str) else value


class Parameters(Collection[Parameter]):
    """The models' weights, looked up by id or by any dotted name (`Model:name` where two models share one).

    A replaced weight is not among them, but its id still finds it, as events and findings may hold that id.
    """

    def __init__(self, run: Run) -> None:
        self._catalog = run.catalog
        self._weights = [weight for weight in run.catalog.parameters if not weight.replaced]

    def __len__(self) -> int:
        return len(self._weights)

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._weights)

    def __contains__(self, item: object) -> bool:
        return any(item == weight or item in weight.names for weight in self._weights)

    @overload
    def __getitem__(self, index: int | str) -> Parameter: ...
    @overload
    def __getitem__(self, index: slice) -> list[Parameter]: ...
    def __getitem__(self, index: int | str | slice) -> Parameter | list[Parameter]:
        weights = self._weights
        if isinstance(index, slice):
            return weights[index]
        if not isinstance(index, str):
            return self._catalog.parameters[index]
        label, _, name = index.rpartition(":")
        found = [weight for weight in weights if name in weight.names and label in ("", self._model(weight))]
        if len(found) > 1 and len(labels := sorted(set(map(self._model, found)))) > 1:
            raise KeyError(f"{' and '.join(labels)} each have a weight {name}: ask for {labels[0]}:{name}")
        if not found:
            raise KeyError(f"the trace has no weight named {index}")
        return found[-1]

    def __repr__(self) -> str:
        shown = [f"{weight.name} {shape_text(weight.shape)}" for weight in self._weights[:3]]
        return f"<{counted(len(self), 'weight')}: {', '.join(shown)}{', ...' if len(self) > 3 else ''}>"

    def _model(self, weight: Parameter) -> str:
        return self._catalog.models[weight.model].label

    def to_pandas(self) -> DataFrame:
        """One row for each weight, indexed by its id."""
        weights = self._weights
        plain = (
            "shape",
            "dtype",
            "numel",
            "nbytes",
            "system",
            "shards",
            "trainable",
            "persistent",
            "offload",
            "placement",
        )
        return _data_frame(
            {
                "model": [self._model(weight) for weight in weights],
                "name": [weight.name for weight in weights],
                "tied_to": [weight.names[1:] for weight in weights],
                **{name: [_scalar(getattr(weight, name)) for weight in weights] for name in plain},
            }
        ).set_axis([number for number, weight in enumerate(self._catalog.parameters) if not weight.replaced])
