"""Puts a data set's longest rows into the first steps' batches, since a dry run ends long before it would meet them."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import dataloader

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.trace.events import Rows

_SAMPLE, _MOST_ROWS = 32, 20_000
"""A data set that computes its rows is read whole only if a sample of them varies, and it has no more than this."""
_KEPT = 4096
_LIMITS = ("max_length", "max_seq_length", "cutoff_len")


def _size(value: Any) -> int:
    """Elements, or characters."""
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Sequence):
        return len(value) if value and isinstance(value[0], int | float) else sum(map(_size, value))
    with without_torch_function():
        return int(torch.Size(getattr(value, "shape", ())).numel())


def _sizes_in_table(dataset: Any) -> list[int] | None:
    """Of a table of `datasets`, which knows the lengths of its lists without reading them."""
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return None
    import pyarrow as arrow  # type: ignore[import-untyped]
    from pyarrow import compute

    total = None
    for column in dataset.data.columns:
        kind = column.type
        is_list = arrow.types.is_list(kind) or arrow.types.is_large_list(kind)
        if is_list and not arrow.types.is_primitive(kind.value_type):
            return None
        if is_list or arrow.types.is_string(kind):
            lengths = (compute.list_value_length if is_list else compute.binary_length)(column).fill_null(0).to_numpy()
            total = lengths if total is None else total + lengths
    if total is not None and dataset._indices is not None:
        total = total[dataset._indices.column(0).to_numpy()]
    return None if total is None else total.tolist()


def _sizes(dataset: Any) -> tuple[list[int], bool]:
    """Those of its first rows, and whether that is all of them."""
    if (sizes := _sizes_in_table(dataset)) is not None:
        return sizes, True
    if isinstance(dataset, torch.Tensor | torch.utils.data.TensorDataset):
        return [0], True
    count, is_stored = len(dataset), isinstance(dataset, list | tuple)
    sizes = [_size(dataset[index]) for index in range(count if is_stored else min(count, _SAMPLE))]
    if len(set(sizes)) > 1 and count <= _MOST_ROWS:
        sizes += [_size(dataset[index]) for index in range(len(sizes), count)]
    return sizes, len(sizes) == count


def _configured_length() -> int:
    """The most tokens that a running trainer's arguments allow; 0 if they do not say."""
    frame: Any = sys._getframe()
    while frame is not None:
        arguments = getattr(frame.f_locals.get("self"), "args", None) if frame.f_code.co_name == "train" else None
        for name in _LIMITS:
            if type(limit := getattr(arguments, name, None)) is int:
                return limit
        frame = frame.f_back
    return 0


class LongestRows:
    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._longest: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()
        """For each running loader, the rows to use. Empty leaves its batches alone."""
        self._known: dict[int, tuple[Any, list[int]]] = {}
        patches.wrap(dataloader._BaseDataLoaderIter, "_next_index", self._choosing, optional=True)

    def _choosing(self, original: Function) -> Function:
        def next_index(loader: Any) -> Any:
            indices = original(loader)
            if self._context.recorder.step > 1:  # Every batch of the second step has been drawn.
                return indices
            if loader not in self._longest:  # The first batch stays the program's own.
                self._longest[loader] = self._scan(loader._dataset, indices)
                return indices
            longest = self._longest[loader]
            return [longest[at % len(longest)] for at in range(len(indices))] if longest else indices

        return next_index

    def _scan(self, dataset: Any, indices: Any) -> list[int]:
        if id(dataset) in self._known:
            return self._known[id(dataset)][1]
        sizes, is_whole = list[int](), False
        if isinstance(indices, list) and all(type(index) is int for index in indices):
            try:
                with self._context.inspecting():
                    sizes, is_whole = _sizes(dataset)
            except Exception:  # The program meets a row that cannot be read by itself, if it ever does.
                sizes = []
        varies = len(set(sizes)) > 1
        longest = heapq.nlargest(_KEPT, range(len(sizes)), sizes.__getitem__) if varies and is_whole else []
        self._context.recorder.fact(Rows(is_whole, varies, _configured_length()))
        self._known[id(dataset)] = dataset, longest
        return longest
