"""Aliases that were taken before a weight was partitioned, when nothing watched it yet."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch

from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.aliases import storage_of
from zeroscope.patching.torch_compat import (
    storage_references,
)

_OWN_REFERENCES = 2  # the weight's, and that of the storage object which asks


class EarlyAliases:
    def __init__(self) -> None:
        self._shared: dict[int, tuple[Any, dict[tuple[int, int], Weight]]] = {}
        """Memory that more than a weight refers to. Holding it keeps its address from being used again."""
        self.tied: dict[Weight, Weight] = {}
        """Weights that are the very same memory as an earlier one."""
        self.sources: IdentityTable[bool] = IdentityTable()
        """Tensors that parameters were made from. Their owners rightly keep them as they were."""

    def note(self, weight: Weight, tensor: Any) -> None:
        """Take note of a weight that is about to lose its memory."""
        if tensor.layout is not torch.strided or not tensor.numel() or tensor.is_meta:
            return
        storage = tensor.untyped_storage()
        if storage._cdata not in self._shared and storage_references(storage._cdata) <= _OWN_REFERENCES:
            return
        weights = self._shared.setdefault(storage._cdata, (storage, {}))[1]
        first = weights.setdefault((tensor.storage_offset(), tensor.numel()), weight)
        if first is not weight:
            self.tied[weight] = first

    def take(self) -> Iterator[tuple[Any, Weight]]:
        """Each tensor that still points at such memory, with its weight. Only then is the heap searched."""
        shared, self._shared = self._shared, {}
        if not any(storage_references(address) > 1 for address in shared):
            return
        for tensor in [candidate for candidate in gc.get_objects() if type(candidate) is torch.Tensor]:
            if (address := storage_of(tensor)) in shared and not self.sources.get(tensor):
                for (start, length), weight in shared[address][1].items():
                    if start <= tensor.storage_offset() < start + length:
                        yield tensor, weight
                        break
