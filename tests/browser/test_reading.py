"""A file that the viewer cannot show gets one line that names the cause."""

import base64
import codecs
import gzip
import json
import random
import zlib

import pytest

from tests.browser.chromium import viewer_in
from tests.support.synthetic import synthetic
from zeroscope.report import html
from zeroscope.trace import file, limits

RUN, VERDICT = synthetic(blocks=2, steps=2)
GOOD = file.encode(RUN, VERDICT)


def edited(path, value):
    document = target = json.loads(GOOD)
    *above, last = path
    for key in above:
        target = target[key]
    target[last] = value
    return json.dumps(document).encode()


def column(data):
    return base64.b64encode(zlib.compress(data)).decode()


@pytest.fixture(scope="module")
def shown(browser, tmp_path_factory):
    """Hands the viewer a file's bytes, and gives what it then says: its refusal, or the sentence at the cursor."""
    (path := tmp_path_factory.mktemp("reading") / "page.html").write_text(html.render(RUN, VERDICT), "utf-8")
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.goto(path.as_uri())
    viewer_in(page)
    script = """async (data) => {
        document.body.lastChild.zeroscope?.dispose();
        document.body.replaceChildren(document.createElement("div"));
        await zeroscopeViewer().mount(document.body.lastChild, {fill: true}).show({}, data);
        for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
        return document.body.lastChild.shadowRoot.querySelector(".refusal, .sentence, .bar.soft").textContent;
    }"""
    yield lambda data: page.evaluate(script, base64.b64encode(data).decode())
    page.close()
    assert not errors


COUNT = len(RUN.ranks[0].rows)
REFUSED = {
    "it is empty": b" \n",
    "it is not a zeroscope trace": b"\x89PNG\r\n",
    "it is JSON, but not a zeroscope trace": b'{"traceEvents": []}',
    "its JSON is damaged or cut short": GOOD[:-40],
    "its compressed data is damaged or cut short": gzip.compress(GOOD)[:-40],
    "format version 99 and this viewer reads 3; upgrade zeroscope": edited(["version"], 99),
    "nested deeper than the limit": b'{"a":' + b"[" * 100_000,
    "more than the limit of 40,000,000 events": edited(["ranks", 0, "events", "count"], limits.EVENTS),
    "not as long as its count says": edited(["ranks", 0, "events", "kind"], column(bytes(10_000_000))),
    "an event refers to something": edited(["ranks", 0, "events", "detail"], column(b"\x7f" * 4 * COUNT)),
    "times run backwards": edited(["ranks", 0, "events", "time"], column(b"\xff" * 8 * COUNT)),
    "Parameter.shape has the wrong type": edited(["parameters", 0, "shape"], "wide"),
    "Parameter.owners refers to something": edited(["parameters", 0, "owners"], [999]),
    "Module.model is missing": edited(["modules", 0], {}),
    "comes before its parent": edited(["stacks", 0, "parent"], 0),
    "a finding refers to an event": edited(["verdict", "findings", 0, "moments", 0, "position"], COUNT),
    "ranks are repeated": edited(["ranks", 1, "rank"], 0),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_gets_one_line_that_names_the_cause(shown, cause):
    said = shown(REFUSED[cause])
    assert said.startswith("Cannot open this trace: ") and cause in said and "\n" not in said


def test_a_file_that_inflates_past_the_limit_is_refused(shown):
    packer = zlib.compressobj(1, wbits=31)
    bomb = b"".join(packer.compress(bytes(2**20)) for _ in range(limits.TEXT_BYTES // 2**20 + 1)) + packer.flush()
    assert "larger than the limit of 256 MiB" in shown(bomb)


def test_encoding_layout_and_later_additions_change_nothing(shown):
    indented = json.dumps(json.loads(GOOD), indent=2).replace("\n", "\r\n")
    spellings = [gzip.compress(GOOD), codecs.BOM_UTF8 + indented.encode(), indented.encode("utf-16")]
    spellings += [edited(["about", "weather"], {"new": [1]}), edited(["details", -1], {"type": "Novel", "x": None})]
    assert {shown(data) for data in spellings} == {shown(GOOD)}
    assert shown(GOOD).startswith("rank 0 reads blocks.1.up.weight")


def test_a_run_with_no_events_is_shown(shown):
    document = {**json.loads(GOOD), "ranks": [], "verdict": {"analyser": "0"}}
    assert shown(json.dumps(document).encode()) == "No rank recorded an event."


def test_no_changed_value_makes_the_viewer_fail(shown):
    def paths(value, path=()):
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for key, member in list(members)[: 3 if isinstance(value, list) else None]:
            yield (*path, key)
            yield from paths(member, (*path, key))

    chance, every = random.Random(0), list(paths(json.loads(GOOD)))
    for _ in range(120):
        path, value = chance.choice(every), chance.choice([None, -1, 0, 2**40, "", "constructor", [], [-1], {}, True])
        assert "the viewer failed" not in shown(edited(path, value)), (path, value)
