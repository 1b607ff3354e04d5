"""Every release opens the trace of each earlier format version whole. Never make a sample anew: add one."""

import gzip
import json
from pathlib import Path

import pytest

import zeroscope
from zeroscope.trace import file
from zeroscope.trace.document import VERSION

SAMPLES = Path(__file__).parent / "samples"


def holds(now, stored) -> bool:
    """Everything that was stored is still there. A later release may add fields."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_sample_opens_whole(version):
    path = SAMPLES / f"format-{version}.zeroscope.json.gz"
    stored = json.loads(gzip.decompress(path.read_bytes()))
    assert stored.pop("version") == version
    for rank in stored["ranks"]:  # Another zlib may pack the same columns to other bytes.
        rank["events"] = {"count": rank["events"]["count"]}
    assert holds(json.loads(file.encode(*file.load(path))), stored)

    trace = zeroscope.load(path)
    found = [
        (finding.kind, finding.parameters[0], finding.site.line)
        for finding in trace.findings
        if finding.severity == "error"
    ]
    assert found == [
        ("lost-write", "2.bias", 22),
        ("unguarded-read", "0.weight", 28),
        ("rank-divergence", "0.weight", 32),
    ]
    assert [weight.shape for weight in trace.run.catalog.parameters] == [(16, 8), (16,), (2, 16), (2,)]
    assert trace.state_at(1).weights["0.weight"] == "partitioned" and trace.compare(trace).compared > 0
    assert all(trace.report(format) for format in ("text", "json", "markdown", "html", "svg", "perfetto"))
