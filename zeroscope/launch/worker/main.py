"""A rank's entry point: it joins capture, the emulation and the debugger to the user's program."""

from __future__ import annotations

import contextlib
import ctypes
import linecache
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from zeroscope.capture.process.secret_variables import secrets_in_globals, watch_secret_variables
from zeroscope.capture.session import Capture, UnsupportedVersion
from zeroscope.errors import LaunchError
from zeroscope.launch.debug.debugger import Debugger
from zeroscope.launch.debug.server import DebugServer
from zeroscope.launch.preload import Preloaded
from zeroscope.launch.process.channel import Channel
from zeroscope.launch.process.messages import Confined, Ended, Job, Leave, Preload, Secrets
from zeroscope.launch.program.targets import Program
from zeroscope.launch.worker import shutdown
from zeroscope.launch.worker.scheduling import schedule_as_batch
from zeroscope.launch.worker.stand_ins import StandIns
from zeroscope.origins import is_ours
from zeroscope.patching.patches import Patches
from zeroscope.simulate.launchers.in_place import WrongLaunch
from zeroscope.simulate.sandbox.install import confine
from zeroscope.simulate.sandbox.settings import Sandbox

_PR_SET_PDEATHSIG = 1


def reseed() -> None:
    """Give a forked rank the unpredictable seeds of a new process. `random` does so by itself."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def die_with(agent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != agent:
        os._exit(1)


def detach_from_server(agent: int) -> None:
    """What makes a forked rank a process of its own."""
    os.setsid()
    die_with(agent)
    reseed()


def _traceback_text(error: BaseException) -> str:
    whole = traceback.TracebackException.from_exception(error)
    pending = [whole]
    while pending:
        link = pending.pop()
        link.stack[:] = [frame for frame in link.stack if not is_ours(frame.filename)]
        pending += filter(None, [link.__cause__, link.__context__])
    return "".join(whole.format())


def _execute(program: Program, stand_ins: StandIns, capture: Capture) -> BaseException | None:
    try:
        value = stand_ins.execute(program)
        if value is not None:
            with capture.inspecting():
                print(repr(value))
    except BaseException as error:
        return error
    return None


def _outcome(error: BaseException | None) -> tuple[int, str]:
    """The exit status and the last words, as the interpreter would give them."""
    if not isinstance(error, SystemExit):
        return (0, "") if error is None else (1, _traceback_text(error))
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) & 0xFF, ""
    return 1, f"{error.code}\n"


def _loaded_since(known: set[str]) -> tuple[str, ...]:
    names = []
    for name in [name for name in list(sys.modules) if name not in known]:
        known.add(name)
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and spec.name == name and spec.has_location:
            names.append(name)
    return tuple(names)


def _confine(sandbox: Sandbox, channel: Channel) -> None:
    try:
        listeners = [listener for listener in [confine(sandbox)] if listener is not None]
    except OSError as error:
        channel.send(LaunchError(f"a rank could not enter the trial's sandbox ({sandbox.guard}): {error}"))
        os._exit(2)
    channel.send(Confined(os.getppid()), listeners)
    for listener in listeners:
        os.close(listener)


def serve(job: Job, descriptors: list[int], before_exit: Callable[[], None] = lambda: None) -> NoReturn:
    *standard, last = descriptors
    for number, descriptor in enumerate(standard):
        os.dup2(descriptor, number)
        os.close(descriptor)
    channel = Channel(socket.socket(fileno=last))
    if job.sandbox is not None:
        _confine(job.sandbox, channel)
    os.chdir(job.working_directory)
    for name in os.environ.keys() - job.environment.keys():
        del os.environ[name]
    os.environ.update(job.environment)
    if job.about.device == "cpu":
        schedule_as_batch()
    watch_secret_variables(Patches(), lambda values: channel.send(Secrets(values)))

    pid, known, status = os.getpid(), set(sys.modules), 0
    try:
        capture = Capture(job.folder, int(job.environment["RANK"]), job.about, supervised=True)
    except OSError as full:
        channel.send(LaunchError(f"cannot record in {job.folder.parent}: {full.strerror}; set TMPDIR to another disk"))
        os._exit(2)
    try:
        stand_ins = StandIns(job, capture)
        debugger = Debugger(job, capture, channel)
        capture.start()
        stand_ins.configure()
    except (UnsupportedVersion, LaunchError) as refusal:
        channel.send(LaunchError(str(refusal)))
        os._exit(2)
    debug_server = DebugServer(channel, capture, debugger)
    while (order := debug_server.next_order()) is not None:
        debugger.arm(order.breaks, order.program)
        error = _execute(order.program, stand_ins, capture)
        if isinstance(error, WrongLaunch):
            channel.send(LaunchError(str(error)))
        with capture.sources.in_linecache() if error is not None else contextlib.nullcontext():
            status, words = _outcome(error)
        if os.getpid() != pid:
            # The program forked, and this child ran on to its end.
            sys.stderr.write(words)
            shutdown.exit_rank(status, lambda: None)
        if error is not None and status:
            held_back = stand_ins.held_back_for(error)
            capture.raised(error, "" if held_back else stand_ins.missing_for(error), held_back)
        elif isinstance(error, SystemExit):
            capture.exited(error)
        if not status and not job.session:
            shutdown.join_threads()
        debugger.disarm(error if status else None)
        if job.stays_alive:
            capture.next_cell()
        else:
            capture.finish()
        channel.send(Secrets(secrets_in_globals(sys.modules.keys() - known)))
        channel.send(Ended(status, words, _loaded_since(known), tuple(linecache.cache)))
        # A rank that failed stays until it is told to leave, so that its peers lose no connection
        # before they have reached the same fault.
        if not job.stays_alive and not status:
            break
    before_exit()
    shutdown.exit_rank(0 if job.session else status, lambda: channel.send(Leave()))


def main(descriptor: int) -> None:
    """A rank in an interpreter of its own: a cold one, or one started ahead that makes imports until its job comes."""
    die_with(os.getppid())
    channel, preloaded = Channel(socket.socket(fileno=descriptor)), None
    while not isinstance(message := channel.receive(), Job):
        if message is None:
            os._exit(0)
        preloaded = preloaded or Preloaded({})
        if isinstance(message, Preload):
            preloaded.load(message.imports)
        else:
            channel.send(preloaded.meet(message) or True)
    channel.close()
    message.environment.update(preloaded.variables() if preloaded else {})
    serve(message, channel.descriptors)
