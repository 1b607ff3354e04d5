"""Records the Python programs that a rank starts, as nothing that they do is watched."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from zeroscope.capture.context import Context
from zeroscope.origins import is_ours, is_users, module_of
from zeroscope.patching.patches import Function
from zeroscope.trace.events import Blind

_LAUNCHER = re.compile(r"torchrun|deepspeed|accelerate|trl|torch\.distributed\.(run|launch)|deepspeed\.launcher\.\w+")
_PYTHON = re.compile(r"python[\d.]*")


def _words(command: Any) -> list[str]:
    if isinstance(command, str | bytes | os.PathLike):
        try:
            return shlex.split(os.fsdecode(command))
        except ValueError:
            return []
    return [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in command]


def _program_in(words: list[str]) -> list[str]:
    """The part of a command line that `zeroscope run` takes; empty if it runs no Python program."""
    for at, name in enumerate(map(os.path.basename, words)):
        if _LAUNCHER.fullmatch(name):
            return [name, *words[at + 1 :]]
        if _PYTHON.fullmatch(name):
            rest = words[at + 1 :]
            start = next((index for index, word in enumerate(rest) if word == "-m" or word[:1] != "-"), len(rest))
            return [] if "-c" in rest[:start] else rest[start:]
        if "=" not in name and name not in ("env", "srun", "nohup", "time"):
            break
    return []


def _caller() -> str:
    frame: Any = sys._getframe(2)
    while frame.f_back and (is_ours(path := frame.f_code.co_filename) or path in (subprocess.__file__, "<frozen os>")):
        frame = frame.f_back
    return str(frame.f_code.co_filename)


def watch_for_children(context: Context) -> None:
    def record(what: str, command: str = "") -> None:
        context.recorder.fact(Blind(what, child=True, command=command), context.stacks.take())

    def running(position: int) -> Any:
        def make(original: Function) -> Function:
            def run(*args: Any, **kwargs: Any) -> Any:
                command = args[position] if len(args) > position else kwargs.get("args")
                words = _program_in(_words(command)) if isinstance(command, str | bytes | list | tuple) else []
                if words and (is_users(_caller()) or any(map(_LAUNCHER.fullmatch, words[:2]))):
                    record("a child process", shlex.join(words))
                return original(*args, **kwargs)

            return run

        return make

    def starting(original: Function) -> Function:
        def start(process: Any) -> Any:
            if is_users(caller := _caller()) or module_of(caller) == "torch.multiprocessing.spawn":
                record("a child process")
            return original(process)

        return start

    wrap = context.patches.wrap
    wrap(subprocess.Popen, "__init__", running(1))
    wrap(os, "system", running(0))
    wrap(os, "execv", running(1))
    wrap(os, "execve", running(1))
    wrap(BaseProcess, "start", starting)
