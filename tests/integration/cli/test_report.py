"""`zeroscope report`, and sharing a real run in every format."""

import gzip
import json
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import jsonschema
import pytest

import zeroscope
from tests.support.decoding import decoded
from tests.support.perfetto_rules import checked_tracks
from zeroscope.cli import main

FORMATS = ("text", "json", "markdown", "html", "svg", "perfetto")
TOKEN = "hf_" + "Zq7x" * 9
PROGRAM = f"""
    import deepspeed, os, torch
    deepspeed.init_distributed()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    zero = {{"stage": 3, "stage3_param_persistence_threshold": 0}}
    config = {{"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "hub": {{"api_key": "in-the-config"}}}}
    engine, *_ = deepspeed.initialize(model=model, config=config)
    engine(torch.ones(1, 8))
    print("printed", torch.tensor([0.4321]) * 2, os.path.expanduser("~/data"), config["hub"])
    size = model[0].weight.norm(), "{TOKEN}"
"""


@pytest.fixture(scope="module")
def saved(run_program, tmp_path_factory):
    return run_program(PROGRAM).trace.save(tmp_path_factory.mktemp("saved") / "run.zeroscope.json.gz")


@pytest.fixture
def report(capsys):
    def render(*words, status=0):
        assert main(["report", *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return render


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_names_the_weight_and_nothing_private(saved, report, format):
    rendered = decoded(report(saved, "--format", format))
    assert "0.weight" in rendered
    assert not any(private in rendered for private in (TOKEN, "in-the-config", "0.8642", f"{Path.home()}/"))


def test_the_file_itself_is_safe_and_fits_the_schema(saved):
    text = gzip.decompress(saved.read_bytes()).decode()
    assert "printed tensor(...) ~/data {'api_key': '<secret>'}" in text
    assert not any(private in text for private in (TOKEN, "in-the-config", "0.8642", f"{Path.home()}/"))
    jsonschema.validate(
        json.loads(text), json.loads((Path(__file__).parents[3] / "docs/trace.schema.json").read_text())
    )


def test_the_picture_and_the_perfetto_export_are_well_formed(saved, report):
    assert ElementTree.fromstring(report(saved, "-f", "svg")).tag.endswith("svg")
    track = checked_tracks(report(saved, "-f", "perfetto"))["rank 1", "Sequential: 0.weight"]
    assert {"gathered", "read: norm"} <= {event["name"] for event in track}


def test_a_shared_page_loads_back_as_the_trace(saved, report, tmp_path):
    assert report(saved, "-o", tmp_path / "page.html") == ""
    assert report(tmp_path / "page.html") == report(saved)
    assert list(zeroscope.load(tmp_path / "page.html").events) == list(zeroscope.load(saved).events)


@pytest.mark.parametrize("name", ["redacted.zeroscope.json", "redacted.html"])
def test_redact_drops_source_and_output_and_keeps_the_finding(saved, report, tmp_path, name):
    report(saved, "--redact", "-o", tmp_path / name)
    trace = zeroscope.load(tmp_path / name)
    assert (trace.run.catalog.sources, trace.run.output) == ({}, ())
    assert (trace.findings[0].kind, trace.findings[0].site.line) == ("unguarded-read", 9)
    assert not any("model[0]" in trace.report(format) for format in FORMATS)


def test_a_file_is_judged_anew(saved, report, tmp_path):
    document = json.loads(gzip.decompress(saved.read_bytes()))
    document["verdict"] = {"analyser": "0.0.1"}
    (tmp_path / "old.json").write_text(json.dumps(document))
    assert report(tmp_path / "old.json") == report(saved)


def test_wrong_use_is_one_line_and_loses_nothing(saved, report, tmp_path):
    before = saved.read_bytes()
    assert report(tmp_path / "none", status=2).endswith("none: No such file or directory\n")
    assert "holds no stream" in report(tmp_path, status=2)
    assert "a trace file is reported on its own" in report(saved, saved, status=2)
    assert "is the trace that is being read" in report(saved, "-f", "text", "-o", saved, status=2)
    assert "cannot write" in report(saved, "-o", tmp_path, status=2)
    assert saved.read_bytes() == before


def test_loading_and_rendering_import_no_torch(saved):
    program = f"import sys, zeroscope\nfor one in {FORMATS}: zeroscope.load(sys.argv[1]).report(one)\n"
    program += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, saved], text=True) == "False\n"
