"""The ways in which ZeRO-3 loses a write, and how to make one that lasts."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.advice import expression
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.systems.base import Wording, placeholder_seen
from zeroscope.analysis.systems.zero3 import snippets
from zeroscope.analysis.systems.zero3.reads import why_no_hook
from zeroscope.analysis.tracking.writes import Loss, LostWrites
from zeroscope.formatting import ranks_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    FOREIGN_STEP,
    Cause,
    Guard,
)
from zeroscope.trace.verdict import Advice

KEEP = ", modifier_rank=0"


_MASTER_TOO = Advice(
    "With bf16, fp16 or an offloaded optimizer, the optimizer's master copy must be set too. "
    "After the gather, on every rank:",
    f"{snippets.SET_MASTER}(weight, weight.ds_tensor)",
)


def _keeping(context: Context, lost: LostWrites) -> Advice:
    evidence = lost.evidence
    if uses.on_some_ranks(context, evidence):
        modifier = f", modifier_rank={min(evidence.firsts)}"
        return Advice(snippets.BRANCH, snippets.gathered_around_branch(context, evidence, modifier))
    return Advice(
        "Write inside a gather with a `modifier_rank`, on every rank. That rank's result is stored in the shards:",
        snippets.gathered(context, evidence, KEEP),
    )


def _into_placeholder(context: Context, lost: LostWrites) -> tuple[str, str, Why, list[Advice]]:
    event = lost.evidence.first
    why, advice = why_no_hook(context, event), _keeping(context, lost)
    if context.passes_through(event.stack, "_init_weights", "_initialize_weights", of="transformers"):
        why = because(FindingCause.TRANSFORMERS_UNAWARE_OF_ZERO)
        advice = Advice(
            "Remove your `zero.Init` block, and let Transformers enter it. Keep the `HfDeepSpeedConfig` in a "
            "variable until the model is built:",
            "partitioning = transformers.integrations.HfDeepSpeedConfig(config)\n"
            "model = transformers.AutoModel.from_config(model_config)  # or from_pretrained",
        )
    elif uses.use_of(event).released_by is Cause.ZERO_INIT and context.passes_through(event.stack, "__init__"):
        why = because(FindingCause.PARTITIONED_DURING_CONSTRUCTION)
    return "went into the empty placeholder, and was lost", placeholder_seen(context, event), why, [advice]


def _into_old_gather(context: Context, lost: LostWrites) -> tuple[str, str, Why, list[Advice]]:
    why = because(FindingCause.WRITE_TO_OLD_GATHER)
    return "went into a released copy", "this tensor is no longer the weight", why, [_keeping(context, lost)]


def _on_other_rank(context: Context, lost: LostWrites) -> tuple[str, str, Why, list[Advice]]:
    modifier = getattr(lost.block.detail, "modifier_rank", 0) if lost.block else 0
    writers = ranks_text(lost.evidence.firsts)
    head = snippets.gathered(context, lost.evidence, f", modifier_rank={min(lost.evidence.firsts)}")
    return (
        f"was replaced by the copy of rank {modifier}",
        f"written on {writers}, and not on rank {modifier}",
        because(FindingCause.WRITER_IS_NOT_MODIFIER_RANK, modifier=modifier),
        [Advice("Name the rank that writes:", head)],
    )


def _under_master(context: Context, lost: LostWrites) -> tuple[str, str, Why, list[Advice]]:
    weight = expression(context, lost.evidence) if len(lost.evidence.weights) == 1 else "weight"
    return (
        "was undone by the next optimizer step",
        "stored in the shards, but not in the optimizer's copy",
        because(FindingCause.OVERWRITTEN_BY_MASTER_COPY),
        [
            Advice("Make this write before `deepspeed.initialize`."),
            Advice(
                "Or set the master copy as well, after the gather and on every rank:",
                f"{snippets.SET_MASTER}({weight}, {weight}.ds_tensor)",
            ),
        ],
    )


def _dropped(context: Context, lost: LostWrites) -> tuple[str, str, Why, list[Advice]]:
    guard, advice = uses.use_of(lost.evidence.first).guard, _keeping(context, lost)
    if guard is Guard.CONTEXT:
        why = because(FindingCause.NO_MODIFIER_RANK)
        site = context.site(lost.block.stack) if lost.block else None
        head = site.text.strip() if site else ""
        if head.endswith("):") and "GatheredParameters(" in head.rpartition(", ")[2] and "modifier" not in head:
            advice = Advice("Name the rank whose copy is to be stored:", f"{head[:-2]}{KEEP}):")
    elif guard is Guard.HOOK:
        why = because(FindingCause.WRITE_DURING_FORWARD)
        advice = Advice(
            "Keep state that forward updates in a buffer (`register_buffer`), which is not partitioned. "
            "Or make the write after the step, on every rank:",
            f"with {snippets.GATHER}(weight{KEEP}):\n    ...",
        )
    elif guard is Guard.MANUAL:
        why = because(FindingCause.PARTITION_NOT_TOLD)
    else:
        why = because(FindingCause.WRITE_TO_RESIDENT_COPY)
    return "was dropped when the weight was released", "this changes a gathered copy only", why, [advice]


def lost_write(context: Context, lost: LostWrites) -> Wording:
    event = lost.evidence.first
    title, label, why, advice = {
        Loss.PLACEHOLDER: _into_placeholder,
        Loss.OLD_GATHER: _into_old_gather,
        Loss.OTHER_RANK: _on_other_rank,
        Loss.MASTER: _under_master,
    }.get(lost.loss, _dropped)(context, lost)
    if uses.use_of(event).operator == FOREIGN_STEP or context.innermost(event.stack).is_in("torch.optim"):
        title, label = "was made by an optimizer that the engine does not know", "this step cannot reach the shards"
        why = because(FindingCause.FOREIGN_OPTIMIZER)
        advice = [
            Advice("Give the engine one optimizer with a parameter group for each part, and call `engine.step()`.")
        ]
    if (
        lost.loss is not Loss.MASTER
        and uses.use_of(event).engine
        and snippets.has_master(context, context.weight(event))
    ):
        advice.append(_MASTER_TOO)
    return Wording(title, label, why, tuple(advice))
