"""How large each weight of a shrunk model would be in the true job."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from zeroscope.capture.model.registry import children, own_parameters
from zeroscope.trace.rehearsal import Cut

_NUMELS: Final = "_zeroscope_true_numels"
"""On a module: `(small, true)` for each of its weights. A module outlasts its weights, and a copy keeps its fields."""
LEFT_OUT: Final = "_zeroscope_left_out"
"""On the last of a list of layers: the elements of the layers that the true model has before it, and this one lacks."""


def _shape(weight: Any) -> Sequence[int]:
    shape: Sequence[int] = vars(weight).get("ds_shape") or weight.shape
    return shape


class TrueSize:
    def __init__(self, inspecting: Any) -> None:
        self._inspecting = inspecting
        self._widths: dict[int, int] = {}
        self.hidden_sizes: dict[int, int] = {}
        """The true one for each small one."""

    @property
    def differs(self) -> bool:
        return bool(self._widths)

    def add_widths(self, cuts: Iterable[Cut]) -> None:
        for cut in sorted(cuts, key=lambda cut: "hidden" not in cut.what):
            if "head" not in cut.what and "group" not in cut.what:
                self._widths.setdefault(cut.used, cut.true)
            if cut.what.endswith(("hidden_size", "hidden_sizes", "d_model", "n_embd")):
                self.hidden_sizes.setdefault(cut.used, cut.true)

    def mark(self, model: Any, numels: Mapping[str, int], left_out: Mapping[str, int]) -> None:
        with self._inspecting():
            for path, module in model.named_modules():
                sizes = {
                    name: (math.prod(_shape(weight)), numels[dotted])
                    for name, weight in own_parameters(module)
                    if (dotted := f"{path}.{name}".lstrip(".")) in numels
                }
                if sizes:
                    vars(module)[_NUMELS] = sizes
                if path in left_out:
                    vars(module[-1])[LEFT_OUT] = left_out[path]

    def _by_widths(self, shape: Sequence[int], adapter_rank: int) -> int:
        """For a weight that was made after the model was built, such as an adapter's or a new head's."""
        sizes = list(shape)
        if adapter_rank in sizes and len(sizes) > 1:
            sizes.remove(adapter_rank)
            return adapter_rank * self._by_widths(sizes, 0)
        return math.prod(self._widths.get(size, size) for size in sizes)

    def _weights(self, module: Any, adapter_rank: int) -> Iterator[tuple[Any, int]]:
        if isinstance(ranks := vars(module).get("r"), dict):  # PEFT's layers
            adapter_rank = next(iter(ranks.values()), 0)
        for name, weight in own_parameters(module):
            small, true = vars(module).get(_NUMELS, {}).get(name, (-1, -1))
            shape = _shape(weight)
            yield weight, true if math.prod(shape) == small else self._by_widths(shape, adapter_rank)
        for _, child in children(module):
            yield from self._weights(child, adapter_rank)

    def of_weights(self, module: Any) -> list[tuple[Any, int]]:
        """Each weight in and below a module, with its true number of elements."""
        with self._inspecting():
            return list({id(weight): (weight, numel) for weight, numel in self._weights(module, 0)}.values())

    def ratio(self, module: Any) -> float:
        """How many times larger a module is in the true job."""
        weights = self.of_weights(module)
        with self._inspecting():
            small = sum(math.prod(_shape(weight)) for weight, _ in weights)
        left_out = sum(vars(part).get(LEFT_OUT, 0) for part in module.modules() if part is not module)
        return (sum(numel for _, numel in weights) + left_out) / small if small else 1.0
