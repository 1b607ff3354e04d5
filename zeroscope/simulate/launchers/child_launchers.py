"""A launcher that the program starts as a child process and waits for, as `llamafactory-cli` does with torchrun."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from zeroscope.patching.patches import Function, Patches

_LAUNCH_LINE = re.compile(
    r"(torchrun|deepspeed|accelerate launch|python[\d.]* (-u )?-m "
    r"(torch\.distributed\.(run|launch)|accelerate\.commands\.launch|deepspeed\.launcher\.runner)) "
)
_NEEDS_A_SHELL = re.compile(r"[|&;<>$`*~\n]")
_TAKE_THE_OUTPUT = ("capture_output", "stdout", "input")


def _launch_line(command: Any, is_for_shell: bool) -> list[str] | None:
    """Its words, if the command is a launcher's, and this rank has not begun to train."""
    if isinstance(command, str):
        if not is_for_shell or _NEEDS_A_SHELL.search(command):
            return None
        try:
            command = shlex.split(command)
        except ValueError:
            return None
    if not isinstance(command, list | tuple) or not command:
        return None
    words = [os.fsdecode(word) for word in command]
    words[0] = "python" if words[0] == sys.executable else os.path.basename(words[0])
    has_joined = "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()
    asks_for_help = not {"-h", "--help", "--version"}.isdisjoint(words)
    return words if _LAUNCH_LINE.match(" ".join(words)) and not has_joined and not asks_for_help else None


@contextlib.contextmanager
def _as_child(variables: Mapping[str, str] | None, folder: Any) -> Iterator[None]:
    arguments, before = sys.argv[:], dict(os.environ)
    os.environ.update(variables or {})
    try:
        with contextlib.chdir(folder or "."):
            yield
    except SystemExit as ended:
        if ended.code:
            raise
    finally:
        sys.argv[:] = arguments
        os.environ.update(before)


def intercept(patches: Patches, run_here: Callable[[Sequence[str]], None]) -> None:
    """A failure of the worker ends the rank with the worker's own exception, in place of an exit status."""

    def ran_here(command: Any, settings: dict[str, Any]) -> bool:
        words = (
            None if any(map(settings.get, _TAKE_THE_OUTPUT)) else _launch_line(command, settings.get("shell", False))
        )
        if words is not None:
            with _as_child(settings.get("env"), settings.get("cwd")):
                run_here(words)
        return words is not None

    def waiting(success: Callable[[Any], Any], **implied: Any) -> Callable[[Function], Function]:
        def make(original: Function) -> Function:
            def start(*args: Any, **kwargs: Any) -> Any:
                if len(args) == 1 and ran_here(args[0], kwargs | implied):
                    return success(args[0])
                return original(*args, **kwargs)

            return start

        return make

    patches.wrap(subprocess, "run", waiting(lambda command: subprocess.CompletedProcess(command, 0)))
    patches.wrap(subprocess, "call", waiting(lambda _: 0))
    patches.wrap(os, "system", waiting(lambda _: 0, shell=True))
