"""A cell's output and the standalone page: their sizes, and what they carry."""

import base64
import gzip
import json
import random
import runpy
from pathlib import Path

from msgspec import structs

from tests.support.synthetic import synthetic
from zeroscope.report import html
from zeroscope.report.mimebundle import MIME, mimebundle
from zeroscope.report.viewer_payload import asset
from zeroscope.trace import file
from zeroscope.trace.run import Line
from zeroscope.version import __version__

REPOSITORY = Path(__file__).parents[3]


def size(bundle):
    return len(json.dumps(bundle, indent=1, ensure_ascii=False).encode())


def unpacked(bundle):
    return file.decode(gzip.decompress(base64.b64decode(bundle[MIME]["document"])))


def test_a_small_run_is_whole_and_adds_under_300_kb():
    run, verdict = synthetic()
    bundle = mimebundle(run, verdict)
    assert size(bundle) < 300_000 and "note" not in bundle[MIME]
    assert file.encode(*unpacked(bundle)) == file.encode(run, verdict)
    assert "error[unguarded-read]" in bundle["text/plain"]


def test_no_run_adds_more_than_5_mb():
    run, verdict = synthetic(ranks=8, blocks=250, steps=11)
    noise = random.Random(0).randbytes(3_000_000).hex()
    run.output = tuple(Line((0,), noise[at : at + 3000]) for at in range(0, len(noise), 3000))
    run.catalog.sources["huge.py"] = noise
    bundle = mimebundle(run, verdict)
    part, judged = unpacked(bundle)
    assert size(bundle) < 5_000_000
    assert all(words in bundle[MIME]["note"] for words in ("events", "1 of 2 source files", "trace.save"))
    assert part.event(0, judged.findings[0].moments[0].position).detail.operator == "norm"


def test_what_cannot_be_cut_to_fit_still_shows_its_findings():
    run, verdict = synthetic()
    long = structs.replace(verdict.findings[0], why=random.Random(0).randbytes(100_000).hex())
    bundle = mimebundle(run, structs.replace(verdict, findings=(long,)), room=50_000)
    assert MIME not in bundle and size(bundle) < 150_000
    assert "too large for a viewer" in bundle["text/html"] and "was used while partitioned" in bundle["text/html"]


def test_a_page_loads_back_as_a_trace(tmp_path):
    run, verdict = synthetic(text='<script id="zeroscope-trace">{}</script>')
    (path := tmp_path / "page.html").write_text(html.render(run, verdict), "utf-8")
    assert file.encode(*file.load(path)) == file.encode(run, verdict)


def test_nothing_in_the_viewer_can_end_the_script_that_holds_it():
    assert "</script" not in asset("viewer.js").lower() and "<!--" not in asset("viewer.js")


def test_the_viewers_types_and_the_extensions_version_are_current():
    schema = runpy.run_path(str(REPOSITORY / "labextension" / "schema.py"))
    advice = "run `python labextension/schema.py`, then `npm run build` in labextension"
    assert schema["TARGET"].read_text() == schema["generate"](), advice
    assert (
        json.loads((REPOSITORY / "zeroscope" / "labextension" / "package.json").read_text())["version"] == __version__
    )
