"""`layout-mismatch`: a sharded layout met an operand that does not fit it."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable
from zeroscope.analysis.explain import flat_steps, mixing
from zeroscope.analysis.explain.advice import running_call
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.tracking.tp_shapes import Layer, Misfit, misfit
from zeroscope.formatting import names_text, shape_text
from zeroscope.syntax.tree import called
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Access, Event, FlatStep, Plan, Raised, Use
from zeroscope.trace.verdict import Advice, Moment, Place, Severity

_RESHAPING = ("view", "reshape", "unflatten", "view_as", "reshape_as", "split", "split_with_sizes", "expand")
_COMBINING = ("Add", "Sub", "Mult", "Div", "MatMult", "matmul", "bmm", "mm", "einsum", "cat", "stack", "layer_norm",
              "linear", "scaled_dot_product_attention")  # fmt: skip
"""They fail on a slice, and for other reasons too."""


class LayoutMismatch(Rule):
    doc = KindDoc(
        "layout-mismatch",
        "A tensor-parallel layer, a DTensor or a flat partition was combined with something that does not fit it",
        "Tensor parallelism cuts layers in pairs. A column-wise layer gives each rank a slice of its output, and the "
        "row-wise layer after it expects just that slice. If the plan misses one of the two, perhaps because a name "
        "in it matches no module, the full width meets a slice. The error comes from a matrix product deep inside "
        "the model, and names no weight.\n\n"
        "Shard every layer that feeds a row-wise layer, and divide the number of heads where a reshape uses it. "
        "A plan entry that matches no module is reported even if nothing fails.",
        wrong='plan = {"bdy": ColwiseParallel(), "head": RowwiseParallel()}\nparallelize_module(Net(), mesh, plan)(x)',
        right='plan = {"body": ColwiseParallel(), "head": RowwiseParallel()}\nparallelize_module(Net(), mesh, plan)(x)',
        messages=(
            "a and b must have same reduction dim",
            "mat1 and mat2 shapes cannot be multiplied",
            "got mixed torch.Tensor and DTensor",
            "is invalid for input of size",
        ),
    )
    takes = (Use, Plan, FlatStep)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._plans: list[tuple[Event, Plan]] = []
        self._flat_steps = EvidenceTable()

    def see(self, event: Event) -> bool:
        detail = event.detail
        if isinstance(detail, Plan):
            self._plans.append((event, detail))
        elif isinstance(detail, FlatStep):
            self._flat_steps[detail.optimizer, detail.allowed].add(event, detail.parameters)
        return isinstance(detail, Use) and detail.access is Access.MIX and self.count(event)

    def drafts(self) -> Iterator[Draft]:
        mixed = {rank for evidence in self.by_cause.values() for rank in evidence.firsts}
        failures = [*map(self._of_mixing, self.by_cause.values()), *self._of_failures(mixed)]
        yield from failures or self._of_idle_entries()
        yield from map(self._of_flat_step, self._flat_steps.values())

    def _of_flat_step(self, evidence: Evidence) -> Draft:
        severity, wording, places, raised = flat_steps.describe(self.context, evidence)
        draft = self.worded(evidence, severity, wording, places=places)
        draft.explains = raised
        return draft

    def _plan_places(self, module: int) -> list[Place]:
        """The plans that were applied to a module or above it, with their entries that matched nothing."""
        lineage = self.context.lineage(module)
        places: dict[int, Place] = {}
        for event, plan in self._plans:
            if plan.module in lineage:
                missed = ", ".join(f"`{entry}`" for entry in plan.unmatched)
                text = (
                    f"{missed} matched no module" if missed else f"applied to `{self.context.module_name(plan.module)}`"
                )
                places.setdefault(plan.module, Place("plan", text, self.context.site(event.stack), Moment(*event[:2])))
        return list(places.values())

    def _of_mixing(self, evidence: Evidence) -> Draft:
        owners = self.context.weight(evidence.first).owners
        wording = mixing.describe(self.context, evidence, self.names(evidence))
        return self.worded(
            evidence, Severity.ERROR, wording, places=tuple(self._plan_places(owners[0] if owners else -1))
        )

    def _of_failures(self, told: set[int]) -> Iterator[Draft]:
        context, run = self.context, self.context.run
        found: dict[int, tuple[Misfit, Evidence]] = {}
        doubtful: set[int] = set()
        has_mixed = any(isinstance(detail, Use) and detail.access is Access.MIX for detail in context.catalog.details)
        for rank, (end, raised) in context.raised.items():
            if run is None or rank in told or raised.module < 0:
                continue
            if raised.type_name == "RuntimeError" and not raised.in_collective and not raised.out_of_memory:
                fault = misfit(run, rank, raised.module, end.position)
                operator = self._operator(end, raised)
                fitting = _RESHAPING if has_mixed else _RESHAPING + _COMBINING
                if fault and self._is_about_sharding(fault) and (fault.consumer or operator in fitting):
                    doubtful.update(() if fault.consumer or operator in _RESHAPING else (rank,))
                    layers = [fault.consumer, *fault.producers] if fault.consumer else fault.producers
                    evidence = found.setdefault(raised.module, (fault, Evidence()))[1]
                    evidence.add(end, [layer.weight for layer in sorted(layers, key=lambda layer: not layer.sharded)])
        for fault, evidence in found.values():
            draft = self._of_misfit(fault, evidence)
            draft.explains = frozenset(evidence.firsts) - doubtful
            yield draft

    def _operator(self, end: Event, raised: Raised) -> str:
        return raised.operator or called(running_call(self.context, self.context.innermost(end.stack)))

    def _is_about_sharding(self, fault: Misfit) -> bool:
        """A layer that slices its own weight looks plain. It shows by a width that is one rank's share of another."""
        catalog, consumer, world = self.context.catalog, fault.consumer, self.context.about.world_size
        layers = [*fault.producers, *([consumer] if consumer else [])]
        if any(layer.sharded for layer in layers):
            return True
        if consumer is None or not fault.producers or self._plans:
            return False
        pieces = max(consumer.width, fault.expected) // min(consumer.width, fault.expected)
        sizes = {len(group.ranks) for group in catalog.groups} | {world}
        # An engine that spans all the ranks has given each the same layers, so only a smaller group can slice them.
        managed = any(catalog.parameters[layer.weight].capabilities.manages for layer in layers)
        return pieces in sizes and not (managed and pieces == world)

    def _describe(self, layer: Layer) -> str:
        weight = self.context.catalog.parameters[layer.weight]
        if not layer.sharded:
            where = ", and no tensor-parallel plan shards it" if self._plans else " on this rank"
            return f"{weight.name} is {shape_text(weight.shape)}{where}"
        where = "on this rank once gathered" if weight.gathered_shards > 1 else "on this rank"
        return f"{weight.name} is {shape_text(weight.shape)}, {shape_text(layer.local)} {where} ({weight.placement})"

    def _of_misfit(self, fault: Misfit, evidence: Evidence) -> Draft:
        context, consumer = self.context, fault.consumer
        producers = [context.module_name(layer.event.subject) for layer in fault.producers]
        short = " and ".join(f"`{name.rpartition('.')[2]}`" for name in producers[:4]) or "the layer before it"
        places = [
            Place("fed by", f"{self._describe(layer)}, and gave width {layer.width}", None, Moment(*layer.event[:2]))
            for layer in fault.producers[:4]
        ]
        if consumer is None:
            title = f"the sliced output of {names_text(producers, 'layer')} did not fit the code after it"
            label, why = "this code expects the full width", because(FindingCause.CODE_EXPECTS_FULL_WIDTH)
            advice = "Divide the sizes that this code uses, such as the number of heads, by the number of ranks."
        else:
            name = context.catalog.parameters[consumer.weight].name
            title = f"{name} takes width {fault.expected} on each rank, and was given {consumer.width}"
            label = self._describe(consumer)
            if consumer.width > fault.expected:
                why = because(FindingCause.LAYER_EXPECTS_SLICE, source=short)
                advice = f"Shard {short} by columns, so that each rank makes the slice that it needs."
            else:
                why = because(FindingCause.LAYER_EXPECTS_FULL_WIDTH, source=short)
                advice = (
                    f"Shard `{context.module_name(consumer.event.subject)}` by rows, or gather the output of {short}."
                )
            if not any(layer.sharded for layer in (consumer, *fault.producers)):
                pieces = max(consumer.width, fault.expected) // min(consumer.width, fault.expected)
                why = because(FindingCause.SLICED_BY_HAND, pieces=pieces)
                advice += " If no slice is meant, make the two widths equal."
        plans = self._plan_places(fault.at.subject)
        code = ""
        if plans and consumer is not None and consumer.width > fault.expected:
            code = ", ".join(f'"{name.rpartition(".")[2]}": ColwiseParallel()' for name in producers[:4])
        return self.make(
            evidence,
            Severity.ERROR,
            title,
            label=label,
            why=why,
            places=(*places, *plans),
            advice=(Advice(advice, code),),
        )

    def _of_idle_entries(self) -> Iterator[Draft]:
        """One plan is often applied to blocks that differ, so an entry is idle only if it never matched."""
        if self.context.run is None:
            return
        matched = {entry for _, plan in self._plans for entry in plan.matched}
        by_line: dict[tuple[object, ...], Evidence] = {}
        for event, plan in self._plans:
            if idle := tuple(entry for entry in plan.unmatched if entry not in matched):
                by_line.setdefault((self.context.line(event.stack), idle), Evidence()).add(event, ())
        for key, evidence in by_line.items():
            assert isinstance(key[1], tuple)
            module = getattr(evidence.first.detail, "module", -1)
            inside = [
                child.path.rpartition(".")[2] for child in self.context.catalog.modules if child.parent == module >= 0
            ]
            yield self.make(
                evidence,
                Severity.WARNING,
                f"the plan's {names_text([f'`{entry}`' for entry in key[1]], 'key')} matched no module",
                label="the layers that it was meant to shard stay whole",
                why=because(FindingCause.PLAN_ENTRY_UNMATCHED),
                advice=(Advice(f"Use the names of `{self.context.module_name(module)}`: {', '.join(inside[:12])}."),),
            )
