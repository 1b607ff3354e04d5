"""The memory that torch sees on a GPU, which is not the number in the card's name."""

from __future__ import annotations

import re
from typing import NamedTuple

_GIB = 2**30
_USUAL_SHARE = 0.985
"""Of its nominal GiB, a card shows about this much."""
_SMALLEST = 4


class Card(NamedTuple):
    name: str
    nbytes: int
    capability: tuple[int, int] = (8, 0)


CARDS = tuple(
    Card(name, int(gib * _GIB), capability)
    for name, gib, capability in (
        ("T4", 14.56, (7, 5)), ("V100-16GB", 15.77, (7, 0)), ("V100-32GB", 31.73, (7, 0)), ("A10", 22.0, (8, 6)),
        ("A10G", 22.0, (8, 6)), ("L4", 21.95, (8, 9)), ("RTX 3090", 23.56, (8, 6)), ("RTX 4090", 23.64, (8, 9)),
        ("RTX 5090", 31.35, (12, 0)), ("A100-40GB", 39.39, (8, 0)), ("A40", 44.34, (8, 6)), ("L40", 44.4, (8, 9)),
        ("L40S", 44.4, (8, 9)), ("RTX A6000", 47.4, (8, 6)), ("A100-80GB", 79.1, (8, 0)), ("H100", 79.1, (9, 0)),
        ("H100-NVL", 93.0, (9, 0)), ("H200", 139.7, (9, 0)), ("B200", 178.3, (10, 0)),
    )
)  # fmt: skip
_BY_SIZE = {24: 23.64, 40: 39.39, 48: 47.4, 80: 79.1, 96: 95.0, 141: 139.7}
_SHORT_NAMES = {"a100": "a10080gb", "h10080gb": "h100", "v100": "v10032gb"}


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|[\s_-]", "", name.lower())


def card_for(text: str | int) -> Card | None:
    """By its name, or by a size as cards are sold, such as `80GB`. None for any other size, which is taken as given."""
    if (sold := re.fullmatch(r"(\d{1,4}) ?gb?", str(text).strip().lower())) and (size := int(sold[1])) >= _SMALLEST:
        return Card(f"{size}GB", int(_BY_SIZE.get(size, size * _USUAL_SHARE) * _GIB))
    name = _plain(str(text))
    return next(
        (card for card in CARDS if _plain(card.name) == _SHORT_NAMES.get(name, name) and type(text) is str), None
    )
