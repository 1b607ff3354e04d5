"""Which findings' edits are tried in one run. The faults are built, so no process runs."""

from tests.support.builder import Job
from zeroscope.fixing.fault import faults_of
from zeroscope.fixing.joining import join_edits
from zeroscope.trace.catalog import Frame

GATHER = "with deepspeed.zero.GatheredParameters"


def joined(text, *reads):
    """Each read is of `model.NAME.weight.norm()`, and gives the name, its line, and the lines of its callers."""
    job, lines = Job(), text.splitlines()
    job.catalog.sources["train.py"] = text

    def frame(number, code):
        start = lines[number - 1].index(code)
        return Frame("train.py", number, "<module>", True, lines[number - 1], start, start + len(code))

    for name, line, *callers in reads:
        stack = (*(frame(caller, "report()") for caller in callers), frame(line, f"model.{name}.weight.norm()"))
        job.read(f"{name}.weight", stack)
    return join_edits(faults_of(job.run(), {}))


def test_edits_of_other_lines_are_joined_and_share_an_import():
    text = "import torch\n\nn = 0\nn = 1\nn = 2\nprint(model.head.weight.norm())\nprint(model.body.weight.norm())\n"
    found = joined(text, ("head", 6), ("body", 7))
    assert len(found.edits) == 2 and found.texts["train.py"].count("import deepspeed") == 1
    assert found.texts["train.py"].endswith(
        f"{GATHER}(model.head.weight):\n    print(model.head.weight.norm())\n"
        f"{GATHER}(model.body.weight):\n    print(model.body.weight.norm())\n"
    )


def test_a_fault_under_a_line_that_another_edit_changes_gets_no_edit_of_its_own():
    text = (
        "import deepspeed\ndef report():\n    return model.body.weight.norm()\n\n\n\n"
        "print(model.head.weight.norm(), report())\n"
    )
    assert joined(text, ("head", 7), ("body", 3, 7)) is None


def test_a_fault_with_no_edit_prevents_the_join():
    text = "import deepspeed\nprint(model.head.weight.norm())\ntry: pass\nexcept OSError:\n    model.body.weight.norm()"
    assert joined(text, ("head", 2), ("body", 5)) is None
