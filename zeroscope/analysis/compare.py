"""How two runs differ: in their settings, in their findings, and first in their numbers."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Final, NamedTuple

from msgspec import structs

from zeroscope.formatting import shape_text
from zeroscope.trace.catalog import Record
from zeroscope.trace.events import Checksum, Engine, Kind
from zeroscope.trace.run import Rank, Run
from zeroscope.trace.verdict import Finding, Verdict

_ROUNDING: Final = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""The share of a tensor's norm that summing in another order can explain, by dtype."""


class Setting(Record, frozen=True):
    """A value that differs. None stands for one that a run does not have."""

    name: str
    first: str | None
    second: str | None


class Divergence(Record, frozen=True):
    """The first tensor that differs beyond rounding: a module's output, its `weight`, or that one's gradient."""

    model: str
    module: str
    weight: str | None
    rank: int
    step: int
    norms: tuple[float, float]
    finite: tuple[bool, bool]
    difference: float
    """As a share of the larger norm."""
    agreed: int
    """How many tensors on that rank matched before it."""
    gradient: bool = False


class Differences(Record, frozen=True):
    settings: tuple[Setting, ...]
    gone: tuple[Finding, ...]
    new: tuple[Finding, ...]
    kept: tuple[Finding, ...]
    divergence: Divergence | None
    compared: int
    """Pairs of checksums that were compared."""
    cautions: tuple[str, ...]


def _flatten(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _flatten(member, f"{path}.{key}" if path else key)
    else:
        yield path, json.dumps(value, ensure_ascii=False)


def _settings(run: Run, labels: list[str]) -> dict[str, str]:
    about, catalog = run.about, run.catalog
    found = {"ranks": str(about.world_size), "device": about.device}
    found |= {f"{name} version": version for name, version in about.versions}
    engines: dict[str, list[Engine]] = {}
    for detail in catalog.details:
        if isinstance(detail, Engine) and detail.module >= 0:
            engines.setdefault(labels[catalog.modules[detail.module].model], []).append(detail)
    for number, (label, own) in enumerate(engines.items()):
        prefix = f"{label}: " if number else ""
        found[f"{prefix}engine"] = " and ".join(dict.fromkeys(engine.name for engine in own))
        for engine in reversed(own):
            found |= {prefix + path: value for path, value in _flatten(json.loads(engine.config), "")}
    return found


def _shapes(run: Run, labels: list[str]) -> dict[str, str]:
    return {
        f"shape of {labels[weight.model]}.{weight.name}": shape_text(weight.shape)
        for weight in run.catalog.parameters
        if not weight.replaced
    }


def _pair_labels(first: Run, second: Run) -> tuple[list[str], list[str]]:
    """The models' labels, with a model that only the second run has named as the one that only the first has."""
    ours, theirs = ([model.label for model in run.catalog.models] for run in (first, second))
    renamed = dict(
        zip(
            (label for label in theirs if label not in ours),
            (label for label in ours if label not in theirs),
            strict=False,
        )
    )
    return ours, [renamed.get(label, label) for label in theirs]


def _match(first: Verdict, second: Verdict) -> tuple[tuple[Finding, ...], ...]:
    """Gone, new and kept. An edit moves lines, so a site is known by its text, and failing that by its weights."""
    gone, new, kept = list(first.findings), list(second.findings), []
    keys: tuple[Callable[[Finding], Hashable], ...] = (
        lambda finding: (finding.parameters, finding.site and finding.site.text.strip()),
        lambda finding: finding.parameters or object(),
        lambda finding: (finding.site and finding.site.text.strip()) or object(),
    )
    for key in keys:
        for finding in list(new):
            wanted = finding.kind, finding.severity, key(finding)
            same = next((old for old in gone if (old.kind, old.severity, key(old)) == wanted), None)
            if same is not None:
                gone.remove(same)
                new.remove(finding)
                kept.append(finding)
    return tuple(gone), tuple(new), tuple(kept)


class _Tensor(NamedTuple):
    step: int
    model: str
    module: str
    weight: str | None
    call: int
    gradient: bool


def _checksums(run: Run, rank: Rank, labels: list[str]) -> dict[_Tensor, Checksum]:
    catalog, found = run.catalog, {}
    calls: Counter[_Tensor] = Counter()
    for event in run.events(rank, rank.positions(Kind.FACT)):
        if isinstance(event.detail, Checksum) and event.detail.module >= 0:
            module = catalog.modules[event.detail.module]
            weight = catalog.parameters[event.subject].name if event.subject >= 0 else None
            tensor = _Tensor(event.step, labels[module.model], module.path, weight, 0, event.detail.gradient)
            found[tensor._replace(call=calls[tensor])] = event.detail
            calls[tensor] += 1
    return found


def _whole(run: Run, labels: list[str]) -> dict[int, dict[_Tensor, Checksum]]:
    """Each rank's checksums. That of a part of a gradient gives way to the sum over the parts of all ranks."""
    by_rank = {rank.rank: _checksums(run, rank, labels) for rank in run.ranks}
    parts: dict[_Tensor, dict[int, Checksum]] = {}
    for tensor, checksum in (item for own in by_rank.values() for item in own.items() if item[1].part >= 0):
        parts.setdefault(tensor, {}).setdefault(checksum.part, checksum)
    for own in by_rank.values():
        for tensor in [tensor for tensor, checksum in own.items() if checksum.part >= 0]:
            found = parts[tensor].values()
            norm, projection = (
                math.hypot(*(checksum.norm for checksum in found)),
                sum(checksum.projection for checksum in found),
            )
            finite = all(checksum.finite for checksum in found)
            own[tensor] = structs.replace(own[tensor], norm=norm, projection=projection, finite=finite)
    return by_rank


def _floors(checksums: dict[_Tensor, Checksum]) -> dict[_Tensor, float]:
    """A bias that has no true gradient holds nothing but rounding, which Adam amplifies."""
    largest: dict[int, float] = {}
    for tensor, checksum in checksums.items():
        largest[tensor.step] = max(largest.get(tensor.step, 0), checksum.norm * tensor.gradient)
    return {
        tensor: 0.1 * largest[tensor.step] if tensor.gradient else 0.1 if tensor.weight else 1e-6
        for tensor in checksums
    }


def _excess(ours: Checksum, theirs: Checksum, floor: float) -> float | None:
    """The difference as a share of the norm, when it is more than rounding."""
    if not (ours.finite and theirs.finite):
        return None if ours.finite == theirs.finite else 1.0
    rounding = max(_ROUNDING.get(checksum.dtype.removeprefix("torch."), 1e-4) for checksum in (ours, theirs))
    distance, norm = (
        max(abs(ours.norm - theirs.norm), abs(ours.projection - theirs.projection)),
        max(ours.norm, theirs.norm),
    )
    return distance / max(norm, 1e-30) if distance > rounding * max(norm, floor) else None


def _diverge(first: Run, second: Run, labels: tuple[list[str], list[str]]) -> tuple[Divergence | None, int]:
    found, compared = [], 0
    others = _whole(second, labels[1])
    for rank, ours in _whole(first, labels[0]).items():
        theirs, floors = others.get(rank, {}), _floors(ours)
        for agreed, tensor in enumerate(tensor for tensor in ours if tensor in theirs):
            compared += 1
            a, b = ours[tensor], theirs[tensor]
            if (difference := _excess(a, b, floors[tensor])) is not None:
                place = tensor.model, tensor.module, tensor.weight, rank, tensor.step
                found.append(
                    Divergence(*place, (a.norm, b.norm), (a.finite, b.finite), difference, agreed, tensor.gradient)
                )
                break
    return min(found, key=lambda first: (first.step, first.agreed, first.rank), default=None), compared


def _cautions(first: Run, second: Run, compared: int) -> Iterator[str]:
    without = [name for name, run in (("A", first), ("B", second)) if not run.about.checksums]
    if without:
        were = "A and B were" if len(without) == 2 else f"{without[0]} was"
        yield f"Values were not compared: {were} run without `--checksums`."
    elif not compared:
        yield "Values were not compared: no module ran in the same step of both runs."
    elif first.about.world_size != second.about.world_size:
        yield "The runs have different numbers of ranks, so a rank may have seen other data in each."


def compare(first: Run, first_verdict: Verdict, second: Run, second_verdict: Verdict) -> Differences:
    labels = _pair_labels(first, second)
    ours, theirs = _settings(first, labels[0]), _settings(second, labels[1])
    settings = [Setting(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
    ours, theirs = _shapes(first, labels[0]), _shapes(second, labels[1])
    settings += [Setting(name, ours[name], theirs[name]) for name in ours if name in theirs]
    gone, new, kept = _match(first_verdict, second_verdict)
    divergence, compared = _diverge(first, second, labels)
    changed = tuple(setting for setting in settings if setting.first != setting.second)
    return Differences(changed, gone, new, kept, divergence, compared, tuple(_cautions(first, second, compared)))
