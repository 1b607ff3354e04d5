"""A light stream stays bounded, and keeps what was new."""

import errno

import pytest

import zeroscope
from zeroscope.capture.recorder import Recorder
from zeroscope.trace.events import Blind, Collective, Kind, LightCall, Phase, Stall, Update
from zeroscope.trace.light import Light
from zeroscope.trace.run import About
from zeroscope.trace.streams import recent
from zeroscope.trace.streams.stream import VERSION, Definition, Header, StreamWriter, stream_path

RARE = Blind("something rare")


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(recent, "PAGE_BYTES", 300_000)


def begin(folder, rank):
    recorder = Recorder(StreamWriter(path := stream_path(folder, rank)), rank)
    recorder.define(Definition(header=Header(VERSION, rank, About("job", 2, light=Light()), 0)))
    recorder.stay_bounded(path)
    return recorder


def train(recorder, until, waits=0):
    reduce = Collective(recorder.group("0", (0, 1)), "all_reduce", 4)
    while recorder.step < until:
        recorder.enter_phase(Phase.FORWARD, -1)
        recorder.fact(LightCall())
        for number in range(50 * recorder.step, 50 * recorder.step + 50):
            for kind in (Kind.COLLECTIVE, *(Kind.WAIT, Kind.DONE) * waits):
                recorder.emit(kind, number, reduce)
        recorder.fact(RARE if recorder.step in (700, 1500) else Stall() if recorder.step == 900 else Update(()))
        recorder.step += 1


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_old_steps_go_and_the_ranks_are_still_compared(tmp_path):
    ranks, sizes = [begin(tmp_path, 0), begin(tmp_path, 1)], []
    for until in range(1000, 4001, 1000):
        for waits, recorder in enumerate(ranks):  # They turn their pages at different steps.
            train(recorder, until, waits)
        sizes.append(size(tmp_path))
        assert zeroscope.load(tmp_path).findings == ()
    assert max(sizes[1:]) <= 1.1 * sizes[0] and len(list(tmp_path.glob("rank0.*recent"))) == 2
    for recorder, operation in zip(ranks, ("barrier", "broadcast"), strict=True):
        recorder.emit(Kind.COLLECTIVE, 200_000, Collective(recorder.group("0", (0, 1)), operation))
        recorder.close()
    trace = zeroscope.load(tmp_path)
    assert [finding.kind for finding in trace.findings] == ["rank-divergence"]
    for rank in trace.run.ranks:
        assert [event.step for event in trace.run.events(rank) if event.detail == RARE] == [700]
        steps = rank.rows["subject"][rank.positions(Kind.PHASE)].tolist()
        assert {0, 4, 700, 701, 3999} <= set(steps) and 900 not in steps and steps == sorted(steps)
    assert any("has dropped steps" in sentence for sentence in trace.verdict.unseen)


def test_a_page_that_cannot_be_made_is_reported(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder = begin(tmp_path, 0)
    train(recorder, 600)
    monkeypatch.setattr(recent, "StreamWriter", refuse)
    train(recorder, 1200)
    assert "No space left" in zeroscope.load(tmp_path).verdict.unseen[0]
