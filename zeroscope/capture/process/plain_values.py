"""Reads small, plain values from a live frame. It runs none of the program's code, and never waits for a GPU."""

from __future__ import annotations

import ast
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PosixPath
from types import FrameType
from typing import Any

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

_ABSENT = object()
_PATH = re.compile(r"(?=.*/)[\w./-]{1,80}", re.ASCII)
_LONGEST_TEXT = 1000
_NUMPY = (np.bool_, np.int32, np.int64, np.float32, np.float64)


def _is(value: Any, *kinds: type) -> bool:
    """A subclass could have methods of the program's, and so could the metaclass that `==` would ask."""
    return id(type(value)) in map(id, kinds)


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
        yield scope if is_function or _is(scope, dict) else {}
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
        if _is(owner, dict):
            return owner.get(key, _ABSENT)
        if _is(owner, list, tuple) and isinstance(key, int) and key < len(owner):
            return owner[key]
    return _ABSENT


def _length(value: Any) -> int | None:
    """A loader's is known only if its sampler and its data set are torch's own."""
    if _is(value, list, tuple, dict, set):
        return len(value)
    if _is(value, range):
        return len(value) if abs(value.stop - value.start) < sys.maxsize else None
    if _is(value, torch.Tensor):
        with without_torch_function():
            return None if value.is_nested else next(iter(value.shape), None)
    if _is(value, data.DataLoader):
        return _length(value.sampler if value.batch_sampler is None else value.batch_sampler)
    if _is(value, data.BatchSampler):
        count = _length(value.sampler)
        return count and (count + (0 if value.drop_last else value.batch_size - 1)) // value.batch_size
    if _is(value, data.DistributedSampler):
        return int(value.num_samples)
    if _is(value, data.SequentialSampler, data.RandomSampler):
        return vars(value).get("_num_samples") or _length(value.data_source)
    if _is(value, data.TensorDataset):
        return _length(next(iter(value.tensors), None))
    return _length(value.indices) if _is(value, data.Subset, data.SubsetRandomSampler) else None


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


def text_of(value: Any) -> str:
    """Empty if the value is not plain. Text may be the program's data, so only a path is given as it is."""
    if _is(value, torch.Tensor):
        value = _number_in(value)
    elif _is(value, *_NUMPY):
        value = value.item()
    elif _is(value, PosixPath):
        value = str(value)
    if value is None or _is(value, bool) or (_is(value, int) and value.bit_length() < 64):
        return repr(value)
    if _is(value, float):
        return f"{value:.6g}"
    if _is(value, str) and len(value) <= _LONGEST_TEXT:
        return _text_of_string(value)
    return "" if (length := _length(value)) is None else f"{LENGTH}{length}"
