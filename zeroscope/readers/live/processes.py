"""Finds a job's ranks among this machine's processes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import psutil

from zeroscope.errors import LaunchError
from zeroscope.readers.rank_variables import JOB, rank_in

_SPAWNED: Final = "--multiprocessing-fork"


class RankProcess(NamedTuple):
    process: psutil.Process
    environment: Mapping[str, str]
    rank: int | None = None
    """None where no variable tells it."""
    world_size: int = 0

    @property
    def job(self) -> str:
        """Equal on all machines of a job. Each of them can be a Slurm step of its own."""
        values = [self.environment.get(name) for name in JOB if name != "SLURM_STEP_ID"]
        return hashlib.sha256(repr((self.world_size, values)).encode()).hexdigest()[:12]


def no_right_to_trace(pid: int) -> LaunchError:
    return LaunchError(
        f"this user has no right to read process {pid}. Run the same command as root: "
        f'sudo env "PATH=$PATH" zeroscope attach ... Or let users trace their own processes: '
        "sudo sysctl kernel.yama.ptrace_scope=0. A container needs --cap-add SYS_PTRACE. With none of these, start "
        "the job under `zeroscope record --light`, which needs no right"
    )


def _is_python(process: psutil.Process) -> bool:
    return os.path.basename(process.exe()).startswith("python") and process.status() != psutil.STATUS_ZOMBIE


def _describe(process: psutil.Process) -> RankProcess:
    environment = process.environ()
    with contextlib.suppress(LaunchError):  # an unrelated program's RANK
        return RankProcess(process, environment, *(rank_in(environment) or ()))
    return RankProcess(process, environment)


def _pythons(processes: Sequence[psutil.Process], given: bool) -> Iterator[RankProcess]:
    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    for process in processes:
        try:
            if process.pid in ours or not _is_python(process):
                continue
            if "zeroscope attach" not in " ".join(process.cmdline()[:4]):  # `srun` gives it a rank too.
                yield _describe(process)
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            if given:
                raise no_right_to_trace(process.pid) from None


def _with_descendants(pids: Sequence[int]) -> list[psutil.Process]:
    found: dict[int, psutil.Process] = {}
    for pid in pids:
        try:
            process = psutil.Process(pid)
            found |= {member.pid: member for member in (process, *process.children(recursive=True))}
        except (psutil.NoSuchProcess, ValueError, OverflowError):
            raise LaunchError(f"there is no process {pid} on this machine") from None
    return list(found.values())


def _callers_processes() -> list[psutil.Process]:
    users = {str(os.getuid()), os.environ.get("SUDO_UID")}
    return [
        process
        for process in psutil.process_iter(["uids"])
        if process.info["uids"] and str(process.info["uids"].real) in users
    ]


def _ancestors(member: RankProcess) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [parent.pid for parent in member.process.parents()]
    return []


def _numbered(pythons: list[RankProcess], pids: Sequence[int]) -> list[RankProcess]:
    """A rank's data loaders inherit its variables. A launcher can have some too, as from Slurm, and sets others."""
    by_pid = {member.process.pid: member for member in pythons if member.rank is not None}

    def role(member: RankProcess) -> object:
        return member.job, member.rank, member.environment.get("LOCAL_RANK")

    left_out = set()
    for pid, member in by_pid.items():
        for above in filter(by_pid.__contains__, _ancestors(member)):
            is_a_rank = role(by_pid[above]) == role(member) or "TORCHELASTIC_RUN_ID" in by_pid[above].environment
            left_out.add(pid if is_a_rank else above)
    ranks = [member for pid, member in by_pid.items() if pid not in left_out]
    if len(ranks) > len(set(map(role, ranks))) and all(member.process.pid in pids for member in ranks):
        return [member._replace(rank=None, world_size=0) for member in ranks]  # Their parent had the variables.
    return ranks


def _started_by_rank_zero(pythons: list[RankProcess]) -> list[RankProcess]:
    """Lightning's first rank starts the others, and sets its own variables too late for them to show outside."""
    by_pid, ranks = {member.process.pid: member for member in pythons}, {}
    for member in pythons:
        numbers = [member.environment.get(name, "") for name in ("NODE_RANK", "LOCAL_RANK", "WORLD_SIZE")]
        parent = by_pid.get(next(iter(_ancestors(member)), 0))
        if parent and "LOCAL_RANK" not in parent.environment and all(map(str.isdecimal, numbers)):
            node, local, size = map(int, numbers)
            if local and "RANK" not in member.environment:
                ranks[parent.process.pid] = (parent._replace(environment=member.environment), node, 0, size)
                ranks[member.process.pid] = (member, node, local, size)
    per_node = 1 + max((local for _, _, local, _ in ranks.values()), default=0)
    return [
        member._replace(rank=node * per_node + local, world_size=size) for member, node, local, size in ranks.values()
    ]


def _unnumbered(pythons: list[RankProcess], pids: Sequence[int]) -> list[RankProcess]:
    """The processes that were named, or those that a single one has spawned."""
    spawned = [
        member
        for member in pythons
        if len(pids) == 1 and _ancestors(member)[:1] == list(pids) and _SPAWNED in member.process.cmdline()
    ]
    return spawned or [member for member in pythons if member.process.pid in pids]


def find_ranks(pids: Sequence[int]) -> list[RankProcess]:
    """The ranks of one job: under the given launchers or ranks, or with none given, the caller's own."""
    pythons = list(_pythons(_with_descendants(pids) if pids else _callers_processes(), bool(pids)))
    first = _started_by_rank_zero(pythons)
    taken = {member.process.pid for member in first}
    rest = [member for member in pythons if taken.isdisjoint((member.process.pid, *_ancestors(member)))]
    ranks = [*first, *_numbered(rest, pids)] or _unnumbered(pythons, pids)
    if not ranks and pids:
        raise LaunchError(f"there is no Python process in or under {', '.join(map(str, pids))}")
    if not ranks:
        raise LaunchError(
            "none of your processes on this machine has a launcher's RANK and WORLD_SIZE. Run this on a node of the "
            "job, or give the process id of its launcher: zeroscope attach PID"
        )
    jobs: dict[str, list[RankProcess]] = {}
    for member in ranks:
        jobs.setdefault(member.job, []).append(member)
    numbers = [member.rank for member in ranks if member.rank is not None]
    if len(jobs) > 1 or len(numbers) > len(set(numbers)):
        launchers = sorted({pid for member in ranks for pid in _ancestors(member)[:1]})
        choices = " or ".join(f"`zeroscope attach {pid}`" for pid in launchers[:10])
        raise LaunchError(f"these ranks belong to several jobs. Choose one by its launcher: {choices}")
    return sorted(ranks, key=lambda member: (member.rank or 0, member.process.pid))


def recording_command(member: RankProcess) -> str:
    """The launcher's own command with `record` put in; empty where it is not a launcher that takes a module."""
    try:
        parent = member.process.parent()
        launcher, own = parent.cmdline() if parent else [], member.process.cmdline()
    except psutil.Error:
        return ""
    program = own[1 + (own[1:2] == ["-u"]) :]
    starts = [at for at, word in enumerate(launcher[:3]) if os.path.basename(word) in ("torchrun", "accelerate")]
    if launcher[1:3] == ["-m", "torch.distributed.run"]:
        head = ["torchrun", *launcher[3 : -len(program)]]
    elif starts:
        head = [os.path.basename(launcher[starts[0]]), *launcher[starts[0] + 1 : -len(program)]]
    else:
        return ""
    if launcher[-len(program) :] != program or "zeroscope" in program[:2]:
        return ""
    return shlex.join([*head, "-m", "zeroscope", "record", "--light", "-o", "runs", *program])
