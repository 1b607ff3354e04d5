"""Where the ranks compute, and the environment that torchrun would give them."""

from __future__ import annotations

import glob
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

from zeroscope.errors import LaunchError
from zeroscope.formatting import counted
from zeroscope.launch.options import Options

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    ranks: int
    device: str
    gpus: int = 0
    remarks: tuple[str, ...] = ()


@cache
def _ask_torch(_visible: tuple[str | None, ...]) -> int:
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    last = subprocess.run(command, capture_output=True, text=True).stdout.strip().rpartition("\n")[2]
    return int(last) if last.isdecimal() else 0


def count_gpus() -> int:
    """The GPUs that torch can use. Another process asks, so that this one stays free of torch and CUDA."""
    if not any(glob.glob(pattern) for pattern in ("/dev/nvidia*", "/dev/kfd", "/dev/dxg")):
        return 0
    return _ask_torch(tuple(os.environ.get(f"{maker}_VISIBLE_DEVICES") for maker in ("CUDA", "HIP", "ROCR")))


def place(options: Options, gpus: int) -> Placement:
    ranks = options.ranks or max(gpus, 2)
    if options.emulate_cuda and options.device == "cuda":
        raise LaunchError("--emulate-cuda runs on the CPU, so it cannot go with --device cuda")
    if options.device == "cpu" or options.emulate_cuda or options.dry:
        return Placement(ranks, "cpu", gpus)
    if gpus >= ranks:
        return Placement(ranks, "cuda", gpus)
    found = counted(gpus, "GPU") if gpus else "no GPU"
    if options.device == "cuda" and not gpus:
        raise LaunchError("--device cuda needs a GPU, and torch sees none; without that option, the CPU stands in")
    if options.device == "cuda":
        shared = f"{ranks} ranks shared {found}. To NCCL they were {counted(-(-ranks // gpus), 'machine')}."
        return Placement(ranks, "cuda", gpus, (shared,))
    remarks = (f"The ranks ran on the CPU, as there are {ranks} of them and torch sees {found}.",) if gpus else ()
    return Placement(ranks, "cpu", gpus, remarks)


def shared_environment(placement: Placement) -> dict[str, str]:
    """What every rank of every run with this placement starts with."""
    environment = dict(os.environ)
    environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if placement.ranks > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    # Left alone, gloo and NCCL listen on the address that the host's name resolves to.
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment["GLOO_SOCKET_IFNAME"] = interface
    if placement.device == "cuda":
        environment["NCCL_SOCKET_IFNAME"] = interface
    elif placement.gpus or sys.platform == "darwin":
        environment.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    return environment


def rank_environment(rank: int, ranks: int, port: int, run_id: str, gpus: int = 0) -> dict[str, str]:
    """What `torchrun --standalone` adds for one worker.

    NCCL refuses two ranks of one host on one GPU. So ranks that share GPUs are laid out as on several machines, each
    with all of the GPUs, and NCCL is told as much. It then joins them over loopback sockets.
    """
    per_node = gpus if 0 < gpus < ranks else ranks
    node, local_rank = divmod(rank, per_node)
    return {
        **({"NCCL_HOSTID": f"zeroscope-{node}", "NCCL_NET": "Socket"} if per_node < ranks else {}),
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(min(per_node, ranks - node * per_node)),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(-(-ranks // per_node)),
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def simulated_environment(ranks: int) -> dict[str, str]:
    """Overrides for a dry run, in which rank 0 is on the first of several machines with eight GPUs each."""
    return {"LOCAL_WORLD_SIZE": str(min(ranks, 8)), "GROUP_WORLD_SIZE": str(-(-ranks // 8))}


PER_RANK = frozenset(rank_environment(0, 1, 0, ""))
