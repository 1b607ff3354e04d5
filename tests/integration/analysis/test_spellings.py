"""What a reader does with a size or a status is told from its syntax, in capture and from an older trace's source."""

import textwrap
import warnings

import pytest
from msgspec import structs

from tests.support.misuses import DEFAULTS
from tests.support.spellings import SIZES, STATUSES, rows
from tests.support.zero_program import alarms, program
from zeroscope.analysis.analyze import analyze
from zeroscope.analysis.migration import migrate
from zeroscope.syntax.tree import parse
from zeroscope.trace.events import Access, Kind, Reading, Use

MAIN = """
    import logging, runpy
    initialize(Net())
    for number in range({count}):
        w = model.head.weight
        names = dict(w=w, ws=[w], use=lambda *_: 1, torch=torch, logging=logging)
        names["ABSENT"] = deepspeed.zero.ZeroParamStatus.NOT_AVAILABLE
        {before}
        runpy.run_path(f"spelling{{number}}.py", names)
"""


def run_table(run_program, table, before="", after="", **options):
    files = {f"spelling{number}.py": f"{code}\n{after}" for number, (code, _) in enumerate(rows(table))}
    ran = run_program(program((3, MAIN.format(count=len(files), before=before)), **options), ranks=1, files=files)
    assert ran.trace.run.about.ending == "finished", ran.trace.report("text")
    return ran.trace.run


def as_recorded_before(run):
    details = [
        structs.replace(detail, reading=Reading.UNKNOWN, reaches=()) if isinstance(detail, Use) else detail
        for detail in run.catalog.details
    ]
    run.catalog.details[:] = details
    run.format_version = 1
    return migrate(run)


def alarming(run, table):
    files = {finding.site.file for finding in analyze(run).findings if finding.severity != "note"}
    return [code for number, (code, _) in enumerate(rows(table)) if f"spelling{number}.py" in files]


def test_each_spelling_of_a_size_is_judged_by_what_becomes_of_it(run_program):
    run = run_table(run_program, SIZES)
    rank, readings = run.ranks[0], {}
    for event in run.events(rank, rank.positions(Kind.USE)):
        if event.detail.access is Access.SHAPE:
            readings.setdefault(run.catalog.stack(event.stack)[-1].file, set()).add(event.detail.reading)
    found = [(code, readings.get(f"spelling{number}.py")) for number, (code, _) in enumerate(rows(SIZES))]
    assert [row for row, (_, reading) in zip(found, rows(SIZES), strict=True) if row[1] != {reading}] == []
    assert alarming(run, SIZES) == SIZES[Reading.TAKEN]
    assert alarming(as_recorded_before(run), SIZES) == SIZES[Reading.TAKEN]


def test_only_a_test_of_the_status_guards_a_use(run_program):
    run = run_table(run_program, STATUSES, before="train()", after="w.sum()", zero=DEFAULTS)
    lucky = STATUSES[Reading.SHOWN] + STATUSES[Reading.TAKEN]
    assert alarming(run, STATUSES) == lucky
    assert alarming(as_recorded_before(run), STATUSES) == lucky


def test_a_test_for_emptiness_guards_a_use_and_a_printed_size_does_not(run_program):
    table = {
        Reading.TESTED: ["use(w.data.numel() < 1)", "def size(p):\n    return len(p)\nuse(0 == size(w))"],
        Reading.SHOWN: ["print(w.numel() == 0)", "print(w.data.shape)"],
    }
    run = run_table(run_program, table, before="train()", after="w.sum()", zero=DEFAULTS)
    assert alarming(run, table) == table[Reading.SHOWN]


def test_parsing_neither_warns_nor_makes_the_program_repeat_a_warning():
    with warnings.catch_warnings(record=True, action="default") as shown:
        for number in range(2):
            warnings.warn("once", stacklevel=1)
            assert parse(f"pattern{number} = '\\d'") is not None
    assert [str(one.message) for one in shown] == ["once"]


ENDS = {
    "a printed size and a check of options": ("crash", """
        print(model.head.weight.shape)
        raise ValueError("size 0 is out of range")
    """),
    "a size that was put right and a bad reshape": ("crash", """
        n = model.head.weight.numel()
        if n == 0:
            n = model.head.weight.ds_numel
        x.view(n, 3)
    """),
    "a wrong size and a bad product elsewhere": ("crash placeholder-shape", """
        classes = len(model.head.weight)
        x @ x
    """),
    "a wrong size and a division elsewhere": ("crash placeholder-shape", """
        classes = len(model.head.weight)
        1 / len([])
    """),
    "a wrong size among options of which another is bad": ("crash placeholder-shape", """
        options = {"classes": len(model.head.weight), "batch": 3}
        if options["batch"] % 2:
            raise ValueError("batch size must be even")
    """),
    "a wrong size that is checked": ("placeholder-shape", """
        classes = model.head.weight.shape[0]
        if classes != 5:
            raise ValueError("wrong head")
    """),
    "a wrong size that is divided by": ("placeholder-shape", """
        def count():
            return sum(p.numel() for p in model.parameters())
        total = count()
        train()
        print(100 / total)
    """),
    "a wrong size that builds a layer": ("placeholder-shape", """
        probe = nn.Linear(model.head.weight.shape[0], 2)
        probe(engine(x))
    """),
    "an index into a printed shape": ("placeholder-shape", "print(model.head.weight.shape[1])"),
    "an empty tensor whose way is not known": ("placeholder-shape crash", """
        kept = []
        kept.append(torch.ones(len(model.head.weight)))
        engine(x) + kept[0]
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", ENDS)
def test_a_crash_is_kept_unless_the_size_is_seen_to_reach_it(run_program, name):
    kinds, code = ENDS[name]
    ran = run_program(program((3, "initialize(Net())\n" + textwrap.dedent(code))), ranks=1)
    assert [finding.kind for finding in alarms(ran)] == kinds.split(), ran.trace.report("text")
    assert alarms(ran)[0].severity == "error"
