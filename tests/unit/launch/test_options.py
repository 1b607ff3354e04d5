import math

import pytest

from zeroscope.errors import LaunchError
from zeroscope.launch.breakpoints import Break, parse
from zeroscope.launch.environment import Placement, place, rank_environment, shared_environment
from zeroscope.launch.options import Options, size_in_bytes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ranks": 0}, "number of ranks"),
        ({"ranks": 2.0}, "number of ranks"),
        ({"device": "tpu"}, "auto, cpu or cuda"),
        ({"timeout": -1}, "--timeout"),
        ({"hang_after": math.nan}, "--hang-after"),
        ({"breaks": ("step:x",)}, "step:N"),
        ({"breaks": ("module:",)}, "module:PATTERN"),
        ({"ignore": ("lost-writes",)}, "lost-writes"),
        ({"gpu_memory": "80GB"}, "--gpu-memory goes with --dry"),
        ({"dry": True, "steps": 0}, "--steps takes"),
        ({"dry": True, "gpu_memory": "80"}, "with its unit"),
        ({"dry": True, "gpu_memory": "-1GB"}, "with its unit"),
        ({"dry": True, "device": "cuda"}, "leave --device cuda out"),
        ({"dry": True, "verify": True}, "--verify needs real values"),
        ({"dry": True, "breaks": ("finding",)}, "--break needs real values"),
        ({"dry": True, "ranks": 10**6}, "at most 65,536 ranks"),
    ],
)
def test_bad_options_are_named(given, message):
    with pytest.raises(LaunchError, match=message):
        Options(**given)


def test_sizes_of_gpus():
    assert [size_in_bytes(size) for size in ("80GB", "24 GiB", "1.5g", 4096)] == [8e10, 24 * 2**30, 1.5e9, 4096]


def test_breaks():
    assert [parse(spec) for spec in ("finding", "gather:*.wte.*", "step:0", "line:7", "line:a/model.py:9")] == [
        Break("finding"),
        Break("gather", "*.wte.*"),
        Break("step", number=0),
        Break("line", "", 7),
        Break("line", "a/model.py", 9),
    ]


def test_options_are_quoted_for_a_shell():
    assert Options(strict=True, ignore=("lucky-use:*.bias",)).words(4) == "-n 4 --strict --ignore 'lucky-use:*.bias'"


@pytest.mark.parametrize(
    ("options", "gpus", "expected"),
    [
        (Options(), 0, (2, "cpu")),
        (Options(), 1, (2, "cpu")),
        (Options(), 8, (8, "cuda")),
        (Options(ranks=4), 8, (4, "cuda")),
        (Options(device="cpu"), 4, (4, "cpu")),
    ],
)
def test_placement(options, gpus, expected):
    placement = place(options, gpus)
    assert (placement.ranks, placement.device) == expected


def test_too_few_gpus_are_a_remark_or_an_error():
    assert place(Options(ranks=4), 2).remarks == (
        "The ranks ran on the CPU, as there are 4 of them and torch sees 2 GPUs.",
    )
    with pytest.raises(LaunchError, match="needs a GPU, and torch sees none"):
        place(Options(ranks=4, device="cuda"), 0)


def test_ranks_that_share_gpus_are_on_machines_of_their_own_to_nccl():
    assert place(Options(ranks=3, device="cuda"), 2).device == "cuda"
    names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "NCCL_HOSTID")
    assert [[rank_environment(rank, 3, 0, "", gpus=2)[name] for name in names] for rank in range(3)] == [
        ["0", "2", "zeroscope-0"],
        ["1", "2", "zeroscope-0"],
        ["0", "1", "zeroscope-1"],
    ]
    assert "NCCL_HOSTID" not in rank_environment(1, 2, 0, "", gpus=2)


def test_cpu_ranks_are_shown_no_gpu():
    environment = shared_environment(Placement(4, "cpu", gpus=2))
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["DS_ACCELERATOR"]) == ("", "cpu")


def test_threads_are_limited_as_torchrun_limits_them(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert shared_environment(Placement(2, "cpu"))["OMP_NUM_THREADS"] == "1"
    assert "OMP_NUM_THREADS" not in shared_environment(Placement(1, "cpu"))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert shared_environment(Placement(2, "cpu"))["OMP_NUM_THREADS"] == "3"
