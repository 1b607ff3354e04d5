"""`zeroscope.fix`, and the `Fix` that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from zeroscope.api.display.screen import Screen
from zeroscope.api.fixing.search import Search, serious
from zeroscope.api.fixing.sources import SourceFile, is_cell, write_all
from zeroscope.api.fixing.trials import Trials
from zeroscope.api.rehearse import Rehearser
from zeroscope.api.run import plan_for
from zeroscope.api.trace import Trace
from zeroscope.errors import LaunchError
from zeroscope.launch.plan import Plan
from zeroscope.launch.process.private_folder import PrivateFolder
from zeroscope.report.pieces.patch import render
from zeroscope.trace.edits import FixOutcome, Patch
from zeroscope.trace.hunks import hunks_between, unified

_AROUND = 3
_MOST_REASONS = 6


class Fix:
    """What came of a search for a patch. `print` gives the diff and what was proven."""

    def __init__(self, trace: Trace, patch: Patch, texts: Mapping[str, str], trials: Trials) -> None:
        self.trace = Trace(replace(trace.run, about=structs.replace(trace.run.about, patch=patch)), trace.verdict)
        """The run of the original program. Its reports end with the patch."""
        self.patch = patch
        self.texts = dict(texts)
        """The whole new text of each file or cell that the patch changes."""
        self.originals = {name: trials.originals[name] for name in texts}
        self._files: dict[str, SourceFile] = trials.files

    @property
    def outcome(self) -> FixOutcome:
        """`proven`, `runs clean`, `declined` or `nothing to fix`."""
        return self.patch.outcome

    @property
    def diff(self) -> str:
        """For `git apply`. Empty if there is no patch."""
        return unified(self.patch.hunks)

    def write(self) -> list[str]:
        """Apply the patch, and return the names of its files. If one has changed since it was run, none is written."""
        if self.outcome is FixOutcome.DECLINED:
            raise LaunchError(f"there is no patch to write: {self.patch.not_shown[0]}")
        files = sorted(name for name in self.texts if not is_cell(name))
        if self.texts and not files:
            raise LaunchError("the patch changes only cells, and a cell is no file")
        write_all({self._files[name]: self.texts[name] for name in files})
        return files

    def __str__(self) -> str:
        return render(self.patch)

    def __repr__(self) -> str:
        return f"<Fix: {self.outcome}{''.join(f'; {title}' for title in self.patch.titles)}>"

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, Any]:
        return self.trace._repr_mimebundle_()


class SearchInterrupted(KeyboardInterrupt):
    def __init__(self, original: Trace) -> None:
        self.original = original
        """The run of the program as it is, which had ended by then."""


def _without_findings(trace: Trace) -> Patch:
    if trace.verdict.failed:
        ending = trace.run.about.ending
        return Patch(FixOutcome.DECLINED, not_shown=(f"the run failed ({ending}), and no finding says where",))
    return Patch(FixOutcome.NOTHING_TO_FIX, not_shown=trace.verdict.unseen)


def find_fix(plan: Plan, say: Callable[[str], None] = lambda _: None, screen: Screen | None = None) -> Fix:
    """`say` is told of each run before it starts, and `screen` follows them all."""
    if plan.options.breaks or plan.options.keep_going:
        raise LaunchError("a fix runs the program as it is, to its end: leave out --break and --keep-going")
    if plan.options.dry:
        raise LaunchError("a fix is proven by the values of real runs: use --rehearse in place of --dry")
    if not plan.options.rehearse:
        return _search(Trials(plan, screen or Screen()), say)
    with PrivateFolder("zeroscope-rehearse-") as folder:
        return _search(Trials(plan, screen or Screen(), Rehearser(folder)), say)


def _search(trials: Trials, say: Callable[[str], None]) -> Fix:
    say("running the program as it is")
    original = trials.run({})
    if not serious(original):
        return Fix(original, _without_findings(original), {}, trials)
    search = Search(trials, say)
    try:
        found = search.extend(original, {}, ())
    except KeyboardInterrupt:
        raise SearchInterrupted(original) from None
    if found is None:
        reasons = tuple(dict.fromkeys(search.reasons))[:_MOST_REASONS]
        return Fix(original, Patch(FixOutcome.DECLINED, not_shown=reasons), {}, trials)
    changes = (hunks_between(name, trials.originals[name], text, _AROUND) for name, text in sorted(found.texts.items()))
    titles = tuple(dict.fromkeys(edit.title for edit in found.edits))
    proof, hunks = found.proof, tuple(hunk for hunks in changes for hunk in hunks)
    patch = Patch(proof.outcome, titles, hunks, tuple(proof.shown), tuple(proof.not_shown))
    return Fix(original, patch, found.texts, trials)


def fix(script: str | os.PathLike[str], ranks: int | None = None, *, args: Sequence[str] = (), **options: Any) -> Fix:
    """Find a patch for a script's findings, and prove it by running it. No file changes until `write()` is called.

    The keywords are the options of `zeroscope run`. `args` becomes `sys.argv[1:]`.
    """
    if not isinstance(script, str | os.PathLike):
        raise LaunchError(f"give the path of a script to fix, not {type(script).__name__}")
    return find_fix(plan_for(script, ranks, args, (), options))
