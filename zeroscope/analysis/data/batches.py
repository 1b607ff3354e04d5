"""Ranks that have the same batches where they should differ, or different ones where they must agree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.data import advice
from zeroscope.analysis.data.facts import DataFacts, Epochs, Fact, Fault, alike
from zeroscope.analysis.data.peers import Peers, Ranks
from zeroscope.analysis.explain.causes import because
from zeroscope.formatting import counted, ranks_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.data import Digest
from zeroscope.trace.events import Draw, Epoch, Inputs
from zeroscope.trace.verdict import Advice, Place

_FEWEST_BY_HAND = 3
"""Different batches, for inputs that no loader gave."""
_FEWEST_SHARED_ROWS = 7
"""Under sampling with replacement, a sample that comes again is as likely to do so on the same rank."""


def _is_smoke_test(epoch: Epoch) -> bool:
    """The loader goes in order through one tensor."""
    return epoch.source.bare and not epoch.shuffled and not epoch.splits


def _start(epoch: Epoch, length: int) -> object:
    return epoch.source, epoch.indices[:length]


class Batches:
    def __init__(self, context: Context, facts: DataFacts, peers: Peers) -> None:
        self._context, self._facts, self._peers = context, facts, peers

    def repeated(self, ranks: Ranks, epochs: list[Epochs]) -> Iterator[Fault]:
        """Among data-parallel ranks."""
        loaded = [epoch for epoch in epochs if epoch.keys() >= set(ranks)]
        # Beside a loader that is divided, one that is read between the steps is taken for a validation set.
        fed = (epoch[ranks[0]].detail for epoch in loaded if self._facts.fed(ranks[0], epoch[ranks[0]].detail))
        divided = {epoch.sampler_stack for epoch in fed if any(split.parts > 1 for split in epoch.splits)}
        for epoch in loaded:
            if divided and epoch[ranks[0]].detail.sampler_stack not in divided:
                continue
            for same in self._with_same_samples(ranks, epoch):
                if self._use_same_samples(same, epoch):
                    yield self._of_loader(same, epoch)
                    return
        if any(_is_smoke_test(epoch[ranks[0]].detail) for epoch in loaded):
            return
        for window in self._facts.windows(ranks):
            fault = self._cut_alike(ranks, window)
            if not loaded:
                fault = fault or self._one_step_apart(ranks, window) or self._sharing_rows(ranks, window)
            if fault is not None:
                yield fault
                return

    def _with_same_samples(self, ranks: Ranks, epochs: Epochs) -> list[list[int]]:
        """Each rank may augment the same samples in its own way, and may have its own data under the same indices."""
        details = {rank: epochs[rank].detail for rank in ranks}
        if _is_smoke_test(first := details[ranks[0]]) or len(set(first.batches)) < 2:
            return []
        batches = min(len(epoch.batches) for epoch in details.values())
        indices = min(len(epoch.indices) for epoch in details.values())
        same = alike(ranks, lambda rank: details[rank].batches[:batches]) if batches > 1 else []
        if not same and first.source.digest and indices > 1 and not first.splits:
            return alike(ranks, lambda rank: _start(details[rank], indices))
        return same

    def _use_same_samples(self, ranks: list[int], epochs: Epochs) -> bool:
        """A loop may still divide a loader's batches: it cuts each by rank, or skips those of the other ranks."""
        facts, first = self._facts, epochs[ranks[0]].detail
        if len(set.intersection(*(facts.fed(rank, epochs[rank].detail) for rank in ranks))) > 1:
            return True
        for window in facts.windows(ranks)[:1]:
            inputs = [{facts.digests(rank, turn) for rank in ranks} for turn in window]
            if all(len(digests) == 1 for digests in inputs):
                return len({digests.pop() for digests in inputs}) > 1
            # Then the inputs differ by each rank's own noise, and still have a row for each of the batch's samples.
            rows = facts.inputs[ranks[0]][window[0]][0].detail.shape[:1]
            noises = {
                tuple(draw.detail.digest for turn in window for draw in facts.drawn(rank, turn)) for rank in ranks
            }
            return rows == (first.batch_size,) and len(noises) > 1 and first.backwards + 1 >= first.fetched > 2
        return False

    def _of_loader(self, ranks: list[int], epochs: Epochs) -> Fault:
        context, has_teams = self._context, bool(self._peers.sharing)
        event, epoch = epochs[ranks[0]].event, epochs[ranks[0]].detail
        cure = advice.divide(context, epoch, event.stack, has_teams)
        split = epoch.splits[-1] if epoch.splits else None
        if split is not None and all(epochs[rank].detail.splits[-1:] == (split,) for rank in ranks):
            why = because(FindingCause.SAME_PART, sampler=split.by, part=split.part, parts=split.parts)
            text = "Give it the number of data-parallel ranks, and this rank's place among all of them"
            cure = (Advice(f"{text}. `DistributedSampler` finds both itself:" if not has_teams else f"{text}:",
                           advice.sampler_call(has_teams)),)  # fmt: skip
        elif epoch.source.size < 0:
            why = because(FindingCause.STREAM_NOT_SPLIT)
        elif epoch.replacement:
            why = because(FindingCause.SAME_PICKS)
        else:
            why = because(FindingCause.LOADER_NOT_SPLIT, result="more ranks only compute the same gradient")
        return Fault(
            [epochs[rank].event for rank in ranks],
            f"{ranks_text(ranks)} train on the same batches",
            epoch.sampler_stack,
            f"the first {len(epoch.batches)} batches held the same samples on each of them",
            why,
            cure,
            advice.places_of(context, epoch, event.stack, epoch.sampler_stack),
        )

    def _picks(self, call: Fact[Inputs]) -> Fact[Draw] | None:
        """A draw of one index for each sample of this call, where no draw is large enough to be the input itself."""
        draws, inputs = self._facts.drawn(call.event.rank, call.detail.turn), call.detail
        earlier = [draw for draw in draws if draw.event.position < call.event.position]
        if any(math.prod(draw.detail.shape) >= math.prod(inputs.shape) for draw in earlier) or inputs.view:
            return None
        indices = (draw for draw in earlier if draw.detail.operator == "randint")
        return next((draw for draw in indices if draw.detail.shape == inputs.shape[:1]), None)

    def _calls(self, rank: int, window: list[int]) -> list[Fact[Inputs]]:
        return [self._facts.inputs[rank][turn][0] for turn in window]

    def _cut_alike(self, ranks: Ranks, window: list[int]) -> Fault | None:
        """Made-up batches are no fault, so these must be picked from a data set, or look like real data."""
        for same in alike(ranks, lambda rank: tuple(self._facts.digests(rank, turn) for turn in window)):
            calls = self._calls(same[0], window)
            if len({call.detail.digests[:1] for call in calls}) < _FEWEST_BY_HAND:
                continue
            events = [self._calls(rank, window)[0].event for rank in same]
            title = f"{ranks_text(same)} train on the same batches"
            label = f"the model got the same inputs on each of them, in all {len(calls)} calls that were compared"
            if len(picks := list(filter(None, map(self._picks, calls)))) > 1:
                places = (Place("model", "called", self._context.site(events[0].stack)),)
                cure = advice.seed_by_rank(self._context, bool(self._peers.sharing))
                return Fault(events, title, picks[0].event.stack, label, because(FindingCause.SAME_PICKS), cure, places)
            if _are_real(calls):
                cure = (Advice("Give each data-parallel rank its own part of the data:", "data[rank::world_size]"),)
                return Fault(events, title, events[0].stack, label, because(FindingCause.BATCH_NOT_CUT), cure)
        return None

    def _one_step_apart(self, ranks: Ranks, window: list[int]) -> Fault | None:
        first, second = (self._calls(rank, window) for rank in ranks[:2])
        ours, theirs = ([call.detail.digests for call in calls] for calls in (first, second))
        if len(set(ours)) == len(ours) > _FEWEST_BY_HAND and ours[1:] == theirs[:-1] and _are_real(first):
            return Fault(
                [first[1].event, second[0].event],
                f"rank {ranks[0]} trains on the batches that rank {ranks[1]} has just had",
                first[1].event.stack,
                f"the inputs were those of rank {ranks[1]}'s call before, {counted(len(ours) - 1, 'time')} in a row",
                because(FindingCause.STRIDE_TOO_SHORT),
                (
                    Advice(
                        "After each batch, move on by the batches of all ranks:", "position += batch_size * world_size"
                    ),
                ),
            )
        return None

    def _sharing_rows(self, ranks: Ranks, window: list[int]) -> Fault | None:
        """Up to where a rank has a sample again, as it has in a new epoch or if it samples with replacement."""
        first, second = (self._calls(rank, window) for rank in ranks[:2])
        seen: tuple[list[Digest], list[Digest]] = ([], [])
        turns = 0
        for one, other in zip(first, second, strict=True):
            longer = [*seen[0], *one.detail.rows], [*seen[1], *other.detail.rows]
            if any(len(set(rows)) < len(rows) for rows in longer):
                break
            seen, turns = longer, turns + 1
        shared = len(set(seen[0]) & set(seen[1]))
        is_same_order = any(one.detail.digests[:1] == other.detail.digests[:1] for one in first for other in second)
        if turns < 2 or shared < _FEWEST_SHARED_ROWS or is_same_order:
            return None
        return Fault(
            [first[0].event, second[0].event],
            f"{ranks_text(ranks[:2])} train on overlapping samples",
            first[0].event.stack,
            f"{shared} of the first {len(seen[0])} samples of rank {ranks[0]} also came on rank {ranks[1]}",
            because(FindingCause.PARTS_OVERLAP),
            (
                Advice(
                    "Shuffle with the same seed on every rank. Only then take each rank's own part:",
                    "order = torch.randperm(size, generator=torch.Generator().manual_seed(epoch))[rank::world_size]",
                ),
            ),
        )

    def mixed(self, epochs: list[Epochs]) -> Iterator[Fault]:
        """Within tensor-parallel groups."""
        facts, found = self._facts, dict[Ranks, int]()
        for rank, turns in facts.inputs.items():
            for group in self._peers.needing_one_batch(turns[min(turns)][0].event):
                if rank == min(group, default=-1):
                    for turn in (turn for window in facts.windows(group) for turn in window):
                        if len({facts.digests(member, turn)[0][:1] for member in group}) > 1:
                            found.setdefault(group, turn)
        if found:
            yield self._of_slices(found, epochs)

    def _of_slices(self, found: dict[Ranks, int], epochs: list[Epochs]) -> Fault:
        context, facts, (group, turn) = self._context, self._facts, min(found.items())
        events = [facts.inputs[rank][turn][0].event for ranks, turn in found.items() for rank in ranks]
        call = facts.inputs[group[0]][turn][0].event
        stack, places = call.stack, (Place("model", "called", context.site(call.stack)),)
        text = "Give the ranks of a tensor-parallel group one batch"
        cure = Advice(f"{text}: seed and cut the data by the data-parallel rank, and not by the global rank.")
        loaded = [epoch for epoch in epochs if epoch.keys() >= set(group)]
        if epoch := next((epoch for epoch in loaded if len({epoch[rank].detail.batches for rank in group}) > 1), None):
            stack = epoch[group[0]].detail.sampler_stack
            if len({epoch[rank].detail.indices for rank in group}) > 1:
                cure = Advice(
                    f"{text}: divide the data by the data-parallel rank, with one seed.", self._sampler(group)
                )
        else:
            windows = [window for window in facts.windows(group) if turn in window]
            for later in windows[0]:
                draws = zip(*(facts.drawn(rank, later) for rank in group), strict=False)
                if own := [ours[0] for ours in draws if len({draw.detail.digest for draw in ours}) > 1]:
                    stack = own[0].event.stack
                    break
        return Fault(
            events,
            f"{ranks_text(group)} share the model's slices, but got different batches",
            stack,
            "the model's inputs differed within this tensor-parallel group",
            because(FindingCause.SLICES_NEED_ONE_BATCH),
            (cure,),
            places if context.line(stack) != context.line(call.stack) else (),
        )

    def _sampler(self, group: Ranks) -> str:
        if len(group) == self._context.about.world_size:
            return "DistributedSampler(dataset, num_replicas=1, rank=0)"
        if self._peers.auto_tp:
            return f"DistributedSampler(dataset, num_replicas=world_size // {len(group)}, rank=rank // {len(group)})"
        return advice.sampler_call(has_teams=True)


def _are_real(calls: Sequence[Fact[Inputs]]) -> bool:
    return 2 * sum(call.detail.patterned for call in calls) > len(calls)


def repeated_by_workers(context: Context, epochs: Epochs) -> Iterator[Fault]:
    """The loader takes a batch from each worker in turn."""

    def is_repeated(epoch: Epoch) -> bool:
        first, later = epoch.batches[: epoch.workers], epoch.batches[epoch.workers :]
        return epoch.source.size < 0 and len(first) > 1 and len(set(first)) == 1 and not set(later) <= set(first)

    if found := [epoch for epoch in epochs.values() if is_repeated(epoch.detail)]:
        event, epoch = found[0].event, found[0].detail
        yield Fault(
            [epoch.event for epoch in found],
            f"each batch comes {epoch.workers} times, once from each of the loader's workers",
            epoch.sampler_stack,
            f"its first {epoch.workers} batches were equal",
            because(FindingCause.WORKERS_NOT_SPLIT),
            (
                Advice(
                    "In `__iter__`, keep only this worker's share of the samples that the rank has:",
                    "worker = torch.utils.data.get_worker_info()\n"
                    "yield from itertools.islice(samples, worker.id, None, worker.num_workers)",
                ),
            ),
            advice.places_of(context, epoch, event.stack, epoch.sampler_stack),
        )
