import io

import pytest

from zeroscope.analysis.explain.messages import causes_of
from zeroscope.analysis.rules.registry import KINDS
from zeroscope.cli import main

TRACEBACK = """\
[rank3]: Traceback (most recent call last):
[rank3]:   File "train.py", line 40, in <module>
[rank3]:   File "torch/autograd/graph.py", line 829, in _engine_run_backward
[rank3]: RuntimeError: mat2 must be a matrix, got 1-D tensor
[rank0]: RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.1]:4711
"""


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("RuntimeError: 'weight' must be 2-D", "unguarded-read"),
        ("The size of tensor a (4096) must match the size of tensor b (0) at non-singleton", "unguarded-read"),
        ("size mismatch for lm_head.weight: copying a param with shape torch.Size([0]) from checkpoint", "empty-save"),
        ("Detected a disagreement on list length between rank0 and rank17", "rank-divergence"),
        ("exitcode  : -9 (pid: 7)", "crash"),
        (TRACEBACK, "released-before-backward"),
    ],
)
def test_the_likeliest_cause_comes_first(text, kind):
    assert causes_of(text)[0].kinds[0] == kind


def test_every_listed_message_leads_to_its_kind():
    for lesson in KINDS.values():
        assert all(any(lesson.name in match.kinds for match in causes_of(text)) for text in lesson.messages)


@pytest.mark.parametrize("text", ["The size of tensor a (3) must match the size of tensor b (4)", "exitcode: -15"])
def test_other_sizes_and_signals_are_not_put_down_to_sharding(text):
    assert causes_of(text) == []


def test_a_traceback_from_standard_input(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TRACEBACK.encode() + b"\xff")))
    assert main(["explain", "-"]) == 0
    output = capsys.readouterr().out
    assert "rank 3 raised RuntimeError: mat2" in output and "rank-divergence" not in output
    assert output.index("released-before-backward") < output.index("unguarded-read")


@pytest.mark.parametrize("separator", [" ", "\n    "])
def test_the_message_is_quoted_as_it_was_given(capsys, separator):
    assert (
        main(["explain", f"Traceback\nRuntimeError: size mismatch,{separator}got input (4), mat (4x8), vec (0)"]) == 0
    )
    output = capsys.readouterr().out
    assert output.startswith("message: RuntimeError: size mismatch, got input (4)") and "mat2" not in output


@pytest.mark.parametrize(
    "text", ["AssertionError: Torch not compiled with CUDA enabled", "Distributed package doesn't have NCCL built in"]
)
def test_the_lack_of_a_gpu_leads_to_cpu_ranks(capsys, text):
    assert main(["explain", text]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert text in output and "`zeroscope run -n 2 train.py` runs it unedited on CPU ranks" in output


def test_an_unknown_message_is_called_that(capsys):
    assert main(["explain", "KeyError:", "'labels'"]) == 0
    assert "not a message that sharding is known to cause" in capsys.readouterr().out
