"""Digests of batches and of data sets. Nothing here calls a data set, or draws a random number."""

from __future__ import annotations

import math
import zlib
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from zeroscope.capture.context import Context
from zeroscope.capture.model.regions import is_distributed, is_readable
from zeroscope.patching.torch_compat import TensorBase, without_torch_dispatch, without_torch_function
from zeroscope.trace.data import NO_DIGEST, Digest

_MOST_TENSORS = 4
_SAMPLE = 1 << 14
_SAMPLE_OF_DATA_SET = 64
"""It may be a file that is mapped into memory."""
_MOST_MEMBERS = 32
_MOST_ROWS = 8
_FEWEST_VALUES = 5
"""Fewer are labels or a mask."""


@contextmanager
def quietly(context: Context) -> Iterator[None]:
    with context.inspecting(), without_torch_function(), without_torch_dispatch():
        yield


def digest_of_text(*parts: object) -> Digest:
    return Digest(zlib.crc32(repr(parts).encode()) or 1)


def tensors_of(value: Any, depth: int = 3) -> list[Any]:
    """The first tensors in a batch whose values can be read. A single number says too little to be compared."""
    if isinstance(value, torch.Tensor):
        tensor = getattr(value, "_local_tensor", value) if is_distributed(value) else value
        is_in_graph = tensor.is_cuda and torch.cuda.is_current_stream_capturing()  # A read would end the capture.
        return [tensor] if is_readable(tensor) and tensor.numel() > 1 and not is_in_graph else []
    if isinstance(value, UserDict):  # a tokenizer's result
        value = value.data
    if not depth or not isinstance(value, (tuple, list, dict)):
        return []
    items = islice(dict.values(value) if isinstance(value, dict) else value, _MOST_MEMBERS)
    return [tensor for item in items for tensor in tensors_of(item, depth - 1)][:_MOST_TENSORS]


def _sample(tensor: Any, most: int) -> Any:
    """Evenly spread values, on the host. A stride that shares a factor with a row's length would miss columns."""
    count, values = tensor.numel(), tensor.detach()
    if count > most:
        stride = count // most
        while math.gcd(stride, count) > 1:
            stride += 1
        values = values.take(torch.arange(0, count, stride, device=tensor.device))
    # The stand-in for CUDA takes `Tensor.cpu` for a library's move, and no longer knows where the batch is.
    return TensorBase.to(values, "cpu", copy=True).reshape(-1)


def digest_of(tensor: Any, most: int = _SAMPLE) -> Digest:
    """Floats are rounded to bfloat16, so that a batch is still known after a trainer has cast it."""
    values = _sample(tensor, most)
    values = values.bfloat16().float() if values.is_floating_point() else values.long()
    return Digest(zlib.crc32(values.contiguous().numpy().tobytes()) or 1)


def digests_of_rows(tensor: Any) -> tuple[Digest, ...]:
    """None for rows of so few values that a digest would give them away."""
    if tensor.dim() < 2 or tensor.numel() < _FEWEST_VALUES * len(tensor):
        return ()
    return tuple(digest_of(row, _SAMPLE // _MOST_ROWS) for row in tensor.detach()[:_MOST_ROWS])


def is_patterned(tensor: Any) -> bool:
    """Whether a Kolmogorov-Smirnov test rules out that the values are normal, and that they are uniform."""
    values = _sample(tensor, _SAMPLE // 8).double().sort().values
    distinct = len(values.unique_consecutive())
    if distinct < _FEWEST_VALUES or not values.isfinite().all():
        return False
    seen = (torch.arange(len(values), device="cpu") + 0.5) / len(values)
    normal = torch.special.ndtr((values - values.mean()) / values.std())
    uniform = (values - values[0]) / (values[-1] - values[0])
    limit = 2 / math.sqrt(len(values)) + 1 / distinct
    return all(float((expected - seen).abs().max()) > limit for expected in (normal, uniform))


def _parts(value: Any, of_bases: bool, depth: int) -> Iterator[tuple[int, object]]:
    """What tells a value from others, each with the number of rows that it stands for."""
    if isinstance(value, torch.Tensor):
        tensor = value._base if of_bases and value._base is not None else value
        if tensor.dim() and tensor.numel() and not is_distributed(tensor) and is_readable(tensor):
            yield len(value) if value.dim() else 0, digest_of(tensor, _SAMPLE_OF_DATA_SET)
    elif isinstance(value, np.ndarray):
        if value.ndim and not value.dtype.hasobject:
            yield len(value), value.flat[:: max(value.size // _SAMPLE_OF_DATA_SET, 1)].tobytes()
    elif type(value) in (int, float, bool, str, bytes):
        yield 0, value[:1000] if isinstance(value, (str, bytes)) else value
    elif depth and type(value) in (list, tuple, range):
        for item in value if len(value) <= _MOST_TENSORS else (value[0], value[len(value) // 2], value[-1]):
            yield from ((max(rows, len(value)), part) for rows, part in _parts(item, of_bases, depth - 1))
    elif depth and (isinstance(value, (dict, torch.utils.data.Dataset))):
        members = dict.values(value) if isinstance(value, dict) else getattr(value, "__dict__", {}).values()
        for item in islice(members, _MOST_MEMBERS):
            yield from _parts(item, of_bases, depth - 1)


def digest_of_data_set(dataset: Any, size: int, of_bases: bool = False) -> Digest:
    """It has none unless it holds something with an entry for each sample, such as a tensor or a list of files."""
    members = getattr(dataset, "__dict__", {})
    if isinstance(fingerprint := members.get("_fingerprint"), str):  # of the library `datasets`
        return digest_of_text(fingerprint)
    parts = list(_parts(dataset, of_bases, 4)) or list(_parts(members, of_bases, 4))
    return digest_of_text([part for _, part in parts]) if any(rows >= size for rows, _ in parts) else NO_DIGEST
