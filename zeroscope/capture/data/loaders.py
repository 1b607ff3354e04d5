"""Records the start of each of the first passes over a data loader, if a model trains on it.

The hooks are attributes of the one iterator that is watched, so no other pass pays for them.
"""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch.utils.data import DataLoader, DistributedSampler, dataloader

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.data import samplers
from zeroscope.capture.data.digests import digest_of, quietly, tensors_of
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.stacks import Mark
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import StackId
from zeroscope.trace.data import Digest, SampleIndex, Source
from zeroscope.trace.events import Epoch

_PASSES_OF_A_LINE = 4
_MOST_EPOCHS = 12
"""Of one program or cell."""
_DIGESTED_BATCHES = 8
_INDEXED_BATCHES = 256
_LIGHT_BATCHES = 4
"""Under `record --light`, a pass is left alone after so many."""
_INDICES_OF_ALL_RANKS, _FEWEST_INDICES = 2048, 32
_HOOKED = ("_next_index", "_next_data")


class _Pass:
    def __init__(self, context: Context, iterator: Any, epoch: Epoch, stack: StackId) -> None:
        self.iterator, self.epoch, self.stack = weakref.ref(iterator), epoch, stack
        self.indices: list[SampleIndex] = []
        self.batches: list[tuple[Digest, ...]] = []
        self.indexed = self.fetched = self.backwards = 0
        self.first_backward = context.backward_passes
        self.is_fed = False
        """One of its tensors was a model's input."""
        self.is_recorded = False

    def unhook(self, *names: str) -> None:
        for name in names:
            getattr(self.iterator(), "__dict__", {}).pop(name, None)


def _numbers(index: Any) -> list[int]:
    """The indices of a batch. A sampler may also yield keys of any other type, which are the user's data."""
    if isinstance(index, np.ndarray) or (isinstance(index, torch.Tensor) and index.is_cpu):
        index = index.tolist()
    items = index if isinstance(index, (list, range)) else [index]
    items = [item.item() if isinstance(item, torch.Tensor) and not item.dim() else item for item in items]
    return [int(item) for item in items] if all(isinstance(item, Integral) for item in items) else []


class Loaders:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: IdentityTable[Mark] = IdentityTable()
        self._samplers: IdentityTable[int] = IdentityTable()
        self._numbers = count()
        self._begun: Counter[StackId] = Counter()
        self._open: list[_Pass] = []
        self._recorded = 0
        self._process = os.getpid()
        patches, iterators = context.patches, dataloader._BaseDataLoaderIter
        patches.wrap(DataLoader, "__init__", self._making)
        patches.wrap(DistributedSampler, "__init__", self._making)
        patches.wrap(iterators, "__init__", self._beginning(with_workers=False))
        context.wrap_if_there(iterators, "_reset", self._beginning(with_workers=True), "loaders that have workers")
        context.at_end.append(self._end_program)
        context.at_failure.append(lambda _: self._end_program())

    def see_inputs(self, digests: Collection[Digest]) -> None:
        for current in self._open:
            current.is_fed |= any(digest in digests for batch in current.batches for digest in batch)

    def _making(self, original: Function) -> Function:
        def make(made: Any, /, *args: Any, **kwargs: Any) -> None:
            original(made, *args, **kwargs)
            mark = self._context.stacks.mark()
            for part in (made, vars(made).get("sampler"), vars(made).get("batch_sampler")):
                if self._made.get(part) is None:
                    with suppress(TypeError):  # A list has no weak references.
                        self._made.put(part, mark)

        return make

    def _beginning(self, with_workers: bool) -> Callable[[Function], Function]:
        """An iterator with workers starts each pass in `_reset`, and at once asks for indices."""

        def make(original: Function) -> Function:
            def begin(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
                original(iterator, loader, *args, **kwargs)
                is_watched = os.getpid() == self._process and not self._context.local.inspecting
                if is_watched and bool(iterator._num_workers) == with_workers:
                    self._begin(iterator, loader)

            return begin

        return make

    def _begin(self, iterator: Any, loader: Any) -> None:
        context = self._context
        for earlier in tuple(self._open):
            if earlier.iterator() is None or earlier.iterator() is iterator:
                self._close(earlier)
        stack = context.stacks.take()
        self._begun[stack] += 1
        if self._begun[stack] > _PASSES_OF_A_LINE or self._recorded >= _MOST_EPOCHS:
            return
        epoch = Epoch(
            next(self._numbers),
            Source(),
            workers=iterator._num_workers,
            loader_stack=context.stacks.resolve(self._made.get(loader)),
            allowed=allowed.get(),
        )
        self._open.append(current := _Pass(context, iterator, epoch, stack))
        self._hook(current, "_next_index", self._see_indices)
        self._hook(current, "_next_data", self._see_batch)

    def _hook(self, current: _Pass, name: str, see: Callable[[_Pass, Any], None]) -> None:
        """It holds the iterator weakly, as the workers end when that is freed."""
        see, close = self._context.boundary.guard(see), self._context.boundary.guard(self._close)

        def hook() -> Any:
            iterator = current.iterator()
            try:
                result = getattr(type(iterator), name)(iterator)
            except StopIteration:
                if name == "_next_data":
                    close(current, ended=True)
                raise
            see(current, result)
            return result

        vars(current.iterator())[name] = hook

    def _describe(self, current: _Pass, batch_size: int) -> None:
        """Not before the first index, since a sampler reads its epoch only then."""
        iterator: Any = current.iterator()
        nested = samplers.nested_samplers(iterator._index_sampler)
        marks = [mark for sampler in nested if (mark := self._made.get(sampler)) is not None]
        if self._samplers.get(nested[-1]) is None:
            with suppress(TypeError):
                self._samplers.put(nested[-1], current.epoch.number)
        number = self._samplers.get(nested[-1])
        current.epoch = structs.replace(
            current.epoch,
            source=samplers.source_of(iterator._dataset) if self._context.has_values else Source(0),
            sampler=current.epoch.number if number is None else number,
            splits=samplers.splits_of(nested, iterator._dataset),
            shuffled=samplers.is_shuffled(nested),
            replacement=samplers.has_replacement(nested),
            batch_size=batch_size,
            sampler_stack=self._context.stacks.resolve(marks[-1]) if marks else current.epoch.loader_stack,
        )

    def _most_indices(self) -> int:
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return max(_INDICES_OF_ALL_RANKS // ranks, _FEWEST_INDICES)

    def _see_indices(self, current: _Pass, index: Any) -> None:
        iterator: Any = current.iterator()
        with quietly(self._context):
            numbers, room = _numbers(index), self._most_indices() - len(current.indices)
            if not current.indexed:
                self._describe(current, len(index) if isinstance(index, list) else len(numbers) or 1)
            with suppress(IndexError):  # The program is about to meet it too.
                current.indices += [SampleIndex(samplers.in_parent(iterator._dataset, at)) for at in numbers[:room]]
        current.indexed += 1
        # A dry run swaps later indices for those of the longest rows.
        if not self._context.has_values or not 0 < len(numbers) < room or current.indexed >= _INDEXED_BATCHES:
            current.unhook("_next_index")

    def _see_batch(self, current: _Pass, batch: Any) -> None:
        context = self._context
        if not current.fetched:
            current.first_backward = context.backward_passes
        current.fetched += 1
        current.backwards = context.backward_passes - current.first_backward
        if current.fetched <= _DIGESTED_BATCHES and context.has_values:
            with quietly(context):
                current.batches.append(tuple(map(digest_of, tensors_of(batch))))
        if context.recorder.is_bounded:
            if current.fetched >= _LIGHT_BATCHES and (current.backwards or current.fetched >= _INDEXED_BATCHES):
                self._close(current)
        elif not current.is_recorded and current.fetched > _DIGESTED_BATCHES and current.backwards:
            self._record(current, ended=False)  # in case the rank is killed

    def _close(self, current: _Pass, ended: bool = False) -> None:
        current.unhook(*_HOOKED)
        if current in self._open:
            self._open.remove(current)
            if ended:
                current.backwards = self._context.backward_passes - current.first_backward
            if current.fetched and (current.backwards or current.is_fed):
                self._record(current, ended)

    def _record(self, current: _Pass, ended: bool) -> None:
        self._recorded += not current.is_recorded
        current.is_recorded = True
        epoch = structs.replace(
            current.epoch,
            indices=tuple(current.indices[: current.fetched * current.epoch.batch_size if not ended else None]),
            batches=tuple(current.batches),
            fetched=current.fetched,
            backwards=current.backwards,
            ended=ended,
            weights=len(self._context.recorder.catalog.parameters),
        )
        self._context.recorder.fact(epoch, current.stack)

    def _end_program(self) -> None:
        """A session's next cell may rightly go through the same epochs again."""
        for current in tuple(self._open):
            self._close(current)
        self._samplers, self._recorded = IdentityTable(), 0
        self._begun.clear()
