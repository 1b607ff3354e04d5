"""The rules inside a running rank."""

from tests.support.builder import Job, library
from zeroscope.analysis.online import OnlineAnalysis
from zeroscope.trace.events import Kind


def told(job):
    """For each finding of rank 0: its kind, its line, and the type of the event that it was told at."""
    run = job.run()
    analysis, rank = OnlineAnalysis(run.catalog, run.about), run.rank(0)
    answers = [(analysis.see(event), event) for event in run.events(rank, rank.positions(Kind.USE, Kind.FACT))]
    return [(finding.kind, finding.site.line, type(event.detail).__name__) for finding, event in answers if finding]


def test_each_line_is_told_once_as_it_happens():
    job = Job()
    for _ in range(2):
        job.read("head.weight", at=12)
        job.write("body.weight", at=12)
        job.size("head.weight", at=13)
    assert told(job) == [("unguarded-read", 12, "Use"), ("placeholder-shape", 13, "Use")]


def test_a_write_is_told_only_when_its_release_drops_it():
    job = Job()
    with job.gathered("head.weight", at=10):
        job.write("head.weight", at=11)
    assert told(job) == [("lost-write", 11, "WriteFate")]


def test_a_rank_does_not_guess_what_the_modifier_rank_wrote():
    job = Job()
    with job.gathered("head.weight", at=10, modifier_rank=1):
        job.write("head.weight", at=11)
    assert told(job) == []


def test_notes_and_what_is_ignored_or_allowed_are_not_told():
    job = Job(ignore=("lost-write",))
    job.size("head.weight", at=(10, library("describe")))
    job.write("head.weight", at=11)
    job.read("head.weight", at=12, allowed=True)
    job.read("head.weight", at=13)
    assert told(job) == [("unguarded-read", 13, "Use")]


def test_one_release_tells_the_lost_writes_of_each_line():
    job = Job()
    for weight, at in [("head.weight", 11), ("body.weight", 12), ("head.weight", 13)]:
        with job.gathered(weight, at=10):
            job.write(weight, at=at)
    assert told(job) == [("lost-write", at, "WriteFate") for at in (11, 12, 13)]


def test_an_ignored_weight_does_not_hide_the_next_one_of_its_release():
    job = Job(ignore=("lost-write:head.weight",))
    for weight in ("head.weight", "body.weight"):
        with job.gathered(weight, at=10):
            job.write(weight, at=11)
    assert told(job) == [("lost-write", 11, "WriteFate")]
