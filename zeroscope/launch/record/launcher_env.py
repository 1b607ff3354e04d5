"""What another launcher's environment says about this rank, and where its stream can go unmixed with others."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from zeroscope.errors import LaunchError
from zeroscope.readers.rank_variables import JOB, rank_in
from zeroscope.trace.streams.stream import stream_path


def own_rank(environment: Mapping[str, str]) -> tuple[int, int]:
    """This rank's number and the number of ranks: the process group's if there is one, else the launcher's."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return rank_in(environment) or (0, 1)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def job_id(environment: Mapping[str, str], block: int) -> str:
    """An id that ranks of one job share even with no process group. `block` counts this process's recordings."""
    return _digest(block, *(environment.get(name) for name in JOB))


def restarts(environment: Mapping[str, str]) -> int:
    """The restarts that this node's torchrun has counted. Other nodes of the job may have another count."""
    count = environment.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def claim_folder(directory: Path, job: str, rank: int) -> Path:
    """A folder in which this rank has no stream yet. Ranks that one launcher process started share it.

    Its name differs between machines too, so their folders can be copied into one without loss.
    """
    started = time.time()
    with contextlib.suppress(psutil.Error):
        started = psutil.Process(os.getppid()).create_time()
    tag = _digest(job, restarts(os.environ), socket.gethostname(), os.getppid())[:6]
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(started))}-{tag}"
    folders = (directory / (f"{name}-{attempt}" if attempt > 1 else name) for attempt in itertools.count(1))
    try:
        folder = next(folder for folder in folders if not stream_path(folder, rank).exists())
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"cannot record in {directory}: {error.strerror or error}") from None
    return folder
