"""Takes one sample of a process's stack with py-spy, which reads its memory and never pauses it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from typing import Final, NamedTuple

import msgspec

from zeroscope.errors import LaunchError
from zeroscope.origins import is_ours
from zeroscope.readers.frames import PrintedFrame, library_module, main_stack
from zeroscope.readers.live.processes import no_right_to_trace

_ATTEMPTS: Final = 4
"""A read can fail when the process changes its stack under it."""
_SECONDS: Final = 20
_CLASS: Final = re.compile(r"<(\w{1,80}) at 0x")


class _Local(msgspec.Struct):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[_Local] | None = None

    def value(self, name: str) -> str:
        return next((local.repr or "" for local in self.locals or () if local.name == name), "")


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None


class Sample(NamedTuple):
    """The values of locals can be private, so only these few things are taken from them."""

    stack: list[PrintedFrame]
    module_class: str
    fingerprint: int
    """Of the lines and the locals. It changes when the program gets on, and not when a library polls."""
    spawn_index: int | None
    """The number that `torch.multiprocessing.spawn` gave the process."""


class UnreadableProcess(Exception):
    """Its message is py-spy's reason."""


@cache
def _program() -> str:
    path = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if path is None:
        raise LaunchError("attach needs py-spy, which is not installed: pip install py-spy")
    return path


def _threads(pid: int) -> list[_Thread]:
    reason = ""
    for _ in range(_ATTEMPTS):
        command = [_program(), "dump", "--pid", str(pid), "--json", "--locals", "--nonblocking"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise UnreadableProcess(f"py-spy gave no answer in {_SECONDS} s") from None
        if re.search("Permission denied|Operation not permitted", done.stderr, re.IGNORECASE):
            raise no_right_to_trace(pid)
        try:
            return msgspec.json.decode(done.stdout, type=list[_Thread])
        except msgspec.MsgspecError:
            reason = done.stderr.strip().partition("\n")[0]
    raise UnreadableProcess(reason or "py-spy gave no stack")


def _printed(thread: _Thread) -> list[PrintedFrame]:
    frames = reversed(thread.frames)
    return [PrintedFrame(frame.filename, frame.line, frame.name) for frame in frames if not is_ours(frame.filename)]


def _module_class(frames: list[_Frame]) -> str:
    """`frames` are innermost first."""
    for frame in frames:
        module, function = library_module(frame.filename), frame.name.rpartition(".")[2]
        if module == "deepspeed.runtime.zero.parameter_offload":
            found = _CLASS.match(frame.value("sub_module"))
        elif module == "torch.nn.modules.module" and function in ("_wrapped_call_impl", "_call_impl"):
            found = _CLASS.match(frame.value("self"))
        else:
            continue
        if found and found[1] != "cell":
            return found[1]
    return ""


def take_sample(pid: int) -> Sample:
    threads = sorted(_threads(pid), key=lambda thread: (thread.os_thread_id != pid, thread.thread_name != "MainThread"))
    if not threads:
        return Sample([], "", 0, None)  # The interpreter is shutting down.
    stack = main_stack(_printed(threads[0]), [_printed(thread) for thread in threads[1:]])
    places = {frame[:3] for frame in stack}
    frames = [
        frame
        for thread in reversed(threads)
        for frame in thread.frames
        if (frame.filename, frame.line, frame.name) in places
    ]
    state = [
        (frame.filename, frame.line, *(local.repr for local in frame.locals or ()))
        for frame in frames
        if library_module(frame.filename).partition(".")[0] not in {*sys.stdlib_module_names, "filelock"}
    ]
    spawners = (frame for frame in frames if library_module(frame.filename) == "torch.multiprocessing.spawn")
    index = next((frame.value("i") for frame in spawners if frame.name == "_wrap"), "")
    return Sample(stack, _module_class(frames), hash(tuple(state)), int(index) if index.isdecimal() else None)
