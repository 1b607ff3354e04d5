"""A dry run's answer: what a rank needs at its peak, and what for."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.memory.batches import Batches
from zeroscope.analysis.memory.curve import curve
from zeroscope.analysis.memory.facts import MemoryFacts, PeakFacts
from zeroscope.analysis.memory.fit import judge
from zeroscope.analysis.memory.traffic import traffic
from zeroscope.trace.catalog import Frame
from zeroscope.trace.memory import FACTORY_WRAPPERS, Fit
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Largest, MemoryAccount

_LEFT_OUT = "the workspaces of kernels, and memory that a side stream frees late"
_ONLY_TENSORS = (
    "the CUDA context, NCCL's buffers, the workspaces of kernels and the allocator's fragmentation, "
    "which together often take several GB"
)
_FITS = {Fit.FITS: True, Fit.DOES_NOT_FIT: False}


def _allocates(frame: Frame) -> bool:
    is_plumbing = frame.is_in(
        "torch.nn",
        "torch.autograd",
        "torch._tensor",
        "torch._ops",
        "torch._utils",
        "torch.utils",
        "torch._dynamo",
        "torch._compile",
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


def account(context: Context, run: Run) -> MemoryAccount | None:
    facts = context.tracker(MemoryFacts)
    if run.about.dry is None or facts.highest is None:
        return None
    event, peak, _ = facts.highest
    limit, device = run.about.dry.gpu_memory, peak.sample.device
    host = max((sample.host for sample in (peak.sample, *facts.samples)), key=lambda parts: parts.total)
    batches, reserved = context.tracker(Batches), facts.reserved
    outcome, headline = judge(run, facts, batches, device.total)
    return MemoryAccount(
        headline, device.total, device, host.total, host, limit or None, _FITS.get(outcome), peak.step,
        peak.sample.phase, peak.sample.time, context.module_name(peak.module), context.site(event.stack),
        largest(context, facts.highest), traffic(run), _LEFT_OUT if reserved else _ONLY_TENSORS,
        curve(run), outcome, reserved.by_allocator if reserved else None,
        reserved.overhead if reserved else 0, batches.largest,
    )  # fmt: skip
