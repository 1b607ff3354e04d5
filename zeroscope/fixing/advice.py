"""Puts the first edit for a finding at the head of its advice."""

from __future__ import annotations

import contextlib
import textwrap

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.rules.base import Draft
from zeroscope.analysis.systems.zero3.snippets import GATHER, SET_MASTER
from zeroscope.fixing.edits.program import Edit
from zeroscope.fixing.fault import Fault
from zeroscope.fixing.fixes.registry import edits_for
from zeroscope.trace.hunks import hunks_between
from zeroscope.trace.verdict import Advice, Finding


def _advice(fault: Fault, edit: Edit) -> Advice:
    sources = fault.context.catalog.sources
    hunks = [
        hunk
        for file, text in sorted(edit.texts.items())
        for hunk in hunks_between(file, sources[file].removesuffix("\n") + "\n", text)
    ]
    prover = "%%zeroscope --fix" if any(file.startswith("<cell ") for file in edit.texts) else "zeroscope fix"
    prover += " --rehearse" if fault.context.about.rehearsal else ""
    text = " ".join(filter(None, [f"{edit.title}.", edit.caveat, f"This edit is untested; `{prover}` tests it:"]))
    return Advice(text, "".join(textwrap.dedent(hunk.new) for hunk in hunks).strip("\n"), tuple(hunks))


def with_edit(context: Context, draft: Draft) -> Finding:
    """The edit takes the place of the rule's first advice, and of any other that only sketches the same."""
    fault = Fault(context, draft.finding, draft.evidence)
    # The source and the events may be anything at all, and no edit is worth the report that it stands in.
    with contextlib.suppress(Exception):
        for edit in edits_for(fault):
            if isinstance(edit, Edit):
                others = [
                    advice
                    for advice in fault.finding.advice[1:]
                    if GATHER not in advice.code and SET_MASTER not in advice.code
                ]
                return structs.replace(fault.finding, advice=(_advice(fault, edit), *others))
    return fault.finding
