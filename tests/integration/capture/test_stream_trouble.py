"""A stream that runs out of room, and text that is not UTF-8: neither loses the record nor passes for clean."""

import os
import resource
import subprocess
import sys

import pytest

import zeroscope
from tests.support.zero_program import alarms, program, results

FILL = """
    import resource, time
    initialize(Net())
    train(2)
    if rank in {full}:
        resource.setrlimit(resource.RLIMIT_FSIZE, (800_000, 800_000))
    lone = nn.Linear(1, 1)
    for _ in range(8_000):
        lone(x[:, :1])
    with Gathered(model.head.bias, modifier_rank=0):
        model.head.bias.data.zero_()
    time.sleep(2 * rank)
    tell(train(3))
"""


@pytest.mark.parametrize(("full", "named"), [((0, 1), "ranks 0-1"), ((0,), "rank 0")])
def test_a_full_stream_is_told_first_and_fails_the_run(run_program, full, named):
    ran = run_program(program((3, FILL.format(full=full))), hang_after=15)
    report = " ".join(ran.trace.report("text").split())
    assert report.startswith(f"not seen: Recording stopped on {named} in step 2: File too large.")
    assert "no errors" not in report and "recording stopped early" in report
    assert ran.trace.verdict.failed and not alarms(ran) and len(results(ran)) == 1


def test_misuses_after_the_stop_are_still_found(run_program):
    late = """
    model.head.weight.norm()
    with Gathered(model.body.bias):
        model.body.bias.data.zero_()
    train()
    """
    ran = run_program(program((3, FILL.format(full=(0, 1)) + late)))
    found = [(finding.kind, finding.parameters, finding.step) for finding in alarms(ran)]
    assert found == [("unguarded-read", ("head.weight",), 5), ("lost-write", ("body.bias",), 5)]


def command(folder, *words, largest_file=resource.RLIM_INFINITY):
    return subprocess.run(
        [sys.executable, "-m", "zeroscope", *words],
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file)),
    )


def test_no_room_at_the_start_is_one_line(tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    run = command(tmp_path, "run", "-n", "2", "train.py", largest_file=100_000)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1) and "cannot record in" in run.stderr
    record = command(tmp_path, "record", "-o", "streams", "train.py", largest_file=100_000)
    assert (record.returncode, record.stdout, record.stderr.count("\n")) == (0, "trained\n", 1)
    assert "runs unwatched" in record.stderr


def test_bytes_that_are_not_utf8_lose_nothing(tmp_path):
    name = os.fsdecode(b"caf\xe9.py")
    (tmp_path / name).write_text("import os\nraise ValueError(os.fsdecode(b'caf\\xe9'))")
    assert command(tmp_path, "run", "-n", "1", "-o", "run.zeroscope.json", name, name).returncode == 1
    assert command(tmp_path, "record", "-o", "streams", name, name).returncode == 1
    for stored in ("run.zeroscope.json", "streams"):
        trace = zeroscope.load(tmp_path / stored)
        assert [(finding.title, finding.site.line) for finding in trace.findings] == [
            ("rank 0 raised ValueError: caf?", 2)
        ]
        for kind in ("text", "json", "markdown", "html", "svg", "perfetto"):
            assert trace.report(kind).encode()
