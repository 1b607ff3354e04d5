"""Samplers that give a sample to several ranks or to none, or that repeat an epoch's order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, pairwise

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.data import advice
from zeroscope.analysis.data.facts import DataFacts, Epochs, Fact, Fault
from zeroscope.analysis.data.peers import Ranks
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.formatting import counted, ranks_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.data import SampleIndex
from zeroscope.trace.events import Epoch
from zeroscope.trace.verdict import Advice

_FEWEST_IN_ORDER = 8
"""So many indices do not come in the same order twice by chance."""
_FEWEST_SHARED = 4


def _fault(
    context: Context, epochs: Epochs, title: str, label: str, why: Why, cure: tuple[Advice, ...], at_loop: bool = False
) -> Fault:
    first = epochs[min(epochs)]
    stack = first.event.stack if at_loop else first.detail.sampler_stack
    places = advice.places_of(context, first.detail, first.event.stack, stack)
    return Fault([epoch.event for epoch in epochs.values()], title, stack, label, why, cure, places)


def _is_whole(epoch: Epoch) -> bool:
    """All the pass's indices were recorded."""
    return epoch.ended and len(epoch.indices) > (epoch.fetched - 1) * epoch.batch_size


def _without_padding(epoch: Epoch, is_cut: bool) -> Epoch:
    """For a pass that was not seen whole. A rehearsal cuts out its middle, and keeps the last batch."""
    return structs.replace(epoch, indices=epoch.indices[: -epoch.batch_size], ended=epoch.ended and not is_cut)


def _is_divided(epoch: Epoch) -> bool:
    return any(split.parts > 1 for split in epoch.splits)


def _shared(details: list[Epoch]) -> int:
    """The samples that one rank had after another had. A sampler that deals out a sample several times in a row, for
    each rank to augment in its own way, means to."""
    places: dict[SampleIndex, list[int]] = {}
    for epoch in details:
        for place, index in enumerate(epoch.indices):
            places.setdefault(index, []).append(place)
    repeats = [own for own in places.values() if len(own) > 1]
    is_meant = _is_divided(details[0]) and len(repeats) >= _FEWEST_SHARED
    return 0 if is_meant and all(max(own) - min(own) <= 1 for own in repeats) else sum(len(own) - 1 for own in repeats)


def _overlap(details: list[Epoch]) -> int:
    """The recorded samples that came twice, if a sampler's padding cannot account for them."""
    first, shared = details[0], _shared(details)
    is_one_subset = len({epoch.source.subset for epoch in details}) == 1
    if all(map(_is_whole, details)):
        size = first.source.length if is_one_subset or _is_divided(first) else first.source.size
        padding = min(sum(len(epoch.indices) for epoch in details) - size, len(details) * first.batch_size - 1)
        return shared if shared - max(padding, 0) > 1 else 0
    if not _is_divided(first) and is_one_subset:
        return 0
    by_chance = sum(len(one.indices) * len(other.indices) for one, other in combinations(details[:64], 2))
    return shared if shared >= max(_FEWEST_SHARED, 0.4 * by_chance / max(first.source.size, 1)) else 0


def _label(details: list[Epoch], shared: int) -> str:
    size, seen = details[0].source.length, Counter(index for epoch in details for index in epoch.indices)
    twice = sum(count > 1 for count in seen.values())
    if all(map(_is_whole, details)) and size >= len(seen):
        return (
            f"in one epoch, {twice:,} of {counted(size, 'sample')} came more than once, and {size - len(seen):,} never"
        )
    if not shared:
        return "its seed differs between the ranks"
    return f"of the first {counted(seen.total(), 'sample')} of an epoch, {twice:,} came on more than one rank"


def overlapping(context: Context, ranks: Ranks, epochs: Epochs, has_teams: bool) -> Iterator[Fault]:
    """Among data-parallel ranks. Ranks with the very same order are judged by their batches."""
    if not epochs.keys() >= set(ranks):
        return
    epochs = {rank: epochs[rank] for rank in ranks}
    details = [epoch.detail for epoch in epochs.values()]
    if context.about.rehearsal or not all(map(_is_whole, details)):
        details = [_without_padding(epoch, is_cut=bool(context.about.rehearsal)) for epoch in details]
    first, title = details[0], f"{ranks_text(ranks)} train on overlapping samples"
    if len({epoch.source.size for epoch in details}) > 1 or first.source.size <= 0 or first.replacement:
        return
    if _is_divided(first) and len({split.seed for epoch in details for split in epoch.splits[-1:]}) > 1:
        cure = Advice(
            "Give the sampler the same `seed`, and `set_epoch` the same epoch, on every rank. It takes this rank's "
            "part by itself."
        )
        label = _label(details, _shared(details))
        yield _fault(context, epochs, title, label, because(FindingCause.SAMPLER_SEEDS_DIFFER), (cure,))
        return
    sources = {epoch.source.digest for epoch in details}
    is_one_data_set = len(sources) == 1 and (bool(first.source.digest) or _is_divided(first))
    # A sampler that repeats samples within one rank draws them with replacement.
    starts = [epoch.indices[: -epoch.batch_size] for epoch in details]
    if not is_one_data_set or any(len(set(start)) < len(start) for start in starts):
        return
    if len({epoch.indices[: min(len(epoch.indices) for epoch in details)] for epoch in details}) < len(details):
        return
    is_one_subset, size = len({epoch.source.subset for epoch in details}) == 1, first.source.length
    took_all = all(epoch.ended and (epoch.fetched + 1) * epoch.batch_size > size for epoch in details)
    if is_one_subset and not _is_divided(first) and took_all and size > 4 * first.batch_size:
        why = because(FindingCause.LOADER_NOT_SPLIT, result=f"an epoch has each sample {len(ranks)} times")
        label = f"each of them went through all {counted(size, 'sample')}, in its own order"
        loop = epochs[ranks[0]].event.stack
        yield _fault(context, epochs, title, label, why, advice.divide(context, first, loop, has_teams))
    elif shared := _overlap(details):
        cause = FindingCause.PARTS_OVERLAP if is_one_subset else FindingCause.SUBSETS_DIFFER
        cure = Advice(
            "Shuffle and split the data with the same seed on every rank. Only then take each rank's own part of it.",
            "generator=torch.Generator().manual_seed(seed)",
        )
        yield _fault(context, epochs, title, _label(details, shared), because(cause), (cure,))


def _is_cut_beforehand(details: list[Epoch]) -> bool:
    """Each rank's data set is already another part of one whole."""
    first = details[0].source
    if not first.whole or len({epoch.source.whole for epoch in details}) > 1:
        return False
    parts = {(epoch.source.digest, epoch.source.subset) for epoch in details}
    return len(parts) > 1 and (first.subset_size < 0 or (first.subset_size - 1) * len(parts) < first.size)


def missed(context: Context, epochs: Epochs, has_teams: bool) -> Iterator[Fault]:
    details = [epoch.detail for epoch in epochs.values()]
    first, about = details[0], context.about
    splits = [split for split in first.splits if split.parts > 1]
    if not splits:
        return
    parts = math.prod(split.parts for split in splits)
    taken = about.world_size
    if len(epochs) == about.world_size:
        taken = len({tuple(split.part for split in epoch.splits) for epoch in details})
    if first.ended and first.source.size > 0 and taken * (first.fetched - 1) * first.batch_size >= first.source.length:
        return  # The numbers on the sampler do not mean what they do on torch's.
    sampler = f"`{splits[-1].by}`"
    if taken < parts and len(splits) > 1:
        why = because(FindingCause.SPLIT_TWICE, first=sampler, second="accelerate's `prepare`")
        cure = "Leave the division to accelerate: " + (
            "give the loader the whole stream."
            if first.source.size < 0
            else "drop this sampler, and give the loader `shuffle=True` in its place."
        )
    elif taken < parts:
        why = because(FindingCause.TOO_MANY_PARTS, sampler=splits[0].by, parts=parts, taken=taken)
        call = advice.sampler_call(has_teams)
        cure = f"Give it the true number of data-parallel ranks, and each rank its own place, as `{call}` does."
    elif _is_cut_beforehand(details):
        why, parts = because(FindingCause.SPLIT_TWICE, first="the program", second=sampler), parts * parts
        cure = f"Give the loader the whole data set on every rank. {sampler} takes this rank's part of it."
    else:
        return
    title = f"{1 - taken / parts:.0%} of the samples are left out of an epoch"
    label = f"the ranks together take {taken:,} of {parts:,} equal parts of the data"
    yield _fault(context, epochs, title, label, why, (Advice(cure),))


def _repeats(context: Context, earlier: Epoch, later: Epoch) -> bool:
    is_made_anew = earlier.sampler_stack == later.sampler_stack and earlier.source == later.source
    makers = [frame for frame in context.frames(later.sampler_stack) if not frame.is_in("torch")]
    if earlier.sampler != later.sampler and not (is_made_anew and makers and makers[-1].user and later.splits):
        return False
    if not later.shuffled or (earlier.splits, earlier.weights) != (later.splits, later.weights):
        return False
    if not earlier.ended and earlier.fetched != later.fetched:
        return False
    length = min(len(earlier.indices), len(later.indices), 2 * _FEWEST_IN_ORDER)
    is_known = any(split.seed for split in later.splits)
    return is_known or (length >= _FEWEST_IN_ORDER and earlier.indices[:length] == later.indices[:length])


def repeated_order(context: Context, facts: DataFacts, ranks: list[int]) -> Iterator[Fault]:
    """A warm-up may rightly begin as the first epoch does, so the last two recorded passes count."""
    by_sampler: dict[tuple[str, int], Epochs] = {}
    for rank in ranks:
        passes: dict[tuple[str, int], list[Fact[Epoch]]] = {}
        for epoch in facts.epochs_of(rank):
            if epoch.detail.backwards:
                passes.setdefault(context.line(epoch.detail.sampler_stack), []).append(epoch)
        for line, own in passes.items():
            for earlier, later in list(pairwise(own))[-1:]:
                if _repeats(context, earlier.detail, later.detail):
                    by_sampler.setdefault(line, {})[rank] = later
    for epochs in by_sampler.values():
        first = epochs[min(epochs)].detail
        if first.splits and not first.splits[-1].deals:
            why, cure = (
                because(FindingCause.EPOCH_NOT_SET, sampler=first.splits[-1].by),
                advice.set_epoch(context, first),
            )
        else:
            why = because(FindingCause.SHUFFLE_RESEEDED)
            cure = (Advice("Set the seed once, before the first epoch, or add the epoch to it."),)
        title = "a shuffled loader repeats the order of its last epoch"
        yield _fault(context, epochs, title, "the same samples came in the same batches again", why, cure, at_loop=True)
