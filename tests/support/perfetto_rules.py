"""The rules of the Trace Event format that Perfetto's importer relies on."""

import json
from collections import defaultdict

_NEEDS = {"M": {"args"}, "X": {"tid", "ts", "dur"}, "i": {"tid", "ts", "s"}, "C": {"ts", "args"}}


def _refuse(constant: str):
    raise AssertionError(f"{constant} is not JSON")


def checked_tracks(text: str) -> dict[tuple[str, str], list[dict]]:
    """Slices and instants by the names of their process and thread."""
    events = json.loads(text, parse_constant=_refuse)["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    named = [event for event in events if event["name"] == "thread_name"]
    threads = {one["tid"]: (processes[one["pid"]], one["args"]["name"]) for one in named}
    assert len(threads) == len(named) and not threads.keys() & processes.keys() and 0 not in processes
    tracks, open_until = defaultdict(list), defaultdict(list)
    for event in sorted(events, key=lambda one: (one.get("ts", 0), -one.get("dur", 0))):
        assert _NEEDS[event["ph"]] <= event.keys() and event["pid"] in processes and isinstance(event["name"], str)
        assert event.get("ts", 0) >= 0 and event.get("dur", 0) >= 0
        if event["ph"] == "C":
            assert all(isinstance(value, int) for value in event["args"].values())
        elif event["ph"] != "M":
            tracks[threads[event["tid"]]].append(event)
        if event["ph"] == "X":
            ends = open_until[event["tid"]] = [end for end in open_until[event["tid"]] if end > event["ts"]]
            assert all(event["ts"] + event["dur"] <= end for end in ends), "slices on a track must nest"
            ends.append(event["ts"] + event["dur"])
    return tracks
