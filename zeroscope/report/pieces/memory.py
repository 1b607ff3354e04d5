"""A dry run's memory and traffic, as the rows that the text and Markdown reports share."""

from __future__ import annotations

from itertools import groupby

from msgspec import structs

from zeroscope.analysis.memory.fit import died_in_setup
from zeroscope.formatting import bytes_text, counted, shape_text
from zeroscope.report.pieces import summary
from zeroscope.trace.events import Phase
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Largest, MemoryAccount

_MOST_STRETCHES = 5
NAMES = {"parameters": "weights and shards", "gathered": "gathered weights", "optimizer": "optimizer state"}


def is_worth_a_table(run: Run, account: MemoryAccount) -> bool:
    """The figures of a half-built job say nothing, unless they are too large already."""
    return account.fits is False or not died_in_setup(run)


def table(account: MemoryAccount) -> list[tuple[str, int, int]]:
    """Each part's bytes on the device and on the host, at the peak of each."""
    device, host = structs.asdict(account.parts), structs.asdict(account.host_parts)
    return [(NAMES.get(name, name), size, host[name]) for name, size in device.items()]


def _tensors(tensors: Largest) -> str:
    """`5.37 GB of activations: 80 x [1, 4096, 8192] bfloat16, from `LlamaDecoderLayer.forward``."""
    how_many = f"{tensors.count:,} x " if tensors.count > 1 else ""
    shapes = f": {how_many}{shape_text(tensors.shape)} {tensors.dtype}" if tensors.dtype else ""
    if tensors.site is None:
        origin = f"the backward of `{tensors.module}`" if tensors.module else "backward"
    elif tensors.site.user:
        origin = tensors.site.place
    else:
        is_private = tensors.site.name.startswith("_") and "__" not in tensors.site.name
        origin = f"`{tensors.site.name if is_private else tensors.site.function}`".replace(".<locals>", "")
    return f"{bytes_text(tensors.nbytes)} of {NAMES.get(tensors.part, tensors.part)}{shapes}, from {origin}"


def story(account: MemoryAccount) -> list[tuple[str, str]]:
    """Labelled lines: the peak's place, its largest tensors, each step's traffic and what is left out."""
    when = "setup" if account.phase is Phase.SETUP else f"step {account.step}, {account.phase}"
    where = [when, *([f"in `{account.module}`"] if account.module else [])]
    told = [("peak", ", ".join([*where, *([summary.where(account.site)] if account.site else [])]))]
    told += [("" if number else "largest", _tensors(tensors)) for number, tensors in enumerate(account.largest)]
    stretches = groupby(account.traffic, lambda traffic: (traffic.first_step, traffic.last_step))
    for number, ((first, last), alike) in zip(range(_MOST_STRETCHES), stretches, strict=False):
        steps = "setup" if first < 0 else f"step {first}" if first == last else f"each of steps {first}-{last}"
        amounts = (
            f"{traffic.operation} {bytes_text(traffic.nbytes)} in {counted(traffic.calls, 'call')}" for traffic in alike
        )
        told.append(("" if number else "traffic", f"{steps}: {', '.join(amounts)}"))
    return [*told, ("not counted", account.left_out)]
