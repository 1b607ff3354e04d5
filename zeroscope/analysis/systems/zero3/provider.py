"""ZeRO-3 as rules see it."""

from __future__ import annotations

from collections.abc import Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import Why
from zeroscope.analysis.systems.base import Provider, Wording
from zeroscope.analysis.systems.zero3 import engines, gradients, reads, snippets, writes
from zeroscope.analysis.tracking.writes import LostWrites
from zeroscope.trace.catalog import Parameter, Shape, System
from zeroscope.trace.events import (
    Collective,
    Engine,
    EngineName,
    Event,
    GradientUse,
    Purpose,
    Route,
)
from zeroscope.trace.verdict import Advice, Severity

_LESS_MEMORY = Advice(
    "To keep less resident, lower `stage3_max_live_parameters`, `stage3_max_reuse_distance`, "
    "`stage3_prefetch_bucket_size` and `stage3_param_persistence_threshold`, and gather one layer at a time."
)


class Zero3(Provider):
    system = System.ZERO3
    engine = EngineName.DEEPSPEED
    described = "partitioned by ZeRO-3"
    less_memory = (_LESS_MEMORY,)
    gather_once = (
        Advice(
            "If the whole model fits on one GPU, gather it once for all the tokens, on every rank. A plain "
            "`GatheredParameters` block is not enough, as the hooks release the weights inside it:",
            "with deepspeed.zero.unwrap_model_for_generation(engine):\n    model.generate(...)",
        ),
    )
    release_advice = f"Gather in a `with {snippets.GATHER}(...)` block, which releases at its end."

    def why_ungathered(self, context: Context, event: Event) -> Why:
        return reads.why_no_hook(context, event)

    def why_resident(self, context: Context, event: Event) -> tuple[Why, str]:
        return reads.why_resident(context, event) or super().why_resident(context, event)

    def read_advice(self, context: Context, evidence: Evidence) -> tuple[Advice, ...]:
        return reads.how_to_guard(context, evidence)

    def size_advice(self, context: Context, evidence: Evidence, library: str = "") -> Advice:
        if not library:
            return reads.true_size(context, evidence)
        return Advice(
            f"`{library}` does not know of placeholders. Call it inside a gather, on every rank, "
            "with `modifier_rank=0` if it changes the weights:",
            snippets.gathered(context, evidence),
        )

    def write_advice(self, context: Context, evidence: Evidence) -> Advice:
        return Advice("Write inside a gather that keeps it:", snippets.gathered(context, evidence, writes.KEEP))

    def lost_write(self, context: Context, lost: LostWrites) -> Wording:
        return writes.lost_write(context, lost)

    def save_advice(self, context: Context, evidence: Evidence, stack: int, saved: bool) -> tuple[Advice, ...]:
        use = uses.use_of(evidence.first)
        is_earlier = uses.taken_earlier(context, use)
        if is_earlier or (use.route is Route.EMPTY_ALIAS and context.line(use.origin_stack) != context.line(stack)):
            code = snippets.gathered(context, evidence, stack=use.taken_stack if is_earlier else use.origin_stack)
            gather = Advice("Take the tensors inside a gather that every rank enters:", code)
        elif uses.on_some_ranks(context, evidence):
            gather = Advice(snippets.BRANCH, snippets.gathered_around_branch(context, evidence))
        else:
            gather = Advice("Gather first, on every rank:", snippets.gathered(context, evidence, stack=stack))
        engine = context.engine_of(context.weight(evidence.first).model)
        is_trainers = engine is not None and context.passes_through(engine[0].stack, "train", of="transformers")
        in_pieces = Advice(
            "If the model is too large to gather at once, set `stage3_gather_16bit_weights_on_model_save` "
            "and call this on every rank:",
            "trainer.save_model(folder)" if is_trainers else "engine.save_16bit_model(folder)",
        )
        return (gather, in_pieces) if saved else (gather,)

    def no_engine(self, context: Context, event: Event) -> tuple[Why, tuple[Advice, ...]]:
        return engines.no_engine(context, event)

    def idle_engine(self, context: Context, engine: Engine) -> tuple[Severity, Wording, list[int]] | None:
        return engines.idle_engine(context, engine)

    def kept_resident(self, context: Context, weights: Sequence[Parameter]) -> Wording | None:
        return engines.kept_resident(context, weights)

    def divergence_advice(self, context: Context, issued: Sequence[Event]) -> tuple[Advice, ...]:
        purposes = {event.detail.purpose for event in issued if isinstance(event.detail, Collective)}
        functions = {frame.function for event in issued for frame in context.frames(event.stack) if not frame.user}
        in_block = functions & {"GatheredParameters.__enter__", "GatheredParameters.__exit__"}
        if in_block and Purpose.WEIGHTS in purposes:
            code = f"with {snippets.GATHER}(weights):\n    if torch.distributed.get_rank() == 0:\n        ..."
            return (
                Advice("Enter the gather on every rank, with the same weights, and put the branch inside it:", code),
            )
        if "Init.__init__" in functions or Purpose.CREATION in purposes:
            return (
                Advice("Under `zero.Init`, building a layer is a collective. Build the same models on every rank."),
            )
        return ()

    def routing_advice(self, context: Context, router: str) -> tuple[Advice, ...]:
        leaf = Advice(
            f"Or, before `deepspeed.initialize`, have `{router}` gathered as one block. Each rank must still "
            "give each child a gradient:",
            f"deepspeed.utils.set_z3_leaf_modules(model, [{router}])",
        )
        return (leaf,) if any(engine.stage == 3 for _, engine in context.engines) else ()

    def gradient_advice(self, context: Context, use: GradientUse) -> tuple[Advice, ...]:
        return gradients.advise(context, use)

    def in_forward(self, weight: Parameter, shard: Shape, width: int) -> tuple[Shape, bool]:
        return weight.shape, False
