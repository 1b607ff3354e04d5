"""A dry run's memory and traffic, as the rows that the text and Markdown reports share."""

from __future__ import annotations

from itertools import groupby

from msgspec import structs

from zeroscope.analysis.memory.account import died_in_setup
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


def _tensors(one: Largest) -> str:
    """`5.37 GB of activations: 80 x [1, 4096, 8192] bfloat16, from `LlamaDecoderLayer.forward``."""
    how_many = f"{one.count:,} x " if one.count > 1 else ""
    shapes = f": {how_many}{shape_text(one.shape)} {one.dtype}" if one.dtype else ""
    if one.site is None:
        origin = f"the backward of `{one.module}`" if one.module else "backward"
    elif one.site.user:
        origin = one.site.place
    else:
        origin = (
            f"`{one.site.name if one.site.name.startswith('_') and '__' not in one.site.name else one.site.function}`"
        )
    return (
        f"{bytes_text(one.nbytes)} of {NAMES.get(one.part, one.part)}{shapes}, from {origin.replace('.<locals>', '')}"
    )


def story(account: MemoryAccount) -> list[tuple[str, str]]:
    """Labelled lines: the peak's place, its largest tensors, each step's traffic and what is left out."""
    when = "setup" if account.phase is Phase.SETUP else f"step {account.step}, {account.phase}"
    where = [when, *([f"in `{account.module}`"] if account.module else [])]
    told = [("peak", ", ".join([*where, *([summary.where(account.site)] if account.site else [])]))]
    told += [("" if number else "largest", _tensors(one)) for number, one in enumerate(account.largest)]
    stretches = groupby(account.traffic, lambda one: (one.first_step, one.last_step))
    for number, ((first, last), alike) in zip(range(_MOST_STRETCHES), stretches, strict=False):
        steps = "setup" if first < 0 else f"step {first}" if first == last else f"each of steps {first}-{last}"
        amounts = (f"{one.operation} {bytes_text(one.nbytes)} in {counted(one.calls, 'call')}" for one in alike)
        told.append(("" if number else "traffic", f"{steps}: {', '.join(amounts)}"))
    return [*told, ("not counted", account.left_out)]
