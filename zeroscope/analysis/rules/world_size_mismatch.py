"""With `--verify`: the same batches give another gradient, or the schedule another shape, on one rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from zeroscope.analysis.rules.base import KindDoc, Rule
from zeroscope.analysis.tracking.schedules import PREPARED_SCHEDULER
from zeroscope.analysis.twin import wording
from zeroscope.formatting import counted
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.verdict import Advice, Finding, Place, Severity
from zeroscope.trace.verification import Difference, Quantity

_UNDO_AVERAGE: Final = "loss = loss * torch.distributed.get_world_size()"
_COUNT_OF_TRAINER: Final = Advice(
    "The Trainer counts a step's tokens over all ranks and micro-batches, unless `average_tokens_across_devices` is "
    "off. In your `compute_loss`, divide the sum by that count, and undo the averaging over ranks:",
    "loss = summed_loss * self.accelerator.num_processes / num_items_in_batch",
)
_ADVICE: Final = {
    FindingCause.RANKS_DIVIDE_BY_OWN_COUNTS: Advice(
        "Divide each rank's sum by the count of all ranks, and multiply by the number of ranks to undo their "
        "averaging:",
        "count = (labels != -100).sum()  # what the loss is a mean of\n"
        "torch.distributed.all_reduce(count)\n"
        "loss = summed_loss * torch.distributed.get_world_size() / count",
    ),
    FindingCause.GLOBAL_COUNT_THEN_AVERAGED: Advice(
        "Multiply the loss by the number of data-parallel ranks, to undo their averaging.", _UNDO_AVERAGE
    ),
    FindingCause.SUM_THEN_AVERAGED: Advice(
        "Take the mean in place of the sum, or multiply the loss by the number of data-parallel ranks.", _UNDO_AVERAGE
    ),
    FindingCause.LOSS_DIVIDED_BY_RANKS: Advice(
        "Do not divide the loss by the number of ranks. To log the mean over ranks, divide a detached copy."
    ),
    FindingCause.LOSS_MULTIPLIED_BY_RANKS: Advice(
        "Multiply by the number of ranks only a sum that is divided by the count of all ranks, and only once. "
        "Transformers' `Trainer` does so itself when it passes `num_items_in_batch`."
    ),
    FindingCause.GRADIENTS_ADDED: Advice(
        "Divide the gradients by the number of ranks after adding them up. If DDP, FSDP or DeepSpeed averages them "
        "already, remove the program's own all-reduce."
    ),
    FindingCause.GRADIENTS_DIVIDED_AGAIN: Advice(
        "DDP, FSDP and DeepSpeed average the gradients themselves. Remove the program's own division."
    ),
    FindingCause.GRADIENT_SCALED: Advice(
        "Look at each place where the loss or the gradients are reduced over ranks, or scaled by their number. DDP, "
        "FSDP and DeepSpeed average the gradients, so each rank's loss should be as large as the loss on one rank."
    ),
    FindingCause.SOME_GRADIENTS_SCALED: Advice(
        "Look at what lies between these weights and the loss. If that is a gather of all ranks' features, use one "
        "that sends gradients back to every rank.",
        "parts = torch.distributed.nn.functional.all_gather(features)",
    ),
    FindingCause.SCHEDULER_MOVES_FOR_EACH_RANK: PREPARED_SCHEDULER,
    FindingCause.SCHEDULE_TOO_SHORT: Advice(
        "Size the schedule by the optimizer steps that each rank takes. A sharded loader's length is divided by the "
        "number of ranks already."
    ),
    FindingCause.SCHEDULE_TOO_LONG: Advice(
        "Size the schedule by the optimizer steps that each rank takes: from the length of the sharded loader, and "
        "not from that of the data set."
    ),
}


class WorldSizeMismatch(Rule):
    doc = KindDoc(
        "world-size-mismatch",
        "With `--verify`: the same batches give another gradient, or the schedule another shape, on one rank",
        "More ranks should make training faster, and not different. `--verify` runs the program on one rank, with "
        "each step's batches of all ranks together, and compares the gradients that the optimizer gets and the shape "
        "of the learning rate's schedule. The usual causes are a loss that each rank divides by its own count of "
        "tokens, a factor of the number of ranks, and a schedule that is sized for another number of steps.\n\n"
        "Dropout, batch norm, in-batch negatives, auxiliary losses and a rate that is scaled by the number of ranks "
        "differ by design, and are no finding.",
        wrong="""\
rank, ranks = dist.get_rank(), dist.get_world_size()
rows = torch.linspace(-1, 1, 8 * x.shape[1]).view(8, -1)
# Divided by the count of all ranks, and then the ranks are averaged.
engine.backward(engine(rows[rank::ranks]).square().sum() / len(rows))
engine.step()""",
        right="""\
rank, ranks = dist.get_rank(), dist.get_world_size()
rows = torch.linspace(-1, 1, 8 * x.shape[1]).view(8, -1)
engine.backward(engine(rows[rank::ranks]).square().sum() * ranks / len(rows))
engine.step()""",
    )

    def findings(self) -> Iterator[Finding]:
        verification = self.context.about.verification
        differences = verification.differences.values() if verification else ()
        return (self._finding(found) for found in differences if found.on_one_rank and found.cause in _ADVICE)

    def _finding(self, difference: Difference) -> Finding:
        ranks, places = self.context.about.world_size, tuple[Place, ...]()
        title = wording.both_values(difference)
        is_uneven = difference.cause is FindingCause.RANKS_DIVIDE_BY_OWN_COUNTS
        losses = [frame for frame in self.context.catalog.frames if frame.user and frame.name == "compute_loss"]
        if losses and difference.quantity is Quantity.GRADIENT:  # The Trainer's backward is far from the loss.
            places = (Place("the loss", "is made in `compute_loss`", losses[0]),)
        if difference.quantity is Quantity.SCHEDULE:
            title = "the learning rate's schedule has another shape on one rank"
            places = (
                Place(f"on {counted(ranks, 'rank')}", difference.sharded),
                Place("on 1 rank", difference.unsharded),
            )
        return Finding(
            self.doc.name,
            Severity.WARNING,
            title,
            tuple(range(ranks)),
            difference.model or None,
            (difference.name,) if difference.name else (),
            difference.site,
            (difference.site,) if difference.site else (),
            cause=difference.cause,
            why=difference.measure,
            places=places,
            advice=(_COUNT_OF_TRAINER if is_uneven and losses else _ADVICE[difference.cause],),
            step=difference.step,
            moments=(difference.moment,) if difference.moment else (),
        )
