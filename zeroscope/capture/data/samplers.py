"""Reads the settings of a loader's samplers and data set, from their attributes alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from zeroscope.capture.data.digests import digest_of_data_set, digest_of_text
from zeroscope.trace.data import NO_DIGEST, Source, Split

_DEEPEST = 8
_SUBSET_SAMPLE = 64


def _settings(holder: Any) -> dict[str, Any]:
    return getattr(holder, "__dict__", {})


def nested_samplers(outermost: Any) -> list[Any]:
    """A batch sampler and the samplers inside it. Lightning keeps the one that it wraps in a data set of its own."""
    found = [outermost]
    while len(found) < _DEEPEST:
        settings = _settings(found[-1])
        wrapped = _settings(settings.get("dataset")).get("_sampler")
        inside = (settings.get("batch_sampler"), settings.get("sampler"), isinstance(wrapped, Sampler) and wrapped)
        if (inner := next((one for one in inside if hasattr(one, "__iter__")), None)) is None:
            break
        found.append(inner)
    return found


def _deals(holder: Any) -> bool:
    return type(holder).__module__.startswith("accelerate.")


def _split(holder: Any, parts_name: str, part_name: str) -> Iterator[Split]:
    settings = _settings(holder)
    parts, part = settings.get(parts_name), settings.get(part_name)
    if type(parts) is int and type(part) is int:
        is_stock = getattr(type(holder), "__iter__", None) is DistributedSampler.__iter__ and settings.get("shuffle")
        seed = digest_of_text(int(holder.seed + holder.epoch)) if is_stock else NO_DIGEST
        yield Split(type(holder).__name__, parts, part, seed, _deals(holder))


def splits_of(samplers: list[Any], dataset: Any) -> tuple[Split, ...]:
    """Accelerate's, and one more. Samplers around a `DistributedSampler` often copy its numbers, and divide nothing."""
    dealers = [holder for holder in (*samplers, dataset) if _deals(holder)]
    dealt = [split for dealer in dealers for split in _split(dealer, "num_processes", "process_index")]
    own = [split for sampler in samplers for split in _split(sampler, "num_replicas", "rank")]
    stream = _settings(dataset).get("dataset") if dealers and dealers[-1] is dataset else dataset
    own += _split(_settings(stream).get("_distributed"), "world_size", "rank")  # `split_dataset_by_node`
    return (*dealt[:1], *own[-1:])


def is_shuffled(samplers: list[Any]) -> bool:
    kinds = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    return any(isinstance(sampler, kinds) or _settings(sampler).get("shuffle") is True for sampler in samplers)


def has_replacement(samplers: list[Any]) -> bool:
    return any(_settings(sampler).get("replacement") is True for sampler in samplers)


def in_parent(dataset: Any, index: int) -> int:
    while type(dataset) is Subset:
        dataset, index = dataset.dataset, int(dataset.indices[index])
    return index


def source_of(dataset: Any) -> Source:
    if isinstance(dataset, IterableDataset):
        return Source()
    parent = dataset
    while type(parent) is Subset:
        parent = parent.dataset
    try:
        size, length = len(parent), len(dataset)
    except (TypeError, NotImplementedError):  # A sampler of the program's own needs no length.
        return Source(0)
    digests = digest_of_data_set(parent, size), digest_of_data_set(parent, size, of_bases=True)
    if parent is dataset:
        return Source(size, *digests, bare=isinstance(dataset, torch.Tensor))
    subset = [in_parent(dataset, index) for index in range(0, length, max(length // _SUBSET_SAMPLE, 1))]
    return Source(size, *digests, length, digest_of_text(subset))
