"""`wrong-data`: the ranks' samples, inputs or random draws are not what their layout needs."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.data import epochs as samplers
from zeroscope.analysis.data.batches import Batches, repeated_by_workers
from zeroscope.analysis.data.facts import DataFacts, Fault
from zeroscope.analysis.data.noise import same_noise
from zeroscope.analysis.data.peers import Peers
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Draw, Epoch, Event, Inputs
from zeroscope.trace.verdict import Severity

_LOOP = """
for epoch in range(2):{}
    for (batch,) in loader:
        ddp(batch).sum().backward()
        optimizer.step()"""
_SET_UP = """ddp = DistributedDataParallel(Net())
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
dataset = torch.utils.data.TensorDataset(torch.randn(32, 16))
"""


class WrongData(Rule):
    doc = KindDoc(
        "wrong-data",
        "Ranks trained on the same samples or noise, missed samples, or repeated an epoch's order",
        "No system checks what each rank is given. If data-parallel ranks get the same batches, or add the same noise "
        "to different ones, the loss still falls, and the other GPUs add little or nothing. A sampler with a seed for "
        "each rank, or data that are divided twice, leave samples out of each epoch. Without `set_epoch`, every epoch "
        "has the same batches. Tensor parallelism needs the opposite: one batch for all the ranks of a group.\n\n"
        "zeroscope compares the samplers' settings and first indices, and digests of the model's inputs and of random "
        "draws, in the first steps and now and again later. These are no finding: made-up batches such as "
        "`torch.randn(4, 16)`, equal dropout masks, a sampler's padding, `drop_last`, sampling with replacement, an "
        "unshuffled loader, an epoch that is left early, and evaluation.",
        wrong=f"{_SET_UP}loader = torch.utils.data.DataLoader(dataset, 4, shuffle=True){_LOOP.format('')}",
        right=f"{_SET_UP}sampler = torch.utils.data.DistributedSampler(dataset)\n"
        "loader = torch.utils.data.DataLoader(dataset, 4, sampler=sampler)"
        + _LOOP.format("\n    sampler.set_epoch(epoch)"),
        messages=("Data inconsistency within the TP group",),
    )
    takes = (Inputs, Draw, Epoch)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._facts = context.tracker(DataFacts)

    def see(self, event: Event) -> bool:
        return self._facts.see(event)

    def drafts(self) -> Iterator[Draft]:
        """A running rank knows no other, so these are found only afterwards."""
        if self.context.run is None:
            return
        by_line: dict[object, tuple[Fault, Evidence]] = {}
        for fault in self._faults():
            # Of one sampler's faults the first is told. Another epoch or group has the same cause.
            first, evidence = by_line.setdefault(self.context.line(fault.stack), (fault, Evidence()))
            for event in fault.events if fault.why.cause is first.why.cause else ():
                evidence.add(event, ())
        for fault, evidence in by_line.values():
            yield self._draft(fault, evidence)

    def _faults(self) -> Iterator[Fault]:
        context, facts, peers = self.context, self._facts, self.context.tracker(Peers)
        batches, epochs, has_teams = Batches(context, facts, peers), facts.epochs(), bool(peers.sharing)
        yield from batches.mixed(epochs)
        if not facts.has_stepped():
            return  # Gradients without a step measure a model, and train nothing.
        epochs = [epoch for epoch in epochs if any(own.detail.backwards for own in epoch.values())]
        repeated = {ranks: list(batches.repeated(ranks, epochs)) for ranks in peers.data_parallel}
        for faults in repeated.values():
            yield from faults
        for epoch in epochs:
            yield from samplers.missed(context, epoch, has_teams)
            yield from repeated_by_workers(context, epoch)
        for ranks in (ranks for ranks, faults in repeated.items() if not faults):
            for epoch in epochs:
                yield from samplers.overlapping(context, ranks, epoch, has_teams)
            yield from same_noise(context, facts, ranks, has_teams)
        yield from samplers.repeated_order(context, facts, sorted({rank for epoch in epochs for rank in epoch}))

    def _draft(self, fault: Fault, evidence: Evidence) -> Draft:
        context, is_mixed = self.context, fault.why.cause is FindingCause.SLICES_NEED_ONE_BATCH
        draft = self.make(
            evidence,
            Severity.ERROR if is_mixed else Severity.WARNING,
            fault.title,
            fault.stack,
            label=fault.label,
            why=fault.why,
            places=fault.places,
            advice=fault.advice,
            step=-1 if isinstance(evidence.first.detail, Epoch) else evidence.first.step,
            count=1,
            times=1,
        )
        if is_mixed:  # DeepSpeed checks the first batch itself, in a hook of the model.
            draft.explains = frozenset(
                rank
                for rank, (end, _) in context.raised.items()
                if context.passes_through(end.stack, "check_dataloader_inputs_same_across_ranks", of="deepspeed")
            )
        return draft
