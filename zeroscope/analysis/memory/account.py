"""A dry run's answer: what a rank needs at its peak, and whether that fits."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.memory.facts import MemoryFacts, PeakFacts
from zeroscope.analysis.memory.traffic import traffic
from zeroscope.formatting import bytes_text, counted
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Halt, Kind, Phase, PhaseChange, Sample
from zeroscope.trace.memory import FACTORY_WRAPPERS
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Largest, MemoryAccount

LEFT_OUT = (
    "the CUDA context, NCCL's buffers, the workspaces of kernels and the allocator's fragmentation, "
    "which together often take several GB"
)
_MOST_SAMPLES = 1500


def _allocates(frame: Frame) -> bool:
    is_plumbing = frame.is_in(
        "torch.nn", "torch.autograd", "torch._tensor", "torch._ops", "torch._utils", "torch.utils"
    )
    return not is_plumbing and frame.name not in FACTORY_WRAPPERS


def largest(context: Context, peak: PeakFacts) -> tuple[Largest, ...]:
    found = []
    for event, tensors in peak.largest:
        frames = context.frames(event.stack)
        by_autograd = bool(frames) and frames[-1].is_in("torch.autograd")
        site = None if by_autograd else next(filter(_allocates, reversed(frames)), None)
        module = context.module_name(tensors.module)
        found.append(
            Largest(
                tensors.part, tensors.count, tensors.count * tensors.nbytes, tensors.shape, tensors.dtype, module, site
            )
        )
    return tuple(found)


def died_in_setup(run: Run) -> bool:
    return run.about.ending is Ending.FAILED and PhaseChange(Phase.FORWARD) not in run.catalog.details


def _why_more_may_be_needed(run: Run, facts: MemoryFacts) -> str:
    """Why the job may need more than the run showed."""
    rank = run.ranks[0]
    steps = int(rank.rows["subject"][rank.positions(Kind.PHASE)].max(initial=0))
    if run.about.ending is not Ending.FINISHED and steps < 2:
        return "the run ended before its second step was over, so the job may need more"
    if facts.halted and facts.halted[1].why is Halt.CALLS:
        return "the run was ended among repeated calls of the model, so the job may need more"
    if facts.halted and steps < 2:
        return "the second step, which starts with the optimizer's state, may need more"
    if facts.growth:
        return f"each step keeps {bytes_text(facts.growth)} more than the one before"
    return ""


def _headline(run: Run, facts: MemoryFacts, peak: int, limit: int) -> tuple[str, bool | None]:
    needs, caveat = (
        f"each of {counted(run.about.world_size, 'rank')} needs {bytes_text(peak)}",
        _why_more_may_be_needed(run, facts),
    )
    needs = needs.replace("each of 1 rank", "the one rank")
    if died_in_setup(run) and not 0 < limit < peak:
        return "not measured, because the program failed before its first forward pass", None
    if not limit:
        return f"{needs} of GPU memory at its peak{f'; {caveat}' if caveat else ''}", None
    if peak > limit:
        return f"does not fit, by {bytes_text(peak - limit)}: {needs} and has {bytes_text(limit)}", False
    if facts.growth:
        caveat += f", which fills the GPU in about {counted((limit - peak) // facts.growth + 1, 'more step')}"
    if caveat:
        return f"{bytes_text(peak)} of {bytes_text(limit)} so far; {caveat}", None
    return f"fits, with {bytes_text(limit - peak)} to spare: {needs} of its {bytes_text(limit)}", True


def _thinned(samples: list[Sample]) -> tuple[Sample, ...]:
    width = -(-len(samples) // _MOST_SAMPLES)
    windows = (samples[start : start + width] for start in range(0, len(samples), width or 1))
    return tuple(max(window, key=lambda sample: sample.device.total) for window in windows)


def account(context: Context, run: Run) -> MemoryAccount | None:
    facts = context.tracker(MemoryFacts)
    if run.about.dry is None or facts.highest is None:
        return None
    event, peak, _ = facts.highest
    limit, device = run.about.dry.gpu_memory, peak.sample.device
    host = max((sample.host for sample in (peak.sample, *facts.samples)), key=lambda parts: parts.total)
    headline, fits = _headline(run, facts, device.total, limit)
    return MemoryAccount(
        headline, device.total, device, host.total, host, limit or None, fits, peak.step, peak.sample.phase,
        peak.sample.time, context.module_name(peak.module), context.site(event.stack), largest(context, facts.highest),
        traffic(run), LEFT_OUT, _thinned(facts.samples),
    )  # fmt: skip
