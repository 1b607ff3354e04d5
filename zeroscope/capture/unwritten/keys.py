"""Pairs the keys that a load left unused with the names that it left unloaded."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, ...] | None]
"""By key. None where the shape is not known."""
_WRAPPER_LEVELS = re.compile(
    r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_model\.model|base_layer"
    r"|modules_to_save|default)\."
)
"""What DDP, DeepSpeed, `torch.compile`, FSDP1, checkpointing and PEFT put into a key."""
_DEEPEST_PREFIX = 4
_SAMPLE = 8


class Renaming(NamedTuple):
    pairs: dict[str, str]
    """From an unused key to the name that it was meant for."""
    by_wrappers: bool = False
    """The two differ only in levels that wrappers add."""


def _splits(key: str) -> Iterator[tuple[str, str]]:
    starts = [0, *(found.end() for found in islice(re.finditer(r"\.", key), _DEEPEST_PREFIX))]
    return ((key[:start], key[start:]) for start in starts)


def _fitting(pairs: Mapping[str, str], unused: Shapes, missing: Shapes) -> dict[str, str]:
    return {
        key: name
        for key, name in pairs.items()
        if name in missing and (unused[key] == missing[name] or None in (unused[key], missing[name]))
    }


def renaming(unused: Shapes, missing: Shapes) -> Renaming:
    """The one that pairs most keys: by the wrappers' levels, or by one prefix in the place of another."""
    bare = {_WRAPPER_LEVELS.sub("", name): name for name in missing}
    wrapped = _fitting({key: bare.get(_WRAPPER_LEVELS.sub("", key), "") for key in unused}, unused, missing)
    prefixes: dict[str, list[str]] = {}
    for name in missing:
        for prefix, rest in _splits(name):
            prefixes.setdefault(rest, []).append(prefix)
    sample = list(unused)[:: max(len(unused) // _SAMPLE, 1)]
    swaps = {(old, new) for key in sample for old, rest in _splits(key) for new in prefixes.get(rest, ())[:_SAMPLE]}
    swapped = (
        _fitting({key: new + key[len(old) :] for key in unused if key.startswith(old)}, unused, missing)
        for old, new in sorted(swaps, key=lambda swap: (len("".join(swap)), swap))
    )
    best = max(swapped, key=len, default={})
    return Renaming(wrapped, True) if wrapped and len(wrapped) >= len(best) else Renaming(best)
