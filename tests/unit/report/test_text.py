"""The terminal report and the JSON report."""

import json
import re

import pytest
from msgspec import structs

from tests.support.builder import Job, library
from tests.support.handmade import FINDING, SETUP, SITE, VERDICT, make_run
from zeroscope.report import json as json_report
from zeroscope.report.text import render, render_finding
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Access, EngineName, Update
from zeroscope.trace.verdict import Advice, Place, Severity, Side, Verdict


def test_notes_on_what_libraries_did_are_in_the_json_only():
    job = Job()
    job.size("head.weight", at=(12, library("count")))
    job.use(Access.COPY, "body.weight", at=(13, library("wrap")))
    assert "note" not in render(job.run(), job.verdict())
    notes = json.loads(json_report.render(job.run(), job.verdict()))["findings"]
    assert [(note["kind"], note["minor"]) for note in notes] == [("placeholder-shape", True), ("empty-save", True)]


@pytest.mark.parametrize(
    ("file", "raises", "shown"), [("torch/a.py", False, False), ("torch/a.py", True, True), ("peft/a.py", False, True)]
)
def test_a_line_inside_torch_is_shown_only_for_a_crash(file, raises, shown):
    job, at = Job(), (12, library("work", file))
    job.raises("KeyError", at) if raises else job.read("head.weight", at)
    assert (f"{file}, line 100" in render(job.run(), job.verdict())) == shown


def test_a_clean_run_ends_in_two_lines():
    job = Job()
    job.fact(Update((0, 1)))
    job.step()
    assert render(job.run(), job.verdict()).splitlines() == [
        "zeroscope: no errors or warnings; 2 ranks on CPU, finished",
        "  watched: 2 weights partitioned by ZeRO-3, 1 step; `--verify` checks the values too",
    ]


@pytest.mark.parametrize(
    ("ranks", "updates", "limit"),
    [
        (1, [Update((0, 1))], "with one rank, faults between ranks cannot show"),
        (2, [], "gradients and updates were not recorded"),
        (2, [Update((0,))], "only 1 of 2 trainable weights got an update"),
        (2, [Update((0, 1), skipped=True)], "every step overflowed"),
    ],
)
def test_a_clean_run_still_says_what_limits_it(ranks, updates, limit):
    job = Job(ranks=ranks)
    for update in updates:
        job.fact(update)
    job.step()
    assert limit in render(job.run(), job.verdict(), width=300)


@pytest.mark.parametrize(("rows", "shown"), [(8, False), (10**6, True)])
def test_a_model_that_stays_gathered_is_noted_unless_it_is_a_toy(rows, shown):
    job = Job(weights={}, engine=False)
    job.weight("head.weight", (rows, 32), persistent=True)
    job.engine(EngineName.DEEPSPEED, at=2, stage=3)
    assert job.finding().kind == "not-sharded"
    assert ("note[not-sharded]" in render(job.run(), job.verdict())) == shown


def test_a_count_is_of_the_times_that_the_line_ran_on_a_rank():
    job = Job()
    for caller in (30, 30, 31):
        for weight in ("body.weight", "head.weight"):
            job.read(weight, at=(caller, 12), operator="pow")
            job.read(weight, at=(caller, 12, library("describe")), operator="pow")
            job.size(weight, at=(caller, 12))
    assert "ranks 0-1, 3 times from step 0\n" in render(job.run(), job.verdict())


def test_a_finding_reads_like_a_compilers_error():
    expected = """\
error[unguarded-read]: `embedding.weight` was used while partitioned
  --> train.py, line 3, in nearest   ranks 0-1, step 0
   |
 1 | class Quantizer(nn.Module):
 2 |     def nearest(self, z):
 3 |         distance = (self.embedding.weight ** 2).sum(dim=1)
   |                     ^^^^^^^^^^^^^^^^^^^^^^^^^^ saw shape [0]; the weight is [512, 64]
   |
   = called from    train.py, line 6
   = partitioned    by `deepspeed.initialize`, train.py, line 6
   = last gathered  never
   = why            `nearest()` was called outside the engine's forward
   |
help: gather it, on every rank:
   |     with deepspeed.zero.GatheredParameters(self.embedding.weight):

zeroscope: 1 error; 2 ranks on CPU, finished after 1.5 s
     more: zeroscope explain unguarded-read
"""
    assert render(make_run(), VERDICT) == expected
    colored = render(make_run(), VERDICT, color=True)
    assert "\x1b[1;31m" in colored and re.sub(r"\x1b\[[\d;]*m", "", colored) == expected


def test_a_clean_run_says_what_was_watched_after_what_was_not():
    run = make_run()
    run.about = structs.replace(run.about, remarks=("A shim took effect.",))
    note = structs.replace(FINDING, severity=Severity.NOTE, title="worth knowing")
    verdict = Verdict("0.1.0", (note,), (FINDING,), unseen=("Rank 1 left no stream.",))
    assert render(run, verdict, width=120).splitlines() == [
        "not seen: Rank 1 left no stream.",
        "",
        "note[unguarded-read]: worth knowing (train.py, line 3)",
        "",
        "zeroscope: no errors or warnings in what was seen, 1 note, 1 ignored; 2 ranks on CPU, finished after 1.5 s",
        "  watched: 1 weight partitioned by ZeRO-3, 2 steps; gradients and updates were not recorded",
        "   remark: A shim took effect.",
    ]


def test_sides_stand_side_by_side_where_there_is_room():
    finding = structs.replace(FINDING, sides=(Side((0,), "gathers", (SITE,)), Side((1, 2), "reduces", (SETUP,))))
    assert re.search(r"rank 0 +\| ranks 1-2\n.*gathers +\| reduces", render_finding(finding, {}))
    assert re.search(r"rank 0\n.*gathers\n(.*\n)+.*ranks 1-2\n", render_finding(finding, {}, width=60))


def test_carets_stay_under_the_expression_after_tabs_wide_letters_and_long_lines():
    def marked(before: str) -> tuple[str, str]:
        site = Frame("train.py", 7, "f", True, f"{before}w.sum() + 1", len(before), len(before) + 7)
        source, carets = render_finding(structs.replace(FINDING, site=site, label=""), {}).splitlines()[3:5]
        return source, carets

    assert marked("\t\t重み = ") == (" 7 | 重み = w.sum() + 1", "   |        ^^^^^^^")
    source, carets = marked("x = " + "1 + " * 200)
    assert len(source) <= 100 and source[carets.index("^") :].startswith("w.sum()")


def test_no_text_of_a_trace_reaches_the_terminal_as_a_command():
    evil = "a\x1b]0;title\x07\x9b2J\r\u202eb"
    frame = Frame(evil, 1, evil, True, evil, 1, 4)
    finding = structs.replace(
        FINDING,
        kind=evil,
        title=evil,
        model=evil,
        parameters=(evil * 2,),
        site=frame,
        stack=(frame, frame),
        label=evil,
        why=evil,
        places=(Place(evil, evil, frame),),
        sides=(Side((0,), evil, (frame,)),),
        advice=(Advice(evil, evil),),
    )
    run = make_run()
    run.about = structs.replace(run.about, device=evil, remarks=(evil,))
    verdict = Verdict(evil, (finding, structs.replace(finding, severity=Severity.NOTE)), unseen=(evil,))
    for report in (render(run, verdict), json_report.render(run, verdict)):
        assert report.replace("\n", "").isprintable()


def test_json_has_the_promised_fields_even_at_their_defaults():
    killed = structs.replace(FINDING, kind="crash", model=None, parameters=(), site=None)
    first, second = json.loads(json_report.render(make_run(), Verdict("0.1.0", (FINDING, killed))))["findings"]
    promised = ("kind", "severity", "ranks", "model", "parameters")
    assert [first[name] for name in promised] == ["unguarded-read", "error", [0, 1], "Quantizer", ["embedding.weight"]]
    assert (first["site"]["file"], first["site"]["line"], first["stack"][2]["user"]) == ("train.py", 3, False)
    assert (second["site"], second["model"], second["parameters"]) == (None, None, [])
