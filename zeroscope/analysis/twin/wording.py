"""Sentences on a difference between a run and its unsharded twin, or the program on one rank."""

from __future__ import annotations

from zeroscope.trace.verification import Difference, Quantity


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def subject(difference: Difference) -> str:
    """What differs, such as "the gradient of `head.weight`"."""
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
        Quantity.SCHEDULE: "the learning rate",
    }[difference.quantity]


def _against_one_rank(difference: Difference) -> str:
    if difference.quantity is Quantity.GRADIENT:
        what = subject(difference) if difference.name else "the gradient"
        return f"{what} is {difference.sharded} the one-rank gradient"
    what = "the program" if difference.quantity is Quantity.ENDING else subject(difference)
    return f"{what} {difference.sharded}; on one rank it {difference.unsharded}"


def both_values(difference: Difference) -> str:
    if difference.on_one_rank:
        return _against_one_rank(difference)
    if difference.quantity is Quantity.PRINTED:
        return f"the program prints {difference.sharded}; unsharded it prints {difference.unsharded}"
    if difference.quantity is Quantity.ENDING:
        return f"the program {difference.sharded}; unsharded it {difference.unsharded}"
    return f"{subject(difference)} is {difference.sharded}; unsharded it is {difference.unsharded}"


def when(difference: Difference) -> str:
    line = f", {difference.site.place}" if difference.site else ""
    return f"step {difference.step}, rank {difference.rank}{line}"


def both_values_and_when(difference: Difference) -> str:
    return f"{both_values(difference)} ({when(difference)})"
