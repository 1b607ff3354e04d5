"""One run's counterpart of torchrun's agent: it starts the ranks, hosts their store and tells how they end.

It ends them as soon as the launcher says so or is gone.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

import psutil

from zeroscope.errors import LaunchError
from zeroscope.launch.environment import LOOPBACK, rank_environment, simulated_environment
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Exited, Job, Started, Stopped
from zeroscope.launch.process.spawn import Forked, Interpreter, fork, spawn
from zeroscope.simulate.sandbox.kernel import adopt_orphans, join_mounts

_Prespawned = Sequence[Interpreter | tuple[Forked, Channel]]


def _fork_rank(job: Job, own: list[int], others: list[int]) -> int:
    agent = os.getpid()

    def main() -> None:
        from zeroscope.launch.worker import main

        for descriptor in others:
            os.close(descriptor)
        main.detach_from_server(agent)
        main.serve(job, own)

    return fork(main).pid


class _Ranks:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.pids: list[int] = []
        self.alive: dict[int, int] = {}

    def start(self, job: Job, descriptors: list[int], listener: socket.socket, prespawned: _Prespawned | None) -> None:
        stdin, *rest = descriptors
        about = job.about
        for rank in range(about.processes):
            own, rest = rest[:3], rest[3:]
            added = rank_environment(rank, about.world_size, listener.getsockname()[1], about.run_id, job.gpus)
            added |= simulated_environment(about.world_size) if about.dry else {}
            own_job = replace(job, environment=job.environment | added)
            if prespawned is None:
                pid = _fork_rank(own_job, [stdin, *own], [*rest, listener.fileno(), self.channel.fileno()])
            else:
                process, channel = prespawned[rank]
                channel.send(own_job, [stdin, *own])
                channel.close()
                pid = process.pid
            self.pids.append(pid)
            self.alive[pid] = rank
            for descriptor in own:
                os.close(descriptor)

    def reap(self) -> None:
        for pid, rank in list(self.alive.items()):
            found, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if found and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                self.channel.send(Stopped(rank, os.WIFSTOPPED(status)))
            elif found:
                del self.alive[pid]
                # Its data loader's workers and the like would otherwise stay behind.
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                self.channel.send(Exited(rank, os.waitstatus_to_exitcode(status)))

    def end(self, ranks: Container[int] | None = None) -> None:
        self.reap()
        chosen = [pid for pid, rank in self.alive.items() if ranks is None or rank in ranks]
        # All are frozen first, so that none records the death of another as an error of its own.
        for pid in chosen:
            os.kill(pid, signal.SIGSTOP)
        for pid in chosen:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)
        for pid in chosen:
            rank = self.alive.pop(pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self.channel.send(Exited(rank, code, killed=code == -signal.SIGKILL))


def _failure(error: Exception) -> LaunchError:
    return LaunchError(f"the ranks could not be started: {type(error).__name__}: {error}")


def _host_store(listener: socket.socket, channel: Channel) -> None:
    """Runs on a thread, because a cold agent must import torch first and take orders meanwhile."""
    try:
        from torch.distributed import TCPStore

        port = listener.getsockname()[1]
        host = partial(TCPStore, LOOPBACK, port, is_master=True, wait_for_workers=False)
        descriptor = listener.detach()
        try:
            _store = host(master_listen_fd=descriptor)
        except NotImplementedError:  # in older releases, only the server without libuv takes an open socket
            _store = host(master_listen_fd=descriptor, use_libuv=False)
        threading.Event().wait()
    except Exception as error:
        channel.send(_failure(error))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _end_orphans() -> None:
    """A trial leaves no process behind, not even one that has detached itself."""
    for orphan in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            orphan.kill()


def run_agent(job: Job, descriptors: list[int], prespawned: _Prespawned | None) -> None:
    """Each rank is one of the `prespawned`; without any, it is forked from this process."""
    channel = Channel(socket.socket(fileno=descriptors[0]))
    ranks = _Ranks(channel)
    try:
        launcher = psutil.Process(job.launcher)
        if job.sandbox is not None:
            adopt_orphans()
        # The port is ours from here on, so two runs cannot race for it; ranks that come early queue on it.
        listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        ranks.start(job, descriptors[1:], listener, prespawned)
        channel.send(Started(tuple(ranks.pids)))
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Only now, as the ranks had to be forked from a process with one thread.
        threading.Thread(target=_host_store, args=(listener, channel), daemon=True).start()
        # A process that the launcher forked holds its end of the channel too, so the channel may not close.
        while channel.open and _is_alive(launcher):
            ranks.reap()
            ready = select.select([channel.socket, woken], [], [], 0.5)[0]
            if woken in ready:
                woken.recv(4096)
            if channel.socket in ready:
                for order in channel.drain():
                    ranks.end(order.ranks)
    except Exception as error:
        channel.send(_failure(error))
    finally:
        ranks.end()
        if job.sandbox is not None:
            _end_orphans()


def main(descriptor: int) -> None:
    """A cold run's agent, in an interpreter of its own."""
    channel = Channel(socket.socket(fileno=descriptor))
    job = channel.receive()
    channel.close()
    # An interpreter that has imported NumPy may have threads, and could then no longer join a trial's mounts.
    join = partial(join_mounts, job.sandbox.mount_holder) if job.sandbox and job.sandbox.mount_holder else None
    ranks = [spawn("worker.main", os.environ, None, join) for _ in range(job.about.processes)]
    run_agent(job, channel.descriptors, ranks)
    os._exit(0)
