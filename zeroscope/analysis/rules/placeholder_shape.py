"""`placeholder-shape`: the size of a placeholder was taken for the weight's."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable, is_allowed
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.root_cause import SIZE_ERRORS, Link, of_use
from zeroscope.analysis.rules.base import Draft, KindDoc, Rule
from zeroscope.analysis.tracking.shape_reads import ShapeReads
from zeroscope.formatting import names_text, shape_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Access, Event, Held, Reading, Use
from zeroscope.trace.verdict import Severity


class PlaceholderShape(Rule):
    doc = KindDoc(
        "placeholder-shape",
        "Code read `shape`, `numel`, `ndim` or `len` of a partitioned weight, and got that of the empty placeholder",
        "A partitioned weight has shape [0], no elements and one dimension. Code that reads a vocabulary size from it, "
        "counts parameters or sorts weights by `ndim` for weight decay gets an answer, and the answer is wrong.\n\n"
        "The true size is in `ds_shape` and `ds_numel`, and reading them takes no collective. A size that is "
        "compared with one of them, or replaced by it, is not reported. A size that is only printed or tested for "
        "zero, "
        "or stays inside a library, is a note, unless an exception follows from it.",
        wrong="classes = model.head.weight.shape[0]  # 0",
        right="classes = model.head.weight.ds_shape[0]",
        messages=("the shape in current model is torch.Size([0])", "ZeroDivisionError: division by zero"),
    )
    takes = (Use,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._shape_reads = ShapeReads(context)

    def see(self, event: Event) -> bool:
        use = event.detail
        if isinstance(use, Use) and use.access is Access.ASK:
            self._shape_reads.ask(event)
        elif isinstance(use, Use) and use.access is Access.SHAPE and uses.is_empty(use):
            if self.context.innermost(event.stack).user or not self.context.weight(event).replaced:
                self._shape_reads.read(event)
            return True
        return False

    def drafts(self) -> Iterator[Draft]:
        context, by_line = self.context, EvidenceTable()
        for evidence in self._shape_reads.unaware():
            event, reader = evidence.first, context.innermost(evidence.first.stack)
            if any(self._raises(last) for last in evidence.lasts.values()):
                severity = Severity.ERROR
            else:
                taken = uses.likely_reading(uses.use_of(event)) in (Reading.TAKEN, Reading.PAIRED)
                severity = Severity.WARNING if reader.user and taken else Severity.NOTE
            place = reader.user if severity is Severity.NOTE else context.line(event.stack)
            by_line[severity, context.weight(event).model, is_allowed(event), place].absorb(evidence)
        for key, evidence in by_line.items():
            assert isinstance(key, tuple)
            yield self._draft(evidence, key[0])

    def _raises(self, read: Event) -> bool:
        """The size reached the rank's exception, or a library met an empty tensor close by its read."""
        context = self.context
        if read.rank not in context.raised:
            return False
        event, raised = context.raised[read.rank]
        ours, theirs = context.frames(read.stack), context.frames(event.stack)
        link = of_use(context, read, event, raised)
        if not ours or ours[-1].user:
            return link >= Link.FOLLOWS
        if event.step != read.step or context.line(read.stack) not in [(frame.file, frame.line) for frame in theirs]:
            return False
        if link >= Link.FOLLOWS:
            return True
        if raised.held is Held.NOTHING_EMPTY or raised.type_name not in SIZE_ERRORS or link is Link.NONE:
            return False
        # A traceback starts at the program, and a stack may start further out.
        ours = ours[next((i for i, frame in enumerate(ours) if frame.function == theirs[0].function), 0) :]
        pairs = zip(ours, theirs, strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if (a.file, a.function) != (b.file, b.function)), len(ours))
        return shared >= min(len(ours), len(theirs)) - 1

    def _draft(self, evidence: Evidence, severity: Severity) -> Draft:
        context, event = self.context, evidence.first
        use, weight, reader = uses.use_of(event), context.weight(event), context.innermost(event.stack)
        names = names_text(self.names(evidence))
        if use.operator in uses.NUMEL_OPERATORS:
            label = f"the placeholder has 0 elements; {weight.name} has {weight.numel:,}"
        elif use.operator in uses.NDIM_OPERATORS:
            label = f"the placeholder has 1 dimension; {weight.name} is {shape_text(weight.shape)}"
        else:
            label = self.provider(event).seen(context, event)
        source, why = "an empty placeholder", because(FindingCause.SIZE_OF_PLACEHOLDER)
        if own := self.provider(event).size_wording(context, event):
            (source, why), label = own, self.provider(event).seen(context, event)
        advice = self.provider(event).size_advice(context, evidence, "" if reader.user else reader.function)
        if reader.user:
            title = f"the size of {names} was read while partitioned, from {source}"
        else:
            title = f"`{reader.function}` read the size of {names} while partitioned, from {source}"
        return self.make(
            evidence,
            severity,
            title,
            label=label,
            places=uses.places(context, event),
            why=why,
            advice=(advice,),
            minor=severity is Severity.NOTE and not reader.user,
        )
