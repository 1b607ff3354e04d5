"""A table keyed by object identity that keeps no key alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from operator import call
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class IdentityTable(Generic[V]):
    """Tensors compare by value, so `WeakKeyDictionary` cannot hold them."""

    def __init__(self) -> None:
        self.by_id: dict[int, V] = {}
        self._references: dict[int, weakref.ref[Any]] = {}

    def get(self, key: object) -> V | None:
        return self.by_id.get(id(key))

    def put(self, key: object, value: V) -> None:
        number = id(key)
        if number not in self._references:
            self._references[number] = weakref.ref(key, lambda _: self._forget(number))
        self.by_id[number] = value

    def pop(self, key: object) -> V | None:
        return self._forget(id(key))

    def object(self, number: int) -> Any:
        """The key with this `id`, or None once it is gone."""
        reference = self._references.get(number)
        return reference() if reference else None

    def objects(self, numbers: Iterable[int]) -> list[Any]:
        """The keys with these `id`s that the table still has, and None for any that is just going."""
        return list(map(call, filter(None, map(self._references.get, numbers))))

    def keys(self) -> list[Any]:
        return [key for reference in list(self._references.values()) if (key := reference()) is not None]

    def _forget(self, number: int) -> V | None:
        self._references.pop(number, None)
        return self.by_id.pop(number, None)
