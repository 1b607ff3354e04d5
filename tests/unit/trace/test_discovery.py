"""Folders of streams: runs are told apart, clocks aligned, and cut or damaged streams handled."""

import shutil

import numpy as np
import pytest
from msgspec import structs

from tests.support.handmade import make_run, write_stream
from zeroscope.trace.events import Kind, Raised
from zeroscope.trace.limits import TraceError
from zeroscope.trace.run import ROW, About, Ending
from zeroscope.trace.streams.discovery import read_folders
from zeroscope.trace.streams.stream import Definition, Header, StreamReader, StreamWriter, fault_path, pack_row


def later(run, seconds):
    run.about = structs.replace(run.about, started=run.about.started + seconds)
    return run


def test_two_machines_merge_into_the_run_that_they_came_from(tmp_path):
    run = make_run()
    write_stream(tmp_path / "a" / "launch", run, 0, "word")
    write_stream(tmp_path / "b" / "launch", run, 1, "word", skew=-3600.25)
    merged, machines = read_folders([tmp_path / "b", tmp_path / "a"])
    assert merged.catalog == run.catalog and merged.about.ending is Ending.FINISHED
    for ours, theirs in zip(merged.ranks, run.ranks, strict=True):
        assert [row[1:] for row in ours.rows.tolist()] == [row[1:] for row in theirs.rows.tolist()]
        assert np.abs(ours.rows["time"] - theirs.rows["time"]).max() <= 1  # microseconds, from rounding
    assert "3,600.250 s apart" in merged.about.remarks[0] and len(machines) == 1


def test_a_drifting_clock_is_followed(tmp_path):
    run = make_run(steps=5000)
    write_stream(tmp_path, run, 0, "word")
    write_stream(tmp_path, run, 1, "word", skew=5, rate=1.001)
    first, second = read_folders([tmp_path])[0].ranks
    drift = run.ranks[0].rows["time"][-1] * 0.001
    assert np.abs(first.rows["time"] - second.rows["time"]).max() < drift / 6


def test_machines_that_share_no_collective_keep_their_clocks_and_say_so(tmp_path):
    write_stream(tmp_path, make_run(), 0, "word", events=3)
    write_stream(tmp_path, make_run(), 1, "word", skew=7, events=3)
    merged, _ = read_folders([tmp_path])
    assert merged.ranks[1].rows["time"][0] == 7_000_000 and "by their own clocks" in merged.about.remarks[0]


def test_runs_with_the_same_environment_are_not_mixed(tmp_path):
    write_stream(tmp_path / "a", make_run(), 0, "aaaa")
    write_stream(tmp_path / "b", later(make_run(), 5), 1, "bbbb")
    with pytest.raises(TraceError, match=r"2 different runs.*aaaa.*1 of 2 ranks.*bbbb.*--run"):
        read_folders([tmp_path])
    assert [rank.rank for rank in read_folders([tmp_path], "aa")[0].ranks] == [0]
    assert [rank.rank for rank in read_folders([tmp_path], "latest")[0].ranks] == [1]
    with pytest.raises(TraceError, match="no run here has the id cc"):
        read_folders([tmp_path], "cc")


def test_a_rank_that_never_met_the_others_joins_by_job_and_time(tmp_path):
    write_stream(tmp_path / "a", make_run(), 0, "word")
    write_stream(tmp_path / "b", later(make_run(), 2), 1, events=2)
    write_stream(tmp_path / "yesterday", later(make_run(), -86400), 1, events=1)
    merged, _ = read_folders([tmp_path], "word")
    assert [len(rank.rows) for rank in merged.ranks] == [30, 2] and merged.about.ending is Ending.UNKNOWN


def test_a_folder_named_twice_and_an_older_copy_count_once(tmp_path):
    write_stream(tmp_path / "copy", make_run(), 0, "word", events=5)
    path = write_stream(tmp_path / "live", make_run(), 0, "word")
    assert [len(rank.rows) for rank in read_folders([tmp_path, tmp_path / "live", path])[0].ranks] == [30]


def test_a_stream_cut_anywhere_gives_all_that_came_before(tmp_path):
    run = make_run()
    whole = write_stream(tmp_path / "whole", run, 0).read_bytes()
    events_start = len(whole) - len(run.ranks[0].rows) * ROW.itemsize
    cut = tmp_path / "rank0.zeroscope-stream"
    for size in range(1000, len(whole), 37):
        cut.write_bytes(whole[:size])
        rows = read_folders([cut])[0].ranks[0].rows
        assert np.array_equal(rows, run.ranks[0].rows[: max(size - events_start, 0) // ROW.itemsize])


def test_a_fatal_signal_is_read_from_the_interpreters_note(tmp_path):
    path = write_stream(tmp_path, make_run(), 0, events=9)
    fault_path(path).write_text(
        "Fatal Python error: Segmentation fault\n\nCurrent thread 0x1 (most recent call first):\n"
        '  File "/job/train.py", line 3 in nearest\n  File "/env/zeroscope/launch/program.py", line 9 in execute\n'
    )
    merged, _ = read_folders([tmp_path])
    assert (merged.about.ending, merged.ranks[0].exit.signal) == (Ending.FAILED, "SIGSEGV")
    assert [(frame.file, frame.line, frame.user) for frame in merged.ranks[0].fault] == [("train.py", 3, True)]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty, or cut short"),
        (lambda data: b"not a stream at all, but long enough", "not a zeroscope stream"),
        (lambda data: data.replace(b'"header"', b'"heeder"'), "damaged"),
        (lambda data: data + pack_row(1, 0, 999, -1, Kind.STATE), "detail that does not exist"),
        (lambda data: data + pack_row(1, 0, 0, -1, 55), "unknown kind"),
    ],
)
def test_a_damaged_stream_is_named(tmp_path, damage, cause):
    path = write_stream(tmp_path, make_run(), 0)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(TraceError, match=f"rank0.*{cause}"):
        read_folders([tmp_path])


def test_folders_with_no_streams_and_newer_streams_are_refused(tmp_path):
    with pytest.raises(TraceError, match="holds no stream"):
        read_folders([tmp_path])
    writer = StreamWriter(tmp_path / "rank0.zeroscope-stream")
    writer.define(Definition(header=Header(3, 0, About("job", 1), 0)))
    writer.close()
    with pytest.raises(TraceError, match=r"stream version 3.*upgrade"):
        read_folders([tmp_path])
    shutil.rmtree(tmp_path)
    with pytest.raises(TraceError, match="No such file"):
        read_folders([tmp_path])


def test_a_reader_follows_a_growing_stream_across_windows(tmp_path):
    writer, reader = StreamWriter(tmp_path / "stream"), StreamReader(tmp_path / "stream")
    writer.define(Definition(header=Header(1, 0, About("job", 1), 0)))
    for start in range(0, 150_000, 50_000):
        for number in range(start, start + 50_000):
            writer.write(pack_row(number, 0, 0, -1, Kind.FACT))
        assert reader.poll()["time"].tolist() == list(range(start, start + 50_000))
    writer.close()
    assert len(reader.poll()) == 0 and len(reader.rows) == 150_000


def test_the_environments_secrets_and_bad_bytes_never_enter_a_stream(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN_FOR_THE_HUB", "open-sesame")
    writer, reader = StreamWriter(tmp_path / "stream"), StreamReader(tmp_path / "stream")
    writer.define(Definition(header=Header(1, 0, About("job", 1, command="train.py open-sesame caf\udce9"), 0)))
    writer.define(Definition(detail=Raised("OSError", "refused: open-sesame")))
    writer.close()
    reader.poll()
    assert reader.header.about.command == "train.py <secret> caf?"
    assert reader.catalog.details == [Raised("OSError", "refused: <secret>")]


def test_ranks_that_never_met_are_sorted_into_their_restarts_by_time(tmp_path):
    for node, rank, seconds, events in [("a", 0, 0, 9), ("b", 1, 1, 2), ("a-2", 0, 20, 3), ("b-2", 1, 21, 8)]:
        write_stream(tmp_path / node, later(make_run(), seconds), rank, events=events)
    assert [len(rank.rows) for rank in read_folders([tmp_path], "latest")[0].ranks] == [3, 8]
