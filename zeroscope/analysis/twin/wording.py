"""Sentences on a difference between a run and its unsharded twin."""

from __future__ import annotations

from collections.abc import Mapping

from zeroscope.analysis.explain.formatting import counted
from zeroscope.trace.verification import Difference, Quantity

_COUNTED = {
    Quantity.WEIGHT: "weight",
    Quantity.BUFFER: "buffer",
    Quantity.OUTPUT: "module output",
    Quantity.GRADIENT: "gradient",
    Quantity.UPDATE: "update",
    Quantity.SAVED: "saved tensor",
    Quantity.PRINTED: "printed line",
}


def subject(difference: Difference) -> str:
    """`the gradient of `head.weight``."""
    module, name = f"`{difference.module or difference.model}`", f"`{difference.name}`"
    initial = "the initial value of " if difference.step == 0 and difference.site else ""
    return {
        Quantity.WEIGHT: f"{initial}{name}" if initial else f"the weight {name}",
        Quantity.BUFFER: f"the buffer {name}",
        Quantity.INPUT: f"the input of {module}",
        Quantity.OUTPUT: f"the output of {module}",
        Quantity.GRADIENT: f"the gradient of {name}",
        Quantity.UPDATE: f"the update of {name}",
        Quantity.PRINTED: "what the program prints",
        Quantity.SAVED: f"{name if difference.name else 'the tensor'} in {difference.file}",
        Quantity.ENDING: "how the program ends",
    }[difference.quantity]


def both_values(difference: Difference) -> str:
    if difference.quantity is Quantity.PRINTED:
        return f"the program prints {difference.sharded}; unsharded it prints {difference.unsharded}"
    if difference.quantity is Quantity.ENDING:
        return f"the program {difference.sharded}; unsharded it {difference.unsharded}"
    return f"{subject(difference)} is {difference.sharded}; unsharded it is {difference.unsharded}"


def when(difference: Difference) -> str:
    line = f", {difference.site.place}" if difference.site else ""
    return f"step {difference.step}, rank {difference.rank}{line}"


def tally(compared: Mapping[Quantity, int]) -> str:
    parts = [counted(compared[quantity], noun) for quantity, noun in _COUNTED.items() if compared.get(quantity)]
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)
