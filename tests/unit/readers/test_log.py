"""`zeroscope explain LOG`."""

import gzip
import io
import itertools

import pytest

import zeroscope
from tests.support.logs import CLOSED, TIMED_OUT, of_rank, py_spy, torchrun, traceback, watchdog
from zeroscope.api.trace import Trace
from zeroscope.cli import main
from zeroscope.readers.log import lines
from zeroscope.readers.log.reader import read_log


def read(*parts, end="\n"):
    run, _ = read_log([io.BytesIO(end.join(itertools.chain(*parts)).encode())])
    return run and Trace(run)


def first(*parts):
    finding = read(*parts).findings[0]
    return finding.kind, finding.ranks, finding.site and finding.site.line


def interleaved(*writers):
    return [line for turn in itertools.zip_longest(*writers) for line in turn if line is not None]


def sides(trace):
    return [(side.ranks, side.text) for side in trace.findings[0].sides]


APART = interleaved(
    of_rank(0, 16, "dist.all_reduce(loss)", TIMED_OUT, "all_reduce"),
    of_rank(1, 17, "dist.barrier()", CLOSED, "barrier"),
)
OWN_ERROR = ("batch = data['tokens']", "KeyError: 'tokens'")
CASCADE = [*of_rank(0, 30, "dist.barrier()", CLOSED, "barrier"), *of_rank(1, 21, *OWN_ERROR), *torchrun(0, 1)]


def test_tracebacks_are_lined_up_by_rank():
    trace = read(APART, torchrun(0, 1))
    assert [finding.kind for finding in trace.findings] == ["rank-divergence"]
    assert sides(trace) == [((0,), "timed out in `all_reduce`"), ((1,), "lost a connection in `barrier`")]
    assert [side.stack[0].line for side in trace.findings[0].sides] == [16, 17]


def test_the_first_failure_is_found_though_the_launcher_blames_another_rank():
    (finding,) = read(CASCADE).findings
    assert (finding.title, finding.site.text) == ("rank 1 raised KeyError: 'tokens'", "batch = data['tokens']")
    assert finding.places[-1].text == "lost connections on rank 0" and finding.step == -1


@pytest.mark.parametrize(
    "change",
    [
        lambda line: f"node-3: {line}",
        lambda line: f" 12: [default0]:{line}",
        lambda line: f"2026-03-01T02:07:08.123456Z {line}",
        lambda line: f"\x1b[36m(Worker pid=12)\x1b[0m \x1b[1;31m{line}\x1b[0m",
        lambda line: f" 41%|████   | 41/100 [00:41<00:59,  1.00it/s]\r 42%|████   | 42/100{line}",
        lambda line: f"{line}\r",
        lambda line: f"> {line}\n",
    ],
)
def test_prefixes_colours_and_progress_bars_change_nothing(change):
    for log in (CASCADE, APART, [*watchdog(0, 7, "BROADCAST"), *watchdog(1, 7, "ALLREDUCE")]):
        assert read(map(change, log)).findings == read(log).findings


def test_lines_that_ran_together_and_a_log_in_many_chunks(monkeypatch):
    expected = read(APART).findings
    assert read(APART, end="").findings == expected
    monkeypatch.setattr(lines, "_CHUNK", 200)
    assert read(["step 1"] * 500, APART).findings == expected


@pytest.mark.parametrize("prefix", ["{}: ", "[default{}]:", "[1,{}]<stderr>:", "(Worker pid=1{}) "])
def test_a_launchers_prefix_keeps_tracebacks_apart(prefix):
    own = traceback(21, *OWN_ERROR, prefix=prefix.format(0))
    trace = read(interleaved(traceback(30, "dist.barrier()", CLOSED, "barrier", prefix.format(1)), own))
    assert [(finding.title[7:], finding.site.line) for finding in trace.findings] == [("raised KeyError: 'tokens'", 21)]
    assert any("Which rank is which" in sentence for sentence in trace.verdict.unseen)


def test_a_traceback_with_no_rank_gets_it_from_the_launcher():
    mixed = interleaved(*[traceback(21, *OWN_ERROR)] * 2)
    trace = read(mixed, torchrun(11, 1))
    assert [(finding.ranks, len(finding.stack)) for finding in trace.findings] == [((11,), 1)]
    assert not trace.run.about.outside.unnumbered
    assert first(["-- Process 3 terminated with the following error:"], traceback(21, *OWN_ERROR)) == (
        "crash",
        (3,),
        21,
    )


def test_tracebacks_that_ended_nothing_are_not_the_cause():
    timed_out = [*watchdog(1, 7, "ALLREDUCE"), *torchrun(1, -6)]
    for harmless in (
        [*traceback(5, "upload()", "ConnectionError: refused"), *["step"] * 2000],
        traceback(5, "upload()", "ConnectionError: refused"),
        ["Exception ignored in: <function __del__>", *traceback(5, "close()", "OSError: bad file")],
    ):
        assert [finding.title for finding in read(harmless, timed_out).findings] == [
            "rank 0 is silent, while rank 1 timed out"
        ]


def test_a_clean_up_that_times_out_does_not_hide_its_exception():
    chain = ["[rank1]: ", "[rank1]: During handling of the above exception, another exception occurred:", "[rank1]: "]
    assert first(of_rank(1, 21, *OWN_ERROR), chain, of_rank(1, 40, "dist.barrier()", TIMED_OUT, "barrier"))[2] == 21


def test_a_reset_connection_of_the_programs_own_is_no_cascade():
    error = "ConnectionResetError: [Errno 104] Connection reset by peer"
    assert first(of_rank(0, 30, "dist.barrier()", CLOSED, "barrier"), of_rank(1, 9, "get(url)", error))[1:] == ((1,), 9)


def test_two_collectives_under_one_number():
    trace = read(*(watchdog(rank, 812, "ALLREDUCE") for rank in (0, 1, 3)), watchdog(2, 812, "_ALLGATHER_BASE", 8, 32))
    assert trace.findings[0].title == "rank 2 and ranks 0-1, 3 issued different collectives as number 812"
    assert sides(trace)[0] == ((2,), "timed out in all_gather of 8 elements (number 812)")


def test_collectives_that_may_differ_are_no_divergence():
    pairs = [watchdog(rank, 5, "ALLREDUCE", 10 + rank // 2, None, rank % 2, str(rank // 2 + 1)) for rank in range(4)]
    assert "different collectives as number" not in read(*pairs).findings[0].title
    for other in (("ALLTOALL_BASE", 3), ("ALLTOALL_BASE", 9)), (("SEND", 4), ("RECV", 4)):
        assert first(*(watchdog(rank, 5, *call) for rank, call in enumerate(other)))[0] == "crash"


def test_a_silent_rank_is_the_suspect_even_if_it_is_the_last():
    gathers = [watchdog(rank, 40, "_ALLGATHER_BASE", 8, 32) for rank in range(3)]
    assert first(*gathers, torchrun(0, -6, others=0)) == ("crash", (3,), None)
    wrapped = [line[at : at + 90] for line in itertools.chain(*gathers) for at in range(0, len(line), 90)]
    assert first(wrapped) == ("crash", (3,), None)


def test_a_rank_with_nothing_enqueued_kept_the_others_waiting():
    idle = (
        "[rank0]:[E301 02:07:08.4 ProcessGroupNCCL.cpp:1484] [PG ID 0 PG GUID 0(default_pg) Rank 0] Received a dump "
        "signal due to a collective timeout from rank 1. Last enqueued NCCL work: 39, last completed NCCL work: 39."
    )
    assert read(watchdog(1, 40, "ALLREDUCE"), [idle]).findings[0].title == "rank 0 kept rank 1 waiting"


def test_ranks_that_all_time_out_alike_blame_none():
    (finding,) = read(*(watchdog(rank, 40, "ALLREDUCE") for rank in range(2)), torchrun(0, -6)).findings
    assert (finding.cause, finding.ranks) == ("all_in_one_collective", (0, 1))


@pytest.mark.parametrize(
    ("log", "title"),
    [
        ([*of_rank(0, 30, "dist.barrier()", CLOSED, "barrier"), *torchrun(9, -9)], "rank 9 died of SIGKILL"),
        (["srun: error: node-3: task 5: Out Of Memory"], "rank 5 died of SIGKILL"),
        (["[rank3]: torch.OutOfMemoryError: CUDA out of memory."], "rank 3 ran out of memory"),
        (["api:Sending process 7 closing signal SIGHUP"], "the job was ended from outside, by SIGHUP"),
        (
            ["slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-01T02:07:08 DUE TO TIME LIMIT ***", *APART],
            "the job was ended from outside, by Slurm (time limit)",
        ),
        ([*CASCADE, "api.py:719] Received 15 death signal"], "rank 1 raised KeyError: 'tokens'"),
    ],
)
def test_what_launchers_tell(log, title):
    assert read(log).findings[0].title == title


def test_deepspeeds_launcher_does_not_name_the_rank_that_failed():
    trace = read(
        ["[launch.py:321:sigkill_handler] ['python', 'train.py', '--local_rank=7'] exits with return code = -9"]
    )
    assert "SIGKILL" in trace.findings[0].title and trace.run.about.outside.unnumbered == trace.findings[0].ranks


def test_a_fatal_signal_has_the_stack_of_its_thread():
    log = [
        *("Fatal Python error: Segmentation fault", "", "Thread 0x01 (most recent call first):"),
        *('  File "/job/other.py", line 3 in poll', "", "Current thread 0x02 (most recent call first):"),
        *('  File "/job/train.py", line 12 in step', '  File "/job/train.py", line 40 in <module>', ""),
        *("Thread 0x03 (most recent call first):", '  File "/job/other.py", line 9 in feed'),
    ]
    assert first(log, torchrun(1, -11)) == ("crash", (1,), 12)


def test_pasted_stack_dumps():
    barrier = ("barrier (torch/distributed/distributed_c10d.py:4159)", "<module> (train.py:17)")
    loader = ("get (queue.py:180)", "__next__ (torch/utils/data/dataloader.py:630)", "<module> (train.py:12)")
    trace = read(py_spy(11, *barrier, heading="Rank 1:"), py_spy(10, *loader, heading="Rank 0:"))
    assert (trace.findings[0].title, trace.findings[0].site.line) == ("rank 0 keeps rank 1 waiting", 12)
    assert "the data loader" in sides(trace)[0][1] and not trace.run.about.outside.unnumbered


def test_backward_on_a_gpu_goes_on_in_another_thread():
    main_thread = py_spy(10, "backward (torch/autograd/__init__.py:266)", "<module> (train.py:30)")
    hook = "    pre_sub_module_backward_function (deepspeed/runtime/zero/parameter_offload.py:500)"
    autograd = ["Thread 12 (active)", "    all_gather_into_tensor (torch/distributed/distributed_c10d.py:2709)", hook]
    assert sides(read(main_thread, autograd)) == [((0,), "waits in ZeRO-3's gather, in backward")]


def test_a_healthy_log_has_no_run():
    assert read(["dist_world_size=8", "Process 12: started", "step 1: loss 2.0", "Watchdog is on"]) is None
    caught = [*traceback(5, "upload()", "ConnectionError: refused"), *["step"] * 2000]
    assert read(caught) is None
    assert first(caught, torchrun(1, 1)) == ("crash", (1,), 5)


def test_ranks_that_were_interrupted_show_where_they_stood():
    waiting = of_rank(1, 17, "dist.barrier()", "KeyboardInterrupt", "barrier")
    (finding,) = read(of_rank(0, 16, "dist.all_reduce(x)", "KeyboardInterrupt", "all_reduce"), waiting).findings
    assert (finding.severity, finding.title) == ("warning", "rank 0 and rank 1 wait in different collectives")


def test_a_log_is_shared_without_its_secrets_and_reads_no_file(tmp_path, capsys):
    token, local = "hf_" + "aB3dE5gH7j" * 4, tmp_path / "local.py"
    local.write_text("private_line = 1\n")
    log = of_rank(1, 1, f'login("{token}")', f"ValueError: bad token {token} in /home/someone/x")
    (tmp_path / "a.log").write_text("\n".join(log).replace("/job/train.py", str(local)))
    (tmp_path / "b.log").write_text("\n".join(of_rank(0, 30, "dist.barrier()", CLOSED, "barrier")))
    saved = tmp_path / "job.zeroscope.json"
    assert main(["explain", str(tmp_path / "a.log"), str(tmp_path / "b.log"), "-o", str(saved)]) == 0
    output, trace = capsys.readouterr().out, zeroscope.load(saved)
    assert output.splitlines()[-1].startswith("     next: torchrun OPTIONS -m zeroscope record --light -o runs")
    assert trace.findings[0].ranks == (1,) and len(trace.run.ranks) == 2
    formats = [trace.report(format) for format in ("json", "markdown", "svg", "perfetto")]
    for text in (output, saved.read_text(), *formats, trace.report(redact=True)):
        assert not any(private in text for private in (token, "someone", "private_line"))


def test_what_cannot_be_read_is_refused(tmp_path, capsys, monkeypatch):
    (packed := tmp_path / "job.log.gz").write_bytes(gzip.compress(b"step 1"))
    (log := tmp_path / "job.log").write_text("\n".join(CASCADE))
    monkeypatch.setattr(lines, "MOST_LINES", 5)
    for words, cause in (
        ([packed], "compressed"),
        ([tmp_path / "jbo.log"], "No such file"),
        ([log], "over 5 lines"),
        ([log, "-o", log], "being read"),
    ):
        assert main(["explain", *map(str, words)]) == 2 and cause in capsys.readouterr().err
