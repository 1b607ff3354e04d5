"""`out-of-memory`: a dry run needs more than `--gpu-memory` gives it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from msgspec import structs

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.memory.facts import MemoryFacts
from zeroscope.analysis.memory.fit import card_text
from zeroscope.analysis.memory.savings import Saving, Savings, peak_with
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import bytes_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Phase
from zeroscope.trace.memory import Parts
from zeroscope.trace.verdict import Advice, Place, Severity

_WORTH_NAMING = 0.02
"""The part of the peak that a change has to save."""
_ROOM = 0.85
"""The part of the GPU that an estimate of the tensors may take. The allocator's cache needs the rest."""
_ENOUGH = ", which may be enough: run `--dry` again to measure it"
_EXPAND = Advice(
    "Let the allocator's segments grow, so that free pieces join. Run `--dry` again to measure it.",
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
)
_DURING = {
    Phase.SETUP: "while the model is set up",
    Phase.FORWARD: "in forward",
    Phase.BACKWARD: "in backward",
    Phase.OPTIMIZER: "in the optimizer's step",
    Phase.BETWEEN: "between forward passes",
}


def _split(parts: Parts) -> str:
    sizes = sorted(structs.asdict(parts).items(), key=lambda pair: -pair[1])
    return ", ".join(f"{name} {bytes_text(size)}" for name, size in sizes if size * 200 > parts.total)


def _advice(savings: Savings, peak: int, limit: int) -> Iterator[Advice]:
    """First a set of changes that may be enough, in the order of their cost; then what else would help."""
    changes, samples, now = savings.changes(), savings.samples, peak
    plan: list[Saving] = []
    while now > limit * _ROOM:
        gains = [(peak_with(samples, [*plan, saving]), saving) for saving in changes if saving not in plan]
        enough = [pair for pair in gains if pair[0] <= limit * _ROOM]
        after, change = enough[0] if enough else min(gains, key=lambda pair: pair[0], default=(now, None))
        if change is None or now - after < _WORTH_NAMING * now:
            break
        outcome = bytes_text(after) + (_ENOUGH if after <= limit * _ROOM else "")
        text = f"Then {change.text[0].lower()}{change.text[1:]}" if plan else change.text
        yield Advice(f"{text}. Estimate: saves {bytes_text(now - after)}, for a peak of {outcome}.", change.code)
        plan, now = [*plan, change], after
    is_enough = now <= limit * _ROOM
    more_ranks = list(savings.more_ranks())
    base = [] if is_enough else plan
    ranks = next((saving for saving in more_ranks if peak_with(samples, [*base, saving]) <= limit * _ROOM), None)
    if ranks is not None and base:
        after = peak_with(samples, [*base, ranks])
        yield Advice(
            f"Then {ranks.text.lower()}. Estimate: saves {bytes_text(now - after)}, for a peak of {bytes_text(after)}"
            f"{_ENOUGH}."
        )
    for change in [
        *(saving for saving in changes if saving not in plan),
        *([ranks] if ranks and not base else more_ranks[:1]),
    ]:
        after = peak_with(samples, [change])
        if peak - after >= _WORTH_NAMING * peak and not (ranks is not None and base and change in more_ranks):
            outcome = bytes_text(after) + (_ENOUGH if after <= limit * _ROOM else ", which leaves too little room")
            text = f"Or {change.text[0].lower()}{change.text[1:]}" if plan else change.text
            yield Advice(f"{text}. Estimate, alone: saves {bytes_text(peak - after)}, for {outcome}.", change.code)
    if not is_enough and ranks is None:
        yield Advice("By these estimates no setting is enough. Shorten the inputs, or split each layer over ranks.")


class OutOfMemory(Rule):
    doc = KindDoc(
        "out-of-memory",
        "With `--dry` and `--gpu-memory`: the run does not fit",
        "A dry run counts every tensor that a rank would keep on its GPU, and replays the allocations by the rules of "
        "torch's allocator. This finding points at the first allocation that has no room. The run goes on past it, so "
        "the report also has the peak that the job would reach.\n\n"
        "Each change in the advice comes with an estimate, which is worked out from this run's own memory over "
        "time. To measure it, make the change and run `--dry` again.",
        wrong="x = torch.randn(2**24, 16)  # with --dry --gpu-memory 4GB\ntrain_one_step()",
        right="x = torch.randn(2**20, 16)\ntrain_one_step()",
    )

    def drafts(self) -> Iterator[Draft]:
        context, run, dry = self.context, self.context.run, self.context.about.dry
        facts = context.tracker(MemoryFacts)
        if run is None or dry is None or facts.failing is None or not facts.samples:
            return
        event, failing, _ = facts.failing
        highest = (facts.highest or facts.failing).peak
        rows, held, peak = run.ranks[0].rows, failing.sample.device, highest.sample.device.total
        position = min(max(int(np.searchsorted(rows["time"], failing.sample.time)) - 1, 0), len(rows) - 1)
        evidence = Evidence()
        evidence.add(event._replace(position=position, time=failing.sample.time, step=failing.step), ())
        module = f", in `{context.module_name(failing.module)}`" if failing.module >= 0 else ""
        places = [Place("held", _split(held))]
        if peak > held.total:
            when = f"{_DURING[highest.sample.phase]}, step {highest.step}"
            places.append(Place("peak", f"{bytes_text(peak)} {when}: {_split(highest.sample.device)}"))
        overhead = facts.reserved.overhead if facts.reserved else 0
        room, advice, expands = dry.gpu_memory - overhead, [], facts.reserved is not None and facts.reserved.expandable
        if overhead:
            places.append(Place("outside torch", f"{bytes_text(overhead)} for the CUDA context and NCCL's buffers"))
        free = max(room - held.total + failing.request, 0)
        label = f"asks for {bytes_text(failing.request)}, with {bytes_text(free)} free"
        if peak > room:
            needs = peak + overhead
            why = because(FindingCause.PEAK_EXCEEDS_GPU, peak=bytes_text(needs), excess=bytes_text(peak - room))
        else:
            why, advice = because(FindingCause.FRAGMENTED, peak=bytes_text(peak)), [_EXPAND] * (not expands)
        yield self.make(
            evidence,
            Severity.ERROR,
            f"a GPU of {card_text(dry)} runs out {_DURING[failing.sample.phase]}{module}",
            label=label + (" in smaller pieces" if held.total <= room else ""),
            why=why,
            places=tuple(places),
            advice=(*advice, *_advice(Savings(context, run), peak, min(room, peak))),
        )
