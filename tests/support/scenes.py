"""Several small programs in one run. A line that must draw a finding ends in `# warning: CAUSE` or the like."""

import re

from zeroscope.trace.events import Blind


def assert_marked_findings(ran, kind):
    """The findings of `kind` stand at the marked lines and nowhere else, in a run that capture followed to its end."""
    report = ran.trace.report("text") + ran.output[-3000:]
    marks = [(number, re.search(r"# (error|warning|note): (\w+)$", text)) for number, text in _lines(ran)]
    expected = sorted((number, mark[1], mark[2]) for number, mark in marks if mark)
    found = [finding for finding in ran.trace.findings if finding.kind in (kind, "crash")]
    assert sorted((finding.site.line, finding.severity, finding.cause) for finding in found) == expected, report
    assert not [detail for detail in ran.trace.run.catalog.details if isinstance(detail, Blind) and detail.gap], report


def _lines(ran):
    return enumerate(ran.source.splitlines(), 1)
