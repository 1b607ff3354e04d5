"""`lost-write`: a write went into a placeholder, or into a gather that drops it."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.formatting import names_text, ranks_text
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule, is_allowed
from zeroscope.analysis.rules.lucky_use import LuckyUse
from zeroscope.analysis.rules.unguarded_read import why_no_hook
from zeroscope.analysis.tracking.writes import Loss, Lost, Writes
from zeroscope.trace.catalog import System
from zeroscope.trace.events import FOREIGN_STEP, Access, Cause, Event, Guard, Route, Use
from zeroscope.trace.verdict import Advice, Moment, Place, Severity

_KEEP = ", modifier_rank=0"
_MASTER_TOO = Advice(
    "With bf16, fp16 or an offloaded optimizer, the optimizer's master copy must be set too. On every rank:",
    "deepspeed.utils.safe_set_full_fp32_param(weight, value)",
)


class LostWrite(Rule):
    doc = KindDoc(
        "lost-write",
        "A write went into a placeholder, or into a gather that drops it",
        "The truth of a ZeRO-3 weight is its shards. A write into the placeholder changes nothing. A write into a "
        "gathered weight lasts only until the release, unless the gather has a `modifier_rank`: then that one rank's "
        "copy is sent to all and stored. After `deepspeed.initialize` in bf16 or fp16 there is a third copy, the "
        "optimizer's fp32 master, and each step writes it over the shards. Older releases of DeepSpeed keep "
        "that copy in fp32 training too.\n\n"
        "Write inside `GatheredParameters(..., modifier_rank=0)`, on rank 0 or on all ranks, and before "
        "`deepspeed.initialize` where you can. A lost write that a later, kept one replaces is not reported.",
        wrong="torch.nn.init.zeros_(model.head.weight)  # zeroes the placeholder",
        right="with deepspeed.zero.GatheredParameters(model.head.weight, modifier_rank=0):\n"
        "    torch.nn.init.zeros_(model.head.weight)",
        messages=(
            "output with shape [0] doesn't match the broadcast shape",
            "Fan in and fan out can not be computed for tensor with fewer than 2 dimensions",
            "Initializing zero-element tensors is a no-op",
            "the shape in current model is torch.Size([0])",
        ),
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._writes = Writes(context)

    def see(self, event: Event) -> bool:
        use = event.detail
        if not isinstance(use, Use):
            self._writes.fact(event)
        elif use.access is Access.WRITE and use.route is Route.EMPTY_COPY:
            return True
        elif use.access is Access.WRITE or (
            use.access is Access.SHAPE and uses.is_empty(use) and self._gives_up(event)
        ):
            self._writes.write(event)
            return True
        return False

    def _gives_up(self, event: Event) -> bool:
        """Torch's initialisers and `load_state_dict` look at the size first, and never get to write."""
        reader = self.context.innermost(event.stack)
        return reader.file.endswith("torch/nn/init.py") or reader.function == "Module._load_from_state_dict"

    def drafts(self) -> Iterator[Draft]:
        context = self.context
        rank_sets: dict[tuple[object, ...], Lost] = {}
        for lost in sorted(self._writes.lost(), key=lambda lost: lost.evidence.first[:2]):
            event = lost.evidence.first
            # While it builds a model, a library may write what it is about to load over.
            if context.run is not None or context.engines or context.innermost(event.stack).user:
                key = (lost.loss, context.weight(event).model, context.line(event.stack), is_allowed(event))
                rank_sets.setdefault(key, Lost(lost.loss, block=lost.block, end=lost.end)).evidence.absorb(
                    lost.evidence
                )
        for lost in rank_sets.values():
            yield LuckyUse(context).draft(lost.evidence) if lost.loss is Loss.LUCKY else self._draft(lost)

    def _draft(self, lost: Lost) -> Draft:
        context, evidence, event = self.context, lost.evidence, lost.evidence.first
        names = names_text(self.names(evidence))
        title, label, why, advice = {
            Loss.PLACEHOLDER: self._into_placeholder,
            Loss.OLD_GATHER: self._into_old_gather,
            Loss.OTHER_RANK: self._on_other_rank,
            Loss.MASTER: self._under_master,
        }.get(lost.loss, self._dropped)(lost)
        if uses.use_of(event).operator == FOREIGN_STEP or "torch/optim/" in context.innermost(event.stack).file:
            title, label = "was left to an optimizer that the engine does not know", "this step cannot reach the shards"
            why = "the engine's own optimizer steps the shards, and this one has only the placeholders"
            advice = [
                Advice("Give the engine one optimizer with a parameter group for each part, and call `engine.step()`.")
            ]
        places = list(uses.places(context, event))
        if lost.end is not None:
            what = "undone" if lost.loss is Loss.MASTER else "dropped"
            cause = uses.cause_text(getattr(lost.end.detail, "cause", Cause.NONE))
            text = "at the end of the block" if lost.block and lost.loss is not Loss.MASTER else cause
            places.append(Place(what, text, context.site(lost.end.stack), Moment(lost.end.rank, lost.end.position)))
        if lost.loss is not Loss.MASTER and uses.use_of(event).engine and self._has_master(event):
            advice.append(_MASTER_TOO)
        return self.make(
            evidence,
            Severity.NOTE if lost.loss is Loss.SCRATCH else Severity.ERROR,
            f"a write to {names} {title}",
            label=label,
            why=why,
            places=tuple(places),
            advice=tuple(advice),
        )

    def _has_master(self, event: Event) -> bool:
        weight = self.context.weight(event)
        zero = self.context.config(weight.model).get("zero_optimization")
        return weight.trainable and (weight.itemsize < 4 or (isinstance(zero, dict) and "offload_optimizer" in zero))

    def _keeping(self, lost: Lost) -> Advice:
        context, evidence = self.context, lost.evidence
        if uses.on_some_ranks(context, evidence):
            modifier = f", modifier_rank={min(evidence.firsts)}"
            return Advice(uses.BRANCH, uses.gathered_around_branch(context, evidence, modifier))
        return Advice(
            "Write inside a gather with a `modifier_rank`, on every rank. That rank's result is stored in the shards:",
            uses.gathered(context, evidence, _KEEP),
        )

    def _into_placeholder(self, lost: Lost) -> tuple[str, str, str, list[Advice]]:
        context, event = self.context, lost.evidence.first
        why, advice = why_no_hook(context, event), self._keeping(lost)
        if context.passes_through(event.stack, "_init_weights"):
            why = (
                "`zero.Init` partitions each layer as soon as it is built, and Transformers sets the initial values "
                "afterwards. It gathers for that only when it knows of ZeRO-3"
            )
            advice = Advice(
                "Let Transformers enter `zero.Init` itself. Keep the first object alive while the model is built:",
                "partitioning = transformers.integrations.HfDeepSpeedConfig(config)\n"
                "model = transformers.AutoModel.from_config(model_config)  # or from_pretrained",
            )
        elif uses.use_of(event).released_by is Cause.ZERO_INIT and context.passes_through(event.stack, "__init__"):
            why = "`zero.Init` partitions each layer as soon as its own `__init__` ends, before its parent's goes on"
        return "went into the placeholder", uses.seen(context, event), why, [advice]

    def _into_old_gather(self, lost: Lost) -> tuple[str, str, str, list[Advice]]:
        why = "the tensor is an alias of a gather that has ended, and the shards are other memory"
        return "went into a released copy", "this no longer is the weight", why, [self._keeping(lost)]

    def _on_other_rank(self, lost: Lost) -> tuple[str, str, str, list[Advice]]:
        modifier = getattr(lost.block.detail, "modifier_rank", 0) if lost.block else 0
        writers = ranks_text(lost.evidence.firsts)
        head = uses.gathered(self.context, lost.evidence, f", modifier_rank={min(lost.evidence.firsts)}").partition(
            "\n"
        )[0]
        return (
            f"was replaced by the copy of rank {modifier}",
            f"written on {writers}, and not on rank {modifier}",
            f"the block ends by sending the copy of its `modifier_rank`, rank {modifier}, to every rank",
            [Advice("Name the rank that writes:", head)],
        )

    def _under_master(self, lost: Lost) -> tuple[str, str, str, list[Advice]]:
        weight = uses.expression(self.context, lost.evidence) if len(lost.evidence.weights) == 1 else "weight"
        return (
            "was undone by the next optimizer step",
            "stored in the shards, but not in the optimizer's copy",
            "the optimizer took an fp32 master copy at `deepspeed.initialize`, and each step writes it over the shards",
            [
                Advice("Make this write before `deepspeed.initialize`."),
                Advice(
                    "Or set the master copy as well, on every rank:",
                    f"deepspeed.utils.safe_set_full_fp32_param({weight}, value)",
                ),
            ],
        )

    def _dropped(self, lost: Lost) -> tuple[str, str, str, list[Advice]]:
        guard, advice = uses.use_of(lost.evidence.first).guard, self._keeping(lost)
        if self.context.weight(lost.evidence.first).system is System.FSDP2:
            why = "FSDP2 gathers a unit for reading: resharding stores nothing"
            advice = Advice(
                "Write after the step, when the weight is its sharded DTensor again, or keep such state in a buffer."
            )
        elif guard is Guard.CONTEXT:
            why = "a `GatheredParameters` block with no `modifier_rank` is for reading: its end stores nothing"
            site = self.context.site(lost.block.stack) if lost.block else None
            head = site.text.strip() if site else ""
            if head.endswith("):") and "GatheredParameters(" in head.rpartition(", ")[2] and "modifier" not in head:
                advice = Advice("Name the rank whose copy is to be stored:", f"{head[:-2]}{_KEEP}):")
        elif guard is Guard.HOOK:
            why = "a hook gathers a weight for reading: its release stores nothing"
            advice = Advice(
                "Keep state that forward updates in a buffer (`register_buffer`), which is not partitioned. "
                "Or make the write after the step, on every rank:",
                f"with {uses.GATHER}(weight{_KEEP}):\n    ...",
            )
        elif guard is Guard.MANUAL:
            why = "`partition()` stores nothing unless it is told `has_been_updated=True`"
        else:
            why = "the weight was resident, but only as a copy of its shards, and its release stores nothing"
        return "was dropped when the weight was released", "this changes a gathered copy only", why, [advice]
