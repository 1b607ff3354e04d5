"""`Live`: inspects the paused ranks of a run, and steps or resumes them."""

from __future__ import annotations

import ast
import contextlib
import math
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from numpy.typing import NDArray

from zeroscope.api import shell
from zeroscope.api.display.screen import Screen
from zeroscope.api.follow import follow
from zeroscope.api.peek import MOST_VALUES, Index, NoSuchPart, Summary, assemble, find, select, thin_out
from zeroscope.api.position import Position
from zeroscope.api.pull import join
from zeroscope.api.trace import Trace
from zeroscope.api.weight_state import WeightState, weight_state
from zeroscope.capture.peek import Absence, Piece, Selection
from zeroscope.errors import LaunchError, LiveError
from zeroscope.formatting import ranks_text, shape_text
from zeroscope.launch.debug.pulled import Pulled
from zeroscope.launch.process.messages import Answer
from zeroscope.launch.program.cell_names import definitions_in, make_cell
from zeroscope.launch.supervisor.progress import Progress
from zeroscope.launch.supervisor.supervisor import Stage as Stage
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.catalog import Parameter
from zeroscope.trace.run import Run

STEPS = ("event", "module", "out", "step")
_SILENT_SECONDS = 20
"""A rank that takes longer than this to send its stack is stopped, or is in code that holds the GIL."""
_PATIENT_SECONDS = 5
"""A step waits so long for an expression to end, as a panel evaluates its pins at every pause."""
Ranks = int | Iterable[int] | None


class Live:
    """A run that is under way. Looking at it changes nothing in it."""

    def __init__(self, supervisor: Supervisor, screen: Screen, analyze: Callable[[Run], Trace] = Trace) -> None:
        self.supervisor, self._screen, self._analyze = supervisor, screen, analyze
        self.give_up = threading.Event()
        """Set from another thread, it interrupts the expression that is being evaluated."""
        self._stuck = ""
        self._evaluating = 0

    @property
    def paused(self) -> bool:
        return self.supervisor.stage is Stage.PAUSED

    @property
    def ended(self) -> bool:
        """The program is over. A session's ranks may be waiting for the next cell."""
        return self.supervisor.stage in (Stage.OVER, Stage.IDLE)

    @property
    def missed(self) -> list[str]:
        """After the end: a sentence for each breakpoint that never paused the run."""
        return self.supervisor.pauses.missed()

    @property
    def trace(self) -> Trace:
        """What has been recorded so far, and what it shows."""
        return self._analyze(self.supervisor.snapshot())

    def _chosen(self, ranks: Ranks) -> list[Progress]:
        everyone = self.supervisor.workers.ranks
        numbers = range(len(everyone)) if ranks is None else [ranks] if isinstance(ranks, int) else list(ranks)
        if wrong := [number for number in numbers if number not in range(len(everyone))]:
            raise LiveError(f"there is no rank {wrong[0]!r}; this run has {ranks_text(range(len(everyone)))}")
        return [everyone[number] for number in numbers]

    def _ask(self, ranks: list[Progress], *question: Any, timeout: float | None = None) -> list[Answer]:
        if self.supervisor.stage is Stage.OVER:
            raise LiveError("the run is over and its ranks are gone; its `trace` remains")
        if self.supervisor.stage not in (Stage.PAUSED, Stage.IDLE):
            raise LiveError("the ranks are running; pause them first")
        pauses, deadline = (
            self.supervisor.pauses,
            time.monotonic() + (math.inf if timeout is None else timeout),
        )
        self.give_up.clear()
        number = pauses.ask(dict.fromkeys(ranks), *question)
        try:
            while not (whole := pauses.answered(number, ranks, 0.1)):
                if self.give_up.is_set() or time.monotonic() >= deadline:
                    break
        except KeyboardInterrupt:
            whole = False
        if not whole:
            pauses.abandon(number, ranks)
            pauses.answered(number, ranks, 2)
        answers = pauses.collect(number)
        if not whole:
            self._tell_of_interruption(ranks, answers)
        return [answers.get(rank.rank, Answer(number, error="the rank is gone")) for rank in ranks]

    def _tell_of_interruption(self, ranks: list[Progress], answers: dict[int, Answer]) -> None:
        silent = [rank.rank for rank in ranks if rank.rank not in answers and not rank.exited]
        if stuck := [rank for rank, answer in answers.items() if answer.in_collective]:
            self._stuck = f"an expression was interrupted inside a collective on {ranks_text(stuck)}"
            raise LiveError(
                f"{self._stuck}. The run cannot go on, as that collective would pair with the next one on "
                "the other ranks. You can still look at the ranks, and stop the run."
            )
        if silent:
            raise LiveError(
                f"interrupted, with no answer from {ranks_text(silent)}. The run can go on once it answers."
            )
        if left := [rank for rank, answer in answers.items() if answer.abandoned]:
            raise LiveError(f"the expression was interrupted on {ranks_text(left)}. The run can go on.")

    def _values(self, ranks: list[Progress], *question: Any, timeout: float | None = None) -> list[Any]:
        answers = self._ask(ranks, *question, timeout=timeout)
        errors: dict[str, list[int]] = {}
        for rank, answer in zip(ranks, answers, strict=True):
            if answer.error:
                errors.setdefault(answer.error, []).append(rank.rank)
        if errors:
            raise LiveError("; ".join(f"{ranks_text(numbers)}: {error}" for error, numbers in errors.items()))
        return [answer.value for answer in answers]

    def _present(self) -> list[Progress]:
        return [rank for rank in self._chosen(None) if not rank.exited and not rank.stopped_since]

    def where(self) -> list[Position]:
        """Each rank's state, why it is in it, and its stack."""
        asked = [rank for rank in self._present() if rank.running] if self.paused else []
        stacks = dict(zip(asked, self._values(asked, "stack", timeout=_SILENT_SECONDS), strict=True)) if asked else {}
        found = []
        for rank in self._chosen(None):
            state, reason = ("waiting", f"in {rank.collective}") if rank.collective else ("running", "")
            if rank.ended is not None:
                state, reason = (
                    "failed" if rank.failed else "finished",
                    rank.ended.traceback.strip().rpartition("\n")[2],
                )
            elif rank.exited is not None:
                state, reason = "gone", ""
            elif rank.paused is not None:
                state, reason = "paused", rank.paused.reason
            found.append(Position(rank.rank, state, reason, rank.step, str(rank.phase), stacks.get(rank, ())))
        return found

    def locals(self, rank: int = 0, frame: int | None = None) -> dict[str, str]:
        """The variables of a frame, each in a line. `frame` indexes the stack; the default is the user's innermost."""
        variables: dict[str, str] = self._values(self._chosen(rank), "variables", frame)[0]
        return variables

    @contextlib.contextmanager
    def _expression(self, text: str, ranks: list[Progress], frame: int | None) -> Iterator[tuple[Any, ...]]:
        """Yields what the ranks need to evaluate the expression. They cannot be resumed meanwhile."""
        namespace, definitions = getattr(shell.current_shell(), "user_ns", {}), b""
        with self.supervisor.changed:
            self._evaluating += 1
        try:
            if wanted := definitions_in(text, namespace):
                known = {name for answer in self._ask(ranks, "names", frame) for name in answer.value or ()}
                others = {name.id for name in ast.walk(ast.parse(text.strip())) if isinstance(name, ast.Name)} - wanted
                cell, *_ = make_cell("<expression>", text.strip(), namespace, shell.cell_name, known | others)
                definitions = cell.pickled.data
            yield text, frame, definitions
        except LaunchError as error:
            raise LiveError(str(error)) from None
        finally:
            with self.supervisor.changed:
                self._evaluating -= 1
                self.supervisor.changed.notify_all()

    def eval(
        self, expression: str, ranks: Ranks = None, *, frame: int | None = None, timeout: float | None = None
    ) -> list[Any]:
        """An expression's value on each rank. Tensors become NumPy arrays, and unpicklable values a description."""
        chosen = self._chosen(ranks)
        with self._expression(expression, chosen, frame) as arguments:
            values = self._values(chosen, "value", *arguments, timeout=timeout)
        return [pickle.loads(value) for value in values]

    def pull(self, expression: str) -> dict[int, Any]:
        """By rank, for those that know its names. Sharded tensors come whole, and an unpicklable value is an error."""
        ranks = self._chosen(None)
        with self._expression(expression, ranks, None) as arguments:
            answers = self._values(ranks, "whole_value", *arguments)
        if not (sent := {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, Pulled)}):
            raise LiveError(f"{ranks_text(range(len(ranks)))}: {answers[0]}")
        weights = {weight.key: weight for _, weight in self.weights()}
        return join(sent, lambda name: self._fetch(weights[name.key], name.part))

    def session_names(self) -> tuple[set[str], set[str]]:
        """The variables that cells have bound on any rank, and the notebook's variables that no rank has rebound."""
        own, received = zip(*self._values(self._chosen(None), "session_names"), strict=True)
        return set.union(*own), set.intersection(*received)

    def show(self, expression: str, ranks: Ranks = None, *, frame: int | None = None) -> dict[int, str]:
        """An expression's value, or its error, on each rank as text, with tensors summarised."""
        chosen = self._chosen(ranks)
        with self._expression(expression, chosen, frame) as arguments:
            answers = self._ask(chosen, "show", *arguments)
        return {rank.rank: answer.error or answer.value for rank, answer in zip(chosen, answers, strict=True)}

    def show_pinned(self, expression: str) -> tuple[dict[int, str], bool]:
        """As `show`, in brief, and whether it called a module or started a collective on some rank."""
        ranks = self._present()
        with self._expression(expression, ranks, None) as arguments:
            answers = dict(zip(ranks, self._values(ranks, "pinned", *arguments), strict=True))
        return {rank.rank: text for rank, (text, _) in answers.items()}, any(acted for _, acted in answers.values())

    def weights(self) -> list[tuple[str, Parameter]]:
        """Every weight that the ranks have now, with its model's label."""
        found = [entry for entries in self._values(self._present(), "weights") for entry in entries]
        return list({weight.key: (model, weight) for model, weight in found}.values())

    def _pieces(
        self, weight: Parameter, part: str, selection: Selection, summarised: Selection | None = None
    ) -> dict[int, Piece]:
        ranks = self._present()
        answers = self._values(ranks, "piece", weight.key, part, selection, summarised)
        pieces = {rank.rank: piece for rank, piece in zip(ranks, answers, strict=True) if isinstance(piece, Piece)}
        if not pieces:
            raise NoSuchPart(weight.name, part, [answer for answer in answers if isinstance(answer, Absence)])
        return pieces

    def peek(self, name: str, part: str = "weight", index: Index | None = None) -> NDArray[Any]:
        """A weight in its full shape, or its `grad`, `master` copy or an optimizer state such as `exp_avg`.

        `index` takes a part of it, as in `index=np.s_[:8, 100:200]`; only that part leaves the ranks.
        """
        return self._fetch(find(name, self.weights()), part, index)

    def _fetch(self, weight: Parameter, part: str = "weight", index: Index | None = None) -> NDArray[Any]:
        name, (selection, shape) = weight.name, select(weight.shape, index)
        if math.prod(shape) > MOST_VALUES:
            raise LiveError(
                f"{name} is {shape_text(shape)}, too large to fetch whole; give an `index`, or use `summary`"
            )
        pieces = self._pieces(weight, part, selection)
        values, owners = assemble(pieces, selection)
        if (owners < 0).any():
            absent = [rank.rank for rank in self._chosen(None) if rank.rank not in pieces]
            raise LiveError(f"the {part} of {name} is not whole: {ranks_text(absent)} sent no shard of it")
        return values.reshape(shape)

    def summary(self, name: str, part: str = "weight", index: Index | None = None) -> Summary:
        """Statistics that the ranks compute on their shards, and a heat map. It suits a weight of any size."""
        weight = find(name, self.weights())
        selection = thin_out(covered := select(weight.shape, index)[0])
        pieces = self._pieces(weight, part, selection, covered)
        shards = {
            rank: (piece.extent, piece.statistics) for rank, piece in pieces.items() if piece.statistics is not None
        }
        return Summary(weight.name, part, weight, shards, selection, *assemble(pieces, selection), covered)

    def state(self, name: str) -> list[WeightState]:
        """On each rank that has the weight: whether it is gathered, and what holds it so."""
        weight, ranks = find(name, self.weights()), self._present()
        answers = zip(ranks, self._values(ranks, "holding", weight.key), strict=True)
        return [weight_state(rank.rank, weight, holding) for rank, holding in answers if holding is not None]

    def release(self, how: str) -> None:
        """Let the ranks go without waiting for them: `continue`, `finish`, or one of `step`'s."""
        if self._stuck:
            raise LiveError(f"the run cannot go on, because {self._stuck}; stop it")
        if self.ended:
            raise LiveError("the program has ended; its `trace` remains")
        with self.supervisor.changed:
            if not self.supervisor.changed.wait_for(lambda: not self._evaluating, _PATIENT_SECONDS):
                raise LiveError("an expression is still being evaluated; wait for it, or interrupt it")
            self.supervisor.resume(how)

    def _move(self, how: str) -> list[Position]:
        self.release(how)
        follow(self.supervisor, self._screen, on_interrupt=self.supervisor.pause)
        return self.where()

    def step(self, to: str = "event") -> list[Position]:
        """Go on to the next `event`, into the next `module`, `out` of this one, or to the next training `step`."""
        if to not in STEPS:
            raise LiveError(f"step goes to one of {', '.join(STEPS)}, not {to!r}")
        return self._move(to)

    def resume(self) -> list[Position]:
        """Go on to the next breakpoint, or the end. An interrupt pauses the ranks."""
        return self._move("continue")

    def finish(self) -> Trace:
        """Run to the end, past all breakpoints."""
        while not self.ended:
            self.release("finish")
            follow(self.supervisor, self._screen)
        return self.trace

    def stop(self) -> Trace:
        """End the ranks where they are."""
        self.supervisor.stop()
        follow(self.supervisor, self._screen)
        return self.trace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.supervisor.stop()

    def __repr__(self) -> str:
        return f"<Live: {ranks_text(range(self.supervisor.about.world_size))}, {self.supervisor.stage.name.lower()}>"
