"""`placeholder-shape`: the size of a placeholder was taken for the weight's."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis import story
from zeroscope.analysis.consequences import speaks_of_sizes
from zeroscope.analysis.rule import Claim, Evidence, Lesson, Rule, Tally, is_allowed
from zeroscope.analysis.scene import Scene
from zeroscope.analysis.sizes import Sizes, is_only_looking
from zeroscope.analysis.words import names_text, shape_text
from zeroscope.trace.events import Access, Event, Use
from zeroscope.trace.verdict import Advice, Severity

_NUMEL = ("numel", "nelement", "nbytes")
_NDIM = ("ndim", "dim", "ndimension")


def true_size(scene: Scene, evidence: Evidence) -> Advice:
    operator = story.use_of(evidence.first).operator
    weight = story.expression(scene, evidence) if len(evidence.weights) == 1 else "p"
    if operator in _NUMEL:
        code = f"{weight}.ds_numel"
    elif operator in _NDIM:
        code = f"len({weight}.ds_shape)"
    elif operator.endswith("_like"):
        code = f"{weight}.new_zeros({weight}.ds_shape)"
    else:
        code = f"{weight}.ds_shape{'[0]' if operator == '__len__' else ''}"
    return Advice("A size needs no gather. DeepSpeed keeps the true one on the weight:", code)


class PlaceholderShape(Rule):
    lesson = Lesson(
        "placeholder-shape",
        "`shape`, `numel`, `ndim` or `len` of a placeholder was taken for the weight's",
        "A partitioned weight has shape [0], no elements and one dimension. Code that reads a vocabulary size from it, "
        "counts parameters or sorts weights by `ndim` for weight decay gets an answer, and the answer is wrong.\n\n"
        "The true size is in `ds_shape` and `ds_numel`, and reading them takes no collective. A reader that goes on "
        "to ask for one of them is not reported. A read that stays inside a library is a note, unless an exception "
        "follows from it.",
        wrong="classes = model.head.weight.shape[0]  # 0",
        right="classes = model.head.weight.ds_shape[0]",
        messages=("the shape in current model is torch.Size([0])", "ZeroDivisionError: division by zero"),
    )

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._sizes = Sizes(scene)

    def see(self, event: Event) -> bool:
        use = event.detail
        if isinstance(use, Use) and use.access is Access.ASK:
            self._sizes.ask(event)
        elif isinstance(use, Use) and use.access is Access.SHAPE and story.is_empty(use):
            if self.scene.innermost(event.stack).user or not self.scene.weight(event).replaced:
                self._sizes.read(event)
            return True
        return False

    def claims(self) -> Iterator[Claim]:
        scene, lots = self.scene, Tally()
        for evidence in self._sizes.unaware():
            event, reader = evidence.first, scene.innermost(evidence.first.stack)
            if any(self._raises(last) for last in evidence.lasts.values()):
                severity = Severity.ERROR
            else:
                severity = Severity.WARNING if reader.user and not is_only_looking(reader) else Severity.NOTE
            place = reader.user if severity is Severity.NOTE else scene.line(event.stack)
            lots[severity, scene.weight(event).model, is_allowed(event), place].absorb(evidence)
        for key, evidence in lots.items():
            assert isinstance(key, tuple)
            yield self._claim(evidence, key[0])

    def _raises(self, read: Event) -> bool:
        """The rank's exception came from the function that read the size, or from one close by."""
        if read.rank not in self.scene.raised:
            return False
        event, raised = self.scene.raised[read.rank]
        ours, theirs = self.scene.frames(read.stack), self.scene.frames(event.stack)
        if event.step != read.step or self.scene.line(read.stack) not in [(one.file, one.line) for one in theirs]:
            return False
        if (
            ours
            and theirs
            and (ours[-1].file, ours[-1].line) == (theirs[-1].file, theirs[-1].line)
            and not ours[-1].user
        ):
            return True
        # A traceback starts at the program, and a stack may start further out.
        ours = ours[next((i for i, frame in enumerate(ours) if frame.function == theirs[0].function), 0) :]
        pairs = zip(ours, theirs, strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if (a.file, a.function) != (b.file, b.function)), len(ours))
        return shared >= min(len(ours), len(theirs)) - 1 and speaks_of_sizes(raised)

    def _claim(self, evidence: Evidence, severity: Severity) -> Claim:
        scene, event = self.scene, evidence.first
        use, weight, reader = story.use_of(event), scene.weight(event), scene.innermost(event.stack)
        names = names_text(self.names(evidence))
        if use.operator in _NUMEL:
            label = f"the placeholder has 0 elements; {weight.name} has {weight.numel:,}"
        elif use.operator in _NDIM:
            label = f"the placeholder has 1 dimension; {weight.name} is {shape_text(weight.shape)}"
        else:
            label = story.seen(scene, event)
        advice = true_size(scene, evidence)
        if reader.user:
            title = f"the size of {names} was read from the placeholder"
        else:
            title = f"`{reader.function}` read the size of {names} from the placeholder"
            advice = Advice(
                f"`{reader.function}` does not know of placeholders. Call it inside a gather, on every rank, "
                "with `modifier_rank=0` if it changes the weights:",
                story.gathered(scene, evidence),
            )
        return self.make(
            evidence,
            severity,
            title,
            label=label,
            places=story.places(scene, event),
            why="reading a size gathers nothing, and the placeholder answers for itself",
            advice=(advice,),
        )
