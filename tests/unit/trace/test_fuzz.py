"""Seeded damage to files and streams: the reader refuses it in one line, or every report can be made of it.

Set ZEROSCOPE_FUZZ_ROUNDS for a longer search.
"""

import base64
import gzip
import json
import os
import random
import zlib
from pathlib import Path

import numpy as np
import pytest

import zeroscope
from tests.support.handmade import write_stream
from zeroscope.trace import file
from zeroscope.trace.file import TraceError

ROUNDS = int(os.environ.get("ZEROSCOPE_FUZZ_ROUNDS", 100))
SAMPLE = Path(__file__).parent / "samples" / "format-1.zeroscope.json.gz"
TEXT = gzip.decompress(SAMPLE.read_bytes())
ODD = {
    int: [-2, -1, 0, 1, 2, 3, 7, 40, 2**31, 2**63 - 1, 2**70],
    float: [-1.0, 0.0, 1e308],
    str: ["", "`", "\x1b[2J\n", "{0}", "<cell >", "[[", "null", "é" * 300],
    bool: [True, False],
    list: [[], [-1], [0, 0], [[]]],
    dict: [{}],
}


def slots(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from slots(value[key])


def damage_bytes(data: bytes, chance: random.Random) -> bytes:
    at, span = chance.randrange(len(data)), chance.choice([1, 1, 1, 4, 24, 500])
    patch = chance.choice([b"", chance.randbytes(span), b"9" * span, bytes(span), data[at : at + span] * 2])
    return data[:at] + patch + chance.choice([data[at + span :]] * 9 + [b""])


def damage_values(data: bytes, chance: random.Random) -> bytes:
    document = json.loads(data)
    for _ in range(chance.choice([1, 1, 3])):
        section = chance.choice([value for value in document.values() if isinstance(value, list | dict) and value])
        holder, key = chance.choice(list(slots(section)))
        if chance.random() < 0.25:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(chance.choice(ODD.get(type(holder[key]), [0]))))
    return json.dumps(document).encode()


def damage_events(data: bytes, chance: random.Random) -> bytes:
    """Shuffled, repeated and missing events pass the reader, so they try the rules and the reports."""
    document = json.loads(data)
    document["verdict"] = {"analyser": "0"}
    events = chance.choice(document["ranks"])["events"]
    order = list(range(events["count"]))
    for _ in range(chance.choice([1, 5, 50])):
        at = chance.randrange(len(order) + 1)
        order[at : at + chance.choice([0, 1, 30])] = chance.sample(range(events["count"]), chance.choice([0, 1, 2]))
    order = order[: chance.choice([None, None, chance.randrange(len(order) + 1)])]
    events["count"] = len(order)
    for name in ("time", "subject", "detail", "stack", "kind"):
        column = np.frombuffer(zlib.decompress(base64.b64decode(events[name])), "<i8" if name == "time" else "<i4")[
            order
        ]
        if order and chance.random() < 0.15:
            column[chance.randrange(len(order))] = chance.choice([-1, 0, 1, 5, 2**31 - 2])
        events[name] = base64.b64encode(zlib.compress(column.tobytes())).decode()
    return json.dumps(document).encode()


def opens(path: Path, seed: int) -> bool:
    try:
        try:
            trace = zeroscope.load(path)
        except TraceError as error:
            assert str(error).isprintable() and "cannot" in str(error)
            return False
        assert trace.report().replace("\n", "").isprintable()
        trace.report(("json", "markdown", "svg", "perfetto")[seed % 4])
        trace.compare(trace)
    except Exception as error:
        error.add_note(f"with seed {seed}")
        raise
    return True


@pytest.mark.parametrize("damage", [damage_bytes, damage_values, damage_events])
def test_a_damaged_file_is_refused_or_reported(tmp_path, damage):
    outcomes = set()
    for seed in range(ROUNDS):
        data = SAMPLE.read_bytes() if damage is damage_bytes and seed % 5 == 0 else TEXT
        (tmp_path / "trace").write_bytes(damage(data, random.Random(seed)))
        outcomes.add(opens(tmp_path / "trace", seed))
    assert outcomes == {True, False}


def test_a_damaged_stream_is_refused_or_reported(tmp_path):
    run, outcomes = file.decode(TEXT)[0], set()
    write_stream(tmp_path, run, 0, "word")
    path = write_stream(tmp_path, run, 1, "word", skew=3)
    whole = path.read_bytes()
    for seed in range(ROUNDS):
        path.write_bytes(damage_bytes(whole, random.Random(seed)))
        outcomes.add(opens(tmp_path, seed))
    assert outcomes == {True, False}
