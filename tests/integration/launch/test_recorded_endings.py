"""How a recorded job's report tells a stall, an early exit, an edited file and a restart."""

import contextlib
import re
import signal
import sys
import time

import pytest
import torch.distributed as dist

import zeroscope
from tests.integration.launch.test_recording import RECORD, TORCHRUN, finished, free_port, started
from tests.support.builder import briefs
from zeroscope.launch.record.meeting import agree

STANDALONE = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "-m", *RECORD]
PROGRAM = """\
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    FAULT
dist.all_reduce(torch.ones(4))
"""


def seconds_waited(folder):
    with contextlib.suppress(zeroscope.TraceError):
        for finding in zeroscope.load(folder).findings:
            if finding.site.line == 5 and (told := re.search(r"kept ranks 0, 2 waiting for (\d+) s", finding.title)):
                return int(told[1])
    return 0


@pytest.mark.slow
def test_a_stalled_rank_is_named_while_the_job_runs_and_after_it_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM.replace("FAULT", "time.sleep(600)"))
    with started(STANDALONE, tmp_path) as job:
        deadline = time.monotonic() + 180
        while (seen := seconds_waited(tmp_path / "streams")) < 5 and time.monotonic() < deadline:
            time.sleep(0.5)
        assert seen >= 5 and job.poll() is None
        assert briefs(zeroscope.load(tmp_path / "streams").findings) == [("crash", "warning", (), (1,), 5)]
        job.send_signal(signal.SIGTERM)
        job.communicate(timeout=120)
    trace = zeroscope.load(tmp_path / "streams")
    assert [(finding.ranks, finding.site.line) for finding in trace.findings] == [((1,), 5)]
    assert seconds_waited(tmp_path / "streams") >= seen and "no errors or warnings" not in trace.report()


@pytest.mark.parametrize(
    ("fault", "title", "line"),
    [
        ("os._exit(0)", "rank 1 exited with status 0", 5),
        ("os._exit(3)", "rank 1 exited with status 3", 5),
        ("os.kill(os.getpid(), 9)", "rank 1 vanished", None),
    ],
)
def test_a_rank_that_leaves_is_the_cause_of_the_lost_connections(tmp_path, fault, title, line):
    (tmp_path / "train.py").write_text(
        PROGRAM.replace("FAULT", fault).replace('"gloo"', '"gloo", f"file://{os.getcwd()}/store", **me')
        .replace("dist.init", 'me = {"rank": int(os.environ["RANK"]), "world_size": 3}; dist.init')
    )  # fmt: skip
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", *RECORD]
        for rank in [stack.enter_context(started(command, tmp_path, RANK=rank, WORLD_SIZE="3")) for rank in "012"]:
            rank.communicate(timeout=180)
    (finding,) = zeroscope.load(tmp_path / "streams").findings
    assert finding.title.startswith(title) and (finding.site and finding.site.line) == line


def test_files_loaded_before_the_block_and_edited_inside_it_are_shown_as_they_were(tmp_path):
    (tmp_path / "layers.py").write_text("def fail():\n    return {}['tokens']\n")
    (tmp_path / "train.py").write_text(
        "import pathlib, layers, zeroscope\n"
        "with zeroscope.record('streams'):\n"
        "    for path in map(pathlib.Path, ('train.py', 'layers.py')):\n"
        "        path.write_text('# one\\n' + path.read_text())\n"
        "    layers.fail()\n"
    )
    finished([sys.executable, "train.py"], tmp_path, status=1)
    stack = zeroscope.load(tmp_path / "streams").findings[0].stack
    assert [frame.text.strip() for frame in stack if frame.user] == ["layers.fail()", "return {}['tokens']"]


RESTARTING = """\
import os, pathlib, time, torch.distributed as dist
mark = pathlib.Path("began" + os.environ["NODE"])
again = mark.exists()
mark.touch()
dist.init_process_group("gloo")
pathlib.Path("met" + os.environ["NODE"]).touch()
if not again:
    while not pathlib.Path("met0").exists():
        time.sleep(0.1)
    time.sleep(600) if os.environ["NODE"] == "0" else {}["tokens"]
print("restarts", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.mark.slow
def test_one_restart_of_two_nodes_makes_two_runs_though_their_agents_count_differently(tmp_path):
    (tmp_path / "train.py").write_text(RESTARTING)
    words = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    command = [*TORCHRUN, *words, "--local-addr=127.0.0.1", "-m", *RECORD]
    # With one store for all attempts, gloo can read the address that a peer had before the restart.
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(started(command, tmp_path, NODE=node, **own_store)) for node in "01"]
        outputs = [node.communicate(timeout=280)[0] for node in nodes]
    assert "restarts 0" in outputs[0] and "restarts 1" in outputs[1], outputs
    with pytest.raises(zeroscope.TraceError, match=r"2 different runs.*2 of 2 ranks.*2 of 2 ranks"):
        zeroscope.load(tmp_path / "streams")
    assert zeroscope.load(tmp_path / "streams", run="latest").run.about.ending == "finished"


def launch(store, *ranks, size=2, started=0.0):
    """The words that ranks get, each given with the restarts that its agent has counted."""
    return {agree(store, 0, rank, size, restarts, started) for rank, restarts in ranks}


def test_each_launch_on_one_store_has_its_own_word_whatever_the_agents_have_counted():
    store = dist.HashStore()
    words = [
        launch(store, (0, 0), (1, 0)),
        launch(store, (0, 0), (1, 1), started=time.time() + 1000),
        launch(store, (1, 1), (0, 0)),
        launch(store, (2, 0), (0, 0), (1, 1), size=3),
    ]
    assert [len(word) for word in words] == [1] * 4 and len(set().union(*words)) == 4


def test_a_rank_does_not_take_the_place_that_it_left_empty_before_its_restart():
    store = dist.HashStore()
    first = launch(store, (0, 0))
    second = launch(store, (1, 1), (0, 0), started=time.time())
    assert len(second) == 1 and first != second
