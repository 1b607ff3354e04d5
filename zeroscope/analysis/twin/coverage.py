"""Says what a comparison that found no difference has covered, and what it has not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Final

from zeroscope.analysis.twin.results import RunResult, TwinResult
from zeroscope.formatting import bytes_text, counted, names_text
from zeroscope.trace.events import Blind, Engine, Gap
from zeroscope.trace.run import Run
from zeroscope.trace.verification import Quantity

_NOUNS: Final = {
    Quantity.WEIGHT: "weight",
    Quantity.BUFFER: "buffer",
    Quantity.OUTPUT: "module output",
    Quantity.GRADIENT: "gradient",
    Quantity.UPDATE: "update",
    Quantity.SAVED: "saved tensor",
    Quantity.PRINTED: "printed line",
}
_MOST_LEFT_OUT: Final = 3


def counts(sharded: RunResult, twin: TwinResult, differing_lines: int) -> Counter[Quantity]:
    """How many values of each kind were equal, on all ranks together."""
    lines = Counter({Quantity.PRINTED: sum(map(len, sharded.printed)) - differing_lines})
    return sum((Counter(notes.compared) for notes in twin.notes), +lines)


def what_was_equal(compared: Mapping[Quantity, int], twin: TwinResult) -> str:
    *others, last = (counted(compared[kind], noun) for kind, noun in _NOUNS.items() if compared.get(kind))
    steps = max(notes.steps for notes in twin.notes)
    extent = f"counted over {counted(steps, 'step')}" if steps else "with no optimizer step,"
    values = f"{', '.join(others)} and {last}" if others else last
    return f"up to rounding, the unsharded run has the same {values}, {extent} on {counted(len(twin.notes), 'rank')}"


def gaps(sharded: RunResult, twin: TwinResult) -> list[str]:
    """What should have been compared, and was not."""
    details = (*sharded.run.catalog.details, *twin.run.catalog.details)
    faults = [detail.what for detail in details if isinstance(detail, Blind) and detail.gap is Gap.FAULT]
    found = [gap for notes in twin.notes for gap in notes.gaps]
    return found + [f"some values, after zeroscope itself failed with a {fault}" for fault in faults]


def missed_patches(sharded: RunResult, twin: TwinResult) -> list[str]:
    """What capture or the twin could not patch. The twin may then still be sharded, or be another program."""
    details = (*sharded.run.catalog.details, *twin.run.catalog.details)
    return list(dict.fromkeys(detail.what for detail in details if isinstance(detail, Blind) and detail.missed_patch))


def smaller_file(twin: TwinResult) -> str:
    """A sentence on a file that the sharded run wrote less into, beyond what a date or a number can account for."""
    for name, sharded, unsharded in twin.files:
        if unsharded - sharded > max(32, 0.02 * unsharded):
            sizes = f"{bytes_text(sharded)}, and unsharded {bytes_text(unsharded)}"
            return f"{name} has {sizes}. It may hold only a shard, and zeroscope cannot read its format"
    return ""


def is_sharded(run: Run) -> bool:
    has_zero = any(isinstance(detail, Engine) and detail.stage > 0 for detail in run.catalog.details)
    return has_zero or any(weight.capabilities.shards for weight in run.catalog.parameters)


def qualifications(sharded: RunResult, twin: TwinResult, has_findings: bool) -> Iterator[str]:
    """Sentences that narrow an `equal`."""
    if not is_sharded(sharded.run):
        yield "nothing is sharded, so this shows only that the program computes the same when it runs again"
    elif has_findings:
        yield "the findings above therefore happen unsharded too, or changed no value in this run"
    if redrawn := max(notes.redrawn for notes in twin.notes):
        yield (
            f"{counted(redrawn, 'weight')} got other random initial values when sharded, from the same distribution, "
            "so both runs were started from the sharded run's values"
        )
    left_out = list(dict.fromkeys(what for notes in twin.notes for what in notes.left_out))
    if len(left_out) > _MOST_LEFT_OUT:
        left_out[_MOST_LEFT_OUT - 1 :] = [f"{len(left_out) - _MOST_LEFT_OUT + 1} more of the kind"]
    if names := list(dict.fromkeys(file.name for file in twin.files)):
        left_out.append(f"{names_text(names, 'file')}, whose bytes differ and in which zeroscope found no tensors")
    if left_out:
        yield f"not compared: {'; '.join(left_out)}"
    if twin.replay is not None:
        yield "the values are those of a second sharded run, as the first had too many to store"
