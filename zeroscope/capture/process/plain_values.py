"""Reads small, plain values from a live frame. It runs none of the program's code, and never waits for a GPU."""

from __future__ import annotations

import ast
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PosixPath
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data

from zeroscope.patching.torch_compat import (
    TensorBase,
    is_under_functorch,
    without_torch_dispatch,
    without_torch_function,
)
from zeroscope.privacy.names import looks_random
from zeroscope.trace.events import HIDDEN_TEXT, LENGTH

T = TypeVar("T")
_ABSENT = object()
_PATH = re.compile(r"(?=.*/)[\w./-]{1,80}", re.ASCII)
_LONGEST_TEXT = 1000
_NUMPY = (np.bool_, np.int32, np.int64, np.float32, np.float64)


def _by_class(*rows: tuple[Iterable[type], Callable[[Any], T]]) -> dict[int, Callable[[Any], T]]:
    """By the `id` of the exact class. A subclass could have methods of the program's, and so could a metaclass."""
    return {id(kind): function for kinds, function in rows for kind in kinds}


@contextmanager
def variables_of(frame: FrameType) -> Iterator[Mapping[str, Any]]:
    """Before Python 3.13, a function's `f_locals` is a copy that would keep its tensors alive."""
    code = frame.f_code
    is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    is_copy = is_function and sys.version_info < (3, 13)
    # The program, or a debugger, may be holding that copy.
    if is_copy and (frame.f_trace or not {"locals", "vars", "eval", "exec"}.isdisjoint(code.co_names)):
        yield {}
        return
    scope = frame.f_locals
    try:
        yield scope if is_function or type(scope) is dict else {}
    finally:
        if is_copy:
            scope.clear()


def look_up(node: ast.AST, frame: FrameType, scope: Mapping[str, Any]) -> Any:
    """Of `name`, `name.attribute` or `name["key"]`. A property gives itself, and is not called."""
    if isinstance(node, ast.Name):
        code = frame.f_code
        is_local = node.id in scope or node.id in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return (scope if is_local else frame.f_globals).get(node.id, _ABSENT)
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(look_up(node.value, frame, scope), node.attr, _ABSENT)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        owner, key = look_up(node.value, frame, scope), node.slice.value
        if type(owner) is dict:
            return owner.get(key, _ABSENT)
        if (type(owner) is list or type(owner) is tuple) and isinstance(key, int) and key < len(owner):
            return owner[key]
    return _ABSENT


def _rows(tensor: Any) -> int | None:
    with without_torch_function():
        return None if tensor.is_nested else next(iter(tensor.shape), None)


def _batches(sampler: Any) -> int | None:
    count = _length(sampler.sampler)
    return count and (count + (0 if sampler.drop_last else sampler.batch_size - 1)) // sampler.batch_size


_LENGTHS = _by_class(
    ((list, tuple, dict, set), len),
    ((range,), lambda value: len(value) if abs(value.stop - value.start) < sys.maxsize else None),
    ((torch.Tensor,), _rows),
    ((data.DataLoader,), lambda value: _length(value.sampler if value.batch_sampler is None else value.batch_sampler)),
    ((data.BatchSampler,), _batches),
    ((data.DistributedSampler,), lambda value: int(value.num_samples)),
    (
        (data.SequentialSampler, data.RandomSampler),
        lambda value: vars(value).get("_num_samples") or _length(value.data_source),
    ),
    ((data.TensorDataset,), lambda value: _length(next(iter(value.tensors), None))),
    ((data.Subset, data.SubsetRandomSampler), lambda value: _length(value.indices)),
)


def _length(value: Any) -> int | None:
    """A loader's is known only if its sampler and its data set are torch's own."""
    return length(value) if (length := _LENGTHS.get(id(type(value)))) else None


def _number_in(tensor: Any) -> Any:
    with without_torch_function(), without_torch_dispatch():
        if tensor.is_nested or tensor.dim() or is_under_functorch(tensor) or tensor.layout is not torch.strided:
            return tensor
        # FSDP frees the memory under a view of a weight.
        is_there = TensorBase.is_cpu.__get__(tensor) and tensor.untyped_storage().nbytes()
        return TensorBase.item(tensor) if is_there else tensor


@lru_cache(maxsize=64)
def _text_of_string(value: str) -> str:
    if _PATH.fullmatch(value) and not looks_random(value):
        return repr(value)
    return HIDDEN_TEXT + hashlib.blake2b(value.encode(errors="replace"), digest_size=2).hexdigest()


_TEXTS = _by_class(
    ((type(None), bool), repr),
    ((int,), lambda value: repr(value) if value.bit_length() < 64 else ""),
    ((float,), "{:.6g}".format),
    ((str,), lambda value: _text_of_string(value) if len(value) <= _LONGEST_TEXT else ""),
    ((PosixPath,), lambda value: text_of(str(value))),
    (_NUMPY, lambda value: text_of(value.item())),
)


def text_of(value: Any) -> str:
    """Empty if the value is not plain. Text may be the program's data, so only a path is given as it is."""
    if type(value) is torch.Tensor:
        value = _number_in(value)
    if (text := _TEXTS.get(id(type(value)))) is not None:
        return text(value)
    return "" if (length := _length(value)) is None else f"{LENGTH}{length}"
