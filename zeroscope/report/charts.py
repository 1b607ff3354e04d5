"""A run's charts, as plotly figures."""

from __future__ import annotations

from collections import Counter
from html import escape
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from plotly.graph_objects import Bar, Figure, Scatter

from zeroscope.analysis.memory.traffic import end_of_setup
from zeroscope.analysis.state import resident_bytes
from zeroscope.report.pieces.gaps import gaps
from zeroscope.report.pieces.memory import NAMES
from zeroscope.trace.events import Change, Collective, Event, Kind, State, StepSize
from zeroscope.trace.run import Rank, Run
from zeroscope.trace.verdict import MemoryAccount

_MOST_POINTS: Final = 2000
_MOST_BARS: Final = 60
_MOST_OPTIMIZERS: Final = 4
_DASHES: Final = ("solid", "dash", "dot", "dashdot", "longdash")
_HATCHES: Final = ("", "/", ".", "x", "\\")
_BYTES: Final = {"tickformat": "~s", "ticksuffix": "B", "hoverformat": ".3~s", "rangemode": "tozero"}
_COLOURS: Final = ("#0c8069", "#2563d9", "#c77c02", "#8257d6", "#cc2936", "#5c6675")


def _figure(title: str, data: list[Any], **layout: Any) -> Figure:
    return Figure(data, {"title": {"text": title}, "template": "plotly_white", "colorway": _COLOURS, **layout})


def _thinned(values: NDArray[np.int64]) -> list[int]:
    """Indices that keep the lowest and the highest value of each stretch, so that no peak is lost."""
    width = max(-(-2 * len(values) // _MOST_POINTS), 1)
    stretches = ((first, values[first : first + width]) for first in range(0, len(values), width))
    kept = {first + int(at) for first, stretch in stretches for at in (stretch.argmin(), stretch.argmax())}
    return sorted(kept | {len(values) - 1}) if kept else []


def _waits(run: Run, rank: Rank) -> Counter[int]:
    """Microseconds blocked on gathers, by step, after the set-up."""
    totals: Counter[int] = Counter()
    waiting: Event | None = None
    positions = rank.positions(Kind.WAIT, Kind.DONE)
    for event in run.events(rank, positions[positions > end_of_setup(run, rank)]):
        if event.kind is Kind.WAIT:
            waiting = event
        elif waiting and (waiting.subject, waiting.detail) == (event.subject, event.detail):
            if isinstance(event.detail, Collective) and "all_gather" in event.detail.operation:
                totals[waiting.step] += event.time - waiting.time
            waiting = None
    return totals


class Charts:
    """`resident()`, `gathered()`, `waiting()`, `updates()` and `memory()` each give a `plotly.graph_objects.Figure`."""

    def __init__(self, run: Run, account: MemoryAccount | None = None) -> None:
        self._run, self._account = run, account

    def __repr__(self) -> str:
        memory = ", memory(host=False)" if self._account else ""
        return f"<Charts: resident(), gathered(rank=0), waiting(), updates(rank=0){memory}>"

    def memory(self, host: bool = False) -> Figure:
        """A dry run's memory on the GPU or the host over time, stacked by part."""
        if self._account is None:
            raise ValueError("only a dry run counts memory: give it `dry=True` or `--dry`")
        samples, limit = self._account.samples, self._account.gpu_memory
        x, parts = (
            [sample.time / 1e6 for sample in samples],
            [sample.host if host else sample.device for sample in samples],
        )
        line = {"shape": "hv", "width": 0}
        data = [
            Scatter(
                x=x, y=[getattr(sizes, part) for sizes in parts], name=NAMES.get(part, part), stackgroup="1", line=line
            )
            for part in ("parameters", "optimizer", "gradients", "buffers", "activations", "gathered")
        ]
        if limit and not host:
            dashed = {"dash": "dash", "color": "black"}
            data.append(Scatter(x=x[:1] + x[-1:], y=[limit] * 2, name="the GPU's size", mode="lines", line=dashed))
        title = f"A rank's {'host' if host else 'GPU'} memory"
        return _figure(title, data, xaxis={"title": {"text": "seconds"}}, yaxis=_BYTES)

    def resident(self) -> Figure:
        """Parameter bytes on each rank's device over time, against the size of the unsharded weights."""
        run, data = self._run, []
        times = [rank.rows["time"] / 1e6 for rank in run.ranks]
        ends = [float(own[at]) for own in times if len(own) for at in (0, -1)] or [0.0]
        for index, rank in enumerate(run.ranks):
            positions, sizes = resident_bytes(run, rank)
            kept = _thinned(sizes)
            x, y = times[index][positions[kept]].tolist(), sizes[kept].tolist()
            line = {"shape": "hv", "width": 1.5, "dash": _DASHES[index % len(_DASHES)]}
            data.append(Scatter(x=[*x, max(ends)], y=y + y[-1:], name=f"rank {rank.rank}", mode="lines", line=line))
        whole = sum(weight.nbytes for weight in run.catalog.parameters if not weight.replaced)
        line = {"dash": "dot", "color": _COLOURS[-1]}
        data.append(Scatter(x=[min(ends), max(ends)], y=[whole, whole], name="unsharded size", mode="lines", line=line))
        figure = _figure("Resident parameter bytes", data, xaxis={"title": {"text": "seconds"}}, yaxis=_BYTES)
        for rank in run.ranks[:1]:
            for start, end, label in gaps(run, rank).values():
                figure.add_vrect(start / 1e6, end / 1e6, fillcolor="#eceef2", line_width=0, label={"text": label})
        return figure

    def gathered(self, rank: int = 0, most: int = 15) -> Figure:
        """The bytes that a rank gathered after the set-up, for each of the `most` modules with the most."""
        catalog, own = self._run.catalog, self._run.rank(rank)
        totals: Counter[str] = Counter()
        states: dict[int, State] = {}
        first = end_of_setup(self._run, own)
        for event in self._run.events(own, own.positions(Kind.STATE)):
            if isinstance(event.detail, Change):
                was_gathered = states.get(event.subject, State.GATHERED) is State.GATHERED
                if event.position > first and event.detail.state is State.GATHERED and not was_gathered:
                    weight = catalog.parameters[event.subject]
                    totals[catalog.module_name(weight.owners[0]) if weight.owners else weight.name] += (
                        weight.nbytes // max(weight.gathered_shards, 1)
                    )
                states[event.subject] = event.detail.state
        largest = totals.most_common(most)[::-1]
        # plotly reads tags and entities in its labels.
        bars = Bar(x=[size for _, size in largest], y=[escape(name, False) for name, _ in largest], orientation="h")
        title = f"Bytes gathered on rank {rank} after the set-up, by module"
        return _figure(title, [bars], xaxis=_BYTES, yaxis={"type": "category"})

    def waiting(self) -> Figure:
        """The time that each rank was blocked on gathers, in each step. The set-up is in none."""
        totals = [_waits(self._run, rank) for rank in self._run.ranks]
        many, data = sum(map(len, totals)) > _MOST_BARS, []
        for index, (rank, steps) in enumerate(zip(self._run.ranks, totals, strict=True)):
            points = {"x": list(steps), "y": [time / 1000 for time in steps.values()], "name": f"rank {rank.rank}"}
            if many:
                data.append(Scatter(**points, mode="lines", line={"dash": _DASHES[index % len(_DASHES)]}))
            else:
                hatch = {"shape": _HATCHES[index % len(_HATCHES)], "fillmode": "overlay"}
                data.append(Bar(**points, marker={"pattern": hatch}))
        steps_axis = {"title": {"text": "step"}, "type": "linear" if many else "category"}
        time_axis = {"ticksuffix": " ms", "exponentformat": "none", "separatethousands": True}
        return _figure("Time spent waiting for gathers", data, xaxis=steps_axis, yaxis=time_axis)

    def updates(self, rank: int = 0) -> Figure:
        """Each optimizer's learning rates by step, and the size of the updates that were measured on a rank."""
        own = self._run.rank(rank)
        facts = (event.detail for event in self._run.events(own, own.positions(Kind.FACT)))
        by_optimizer: dict[int, list[StepSize]] = {}
        for fact in facts:
            if isinstance(fact, StepSize):
                by_optimizer.setdefault(fact.optimizer, []).append(fact)
        data = []
        for number, steps in list(by_optimizer.items())[:_MOST_OPTIMIZERS]:
            whose = f"optimizer {number + 1}: " if len(by_optimizer) > 1 else ""
            groups = range(max(len(step.rates) for step in steps))
            lines = [tuple((step.step, step.rates[at]) for step in steps if at < len(step.rates)) for at in groups]
            for index, line in enumerate(distinct := list(dict.fromkeys(lines))):
                name = f"{whose}learning rate{f' of group {lines.index(line)}' if len(distinct) > 1 else ''}"
                x, y = zip(*line, strict=True)
                data.append(Scatter(x=x, y=y, name=name, mode="lines", line={"dash": _DASHES[index % len(_DASHES)]}))
            if measured := [(step.step, step.size) for step in steps if step.size >= 0]:
                x, y = zip(*measured, strict=True)
                data.append(Scatter(x=x, y=y, name=f"{whose}size of update", mode="markers", yaxis="y2"))
        axis = {"rangemode": "tozero", "tickformat": ".2~e"}
        return _figure(
            f"Learning rate and size of update on rank {rank}",
            data,
            xaxis={"title": {"text": "step"}},
            yaxis={**axis, "title": {"text": "learning rate"}},
            yaxis2={**axis, "title": {"text": "update / weights"}, "overlaying": "y", "side": "right"},
        )
