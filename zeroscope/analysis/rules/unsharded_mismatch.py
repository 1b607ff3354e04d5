"""With `--verify`: the run differs from its unsharded twin. A finding that explains that gets it as its effect."""

from __future__ import annotations

from msgspec import structs

from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.rules.base import KindDoc, Rule
from zeroscope.analysis.twin import wording
from zeroscope.analysis.twin.outcome import explaining
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.verdict import Advice, Finding, Place, Severity
from zeroscope.trace.verification import Difference, Outcome, Quantity

_WHERE_TO_LOOK = {
    Quantity.WEIGHT: "Look at the code that initialises, loads or edits this weight: since its last update, "
    "something reached it in one run and not in the other.",
    Quantity.BUFFER: "Look at the code that fills or loads this buffer.",
    Quantity.INPUT: "Look at how this call's arguments are made: something there depends on the sharding, "
    "such as a size that is taken from a weight.",
    Quantity.OUTPUT: (
        "This module's weights and the modules that ran before it were equal. Look at this module's own code, and at "
        "the code between it and the module before."
    ),
    Quantity.GRADIENT: "The weights and the modules' outputs were equal. Look at the loss, and at what happens to "
    "gradients between backward and the step: hooks, clipping, accumulation and clearing.",
    Quantity.UPDATE: "Look at the optimizer: which weights it holds, each group's settings, and whether it needs whole "
    "tensors, as an optimizer that takes the norm of each weight does.",
    Quantity.PRINTED: "Training was equal up to here. Look at how the printed value is computed.",
    Quantity.SAVED: "Training was equal up to here. Look at how the saved tensor is collected. A local shard, as "
    "from `to_local()`, is only this rank's part: save `full_tensor()`, called on every rank, or give "
    "`torch.distributed.checkpoint.save` the DTensors themselves.",
}


def _places(label: str, difference: Difference | None) -> tuple[Place, ...]:
    if difference is None:
        return ()
    return (Place(label, wording.both_values(difference), difference.site, difference.moment),)


class UnshardedMismatch(Rule):
    doc = KindDoc(
        "unsharded-mismatch",
        "With `--verify`: the run differs from the same program run unsharded, and no other finding explains it",
        "Sharding should change where numbers are kept, and not what they are. `--verify` runs the program again with "
        "ZeRO, FSDP and tensor parallelism switched off, and compares weights, outputs, gradients, updates, and what "
        "is printed and saved. This finding is the first value that differs by more than rounding, and does so in two "
        "unsharded runs. The fault lies between it and the last value that was equal.",
        wrong="""\
engine.backward(engine(x).square().mean())
engine.step()
# Under ZeRO-3 the optimizer's groups hold flat partitions, and between steps nothing.
for group in engine.optimizer.param_groups:
    group["lr"] = 0.1 / max(len(group["params"]), 1)
engine.backward(engine(x).square().mean())
engine.step()""",
        right="""\
engine.backward(engine(x).square().mean())
engine.step()
for group in engine.optimizer.param_groups:
    group["lr"] = 0.1 / len(list(engine.module.parameters()))
engine.backward(engine(x).square().mean())
engine.step()""",
    )

    def add_to(self, findings: tuple[Finding, ...], ignored: tuple[Finding, ...]) -> tuple[Finding, ...]:
        """The findings, with the comparison's result in one of them or as a finding of its own."""
        verification = self.context.about.verification
        if (
            verification is None
            or verification.outcome is not Outcome.DIFFERENT
            or (first := verification.first) is None
            or first.cause is not FindingCause.UNKNOWN  # a `world-size-mismatch`
        ):
            return findings
        cause = explaining((*findings, *ignored), first)
        if cause is None and first.quantity is not Quantity.ENDING and not first.on_one_rank:
            return (self._finding(first, verification.printed), *findings)
        cause = cause or next(iter(findings), None)
        effects = _places("effect", first) + _places("later effect", verification.printed)
        return tuple(
            structs.replace(found, places=found.places + effects) if found is cause else found for found in findings
        )

    def _finding(self, first: Difference, printed: Difference | None) -> Finding:
        catalog = self.context.catalog
        weights = [
            number
            for number, weight in enumerate(catalog.parameters)
            if first.name in weight.names and catalog.models[weight.model].label == first.model
        ]
        subject = wording.subject(first)
        why = because(FindingCause.FIRST_DIFFERENCE, measure=f": {first.measure}" if first.measure else "")
        return Finding(
            self.doc.name,
            Severity.ERROR,
            f"{subject} differs from the unsharded run",
            (first.rank,),
            first.model or None,
            (first.name,) if first.name and first.quantity is not Quantity.SAVED else (),
            first.site,
            (first.site,) if first.site else (),
            cause=why.cause,
            why=why.text,
            places=(Place("sharded", first.sharded), Place("unsharded", first.unsharded), *_places("effect", printed)),
            advice=(Advice(_WHERE_TO_LOOK[first.quantity]),) if first.quantity in _WHERE_TO_LOOK else (),
            step=first.step,
            moments=(first.moment,) if first.moment else (),
            parameter_ids=tuple(weights[:1]),
        )
