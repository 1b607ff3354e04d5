"""A patched program must run its lines as often as the original, and write the same files."""

import math

import pytest

from zeroscope.api.fixing.footprints import _contents
from zeroscope.api.fixing.proof import other_sizes
from zeroscope.fixing.changes import FileChange
from zeroscope.fixing.edits.project import Project
from zeroscope.fixing.footprint import Contents, Footprint, file_differences, line_differences, unread_differences

BEFORE = "if step % 5 == 0 and rank == 0:\n    loss = evaluate()\n    print(loss)\ntrain()\n"
AFTER = "if step % 5 == 0:\n    loss = evaluate()\n    if rank == 0:\n        print(loss)\ntrain()\n"


def ran(*ranks, file="train.py"):
    return Footprint([{file: lines} for lines in ranks], {})


def differing_lines(patched, reference=None, repeated=None):
    project = Project({"train.py": BEFORE})
    changes = {"train.py": FileChange(project, project.edited({"train.py": AFTER}), "train.py")}
    return list(line_differences(reference or ran({2: 2, 3: 2, 4: 10}, {4: 10}), patched, changes, repeated))


def test_a_moved_line_may_run_on_every_rank_as_often_as_it_ran_on_one():
    assert differing_lines(ran({2: 2, 4: 2, 5: 10}, {2: 2, 5: 10})) == []


@pytest.mark.parametrize(
    ("patched", "difference"),
    [
        (ran({2: 10, 4: 2, 5: 10}, {2: 10, 5: 10}), (2, "ran 10 times on rank 0, and 2 in the original")),
        (ran({2: 2, 4: 2, 5: 10}, {2: 2, 4: 2, 5: 10}), (3, "ran 2 times on rank 1, and 0 in the original")),
        (ran({2: 2, 4: 2, 5: 9}, {2: 2, 5: 10}), (4, "ran 9 times on rank 0, and 10 in the original")),
    ],
)
def test_any_other_count_is_a_difference(patched, difference):
    assert differing_lines(patched) == [("train.py", *difference)]


def test_lines_of_files_that_no_edit_touched_count_too_unless_they_vary_by_themselves():
    reference, patched = (ran({7: times}, file="data.py") for times in (1, 2))
    assert differing_lines(patched, reference) == [("data.py", 7, "ran 2 times on rank 0, and 1 in the original")]
    assert differing_lines(patched, reference, ran({7: 3}, file="data.py")) == []


def wrote(**files):
    return Footprint([], {name: Contents(text, text.splitlines()) for name, text in files.items()})


@pytest.mark.parametrize(
    ("text", "difference"),
    [
        ("1,0.500001\n2,0.25", None),
        ("2,0.25\n1,0.5", None),
        ("1,0.5\n2,0.29", "log has `2,0.29` on line 2, and `2,0.25` in the original"),
        ("1,0.5\n1,0.5\n2,0.25\n2,0.25", "log has 4 lines, and 2 in the original"),
    ],
)
def test_text_is_compared_up_to_rounding_and_in_any_order(text, difference):
    assert next(file_differences(wrote(log="1,0.5\n2,0.25"), wrote(log=text), 1e-4), None) == difference


def test_a_column_that_changes_from_run_to_run_is_left_out_and_no_other():
    reference, repeated = (
        wrote(log="loss 0.50 in 0.10\nloss 0.25 in 0.20"),
        wrote(log="loss 0.50 in 0.10\nloss 0.25 in 0.30"),
    )
    assert not any(file_differences(reference, wrote(log="loss 0.50 in 0.90\nloss 0.25 in 0.70"), 1e-4, repeated))
    assert any(file_differences(reference, wrote(log="loss 0.90 in 0.10\nloss 0.25 in 0.20"), 1e-4, repeated))


def test_an_edit_that_changes_the_results_must_still_write_as_many_rows():
    assert not any(file_differences(wrote(log="0.50"), wrote(log="0.90"), math.inf))
    assert any(file_differences(wrote(log="0.50"), wrote(log="0.90\n0.90"), math.inf))


def test_a_file_that_only_one_run_writes_is_a_difference_but_a_time_in_a_name_is_none():
    assert list(file_differences(wrote(out0=""), wrote(out0="", out1=""), 0)) == ["out1 is written only with the edit"]
    assert list(file_differences(wrote(log=""), wrote(), 0)) == ["log is written only without the edit"]
    assert not any(file_differences(wrote(run1200="a"), wrote(run1207="a"), 0))


def test_bytes_that_cannot_be_read_are_named_and_not_called_the_same():
    reference, patched = (Footprint([], {"a.png": Contents(digest), "b.png": Contents("b")}) for digest in "xy")
    assert unread_differences(reference, patched) == ["a.png"]


@pytest.mark.parametrize(("ranks", "others"), [(1, [2, 3]), (2, [3, 4]), (3, [2, 4]), (4, [3, 5]), (6, [4, 5])])
def test_the_second_number_of_ranks_does_not_divide_the_first(ranks, others):
    assert other_sizes(ranks) == others


def test_a_helper_that_only_picks_ranks_may_be_asked_more_often():
    helpers = "def is_main():\n    return get_rank() == 0\ndef work():\n    return 1\n"
    start = "from helpers import is_main, work\n"
    project = Project({"helpers.py": helpers, "train.py": f"{start}if is_main():\n    a = 1\n    work()\n    b = 2\n"})
    edited = project.edited({"train.py": f"{start}if is_main():\n    a = 1\nwork()\nif is_main():\n    b = 2\n"})
    assert set(FileChange(project, edited, "train.py").rank_test_lines()) == {("helpers.py", 1), ("helpers.py", 2)}


@pytest.mark.parametrize(("key", "differs"), [("total_flos", False), ("loss", True)])
def test_the_trainers_estimate_of_its_work_may_differ(tmp_path, key, differs):
    footprints = []
    for number in ("7503360.0", "1.25e+16"):
        (file := tmp_path / number).write_text(f'{{\n  "{key}": {number}\n}}')
        footprints.append(Footprint([], {"trainer_state.json": _contents(file)}))
    assert any(file_differences(*footprints, 1e-4)) is differs
