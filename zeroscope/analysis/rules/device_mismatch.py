"""`device-mismatch`: on a GPU, a tensor would be on the wrong device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import refusals
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.formatting import shape_text
from zeroscope.trace.events import Holder, Refusal
from zeroscope.trace.verdict import Place, Severity


class DeviceMismatch(Rule):
    doc = KindDoc(
        "device-mismatch",
        "On a GPU, a tensor would be on the wrong device for an operator, a collective or NumPy",
        "When the CPU stands in for CUDA, zeroscope keeps track of where each tensor would be, and raises what CUDA "
        "would raise: for an operator on a host tensor and a GPU tensor, `.numpy()` of a GPU tensor, a host tensor in "
        "an NCCL collective, a fused optimizer on host weights, and two ranks on one GPU. The finding names the "
        "tensor, and the line that made it.\n\n"
        "A common cause is a tensor that a module keeps as a plain attribute. `model.cuda()` moves only weights and "
        "buffers. A tensor whose place is not certain never draws this finding.",
        wrong="scale = torch.ones(8)\ntorch.ones(4, 8).cuda() * scale",
        right='scale = torch.ones(8, device="cuda")\ntorch.ones(4, 8).cuda() * scale',
        messages=(
            "Expected all tensors to be on the same device",
            "device type tensor to numpy",
            "No backend type associated with device type cpu",
            "Duplicate GPU detected",
        ),
    )

    def drafts(self) -> Iterator[Draft]:
        context = self.context
        if context.run is None:
            return
        fatal = context.tracker(refusals.Refusals).fatal
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for rank, refusal in sorted(fatal.items()):
            if refusal.rule in refusals.ABOUT_PLACES:
                alike[refusal.rule, context.line(context.raised[rank][0].stack)].append(rank)
        for ranks in alike.values():
            evidence, refusal = Evidence(), fatal[ranks[0]]
            for rank in ranks:
                evidence.add(context.raised[rank][0], ())
            title, label, why, advice = refusals.wording(refusal)
            is_of_model = refusal.holder in (Holder.WEIGHT, Holder.BUFFER, Holder.ATTRIBUTE)
            draft = self.make(
                evidence, Severity.ERROR, title, label=label, why=why, advice=tuple(advice),
                places=tuple(self._origins(refusal)), parameters=(refusal.name,) if is_of_model else (),
            )  # fmt: skip
            draft.explains = frozenset(ranks)
            yield draft

    def _origins(self, refusal: Refusal) -> Iterator[Place]:
        if (site := self.context.site(refusal.origin_stack)) is not None:
            yield Place(f"put on {refusal.device}", f"shape {shape_text(refusal.shape)}, or its source", site)
        if (site := self.context.site(refusal.other_stack)) is not None:
            yield Place(f"put on {refusal.other_device}", "the other operand, or its source", site)
