"""The branch or the loop at which a divergence stands."""

import ast

import pytest

from tests.support.builder import Job, advice, library, line, places
from zeroscope.analysis.ranks.outcomes import outcome
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Phase, Purpose, Snapshot, Stall, Variable
from zeroscope.trace.run import Ending

SOURCE = """\
for epoch in range(epochs):
    for batch in loader:
        loss = model(batch)
        if loss > limit:
            continue
        loss.backward()
        if rank == 0:
            if stopper.done:
                break
        if is_best:
            dist.all_reduce(score)
    for batch in held_out:
        model.module(batch)
    if rank == 0:
        dist.all_reduce(score)
dist.barrier()
"""
FORWARD, BACKWARD, BEST, EVALUATE, ON_RANK_0, END = 3, 6, 11, 13, 15, 16
EQUAL = {"epochs": "2", "loader": "length 2", "limit": "5", "loss": "1", "is_best": "False", "stopper.done": "False"}


def parted(*ranks, source=SOURCE, below=()):
    """Each rank is its lines, and what it has in place of the `EQUAL` values. It waits at its last line."""
    job = Job(System.REPLICATED)
    job.catalog.sources["train.py"] = source
    for number, (lines, own) in enumerate(ranks):
        rank, rows, marks = job.on(number), job._processes[number].rows, []
        for index, at in enumerate(lines, 1):
            marks.append((len(rows), at))
            if at in (FORWARD, EVALUATE, BACKWARD):
                rank.phase(Phase.BACKWARD if at == BACKWARD else Phase.FORWARD, (at, *below))
            if at not in (FORWARD, EVALUATE):
                fields = {"purpose": Purpose.GRADIENTS, "numel": 9} if at == BACKWARD else {"numel": at}
                rank.wait(rank.issue("all_reduce", (at, *below), **fields), ends=index < len(lines))
        values = tuple(Variable(0, *pair) for pair in ({"rank": str(number)} | EQUAL | own).items())
        rank.fact(Stall(tuple(Snapshot(len(rows) - position, (at,), values) for position, at in marks)))
    return job.finding(Ending.DEADLOCK)


STEP = [FORWARD, BACKWARD]


def test_a_loop_of_another_length():
    finding = parted((STEP * 2 + [END], {}), (STEP * 3, {"loader": "length 3"}))
    assert (finding.site.line, finding.site.text[finding.site.column : finding.site.end_column]) == (2, "loader")
    assert finding.label == (
        "rank 0 left this loop after 2 rounds in all, and rank 1 went on: "
        "`loader` is of length 2 on rank 0 and of length 3 on rank 1"
    )
    assert "same number of batches" in advice(finding)


def test_a_skipped_batch_is_found_though_the_collectives_matched_for_a_while():
    finding = parted((STEP * 4, {}), ([*STEP, FORWARD, *STEP * 2, END], {"loss": "9"}))
    assert finding.site.line == 4
    assert finding.label.startswith("rank 1 took the `continue` on line 5, and rank 0 did not: `loss` is 1 on rank 0")
    assert "int(bool(loss > limit))" in advice(finding) and "ReduceOp.MAX" in advice(finding)


def test_a_skip_is_found_when_the_mismatch_is_on_a_line_above_it():
    source = SOURCE.replace("loss = model(batch)", "pass").replace("loader:\n", "dist.all_reduce(loader):\n", 1)
    finding = parted(([*STEP * 2, 2], {}), ([FORWARD, *STEP * 2, END], {"loss": "9"}), source=source)
    assert finding.site.line == 4


def test_ranks_that_are_already_apart_are_not_said_to_part_again():
    job = Job(System.REPLICATED)
    job.catalog.sources["train.py"] = "extra()\nfor x in xs:\n    first()\n    second()\n"
    for rank, (before, at) in enumerate(((3, 4), (1, 3))):
        job.on(rank).collective("all_reduce", before, numel=1)
        job.on(rank).block_in("all_reduce", at, numel=at)
    assert job.finding(Ending.DEADLOCK).site.line != 2


def test_a_stop_on_one_rank_is_not_voted_on_inside_that_ranks_branch():
    finding = parted(([*STEP, END], {"stopper.done": "True"}), (STEP * 2, {}))
    assert finding.site.line == 8 and "rank 0 took the `break` on line 9" in finding.label
    assert "only set `wanted`" in advice(finding) and "stopper.done" not in advice(finding)


def test_a_branch_on_data_is_the_site():
    finding = parted(([*STEP, BEST], {"is_best": "True"}), (STEP * 2, {}))
    assert finding.site.line == 10 and finding.label.endswith("`is_best` is True on rank 0 and False on rank 1")


def test_under_a_test_of_the_rank_the_call_is_the_site_and_harmless_differences_are_passed_over():
    finding = parted(([*STEP, EVALUATE, EVALUATE, ON_RANK_0], {}), ([*STEP, EVALUATE, END], {}))
    assert (finding.site.line, places(finding)["paths parted"]) == (ON_RANK_0, 14)


def test_what_the_values_do_not_decide_is_told_as_open():
    unknown = {"loader": "", "stopper.done": ""}
    finding = parted(([*STEP, END], unknown), (STEP * 2, unknown))
    assert "may have taken the `break`" in finding.label and places(finding)["or"] == 2


def test_a_test_whose_values_differ_and_cannot_have_held_is_not_blamed():
    source = SOURCE.replace("if rank == 0:\n            if stopper.done", "if step >= 0:\n            if loss < 0.01")
    finding = parted(([*STEP, END], {"loader": "", "loss": "0.5"}), (STEP * 2, {"loader": ""}), source=source)
    assert finding.site.line == 2 and "or" not in places(finding)


@pytest.mark.parametrize(
    ("test", "held"),
    [
        ("(step + 1) % 5 == 0", True),
        ("not torch.isfinite(loss) or loss.item() > 2", False),
        ("loss > 1.00001", None),
        ("unknown() and step < 3", False),
        ("unknown() or step < 3", None),
        ("step / 0 > 1", None),
        ("step ** 9 ** 9 ** 9", None),
        ("name", None),
    ],
)
def test_the_outcome_of_a_test(test, held):
    assert outcome(ast.parse(test, mode="eval").body, {"step": "4", "loss": "1.00002", "name": "text 00"}) is held


def test_text_is_only_said_to_differ():
    finding = parted(([*STEP, BEST], {"is_best": "text 1f2e"}), (STEP * 2, {"is_best": "text 77aa"}))
    assert finding.label.endswith("`is_best` differs")


def test_a_librarys_own_loop_is_not_taken_for_the_users():
    unknown, inside = {"loader": ""}, (library("generate", "transformers/generation/utils.py"),)
    finding = parted(([BACKWARD, END], unknown), ([BACKWARD, BACKWARD], unknown), below=inside)
    assert finding.site.line in (BACKWARD, END) and "paths parted" not in places(finding)


def test_a_loop_in_a_function_that_the_other_rank_may_never_have_entered_is_not_blamed():
    job = Job(System.REPLICATED)
    job.catalog.sources["train.py"] = (
        "@on_one_rank\ndef report():\n    for x in xs:\n        reduce(x)\nreport()\nend()\n"
    )
    job.on(0).block_in("all_reduce", (5, line(4, "report")))
    job.on(1).block_in("barrier", 6)
    assert job.finding(Ending.DEADLOCK).site.line == 4


@pytest.mark.parametrize("source", ["", "for (", "x = 1\n"])
def test_without_the_source_the_collective_is_the_site(source):
    assert parted((STEP * 2 + [END], {}), (STEP * 3, {}), source=source).site.line == END
