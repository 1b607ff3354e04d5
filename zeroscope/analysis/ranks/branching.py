"""Finds the branch or the loop of the user's code at which two ranks parted, from the lines that each went on to.

No branch is watched as it runs. The ranks' lines are compared between one collective and the next. Where they differ,
the source tells which statements could have sent one rank to its line and not the other.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.analysis.ranks.matching import Matching
from zeroscope.analysis.ranks.outcomes import outcome
from zeroscope.analysis.ranks.paths import sharded_calls
from zeroscope.analysis.ranks.variables import Variables
from zeroscope.syntax.branches import (
    Guard,
    Loop,
    assignments,
    enclosing,
    follows_from_variables,
    guards,
    head_of,
    start_of,
    variables_in,
)
from zeroscope.syntax.rank_names import names_rank
from zeroscope.syntax.tree import Tree, parse
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import LENGTH, Collective, Event, Kind, Skipped
from zeroscope.trace.run import Run

_MOST_STRETCHES = 50
_MOST_EVENTS = 20_000
"""Of one rank, between two collectives."""


class Line(NamedTuple):
    file: str
    function: str
    number: int


Path = tuple[Line, ...]
"""The user's frames of a stack, outermost first."""


class Choice(NamedTuple):
    """A guard, in one call of its function."""

    callers: Path
    file: str
    guard: Guard

    @property
    def is_loop(self) -> bool:
        return isinstance(self.guard.node, Loop)


class Candidate(NamedTuple):
    choice: Choice
    tree: Tree
    values: tuple[dict[str, str], dict[str, str]]
    """What it tested, on the rank that reached the guarded line and on the other."""

    @property
    def differing(self) -> list[str]:
        ours, theirs = self.values
        return [name for name in ours if theirs.get(name, ours[name]) != ours[name]]

    @property
    def picks_ranks(self) -> bool:
        """The branch is meant to part the ranks, so the fault is the call that depends on it."""
        guard = self.choice.guard
        if not isinstance(guard.node, ast.If) or isinstance(guard.jump, ast.Break | ast.Continue):
            return False
        names = [variable for variable in variables_in(guard.node.test) if isinstance(variable, ast.Name)]
        tests = [value for name in names for value in self.tree.assigned(name) if isinstance(value, ast.Compare)]
        return any(map(names_rank, (guard.node.test, *tests)))

    @property
    def went_the_usual_way(self) -> bool:
        """The other rank's values would have let it through to the guarded line."""
        guard = self.choice.guard
        if not isinstance(guard.node, ast.If | ast.While) or (held := outcome(guard.node.test, self.values[1])) is None:
            return False
        return (held == (guard.arm == 0)) == (guard.jump is None)

    @property
    def is_ruled_out(self) -> bool:
        """All that it depends on is known, and was equal."""
        if (head := head_of(self.choice.guard.node)) is None or self.differing:
            return False
        values = [side.get(ast.unparse(variable), "") for variable in variables_in(head) for side in self.values]
        lengths_decide = isinstance(self.choice.guard.node, ast.For)
        known = all(value and (lengths_decide or not value.startswith(LENGTH)) for value in values)
        return known and follows_from_variables(head)


class Parting(NamedTuple):
    candidates: list[Candidate]
    """The likeliest first."""
    reached: Event
    """The event on the guarded line, which only one of the ranks got to."""
    other_rank: int
    rounds: int = 0
    """Of the likeliest candidate, if that is a loop and they could be counted: those that both ranks ran."""
    in_all: bool = False
    """An outer loop may have started it several times, and the count is of them all."""
    source: Candidate | None = None
    """An earlier branch that sets a differing variable, and that tested differing values itself."""


def _is_after(path: Path, earlier: Path) -> bool:
    for ours, theirs in zip(path, earlier, strict=False):
        if ours != theirs:
            return ours[:2] != theirs[:2] or ours.number > theirs.number
    return len(path) > len(earlier)


class _Search:
    def __init__(self, context: Context, run: Run, ends: tuple[Event, Event], call: Event | None) -> None:
        self._context, self._run, self._ends = context, run, ends
        self._paths: dict[int, Path] = {}
        self._choices: dict[Path, list[Choice]] = {}
        self._variables = {end.rank: Variables(run, end.rank) for end in ends}
        waiting = [end for end in ends if isinstance(end.detail, Collective)]
        self._of_mismatch = {choice for end in (*waiting, call) for choice in self._choices_of(self._path(end))}
        self._decisive = self._of_mismatch
        """Ranks may rightly part where no collective depends on it, so only these choices count."""

    def _path(self, event: Event | None) -> Path:
        return () if event is None else self._path_of(event.stack)

    def _path_of(self, stack: int) -> Path:
        if stack not in self._paths:
            frames = self._context.frames(stack)
            self._paths[stack] = tuple(Line(frame.file, frame.function, frame.line) for frame in frames if frame.user)
        return self._paths[stack]

    def _tree(self, file: str) -> Tree | None:
        return parse(self._run.catalog.sources.get(file, ""))

    def _choices_of(self, path: Path) -> list[Choice]:
        if path not in self._choices:
            self._choices[path] = [
                Choice(path[:depth], line.file, guard)
                for depth, line in enumerate(path)
                if (line.function == "<module>" or not line.function.endswith(">")) and (tree := self._tree(line.file))
                for guard in guards(tree, line.number)
            ]
        return self._choices[path]

    def _events(self, end: Event) -> Any:
        """The positions of the events that tell which lines a rank ran."""
        rank = self._run.rank(end.rank)
        calls = sharded_calls(self._run, end.rank, 0, end.position)
        backward = np.array([getattr(detail, "backward", False) for detail in self._run.catalog.details])
        positions = np.union1d(
            rank.positions(Kind.PHASE, Kind.COLLECTIVE), calls[~backward[rank.rows["detail"][calls]]]
        )
        return positions[(positions <= end.position) & (rank.rows["stack"][positions] >= 0)]

    def stretches(self, matching: Matching, group: int, last: int) -> Iterator[list[tuple[Any, int]]]:
        """Each sort of stretch between two collectives in which the lines differ: a rank's events, and their start."""
        numbers: dict[Path, int] = {}
        sides, sums = [], []
        for end in self._ends:
            events, issued = self._events(end), matching.groups[group].get(end.rank)
            stacks, index = np.unique(self._run.rank(end.rank).rows["stack"][events], return_inverse=True)
            codes = [numbers.setdefault(self._path_of(stack), len(numbers)) for stack in stacks.tolist()]
            total = np.cumsum(np.append(0, np.array([hash((code,)) >> 32 for code in codes], np.int64)[index]))
            own = {} if issued is None else dict(zip(issued.numbers.tolist(), issued.positions.tolist(), strict=True))
            stops = np.searchsorted(events, list(own.values()), side="right").tolist()
            stop_of = {-1: 0} | dict(zip(own, stops, strict=True)) | {last: len(events)}
            spans = {at: (stop_of[at - 1], stop) for at, stop in stop_of.items() if at <= last and at - 1 in stop_of}
            sides.append((events, spans))
            sums.append({at: int(total[stop] - total[start]) for at, (start, stop) in spans.items()})
        firsts: dict[tuple[int, int], int] = {}
        for at in sorted(sums[0].keys() & sums[1].keys()):
            if sums[0][at] != sums[1][at] or at == last:
                firsts.setdefault((sums[0][at], sums[1][at]), at)
        for at in list(firsts.values())[-_MOST_STRETCHES:]:
            yield [(events[: spans[at][1]], spans[at][0]) for events, spans in sides]

    def compare(self, stretch: list[tuple[Any, int]]) -> Parting | None:
        ranks = [self._run.rank(end.rank) for end in self._ends]
        ahead, last = [], list[Event | None]()
        for rank, (events, start) in zip(ranks, stretch, strict=True):
            ahead.append(list(self._run.events(rank, events[start : start + _MOST_EVENTS]))[::-1])
            last.append(next(self._run.events(rank, events[max(start - 1, 0) : start]), None))
        self._decisive = self._of_mismatch | self._of_a_later_round([events[0] for events in ahead if events])
        self._decisive |= {choice for events in ahead for event in events for choice in self._skips_of(event)}
        while ahead[0] or ahead[1]:
            following = [events[-1] if events else None for events in ahead]
            paths = [self._path(event) for event in following]
            if paths[0] == paths[1] and all(ahead):
                last = [events.pop() for events in ahead]
                continue
            sides = [side for side in (0, 1) if ahead[side]]
            side = min(sides, key=lambda side: self._distance(self._path(last[side]), paths[side]))
            reached = ahead[side].pop()
            if self._path(last[0]) != self._path(last[1]):
                continue  # They had parted before, and have not met again.
            if candidates := self._candidates(reached, paths[1 - side], last[side], last[1 - side]):
                earlier = stretch[side][0]
                rounds = self._rounds(candidates[0].choice, reached, earlier[earlier < reached.position])
                source = self._source(candidates[0], reached.rank, last[side], last[1 - side])
                return Parting(candidates, reached, self._ends[1 - side].rank, *rounds, source)
        return None

    def _of_a_later_round(self, ends: list[Event]) -> set[Choice]:
        """A rank that skips a collective in the mismatch's loop pairs it with its own of the next round."""
        paths = set(map(self._path, ends))
        choices = set(self._choices_of(paths.pop())) if len(ends) == 2 and len(paths) == 1 else set()
        return choices if any(choice.is_loop for choice in choices & self._of_mismatch) else set()

    def _skips_of(self, event: Event) -> list[Choice]:
        """Each `continue` that skips a collective of both ranks in the mismatch's loop. It may be of another group."""
        members = self._run.catalog.groups[event.detail.group].ranks if isinstance(event.detail, Collective) else ()
        choices = self._choices_of(self._path(event)) if all(end.rank in members for end in self._ends) else []
        is_in_loop = any(choice.is_loop and choice in self._of_mismatch for choice in choices)
        return [choice for choice in choices if is_in_loop and isinstance(choice.guard.jump, ast.Continue)]

    def _shared_loops(self, start: Path, path: Path) -> list[Choice]:
        return [choice for choice in self._choices_of(path) if choice.is_loop and choice in self._choices_of(start)]

    def _distance(self, start: Path, path: Path) -> tuple[int, bool, list[int]]:
        """It sorts lines in the order in which a rank comes to them from `start`."""
        return -len(self._shared_loops(start, path)), not _is_after(path, start), [line.number for line in path]

    def _on_the_way(self, start: Path, path: Path, other: Path) -> Iterator[Choice]:
        """The guards of `path` that a rank meets after `start`, and that can send it to `other` instead."""
        loops, goes_round = self._shared_loops(start, path), not _is_after(path, start)
        ours, theirs = self._distance(start, path)[:2], self._distance(start, other)[:2]
        meets_them_too = ours == theirs or (goes_round and _is_after(other, start))
        for choice in self._choices_of(path):
            node, depth = choice.guard.node, len(choice.callers)
            if choice not in self._decisive or (
                choice in self._choices_of(other) and (meets_them_too or choice.is_loop)
            ):
                continue
            end = (node.end_lineno or 0) if isinstance(node, ast.ExceptHandler) else node.lineno
            head = (*choice.callers, path[depth]._replace(number=end))
            is_ahead = _is_after(head, start) or (head == start and not choice.is_loop)
            is_passed = not _is_after((*head[:-1], head[-1]._replace(number=self._start(choice))), path)
            if not goes_round:
                met = is_ahead and is_passed
            else:
                inside = loops[-1:] and loops[-1] in self._choices_of(head)
                met = choice in loops or bool(inside and (is_passed or is_ahead))
            if met:
                yield choice

    def _start(self, choice: Choice) -> int:
        tree = self._tree(choice.file)
        assert tree is not None
        return start_of(tree, choice.guard)

    def _may_be_one_call(self, event: Event, start: Path) -> bool:
        """A library that is called once can come to the same line of the user's many times."""
        frames, path = self._context.frames(event.stack), self._path(event)
        below = frames[max((at for at, frame in enumerate(frames) if frame.user), default=-1) + 1 :]
        for_a_system = isinstance(event.detail, Collective) and bool(event.detail.purpose)
        return start[: len(path)] == path and (for_a_system or not all(map(_runs_once, below)))

    def _judged(self, choice: Choice, rank: int, last: Event | None, others_last: Event | None) -> Candidate:
        tree, callers = self._tree(choice.file), tuple(line.number for line in choice.callers)
        assert tree is not None
        other = next(end.rank for end in self._ends if end.rank != rank)
        ours, theirs = (
            self._variables[who].tested(tree, choice.guard, callers, event.position if event else -1, who == rank)
            for who, event in ((rank, last), (other, others_last))
        )
        return Candidate(choice, tree, (ours, theirs))

    def _candidates(
        self, reached: Event, other: Path, last: Event | None, others_last: Event | None
    ) -> list[Candidate]:
        start = self._path(last)
        choices = list(self._on_the_way(start, self._path(reached), other))
        found = [self._judged(choice, reached.rank, last, others_last) for choice in reversed(choices)]
        untaken = {one.choice.guard.jump for one in found if one.went_the_usual_way} - {None}
        found = [one for one in found if not (one.is_ruled_out or one.went_the_usual_way)]
        found = [one for one in found if one.choice.guard.jump not in untaken]
        # A rank that left a loop is seen in it again only if something has started the loop anew.
        left = [one for one in found if isinstance(one.choice.guard.jump, ast.Break | ast.Return)]
        restarts = [one for one in left if one.choice in self._choices_of(other)]
        found = [one for one in found if one not in restarts] or found
        if self._may_be_one_call(reached, start):
            found = [candidate for candidate in found if candidate.choice.is_loop and candidate.differing]
        # Lengths that differ must part the ranks. Other values may differ and still give one answer.
        if counted := [one for one in found if one.differing and isinstance(one.choice.guard.node, ast.For)]:
            return counted[:1]
        if picking := [one for one in found if one.picks_ranks and one.choice.guard.jump is None]:
            return picking[-1:]

        def was_entered(choice: Choice) -> bool:
            """The other rank is known to have been in that function. A decorator may have kept it out."""
            depth = len(choice.callers)
            return any(
                len(path) > depth and path[:depth] == choice.callers for path in (other, self._path(others_last))
            )

        found = [one for one in found if one.differing or was_entered(one.choice) or not one.choice.is_loop]
        return sorted(found, key=lambda one: (not one.differing, not was_entered(one.choice), one.choice.is_loop))

    def _rounds(self, choice: Choice, reached: Event, earlier: Any) -> tuple[int, bool]:
        """0 unless each round ran the line once. A line outside the loop shows where the rounds began."""
        around = [one for one in self._choices_of(self._path(reached)) if one.guard.jump is None]
        loops = [one for one in around if one.is_loop]
        is_cut = self._run.about.light or any(isinstance(detail, Skipped) for detail in self._run.catalog.details)
        if not choice.is_loop or around[-1] != choice or is_cut or self._may_be_one_call(reached, self._path(reached)):
            return 0, False
        rows = self._run.rank(reached.rank).rows[earlier]
        outside = [
            stack for stack in np.unique(rows["stack"]).tolist() if choice not in self._choices_of(self._path_of(stack))
        ]
        began = int(np.flatnonzero(np.isin(rows["stack"], outside)).max(initial=-1))
        before = self._path_of(int(rows["stack"][began])) if began >= 0 else ()
        rows = rows[began + 1 :]
        rounds = int(((rows["stack"] == reached.stack) & (rows["kind"] == reached.kind)).sum())
        return rounds, len(loops) > 1 and loops[-2] not in self._choices_of(before)

    def _source(self, found: Candidate, rank: int, last: Event | None, others_last: Event | None) -> Candidate | None:
        node, tree = found.choice.guard.node, found.tree
        differing = [variable for variable in variables_in(head_of(node)) if ast.unparse(variable) in found.differing]
        stores = [line for variable in differing for line in assignments(tree, node.lineno, variable)]
        branches = [guard for line in stores for guard in enclosing(tree, line) if isinstance(guard.node, ast.If)]
        earlier = [guard for guard in branches if node.lineno > (guard.node.end_lineno or 0)]
        judged = (self._judged(found.choice._replace(guard=guard), rank, last, others_last) for guard in earlier)
        return next((candidate for candidate in judged if candidate.differing), None)


def _runs_once(frame: Frame) -> bool:
    return frame.is_in("torch", "deepspeed")


def find_parting(
    context: Context, run: Run, matching: Matching, ends: tuple[Event, Event], call: Event | None
) -> Parting | None:
    """`ends` are two ranks' events where their collectives no longer match. The first is a collective.

    `call` is an earlier call of a module that only one of them made, if there is one.
    """
    collective = ends[0].detail
    if not isinstance(collective, Collective) or run.about.outside or ends[0].rank == ends[1].rank:
        return None
    search = _Search(context, run, ends, call)
    return next(filter(None, map(search.compare, search.stretches(matching, collective.group, ends[0].subject))), None)
