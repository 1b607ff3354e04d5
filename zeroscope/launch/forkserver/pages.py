"""Copies a waiting rank's pages of memory ahead of its run.

A forked rank shares the server's memory, and takes a page fault at its first write to each page. Python writes to
every object that it uses, so a short run has over 10,000 faults. It writes to much the same pages as the last.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import mmap
import os
import re
import resource
import struct
from collections.abc import Callable, Iterator
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Final

_MOST_BYTES: Final = 128 * 2**20
"""For each waiting rank."""
_FEW_FAULTS: Final = 4000
"""A run with fewer had the right pages copied, so it is spared the 10 ms that a new list takes."""
_RANGE: Final = struct.Struct("QQ")
"""An address and a length in bytes."""
_MOST_RANGES: Final = _MOST_BYTES // mmap.PAGESIZE
_MADV_POPULATE_WRITE: Final = 23
"""It changes no contents. Linux has it from 5.14, and refuses it before."""
_HEAP_LINE: Final = re.compile(rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", re.MULTILINE)
_OWN_PAGES: Final = re.compile(rb"\x81+")
"""In the top bytes of the entries of `pagemap`: present, and mapped by this process alone."""


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _heap_ranges() -> list[range]:
    """The addresses of this process's private memory. Empty without Linux's `/proc`."""
    with contextlib.suppress(OSError):
        lines = _HEAP_LINE.findall(Path("/proc/self/maps").read_bytes())
        return [range(int(start, 16), int(stop, 16), mmap.PAGESIZE) for start, stop in lines]
    return []


def _written(heap: list[range]) -> Iterator[tuple[int, int]]:
    with io.FileIO("/proc/self/pagemap") as pagemap:  # The program may have replaced `open`.
        for pages in heap:
            entries = os.pread(pagemap.fileno(), 8 * len(pages), 8 * (pages.start // mmap.PAGESIZE))
            for run in _OWN_PAGES.finditer(entries[7::8]):
                yield pages[run.start()], len(run[0]) * mmap.PAGESIZE


class WrittenPages:
    """The server makes it, and all of its children share it."""

    def __init__(self) -> None:
        self._table = mmap.mmap(-1, (_MOST_RANGES + 1) * _RANGE.size)
        """Ranges, up to the first that is empty."""
        self._heap: list[range] = []
        self._faults_before = 0

    def copy_ahead(self, is_needed: Callable[[], bool]) -> None:
        """In a rank that has just been forked, until it `is_needed`."""
        self._heap, madvise = _heap_ranges(), ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        for address, length in takewhile(all, _RANGE.iter_unpack(self._table)):
            if is_needed():
                break
            madvise(address, length, _MADV_POPULATE_WRITE)
        self._faults_before = _faults()

    def note(self) -> None:
        """In that rank, as it ends."""
        if _faults() - self._faults_before <= _FEW_FAULTS:
            return
        with contextlib.suppress(OSError):
            written = list(_written(self._heap))
            totals = accumulate(length for _, length in written)
            kept = [pages for pages, total in zip(written, totals, strict=True) if total <= _MOST_BYTES]
            table = b"".join(_RANGE.pack(*pages) for pages in (*kept, (0, 0)))
            self._table[: len(table)] = table
