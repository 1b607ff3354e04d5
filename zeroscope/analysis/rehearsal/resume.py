"""Compares the steps of a job that was started again with those of the run that went on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from msgspec import structs

from zeroscope.formatting import counted
from zeroscope.trace.rehearsal import Restored, Resume, ResumeDifference, ResumeOutcome
from zeroscope.trace.rehearsal_notes import Batches, Loaded, Notes, Saved, Snapshot, State, Values

_ORDINALS = ("first", "second")


def checkpoints(first: Sequence[Notes]) -> list[Saved]:
    """Those that the job can be started again on, the latest first. Of one step, the save that began it stands."""
    last = max((snapshot.step for snapshot in first[0].of(Snapshot)), default=0)
    noted = {state.step for state in first[0].of(State)}
    saves = {saved.step: saved for notes in reversed(first) for saved in reversed(notes.of(Saved))}
    return [saves[step] for step in sorted(saves, reverse=True) if step <= last and step in noted]


def _name(key: str) -> str:
    return key.partition(":")[2].partition("/")[0].rstrip("+")


def _differing(went_on: Mapping[str, Values], resumed: Mapping[str, Values]) -> list[str]:
    return [key for key, values in went_on.items() if key in resumed and resumed[key].digest != values.digest]


def _same_rates(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return len(ours) != len(theirs) or all(map(math.isclose, ours, theirs))


def _texts(ours: float, theirs: float) -> tuple[str, str]:
    """With enough digits to tell them apart."""
    texts = [(f"{ours:.{digits}g}", f"{theirs:.{digits}g}") for digits in range(4, 11)]
    return next((pair for pair in texts if pair[0] != pair[1]), texts[0])


@dataclass
class _Rank:
    """One rank in both runs, if the job resumed from this checkpoint."""

    rank: int
    saved: Saved
    first: Notes
    resumed: Notes

    def _difference(self, what: Restored, subject: str, texts: tuple[str, str], *keys: str) -> ResumeDifference:
        model = keys[0].partition(":")[0] if keys else ""
        return ResumeDifference(what, (self.rank,), subject, *texts, model, tuple(dict.fromkeys(map(_name, keys))))

    def states(self) -> list[tuple[State, State]]:
        went_on = {state.step - self.saved.step: state for state in self.first.of(State)}
        return [(went_on[at], state) for at, state in enumerate(self.resumed.of(State)) if at in went_on]

    def _values(
        self, what: Restored, subject: str, ours: Mapping[str, Values], theirs: Mapping[str, Values]
    ) -> Iterator[ResumeDifference]:
        if keys := _differing(ours, theirs):
            own, other = (f"norm {norm}" for norm in _texts(ours[keys[0]].norm, theirs[keys[0]].norm))
            state = keys[0].partition("/")[2]
            yield self._difference(what, subject.format(_name(keys[0]), state), (own, other), *keys)

    def _tensors(self, ours: State, theirs: State) -> Iterator[ResumeDifference]:
        yield from self._values(Restored.WEIGHTS, "`{}`", ours.weights, theirs.weights)
        if ours.optimizer and not theirs.optimizer:
            kinds = " and ".join(f"`{kind}`" for kind in dict.fromkeys(key.partition("/")[2] for key in ours.optimizer))
            yield self._difference(Restored.OPTIMIZER_STATE, "the optimizer's state", (kinds, "none"))
        yield from self._values(Restored.OPTIMIZER_STATE, "`{1}` of `{0}`", ours.optimizer, theirs.optimizer)
        masters = ours.master_copies, theirs.master_copies
        yield from self._values(Restored.OPTIMIZER_STATE, "the float32 master copy of `{}`", *masters)
        if ours.counts and theirs.counts and max(ours.counts) != max(theirs.counts):
            counts = str(max(ours.counts)), str(max(theirs.counts))
            yield self._difference(Restored.STEP_COUNT, "the optimizer's count of steps", counts)

    def _rates(self, states: list[tuple[State, State]]) -> Iterator[ResumeDifference]:
        # After an epoch that was cut short, a job that computes its step from its epoch is ahead of the first run.
        if self.saved.after_short_epoch and states[0][1].scheduled >= states[0][0].scheduled:
            return
        for ordinal, (ours, theirs) in zip(_ORDINALS, states, strict=False):
            if not _same_rates(ours.rates, theirs.rates):
                subject = f"the learning rate of the {ordinal} step"
                pair = next(pair for pair in zip(ours.rates, theirs.rates, strict=True) if not math.isclose(*pair))
                yield self._difference(Restored.LEARNING_RATE, subject, _texts(*pair))
        for steps, (own, other) in enumerate(zip(*(state.later_rates for state in states[0]), strict=False), 1):
            if not _same_rates([own], [other]):
                subject = f"the learning rate {counted(steps, 'step')} of the scheduler later"
                yield self._difference(Restored.LEARNING_RATE, subject, _texts(own, other))
                return

    def _draws_batches(self) -> bool:
        """In most steps. One that follows an evaluation may have drawn its batch before that."""
        drew = [batches.drew_random for batches in self.first.of(Batches)]
        return 2 * sum(drew) > len(drew)

    def _batches(self) -> Iterator[ResumeDifference]:
        by_step, step = {batches.step: batches for batches in self.first.of(Batches)}, self.saved.step
        ours, theirs = by_step[step], self.resumed.of(Batches)[0]
        if ours.digest != theirs.digest:
            same = next((other for other, batches in by_step.items() if batches.digest == theirs.digest), None)
            is_shuffled = ours.starts_epoch if ours.from_loader else self._draws_batches()
            what = (
                Restored.SHUFFLING if same is None or is_shuffled or self.saved.after_short_epoch else Restored.BATCHES
            )
            texts = f"that of step {step}", "another" if same is None else f"that of step {same}"
            yield self._difference(what, "the first batch", texts)
        neighbour = by_step.get(step + 1) or by_step.get(step - 1)
        is_used = neighbour is not None and neighbour.random_state != ours.random_state
        if is_used and ours.random_state != theirs.random_state:
            yield self._difference(Restored.RANDOM_STATE, "the state of the random generators", ("", ""))

    def differences(self) -> Iterator[ResumeDifference]:
        if states := self.states():
            yield from self._tensors(*states[0])
            yield from self._rates(states)
            yield from self._batches()


def _differences(saved: Saved, first: Sequence[Notes], resumed: Sequence[Notes]) -> tuple[ResumeDifference, ...]:
    """The first of each sort, with all the ranks that have it."""
    found: dict[Restored, ResumeDifference] = {}
    for rank, notes in enumerate(zip_longest(first, resumed)):
        for difference in _Rank(rank, saved, *notes).differences():
            known = found.setdefault(difference.what, difference)
            found[difference.what] = structs.replace(known, ranks=tuple(sorted({*known.ranks, rank})))
    return tuple(found[what] for what in Restored if what in found)


def compare(first: Sequence[Notes], resumed: Sequence[Notes]) -> Resume:
    """Each has the notes of every rank. The job has resumed from the checkpoint that leaves the least to explain."""

    def distance(differences: Sequence[ResumeDifference]) -> tuple[int, int]:
        return sum(len(found.names) for found in differences if found.what is Restored.WEIGHTS), len(differences)

    candidates = [(saved, _differences(saved, first, resumed)) for saved in checkpoints(first)]
    saved, differences = min(candidates, key=lambda candidate: distance(candidate[1]))
    loads = [loaded for notes in resumed for loaded in notes.of(Loaded)]
    steps = len(_Rank(0, saved, first[0], resumed[0]).states())
    resume = Resume(ResumeOutcome.COMPARED, saved.step, steps, saved.path, saved.site, loads[0].site if loads else None)
    resume = structs.replace(resume, under_trainer=saved.under_trainer)
    if not steps:
        return structs.replace(resume, outcome=ResumeOutcome.NO_STEP)
    if not loads and any(found.what in (Restored.WEIGHTS, Restored.OPTIMIZER_STATE) for found in differences):
        return structs.replace(resume, outcome=ResumeOutcome.STARTS_OVER)
    return structs.replace(resume, differences=differences)
