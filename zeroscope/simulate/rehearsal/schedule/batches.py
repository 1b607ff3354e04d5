"""Cuts the middle out of a data loader's batches. The first ones stay, and so does the last, which may be uneven."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import Any, Final

from torch.utils.data import BatchSampler
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.rehearsal.notes import NoteWriter
from zeroscope.simulate.stages import Stages
from zeroscope.trace.events import JobStage
from zeroscope.trace.rehearsal import LOADER_ROWS

_PERIOD: Final = 2
"""A rank loses a multiple of this many batches. So ranks whose counts differ by one still differ, and a step that
lacks a batch of its accumulation still does."""
_CALLS_TO_TELL: Final = 3
"""After this many calls of a model with no backward, a loop is taken for an evaluation."""
_MAPPED_ROWS: Final = 512


def most_batches(accumulation: int) -> int:
    """For each rank in an epoch: enough for three steps. An evaluation, whose accumulation is 0, needs fewer."""
    return {0: 3, 1: 4}.get(accumulation, 6)


class Batches:
    def __init__(self, context: Context, patches: Patches, notes: NoteWriter, stages: Stages, keeps_data: bool) -> None:
        self._context, self._notes, self._stages, self._keeps_data = context, notes, stages, keeps_data
        self._ranks = int(os.environ["WORLD_SIZE"])
        self._most = 0
        """Under a trainer: the batches that a rank gets from any loader."""
        self._hurried, self._period = 0, _PERIOD
        self.epochs = 0
        """Counts the passes over a loader that have begun."""
        self.open_epochs: set[int] = set()
        self._true_length = BatchSampler.__len__
        patches.wrap(BatchSampler, "__len__", self._measuring)
        patches.wrap(BatchSampler, "__iter__", self._iterating)
        patches.wrap(_IterableDatasetFetcher, "fetch", self._fetching)
        if context.has_values and not keeps_data:  # A dry run looks for the longest rows in all of the data.
            patches.when_imported("datasets.arrow_dataset", lambda module: self._patch_datasets(patches, module))

    @contextmanager
    def at_most(self, batches: int) -> Iterator[None]:
        """Inside, every loader is this short, and says so when asked for its length. 0 leaves loaders whole."""
        outer, self._most = self._most, batches
        try:
            yield
        finally:
            self._most = outer

    def skip_to_last(self) -> None:
        """Have the passes that are under way go on at their last batches. They lose whole steps."""
        self._hurried = self.epochs
        self._period = math.lcm(_PERIOD, round(self._context.backward_passes / self._context.recorder.step) or 1)

    def _sharers(self, sampler: Any) -> int:
        """A sampler of the whole data set has its batches dealt out to the ranks, as accelerate does."""
        return 1 if hasattr(sampler.sampler, "num_replicas") else self._ranks

    def _middle(self, sampler: Any, start: int, period: int = _PERIOD) -> int:
        """The number of batches to leave out from `start` on."""
        try:
            left = self._true_length(sampler) - start
        except TypeError:  # a stream
            return 0
        period *= self._sharers(sampler)
        return int(max(left - 1, 0) // period * period)

    def _start_under_trainer(self, sampler: Any) -> int:
        return (self._most - _PERIOD) * self._sharers(sampler)

    def _measuring(self, original: Function) -> Function:
        def length(sampler: Any) -> Any:
            return original(sampler) - (self._middle(sampler, self._start_under_trainer(sampler)) if self._most else 0)

        return length

    def _iterating(self, original: Function) -> Function:
        def iterate(sampler: Any) -> Iterator[Any]:
            self.epochs += 1
            epoch, calls, passes = self.epochs, self._stages.other_calls, self._context.backward_passes
            start, batches = self._start_under_trainer(sampler) if self._most else -1, original(sampler)

            def is_due(given: int) -> bool:
                if start >= 0 or self._keeps_data:
                    return given == start
                only_calls = self._context.backward_passes == passes
                return epoch <= self._hurried or (only_calls and self._stages.other_calls - calls >= _CALLS_TO_TELL)

            self.open_epochs.add(epoch)
            try:
                for given, batch in enumerate(batches, 1):
                    yield batch
                    if is_due(given):
                        yield from islice(batches, self._leave_out(sampler, given, epoch), None)
            finally:
                self.open_epochs.remove(epoch)

        return iterate

    def _leave_out(self, sampler: Any, start: int, epoch: int) -> int:
        if middle := self._middle(sampler, start, self._period if epoch <= self._hurried else _PERIOD):
            rows = len(sampler.sampler)
            self._notes.cut(LOADER_ROWS, rows, rows - middle * sampler.batch_size, is_data=True)
        return middle

    def _fetching(self, original: Function) -> Function:
        def fetch(fetcher: Any, index: Any) -> Any:
            """A stream has no last batch to keep. In training, the number of steps limits it."""
            fetcher.zeroscope_count = getattr(fetcher, "zeroscope_count", 0) + 1
            if self._stages.stage is JobStage.EVALUATE and 0 < self._most * self._ranks < fetcher.zeroscope_count:
                raise StopIteration
            return original(fetcher, index)

        return fetch

    def _patch_datasets(self, patches: Patches, module: ModuleType) -> None:
        """Tokenizing a whole corpus would take longer than the rest of the rehearsal."""

        def mapping(original: Function) -> Function:
            def map_(dataset: Any, *args: Any, **kwargs: Any) -> Any:
                # An odd number of rows stays odd, and so does its last batch.
                most = _MAPPED_ROWS + len(dataset) % 8
                if len(dataset) > most:
                    dataset = dataset.select(range(self._notes.cut("rows of a data set", len(dataset), most, True)))
                return original(dataset, *args, **kwargs)

            return map_

        patches.wrap(module.Dataset, "map", mapping)
