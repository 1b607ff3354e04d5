import subprocess

import pytest

from zeroscope.trace.hunks import hunks_between, unified

LINES = "".join(f"line {number}\n" for number in range(30))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (LINES, f"first\n{LINES}".replace("line 15\n", "").replace("line 28\n", "\ta\n\tb\n")),
        (LINES.rstrip(), LINES.replace("line 29\n", "with a:\n    line 29")),
        ("a\n\fb\n", "a\n\fb\nc\n"),
    ],
)
def test_git_applies_the_diff(tmp_path, before, after):
    (tmp_path / "train.py").write_text(before)
    diff = unified(hunks_between("train.py", before, after, around=3))
    subprocess.run(["git", "apply"], input=diff, text=True, check=True, cwd=tmp_path)
    assert (tmp_path / "train.py").read_text() == after


def test_nothing_goes_above_the_empty_line_that_stands_for_a_cells_magic():
    (hunk,) = hunks_between("<cell 2>", "\na\nb\n", "\nimport x\n\na\nb\n")
    assert (hunk.line, hunk.old, hunk.new) == (2, "", "import x\n\n")
