"""The environment variables by which launchers tell a process its rank and its job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from zeroscope.errors import LaunchError

_RANKS: Final = (
    ("RANK", "WORLD_SIZE"),  # torchrun, deepspeed, accelerate
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
JOB: Final = (
    *("TORCHELASTIC_RUN_ID", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE"),
)
"""Variables that are as a rule equal on all ranks of a run, and often differ between runs."""


def rank_in(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """The rank's number and the number of ranks, if a launcher has set them."""
    for rank_name, size_name in _RANKS:
        if rank_name in environment and size_name in environment:
            rank, size = environment[rank_name].strip(), environment[size_name].strip()
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise LaunchError(f"{rank_name}={rank!r} and {size_name}={size!r} name no rank")
            return int(rank), int(size)
    return None
