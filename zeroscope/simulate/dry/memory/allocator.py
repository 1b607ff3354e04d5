"""The rules of torch's caching allocator for CUDA, which tell how much memory a series of allocations reserves.

It takes segments from the driver, cuts blocks out of them, and keeps each freed block for the stream that allocated it.
Only when the card is full does it give back the segments that are wholly free.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable

_MIB = 1 << 20
_SMALLEST, _SMALL = 512, _MIB
_SMALL_SEGMENT, _MEDIUM, _MEDIUM_SEGMENT, _LARGE_STEP = 2 * _MIB, 10 * _MIB, 20 * _MIB, 2 * _MIB
_APART = 1 << 50
"""Addresses between one segment and the next, so that an expandable one can grow."""


def _rounded(nbytes: int, step: int) -> int:
    return -(-nbytes // step) * step


class _Pool:
    """One stream's small blocks, or its large ones."""

    def __init__(self) -> None:
        self.free: list[tuple[int, int]] = []
        """Sizes and addresses, in order."""
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self.segments: dict[int, int] = {}
        """The size at each start."""

    def take(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_before[start + size], self.free[bisect_left(self.free, (size, start))]
        return size

    def free_before(self, end: int) -> int:
        return end - self._start_before.get(end, end)

    def give(self, start: int, size: int) -> None:
        """It joins its free neighbours."""
        if start + size in self._size_at:
            size += self.take(start + size)
        if before := self.free_before(start):
            start, size = start - before, size + self.take(start - before)
        self._size_at[start], self._start_before[start + size] = size, start
        insort(self.free, (size, start))


class CachingAllocator:
    def __init__(self, expandable: bool = False) -> None:
        """`expandable`: as with `expandable_segments:True`, each pool has one segment, which grows by pages."""
        self.expandable = expandable
        self._pools: defaultdict[tuple[Hashable, bool], _Pool] = defaultdict(_Pool)
        self._blocks: dict[Hashable, tuple[_Pool, int, int]] = {}
        self._addresses = 0
        self.reserved = 0
        self.when_full = 0
        """The most that it still needed after a full card had made it empty its cache."""

    def allocate(self, key: Hashable, nbytes: int, stream: Hashable = None, capacity: int | None = None) -> bool:
        """False if `capacity` has no room for it. It is allocated all the same, so that the count can go on."""
        size = _rounded(nbytes, _SMALLEST)
        pool, fits = self._pools[stream, is_small := size <= _SMALL], True
        if bisect_left(pool.free, (size, 0)) == len(pool.free):
            if capacity is not None and self.reserved + self._growth(pool, size) > capacity:
                self.empty_cache()
                needed = self.reserved + self._growth(pool, size)
                fits, self.when_full = needed <= capacity, max(self.when_full, needed)
            self._grow(pool, size)
        found, start = pool.free[bisect_left(pool.free, (size, 0))]
        pool.take(start)
        if found - size > (0 if is_small or self.expandable else _SMALL):
            pool.give(start + size, found - size)
            found = size
        self._blocks[key] = pool, start, found
        return fits

    def free(self, key: Hashable) -> None:
        if (block := self._blocks.pop(key, None)) is not None:
            block[0].give(*block[1:])

    def _growth(self, pool: _Pool, size: int) -> int:
        if self.expandable:
            at_end = sum(pool.free_before(start + length) for start, length in pool.segments.items())
            return _rounded(size - at_end, _SMALL_SEGMENT if size <= _SMALL else _MEDIUM_SEGMENT)
        return _SMALL_SEGMENT if size <= _SMALL else _MEDIUM_SEGMENT if size < _MEDIUM else _rounded(size, _LARGE_STEP)

    def _grow(self, pool: _Pool, size: int) -> None:
        growth = self._growth(pool, size)
        if not (self.expandable and pool.segments):
            self._addresses += _APART
            pool.segments[self._addresses] = 0
        start = next(reversed(pool.segments))
        pool.give(start + pool.segments[start], growth)
        pool.segments[start] += growth
        self.reserved += growth

    def empty_cache(self) -> None:
        for (_, is_small), pool in self._pools.items():
            page = _SMALL_SEGMENT if is_small else _MEDIUM_SEGMENT
            for size, start in list(pool.free):
                if self.expandable:
                    self._unmap(pool, start, size, page)
                elif pool.segments.get(start) == size:
                    self.reserved -= pool.take(start)
                    del pool.segments[start]

    def _unmap(self, pool: _Pool, start: int, size: int, page: int) -> None:
        """The whole pages of a free block. Their addresses are not used again, which costs nothing."""
        base = next(iter(pool.segments))
        first, last = base + _rounded(start - base, page), base + (start + size - base) // page * page
        if first < last:
            pool.take(start)
            for piece, length in ((start, first - start), (last, start + size - last)):
                if length:
                    pool.give(piece, length)
            self.reserved -= last - first
