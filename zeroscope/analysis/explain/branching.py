"""Words for the branch or the loop at which ranks parted, and the advice that fits it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.ranks.branching import Candidate, Parting
from zeroscope.formatting import counted
from zeroscope.syntax.branches import head_of
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import HIDDEN_TEXT, LENGTH, Collective
from zeroscope.trace.verdict import Advice, Moment, Place

_MOST_VALUES = 3
_MOST_ALTERNATIVES = 2
_LONGEST_TEST = 200
_ON_THE_GPU = "Under NCCL, make the tensor on the GPU:"


def _shown(value: str) -> str:
    return f"of length {value.removeprefix(LENGTH)}" if value.startswith(LENGTH) else value


class Story:
    def __init__(self, context: Context, parting: Parting) -> None:
        self._context, self._parting, self._best = context, parting, parting.candidates[0]
        self._ranks = (parting.reached.rank, parting.other_rank)
        self.step = parting.reached.step
        self.picks_ranks = self._best.picks_ranks
        jump = self._best.choice.guard.jump
        self._others = [one for one in parting.candidates[1:] if jump is None or one.choice.guard.jump is not jump]
        """The branches around one jump are one way of parting."""

    def _stack(self, candidate: Candidate) -> tuple[Frame, ...]:
        frames = self._context.frames(self._parting.reached.stack)
        at = [at for at, frame in enumerate(frames) if frame.user][len(candidate.choice.callers)]
        head = head_of(candidate.choice.guard.node)
        line = (head or candidate.choice.guard.node).lineno
        text = "".join(self._context.catalog.sources[frames[at].file].split("\n")[line - 1 : line]).rstrip()
        start = end = 0
        if head is not None:  # The tree counts columns in bytes.
            stop = head.end_col_offset if head.end_lineno == line else None
            encoded = text.encode(errors="replace")
            start, end = (len(encoded[:column].decode(errors="ignore")) for column in (head.col_offset, stop))
        return (*frames[:at], structs.replace(frames[at], line=line, text=text, column=start, end_column=end))

    @property
    def stack(self) -> tuple[Frame, ...]:
        """It ends at the branch or the loop."""
        return self._stack(self._best)

    def _values(self, candidate: Candidate) -> list[str]:
        ours, theirs = candidate.values
        told = []
        for name in candidate.differing:
            if any(side[name].startswith(HIDDEN_TEXT) for side in candidate.values):
                told.append(f"`{name}` differs")
            else:
                pairs = sorted(zip(self._ranks, (ours[name], theirs[name]), strict=True))
                told.append(f"`{name}` is " + " and ".join(f"{_shown(value)} on rank {rank}" for rank, value in pairs))
        for rank, side, other in zip(self._ranks, (ours, theirs), (theirs, ours), strict=True):
            alone = [name for name in side if name not in other and not side[name].startswith(HIDDEN_TEXT)]
            told += [f"`{name}` is {_shown(side[name])} on rank {rank}" for name in alone if not candidate.differing]
        return told[:_MOST_VALUES]

    def _deed(self, candidate: Candidate, is_sure: bool) -> str:
        guard, (ours, theirs) = candidate.choice.guard, (f"rank {rank}" for rank in self._ranks)
        if candidate.choice.is_loop:
            rounds = self._parting.rounds if candidate is self._best else 0
            when = f" after {counted(rounds, 'round')}{' in all' * self._parting.in_all}" if rounds else ""
            return f"{theirs} {'left' if is_sure else 'may have left'} this loop{when}, and {ours} went on"
        took = "took" if is_sure else "may have taken"
        if guard.jump is not None:
            jump = type(guard.jump).__name__.lower()
            return f"{theirs} {took} the `{jump}` on line {guard.jump.lineno}, and {ours} did not"
        arm = "the `else` of " if isinstance(guard.node, ast.If) and guard.arm else ""
        return f"{ours} {took} {arm}this branch, and {theirs} did not"

    def _text(self, candidate: Candidate) -> str:
        deed = self._deed(candidate, not self._others)
        return f"{deed}: {'; '.join(values)}" if (values := self._values(candidate)) else deed

    @property
    def label(self) -> str:
        return self._text(self._best)

    def places(self, last_step: int) -> Iterator[Place]:
        """`last_step` is that of the collective which did not match."""
        reached = self._parting.reached
        moment = Moment(*reached[:2])
        if self.picks_ranks:
            yield Place("paths parted", self.label, self.stack[-1], moment)
        elif self.step < last_step:
            yield Place(
                "went on", f"rank {reached.rank}, in step {self.step}", self._context.site(reached.stack), moment
            )
        for candidate in self._others[:_MOST_ALTERNATIVES]:
            yield Place("or", self._text(candidate), self._stack(candidate)[-1], moment)
        if (source := self._parting.source) is not None:
            text = f"in a branch where {'; '.join(self._values(source))}"
            yield Place("set", text, self._stack(source)[-1], moment)

    def advice(self) -> tuple[Advice, ...]:
        """Empty where the branch itself is not what has to change."""
        node, jump = self._best.choice.guard.node, self._best.choice.guard.jump
        if self.picks_ranks or not isinstance(node, ast.If | ast.While | ast.For):
            return ()
        if (source := self._parting.source) is not None:
            names = " and ".join(f"`{name}`" for name in source.differing)
            return (
                Advice(
                    f"Have every rank take the same way at line {source.choice.guard.node.lineno}: make {names} the "
                    "same on all, as by sending rank 0's with `dist.broadcast_object_list`."
                ),
            )
        if isinstance(node, ast.For):
            return (
                Advice(
                    "Give every rank the same number of batches, as `DistributedSampler` does, and after a resume the "
                    "same first step. Or have all ranks stop at the smallest number of rounds, which this leaves in "
                    f"`count`. {_ON_THE_GPU}",
                    "count = torch.tensor(own_rounds)\ndist.all_reduce(count, op=dist.ReduceOp.MIN)",
                ),
            )
        outer = (one.choice for one in self._parting.candidates[1:] if not one.choice.is_loop)
        if jump is not None and any(choice.guard.jump is jump for choice in outer):
            return (
                Advice(
                    f"Make the decision to skip or stop on all ranks together. On line {jump.lineno}, only set "
                    f"`wanted`. Then decide after the branches around it, where every rank comes. {_ON_THE_GPU}",
                    "flag = torch.tensor(int(wanted))\ndist.all_reduce(flag, op=dist.ReduceOp.MAX)\n"
                    f"if flag:\n    {ast.unparse(jump)}",
                ),
            )
        if any(not one.choice.is_loop for one in self._others):  # Not every rank may get as far as this test.
            return (Advice("Make each decision to skip, to stop or to take these branches on all ranks together."),)
        test = ast.unparse(node.test)
        # A jump is taken if any rank wants it, and work is done only if all do.
        wants_any = (jump is not None) != (self._best.choice.guard.arm == 1)
        vote = (
            f"flag = torch.tensor(int(bool({test if len(test) <= _LONGEST_TEST else '...'})))\n"
            f"dist.all_reduce(flag, op=dist.ReduceOp.{'MAX' if wants_any else 'MIN'})\n"
        )
        if isinstance(node, ast.While):
            code = "while True:\n" + "".join(
                f"    {line}\n" for line in (*vote.splitlines(), "if not flag:", "    break")
            )
        else:
            code = f"{vote}if flag:"
        what = "to skip or stop" if jump is not None or self._best.choice.is_loop else "to take this branch"
        together = Advice(f"Make the decision {what} on all ranks together. {_ON_THE_GPU}", code.rstrip())
        detail = self._parting.reached.detail
        if isinstance(detail, Collective) and not detail.purpose and detail.numel and isinstance(node, ast.If):
            return together, Advice("Or have every rank reach the collective, with zeros if it has nothing to add.")
        return (together,)
