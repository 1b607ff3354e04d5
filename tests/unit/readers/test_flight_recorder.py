"""`zeroscope report` on dumps in the form that NCCL's flight recorder has."""

import json
import os
import pickle

import pytest

import zeroscope
from zeroscope.trace.limits import TraceError


def entry(number, name="all_reduce", numel=4, state="completed", line=10, group="0"):
    return {
        "frames": [{"name": "<module>", "filename": "/job/train.py", "line": line}],
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": 1_700_000_000 * 10**9 + number * 1000,
        "input_sizes": [[numel]],
        "input_dtypes": ["BFloat16"],
        "state": state,
        "retired": state == "completed",
        "is_p2p": name.startswith(("send", "recv")),
    }


def report(folder, *ranks, size=None, write=pickle.dumps):
    members = str(list(range(size or len(ranks))))
    for rank, entries in enumerate(ranks):
        dump = {"version": "2.4", "pg_config": {name: {"ranks": members} for name in "01"}, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}").write_bytes(write(dump))
    return [(one.kind, one.title, one.site and one.site.line) for one in zeroscope.load(folder).findings]


def test_ranks_that_agree_draw_no_finding_though_their_buffers_start_apart(tmp_path):
    calls = [entry(number) for number in range(1, 9)]
    uneven = [[entry(9, "all_to_all", numel), entry(9, f"send {numel}->1")] for numel in (1, 2)]
    assert report(tmp_path, calls + uneven[0], calls[4:] + uneven[1]) == []


@pytest.mark.parametrize("write", [pickle.dumps, lambda dump: json.dumps(dump).encode()])
def test_sizes_that_differ(tmp_path, write):
    usual, odd = ([entry(1), entry(2, "_all_gather_base", numel, "started", 12)] for numel in (4, 5))
    found = report(tmp_path, usual, odd, usual, write=write)
    assert found == [("rank-divergence", "rank 1 and ranks 0, 2 issued different collectives", 12)]


def test_a_rank_that_has_not_come_and_one_that_left_no_dump(tmp_path):
    waiting = [entry(1), entry(2, state="scheduled", line=12)]
    assert report(tmp_path, waiting, waiting, size=3) == [("crash", "rank 2 left no dump, while ranks 0-1 waited", 12)]
    assert report(tmp_path, waiting, waiting, waiting[:1]) == [("crash", "rank 2 keeps ranks 0-1 waiting", 10)]


def test_ranks_that_wait_for_each_other_in_two_groups(tmp_path):
    start = [entry(1), entry(1, group="1")]
    found = report(tmp_path, *([*start, entry(2, state="started", group=group, line=12)] for group in "01"))
    assert [kind for kind, *_ in found] == ["rank-divergence"]


def test_a_pickle_that_names_a_function_is_refused_unrun(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TraceError, match=r"names posix\.mkdir"):
        report(tmp_path, [entry(1) | {"frames": Call()}])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda dump: pickle.dumps(dump)[:-30], "cut short or damaged"),
        (lambda dump: pickle.dumps(dump | {"entries": [3]}), "cut short or damaged"),
        (lambda dump: b"\x80\x02}r\xff\xff\xff\x7f.", "damaged"),
        (lambda dump: pickle.dumps([1]), "not a dump"),
        (lambda dump: pickle.dumps(dump | {"entries": []}), "TORCH_FR_BUFFER_SIZE"),
    ],
)
def test_damaged_dumps_are_refused(tmp_path, write, cause):
    with pytest.raises(TraceError, match=cause):
        report(tmp_path, [entry(1)], write=write)
