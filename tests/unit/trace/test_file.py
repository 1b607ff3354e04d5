"""Trace files: what is saved comes back, in any wrapping, and what is damaged is refused in one line."""

import base64
import gzip
import io
import json
import os
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from tests.support.handmade import VERDICT, make_run
from zeroscope.trace import file, limits
from zeroscope.trace.file import TraceError
from zeroscope.trace.schema import schema

TEXT = file.encode(make_run(), VERDICT)
SCHEMA = Path(__file__).parents[3] / "docs" / "trace.schema.json"


def zipped(*members: bytes) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, member in enumerate(members):
            archive.writestr(f"run{number}.json", member)
    return buffer.getvalue()


def edited(path: str, value: object) -> bytes:
    document = place = json.loads(TEXT)
    *keys, last = (int(key) if key.isdecimal() else key for key in path.split("."))
    for key in keys:
        place = place[key]
    place[last] = value
    return json.dumps(document).encode()


def column(value: int, dtype: str = "<i4") -> str:
    return base64.b64encode(zlib.compress(np.full(len(make_run().ranks[0].rows), value, dtype).tobytes())).decode()


@pytest.mark.parametrize("name", ["run.zeroscope.json", "run.zeroscope.json.gz"])
def test_a_saved_run_comes_back_whole(tmp_path, name):
    run = make_run()
    file.save(tmp_path / name, run, VERDICT)
    loaded, verdict = file.load(tmp_path / name)
    assert (loaded.about, loaded.catalog, loaded.output, verdict) == (run.about, run.catalog, run.output, VERDICT)
    for before, after in zip(run.ranks, loaded.ranks, strict=True):
        assert np.array_equal(before.rows, after.rows) and before.shards == after.shards
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")
    assert os.listdir(tmp_path) == [name]


PRETTY = json.dumps(json.loads(TEXT), indent=2, sort_keys=True)
PAGE = '<!doctype html><p>{{</p><script type="application/json" id="zeroscope-trace"{}>{}</script><script>1</script>'
WRAPPINGS = {
    "gzip": gzip.compress(TEXT),
    "gzip twice": gzip.compress(gzip.compress(TEXT)),
    "zip of gzip": zipped(gzip.compress(TEXT)),
    "byte-order mark": b"\xef\xbb\xbf" + TEXT,
    "reformatted with CRLF": ("\n" + PRETTY + "\n").replace("\n", "\r\n").encode(),
    "UTF-16 from PowerShell": PRETTY.encode("utf-16"),
    "UTF-16 with no mark": PRETTY.encode("utf-16-be"),
    "in a Markdown fence": b"```json\r\n" + TEXT + b"\r\n```\r\n",
    "whole numbers with a point": json.dumps(json.loads(TEXT, parse_int=float)).encode(),
    "unknown field": edited("about.added_later", [1]),
    "page": PAGE.format("", TEXT.decode()).encode(),
    "packed page": PAGE.format(
        ' data-encoding="gzip+base64"', base64.encodebytes(gzip.compress(TEXT)).decode()
    ).encode(),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_files_are_known_by_content(tmp_path, wrapping):
    (tmp_path / "renamed.txt").write_bytes(WRAPPINGS[wrapping])
    assert file.encode(*file.load(tmp_path / "renamed.txt")) == TEXT


REFUSALS = [
    (b"", "it is empty"),
    (b" \r\n", "it is empty"),
    (b"\x80\x04\x95 a pickle", "not a zeroscope trace"),
    (b'{"cells": []}', "JSON, but not a zeroscope trace"),
    (b"{oops", "not a zeroscope trace, nor valid JSON"),
    (b"<html>Not Found</html>", "page with no zeroscope trace"),
    (zipped(TEXT, TEXT), "zip archive of 2 files"),
    (TEXT[:-40], "cut short"),
    (gzip.compress(TEXT)[:-40], "cut short"),
    (TEXT + TEXT, "damaged"),
    (b'{"format": "zeroscope-trace", "version": 4, "about": "another shape"}', "version 4.*upgrade"),
    (b'{"a":' * 100_000, "nested deeper than the limit of 32"),
    (edited("version", "1"), "version is not a number"),
    (edited("about.world_size", 10**9), "number of ranks"),
    (edited("about.ending", "\x1b[2J\n"), r"damaged.*about\.ending"),
    (edited("stacks.0.parent", 0), "continues one that comes after it"),
    (edited("stacks.0.frames", [9]), "frame 9, which does not exist"),
    (edited("modules.0.parent", 1), "module comes before its parent"),
    (edited("parameters.0.model", -1), "model -1, which does not exist"),
    (edited("parameters.0.shape", [2**40, 2**40]), "shape is impossible"),
    (edited("parameters.0.shards", 0), "number of shards"),
    (edited("details.1.config", "[" * 99), "nested deeper"),
    (edited("details.1.config", "stage 3"), "not a JSON object"),
    (edited("ranks.1.rank", 0), "repeated or out of order"),
    (edited("ranks.0.shards.0.parameter", 5), "weight 5, which does not exist"),
    (edited("ranks.0.events.count", 10**12), "limit of 40,000,000"),
    (edited("ranks.0.events.count", 3), "not as long as its count says"),
    (edited("ranks.0.events.time", "é"), "cannot be unpacked"),
    (edited("ranks.0.events.time", column(-1, "<i8")), "times run backwards"),
    (edited("ranks.0.events.kind", column(77)), "unknown kind"),
    (edited("ranks.0.events.kind", column(1)), "does not suit its kind"),
    (edited("ranks.0.events.detail", column(500)), "detail that does not exist"),
    (edited("ranks.0.events.stack", column(2)), "stack that does not exist"),
    (edited("ranks.0.events.subject", column(1)), "weight or module that does not exist"),
    (edited("verdict.findings.0.moments.0.position", 999), "event that does not exist"),
]


@pytest.mark.parametrize(("data", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, data, cause):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(TraceError, match=cause) as refusal:
        file.load(tmp_path / "bad")
    assert str(refusal.value).isprintable() and str(tmp_path / "bad") in str(refusal.value)


def test_brackets_in_strings_are_not_nesting():
    source = '\\"' + "[{" * 500 + "\\"
    assert file.decode(edited("sources", {"train.py": source}))[0].catalog.sources["train.py"] == source


@pytest.mark.parametrize("bomb", ["gzip", "column", "values"])
def test_what_is_past_a_limit_is_refused_in_bounded_memory(monkeypatch, bomb):
    monkeypatch.setattr(limits, "TEXT_BYTES", 2**23)
    monkeypatch.setattr(limits, "VALUES", 100_000)
    data = {
        "gzip": lambda: gzip.compress(bytes(2**20)) * 500,
        "column": lambda: edited("ranks.0.events.time", base64.b64encode(zlib.compress(bytes(2**27), 1)).decode()),
        "values": lambda: b'{"format":"zeroscope-trace","version":1,"details":[' + b"{}," * 200_000 + b"{}]}",
    }[bomb]()
    tracemalloc.start()
    try:
        with pytest.raises(TraceError, match=r"limit|count"):
            file.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TraceError, match="No space left"):
        file.save(tmp_path / "run.json", make_run(), VERDICT)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("limit", ["EVENTS", "VALUES", "TEXT_BYTES"])
def test_no_file_is_written_that_could_not_be_read(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 50)
    with pytest.raises(TraceError, match="no reader would take it"):
        file.save(tmp_path / "run.json", make_run(), VERDICT)
    assert os.listdir(tmp_path) == []


def test_a_write_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    file.write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_the_published_schema_is_current_and_fits():
    published = json.loads(SCHEMA.read_text())
    assert published == json.loads(json.dumps(schema())), f"run: python -m zeroscope.trace.schema > {SCHEMA}"
    jsonschema.validate(json.loads(TEXT), published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(edited("details.0.state", "melted")), published)
