"""What a dry run knows of each storage: whether it has values, and where a GPU job would keep it."""

from __future__ import annotations

import mmap
import sys
import weakref
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

import torch

from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import without_torch_dispatch, without_torch_function
from zeroscope.simulate.cuda.places.marks import local_tensor
from zeroscope.simulate.dry.memory.ledger import Block, Ledger

_MAPPED = 1 << 18
"""From this many bytes on, new memory is a mapping whose pages the system provides only if they are written to."""
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0x4000 if sys.platform == "linux" else 0)  # MAP_NORESERVE
_MOST_FLOATS = 1 << 20
_MOST_INTEGER_BYTES = 1 << 27
factories = torch._C._VariableFunctions
"""Torch's own. DeepSpeed and the emulation replace those in `torch`, and any global that refers to one."""
_size_of = torch._C.StorageBase.nbytes
CPU = torch.device("cpu")


class Content(IntEnum):
    """The result of an operator is at most as real as its operands."""

    REAL = 0
    INVENTED = 1
    """It holds numbers, which were made up or computed from such."""
    UNIFORM = 2
    """Too large to hold its invented numbers, which all equal `fill`."""
    NONE = 3


class Storage:
    __slots__ = ("block", "content", "fill", "is_mapped", "is_offloaded", "on_host", "reference")

    def __init__(self, content: Content, on_host: bool) -> None:
        self.content, self.on_host = content, on_host
        self.fill: float = 1
        """What each element is taken to be, if it holds no numbers."""
        self.is_offloaded = False
        """A library keeps it on the host on purpose, and computes there."""
        self.is_mapped = False
        self.block: Block | None = None
        self.reference: Any = None


def is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def is_too_large(nbytes: int, dtype: Any) -> bool:
    """To be computed for real. Tokens and masks get more room than floats."""
    return bool(nbytes > (_MOST_FLOATS * dtype.itemsize if is_float(dtype) else _MOST_INTEGER_BYTES))


def untouched(shape: Any, stride: Any, dtype: Any, nbytes: int) -> Any:
    """A tensor of zeros that takes next to no memory, however large it is."""
    if nbytes < _MAPPED:
        flat = factories.empty(nbytes, dtype=torch.uint8, device=CPU).zero_()
    else:
        flat = factories.frombuffer(mmap.mmap(-1, nbytes, _FLAGS), dtype=torch.uint8)
    return factories.empty(0, dtype=dtype, device=CPU).set_(flat.untyped_storage(), 0, shape, stride)


class Storages:
    def __init__(self, ledger: Ledger, new_block: Callable[[int, bool, Any], Block]) -> None:
        """`new_block` describes an allocation that is made now, from its size, its place and its tensor."""
        self.by_address: dict[int, Storage] = {}
        self.ledger, self._new_block = ledger, new_block

    def add(self, tensor: Any, content: Content, on_host: bool, is_mapped: bool = False) -> Storage:
        memory, storage = tensor.untyped_storage(), Storage(content, on_host)
        nbytes = _size_of(memory)
        storage.is_mapped = is_mapped and nbytes >= _MAPPED
        storage.reference = weakref.ref(memory, partial(self._freed, memory._cdata))
        self.by_address[memory._cdata] = storage
        self.resize(storage, nbytes, tensor)
        return storage

    def adopt(self, tensor: Any) -> Storage:
        """Memory that no operator made: from NumPy, a file, another thread or a data loader's worker."""
        is_large = is_float(tensor.dtype) and is_too_large(_size_of(tensor.untyped_storage()), tensor.dtype)
        return self.add(tensor, Content.NONE if is_large else Content.REAL, True)

    def of(self, tensor: Any) -> Storage | None:
        """For any value, from outside the dispatch mode."""
        with without_torch_function():
            if (local := local_tensor(tensor)) is None:
                return None
            return self.by_address.get(local.untyped_storage()._cdata) or self.adopt(local)

    def _freed(self, address: int, _: object) -> None:
        self.resize(self.by_address.pop(address), 0)

    def resize(self, storage: Storage, nbytes: int, tensor: Any = None) -> None:
        old, storage.block = storage.block, None
        if old is not None:
            self.ledger.release(old)
        if nbytes:
            storage.block = self._new_block(nbytes, storage.on_host, tensor)
            self.ledger.allocate(storage.block)

    def bring_to_device(self, storage: Storage, tensor: Any) -> None:
        """The job computes with it, so it is on the device from now on, though no call has moved it there."""
        storage.on_host, old = False, storage.block
        if old is not None:
            self.resize(storage, old.nbytes, tensor)
            assert storage.block is not None
            storage.block.part = old.part

    def follow_resizes(self, patches: Patches) -> None:
        """FSDP frees a gathered weight by shrinking its storage. A mapping cannot shrink, so it only seems to."""

        def resizing(original: Function) -> Function:
            def resize_(memory: Any, nbytes: int) -> Any:
                storage = self.by_address.get(memory._cdata)
                if storage is None or not storage.is_mapped or nbytes > _size_of(memory):
                    with without_torch_dispatch():
                        original(memory, nbytes)
                if storage is not None:
                    self.resize(storage, nbytes)
                return memory

            return resize_

        def sizing(original: Function) -> Function:
            def size(memory: Any) -> Any:
                storage = self.by_address.get(memory._cdata)
                if storage is None or not storage.is_mapped:
                    return original(memory)
                return 0 if storage.block is None else storage.block.nbytes

            return size

        patches.wrap(torch.UntypedStorage, "resize_", resizing)
        for name in ("size", "nbytes"):
            patches.wrap(torch.UntypedStorage, name, sizing)
