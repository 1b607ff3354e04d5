"""Proposes smaller values for a configuration's fields. It knows no architecture: `search.py` tests each proposal.

All the widths of one configuration are divided by one factor, so the relations between them hold. That factor is the
product of two: one for the number of heads, and one for the size of a head.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Changes = dict[str, Any]
"""New values, by the names of the fields."""

_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim", "hidden_dim", "hidden_sizes", "embed_dim")
_HEAD_COUNT = re.compile(r"heads$|^n_head|heads_kv$|groups$")
_HEAD_SIZE = re.compile(r"head_dim$|head_size$|d_head$|^d_kv$|^kv_channels$|^rotary_dim$")
_FEED_FORWARD = re.compile(r"intermediate|ffn|d_ff|mlp_(dim|size)|n_inner")
_WIDTH = re.compile(
    r"hidden_(sizes?|dim)|(embed(ding)?|proj(ection)?|conv|emb)_(size|dim)$|^(d_model|n_embd|dim)$|_rank$"
)
_LEAST_HIDDEN = 64
_SMALL_ALREADY = 128
_ALIGNMENT = 8
"""Grouped matrix products in 16 bits want rows of whole 16-byte blocks."""


class Narrowing(NamedTuple):
    head_size: int = 0
    """What a head is narrowed to. 0 leaves it as it is."""
    fewer_heads: bool = False
    feed_forward: bool = True


NARROWINGS = (
    Narrowing(8, True),
    Narrowing(16, True),
    Narrowing(8),
    Narrowing(32, True),
    Narrowing(0, True),
    Narrowing(),
    Narrowing(feed_forward=False),
)
"""From the smallest model to the true widths."""


def numbers_in(value: object) -> list[int]:
    """A field's value as a list, if it is made of positive integers."""
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    return items if all(type(item) is int and item > 0 for item in items) else []


def like(value: Any, numbers: list[int]) -> Any:
    return type(value)(numbers) if isinstance(value, list | tuple) else numbers[0]


def hidden_size(fields: Mapping[str, Any]) -> int:
    return next((max(numbers) for name in _HIDDEN if (numbers := numbers_in(fields.get(name)))), 0)


def _matching(fields: Mapping[str, Any], pattern: re.Pattern[str]) -> dict[str, list[int]]:
    return {name: numbers for name, value in fields.items() if pattern.search(name) and (numbers := numbers_in(value))}


def _factors(fields: Mapping[str, Any], narrowing: Narrowing, ranks: int) -> tuple[int, int]:
    """For the number of heads, and for the size of a head."""
    hidden = hidden_size(fields)
    by_name = _matching(fields, _HEAD_COUNT)
    counts = [count for numbers in by_name.values() for count in numbers if count > 1]
    heads = [count for name, numbers in by_name.items() if "head" in name for count in numbers]
    if hidden <= _SMALL_ALREADY:
        return 1, 1
    if not heads:
        powers = (2**power for power in range(12) if hidden // 2**power >= 8 * narrowing.head_size > 0)
        return 1, max(powers, default=1)
    sizes = [size for numbers in _matching(fields, _HEAD_SIZE).values() for size in numbers] or [hidden // max(heads)]
    size = math.gcd(*sizes)
    for_size = size // narrowing.head_size if narrowing.head_size and not size % narrowing.head_size else 1

    def suits(factor: int) -> bool:
        # Tensor parallelism gives each rank whole heads.
        are_shared = all(not count % (factor * math.gcd(count, ranks)) and count > factor for count in counts)
        return are_shared and hidden // (factor * for_size) >= _LEAST_HIDDEN

    factors = filter(suits, range(2, max(counts, default=0) if narrowing.fewer_heads else 0))
    return max(factors, default=1), for_size


def _divided(width: int, factor: int, ranks: int) -> int:
    unit = math.gcd(width, math.lcm(_ALIGNMENT, ranks))
    return min(width, max(math.ceil(width / factor / unit) * unit, _ALIGNMENT))


def _sections(fields: Mapping[str, Any], factor: int) -> Iterator[tuple[str, Any]]:
    """Multimodal rotary embeddings share a head out among their axes."""
    for name, table in fields.items():
        if factor > 1 and isinstance(table, dict):
            for key in [key for key in table if str(key).endswith("section") and numbers_in(table[key])]:
                rest = [max(part // factor, 1) for part in table[key][1:]]
                yield name, {**table, key: [sum(table[key]) // factor - sum(rest), *rest]}


def narrowed(fields: Mapping[str, Any], narrowing: Narrowing, ranks: int, hidden_sizes: Mapping[int, int]) -> Changes:
    """`hidden_sizes` are those of the model's other parts, true and small. A field that feeds one follows it."""
    # A tower may call its output `hidden_size`, and have another name for its own width.
    own = {name: value for name, value in fields.items() if name != "hidden_size" or value not in hidden_sizes}
    own = own if hidden_size(own) else dict(fields)
    for_count, for_size = _factors(own, narrowing, ranks)
    factor, hidden = for_count * for_size, hidden_size(own)
    small_hidden = hidden // factor
    if factor > 1 and small_hidden % _ALIGNMENT:
        unit = math.lcm(_ALIGNMENT, *(max(counts) // for_count or 1 for counts in _matching(own, _HEAD_COUNT).values()))
        small_hidden = math.ceil(small_hidden / unit) * unit
    feed_forward = factor if factor > 1 or not narrowing.feed_forward else max(hidden // _SMALL_ALREADY, 1)
    changes: Changes = dict(_sections(fields, for_size))
    for name, value in fields.items():
        if not (numbers := numbers_in(value)):
            continue
        if _HEAD_COUNT.search(name):
            numbers = [max(count // for_count, 1) for count in numbers]
        elif _HEAD_SIZE.search(name):
            numbers = [size // for_size for size in numbers]
        elif _FEED_FORWARD.search(name):
            numbers = [_divided(width, feed_forward, ranks) for width in numbers]
        elif _WIDTH.search(name):
            known = {**hidden_sizes, hidden: small_hidden}
            numbers = [known.get(width) or _divided(width, factor, ranks) for width in numbers]
        if like(value, numbers) != value:
            changes[name] = like(value, numbers)
    return changes


_DEPTH = re.compile(r"(^|_)(layers?|depths?|blocks)$")
_LAYER_INDEXES = re.compile(r"layers$|index|indices|layer_(ids|idx)")
_LEAST_DEPTH = 2


def _first_of_every_kind(columns: Sequence[Sequence[object]]) -> int:
    """The fewest first layers among which there is one of every kind. Each column tells the layers apart in one way."""
    kinds = [repr(kind) for kind in zip(*columns, strict=True)]
    return min(len(kinds), max(_LEAST_DEPTH, *(kinds.index(kind) + 1 for kind in set(kinds))))


def _shallower_stack(fields: Mapping[str, Any], name: str, stacks: Sequence[Sequence[object]]) -> Changes:
    depth = fields[name]
    lists = {key: value for key, value in fields.items() if isinstance(value, list | tuple)}
    indexes = {
        key: value
        for key, value in lists.items()
        if _LAYER_INDEXES.search(key) and all(type(item) is int for item in value) and sorted({*value}) == list(value)
    }
    per_layer = {key: value for key, value in lists.items() if len(value) == depth and key not in indexes}
    if any("stride" in key for key in per_layer):
        return {}  # Each of these layers shortens the input.
    chosen = [[layer in layers for layer in range(depth)] for layers in indexes.values()]
    count = _first_of_every_kind([*stacks, *per_layer.values(), *chosen])
    return {
        name: count,
        **{key: value[:count] for key, value in per_layer.items()},
        **{key: type(value)(layer for layer in value if layer < count) for key, value in indexes.items()},
    }


def shallower(fields: Mapping[str, Any], stacks: Sequence[Sequence[object]]) -> Changes:
    """Keeps the fewest first layers that hold every kind. `stacks` has the kind of each layer, for each list of layers.

    Those layers keep their numbers, so code that chooses by a layer's number chooses as it did.
    """
    changes: Changes = {}
    for name, depths in _matching(fields, _DEPTH).items():
        alike = [[stack for stack in stacks if len(stack) == depth] for depth in depths]
        if all(alike) and isinstance(fields[name], int):
            changes |= _shallower_stack(fields, name, alike[0])
        elif all(alike):  # a depth for each stage
            changes[name] = like(fields[name], list(map(_first_of_every_kind, alike)))
    return {name: value for name, value in changes.items() if value != fields[name]}


def is_depth(name: str) -> bool:
    return bool(_DEPTH.search(name))
