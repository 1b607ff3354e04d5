"""Says how far the samples of a data loader were compared."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.data.facts import DataFacts
from zeroscope.analysis.data.peers import Peers
from zeroscope.formatting import counted, ranks_text


def watched(context: Context) -> Iterator[str]:
    epochs = [epoch for epoch in context.tracker(DataFacts).epochs() if len(epoch) > 1]
    if not epochs:
        return
    details = [epoch[min(epoch)].detail for epoch in epochs]
    parts = [f"The first samples of {counted(len(epochs), 'epoch')} were compared across ranks"]
    if not all(epoch.indices for epoch in details):
        parts.append("a loader had no indices, so samples that overlap or are left out could not show")
    for ranks in context.tracker(Peers).sharing[:1]:
        parts.append(f"{ranks_text(ranks)} pass activations to each other, and so may share a batch")
    yield f"{'; '.join(parts)}."


def unseen(context: Context) -> Iterator[str]:
    facts = context.tracker(DataFacts)
    epochs = [epoch[min(epoch)].detail for epoch in facts.epochs() if len(epoch) > 1]
    if not epochs or not context.tracker(Peers).data_parallel:
        return
    if not facts.inputs and not any(split.parts > 1 for epoch in epochs for split in epoch.splits):
        yield "Not seen: whether the ranks train on the same batches, as no tensor was found in a model's arguments."
