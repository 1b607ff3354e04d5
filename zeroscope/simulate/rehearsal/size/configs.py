"""Changes a Transformers configuration and its parts, and keeps the true values in it."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Final

from zeroscope.simulate.rehearsal.size.proposals import Changes

TRUE_VALUES: Final = "zeroscope_true_values"
"""A field with `[small, true]` for each changed one. It travels with copies, and into the rehearsal's checkpoints."""
_NOT_ARCHITECTURE: Final = frozenset({"_name_or_path", "use_cache", "transformers_version", "_commit_hash"})


def parts_of(config: Any, path: str = "") -> dict[str, Any]:
    """A configuration and those inside it, such as a vision tower's, by their dotted paths."""
    parts = {path: config}
    for name, value in vars(config).items():
        if hasattr(value, "sub_configs"):
            parts |= parts_of(value, f"{path}{name}.")
    return parts


def is_settled(config: Any) -> bool:
    """It has been shrunk, or is to stay as it is."""
    return TRUE_VALUES in vars(config)


def apply(config: Any, changes: Mapping[str, Changes]) -> None:
    for path, part in parts_of(config).items():
        if not is_settled(part):
            own = changes.get(path, {})
            vars(part)[TRUE_VALUES] = {name: [value, vars(part)[name]] for name, value in own.items()}
            vars(part).update(own)


def changed(config: Any, changes: Mapping[str, Changes]) -> Any:
    apply(small := copy.deepcopy(config), changes)
    return small


def at_true_size(config: Any) -> Any:
    """A field that the program has set since keeps the program's value."""
    true = copy.deepcopy(config)
    for part in parts_of(true).values():
        for name, (small, value) in vars(part).get(TRUE_VALUES, {}).items():
            if json.dumps(vars(part).get(name), sort_keys=True) == json.dumps(small, sort_keys=True):
                vars(part)[name] = value
    return true


def fingerprint(config: Any, *more: object) -> str:
    fields = {name: value for name, value in config.to_dict().items() if name not in _NOT_ARCHITECTURE}
    return hashlib.sha256(repr((type(config).__name__, fields, more)).encode()).hexdigest()[:24]
