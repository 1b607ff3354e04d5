"""A test function's run, as a test runner needs to know it."""

from __future__ import annotations

from zeroscope.api.trace import Trace
from zeroscope.formatting import ranks_text
from zeroscope.trace.events import Raised
from zeroscope.trace.run import Ending


def output_of(trace: Trace) -> str:
    return "".join(f"[{ranks_text(line.ranks)}] {line.text}\n" for line in trace.run.output if not line.chatter)


def was_interrupted(trace: Trace) -> bool:
    return trace.run.about.ending is Ending.INTERRUPTED


def only_exception(trace: Trace) -> tuple[str, str]:
    """The class and the message of the exception that ended the ranks, if nothing else went wrong; else empty."""
    raised = [detail for detail in trace.run.catalog.details if isinstance(detail, Raised)]
    misuse = any(finding.severity == "error" and finding.kind != "crash" for finding in trace.findings)
    alike = len({error.type_name for error in raised}) == 1
    return (raised[0].type_name, raised[0].message) if alike and not misuse else ("", "")
