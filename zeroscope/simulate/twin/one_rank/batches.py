"""The user's ranks keep what their data loaders give them, and the one rank's loaders give it all of that together.

A loader keeps its own length on one rank, so that a schedule which is sized by it is what one rank would really have.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch.utils.data import _DatasetKind
from torch.utils.data.dataloader import _BaseDataLoaderIter

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function
from zeroscope.simulate.twin.one_rank.joining import CannotJoin, are_padded_in, distinct, joined, leaves
from zeroscope.simulate.twin.one_rank.kept import KeptReader, KeptWriter
from zeroscope.simulate.twin.values.probe import Probe
from zeroscope.trace.step_notes import COMPARED_STEPS, StepNotes


class Batch(NamedTuple):
    value: Any
    indices: list[Any] | None
    """Of its samples in the data set. A stream has none."""

    @property
    def rows(self) -> int:
        if self.indices is not None:
            return len(self.indices)
        return next((len(leaf) for leaf in leaves(self.value) if getattr(leaf, "ndim", 0)), 0)


class _Loaders:
    def __init__(self, context: Context, probe: Probe) -> None:
        self._context, self._probe = context, probe
        self._sources: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """The name of each loader, and of each of its iterators."""
        context.patches.wrap(_BaseDataLoaderIter, "__init__", self._starting)
        context.patches.wrap(_BaseDataLoaderIter, "__next__", self._fetching)

    def _starting(self, original: Function) -> Function:
        def start(iterator: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
            original(iterator, loader, *args, **kwargs)
            if self._probe.is_active():
                if loader not in self._sources:
                    site = self._probe.where().site
                    self._sources[loader] = self._probe.nth(f"loader|{site and site.place}")
                self._sources[iterator] = self._sources[loader]

        return start

    def _fetching(self, original: Function) -> Function:
        def fetch(iterator: Any) -> Any:
            source = self._sources.get(iterator)
            if source is None or self._context.recorder.step >= COMPARED_STEPS or not self._probe.is_active():
                return original(iterator)
            return self._next(iterator, source, original)

        return fetch

    def _next(self, iterator: Any, source: str, original: Function) -> Any:
        raise NotImplementedError


class BatchKeeper(_Loaders):
    def __init__(self, context: Context, probe: Probe, kept: KeptWriter) -> None:
        super().__init__(context, probe)
        self._kept = kept
        self._indices: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()
        """Those of the batches that an iterator has asked for, and not yet given."""
        self._unfinished: set[str] = set()
        self._latest: set[str] = set()
        context.patches.wrap(_BaseDataLoaderIter, "_next_index", self._indexing)
        context.on_backward.append(self._after_backward)

    def _indexing(self, original: Function) -> Function:
        def next_index(iterator: Any) -> Any:
            indices = original(iterator)
            if self._context.recorder.step < COMPARED_STEPS:
                self._indices.setdefault(iterator, deque()).append(indices)
            return indices

        return next_index

    def _next(self, iterator: Any, source: str, original: Function) -> Any:
        self._unfinished.discard(source)
        value = original(iterator)
        self._unfinished.add(source)
        self._latest = {source}
        asked = self._indices.get(iterator)
        indices = asked.popleft() if asked else None
        has_indices = iterator._dataset_kind == _DatasetKind.Map and iterator._auto_collation
        with self._probe.unobserved():
            self._kept.keep(source, Batch(value, list(indices) if has_indices and indices else None))
        return value

    def _after_backward(self, _: object) -> None:
        """An evaluation's loader has ended by now, and is not the latest."""
        for source in self._unfinished | self._latest:
            self._kept.mark_as_training(source)
        self._unfinished, self._latest = set(), set()


class BatchFeeder(_Loaders):
    def __init__(self, context: Context, probe: Probe, kept: KeptReader, notes: StepNotes) -> None:
        super().__init__(context, probe)
        self._kept, self._notes = kept, notes
        self._has_padded = self._has_failed = False
        context.on_backward.append(self._after_backward)

    def _next(self, iterator: Any, source: str, original: Function) -> Any:
        own = original(iterator)
        if not self._kept.is_training(source):
            return own
        with self._probe.unobserved():
            batches: list[Batch] = self._kept.take(source)
            unique = distinct([batch.value for batch in batches])
            batches = [batch for batch in batches if any(batch.value is value for value in unique)]
            whole = self._together(iterator, batches) if batches else None
        self._has_failed |= whole is None
        self._notes.was_fed |= whole is not None
        return own if whole is None else whole

    def _together(self, iterator: Any, batches: list[Batch]) -> Any:
        values, rows = [batch.value for batch in batches], [batch.rows for batch in batches]
        try:
            return joined(values, rows) if len(values) > 1 else values[0]
        except CannotJoin:
            if any(batch.indices is None for batch in batches):
                return None
        # Only the program's own collator knows how to pad.
        fetcher = _DatasetKind.create_fetcher(_DatasetKind.Map, iterator._dataset, True, iterator._collate_fn, False)
        with torch.random.fork_rng([]):
            whole = fetcher.fetch([index for batch in batches for index in batch.indices or ()])
        self._has_padded = True
        self._has_failed |= not are_padded_in(values, rows, whole)
        return whole

    def _after_backward(self, _: object) -> None:
        """Loaders fetch ahead, so one batch that could not be joined casts doubt on all later steps."""
        step, padded = self._context.recorder.step, self._notes.padded_steps
        if step in padded:
            padded.remove(step)
        if self._has_padded and not self._has_failed and step < COMPARED_STEPS:
            padded.append(step)
