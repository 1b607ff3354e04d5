"""A dry run's memory and traffic, as the rows that the text and Markdown reports share."""

from __future__ import annotations

from itertools import groupby

from msgspec import structs

from zeroscope.analysis.explain.formatting import bytes_text, counted, shape_text
from zeroscope.report import summary
from zeroscope.trace.events import Phase
from zeroscope.trace.verdict import MemoryAccount

_MOST_STRETCHES = 5
_NAMES = {"parameters": "weights and shards", "gathered": "gathered weights", "optimizer": "optimizer state"}


def table(account: MemoryAccount) -> list[tuple[str, int, int]]:
    """Each part's bytes on the device and on the host, at the peak of each."""
    device, host = structs.asdict(account.parts), structs.asdict(account.host_parts)
    return [(_NAMES.get(name, name), size, host[name]) for name, size in device.items()]


def story(account: MemoryAccount) -> list[tuple[str, str]]:
    """Labelled lines: the peak's place, its largest tensors, each step's traffic and what is left out."""
    when = "setup" if account.phase is Phase.SETUP else f"step {account.step}, {account.phase}"
    where = [when, *([f"in `{account.module}`"] if account.module else [])]
    told = [("peak", ", ".join([*where, *([summary.where(account.site)] if account.site else [])]))]
    for number, one in enumerate(account.largest):
        tensors = f"{one.count:,} x " * (one.count > 1) + f"{shape_text(one.shape)} {one.dtype}" if one.dtype else ""
        origin = f"`{one.site.function.replace('.<locals>', '')}`" if one.site and not one.site.user else ""
        origin = origin or (one.site.place if one.site else "")
        words = [one.part, *filter(None, [tensors])]
        told.append(("" if number else "largest", f"{bytes_text(one.nbytes)} {', '.join(words)}, from {origin or '?'}"))
    stretches = groupby(account.traffic, lambda one: (one.first_step, one.last_step))
    for number, ((first, last), alike) in zip(range(_MOST_STRETCHES), stretches, strict=False):
        steps = "setup" if first < 0 else f"step {first}" if first == last else f"each of steps {first}-{last}"
        amounts = (f"{one.operation} {bytes_text(one.nbytes)} in {counted(one.calls, 'call')}" for one in alike)
        told.append(("" if number else "traffic", f"{steps}: {', '.join(amounts)}"))
    return [*told, ("left out", account.left_out)]
