"""Faults inside Transformers' loader, where the usual advice to gather around the user's line cannot work."""

from __future__ import annotations

from msgspec import structs

from zeroscope.analysis.rule import Claim
from zeroscope.analysis.scene import Scene
from zeroscope.trace.events import Use
from zeroscope.trace.verdict import Advice

_WHY = "Transformers builds the model under `zero.Init`, and this part of its code gathers nothing"
_ADVICE = Advice(
    "Load the model before the `HfDeepSpeedConfig`, `Accelerator` or `TrainingArguments` is made. "
    "`deepspeed.initialize` then partitions the finished model."
)


def _in_loader(scene: Scene, stack: int, use: Use) -> bool:
    """The model does not exist yet at the user's line, so no gather can go around that line."""
    frames = scene.frames(stack)
    below = frames[max((index for index, frame in enumerate(frames) if frame.user), default=0) :]
    loading = any(frame.function.endswith(("from_pretrained", "from_config")) for frame in below)
    if dict(scene.about.versions).get("transformers", "").startswith("4."):
        return loading  # its gathers are elsewhere, and its initialisers miss them
    return loading and any("integrations/deepspeed" in one.file for one in (*below, *scene.frames(use.gathered_stack)))


def reword(scene: Scene, claim: Claim) -> Claim:
    first = claim.evidence.first
    if isinstance(first.detail, Use) and _in_loader(scene, first.stack, first.detail):
        claim.finding = structs.replace(claim.finding, why=_WHY, advice=(_ADVICE,))
    return claim
