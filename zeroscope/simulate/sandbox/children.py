"""A trial's child processes where no overlay mount takes their writes."""

from __future__ import annotations

import errno
import os
import re
import shlex
import subprocess
import sys
from functools import partial
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.sandbox.settings import FileGuard, HeldBackError, Sandbox

_READS_ONLY = re.compile(
    r"(uname|lscpu|nproc|whoami|which|df|ls|file|ldconfig -p|numactl (-H|--hardware)|sysctl -n|type|command -v"
    r"|git (rev-parse|describe|log|diff)|nvidia-smi( (-L|-q|topo|--query\S+).*)?$)( .*)?"
    r"|(gcc|g\+\+|c\+\+|cc|clang\S*|nvcc|ninja) (--version|-V|-v|-dump\w+( -dump\w+)?)"
)
"""Commands with which libraries and programs look at the machine."""
_SHELL_SYNTAX = re.compile(r"[;&|<>`$()\n]")
_COMPILING_MODULES = ("torch.utils.cpp_extension", "torch._inductor", "triton.", "deepspeed.ops.op_builder")
_NOT_EXECUTABLE = 126 << 8
"""What `os.system` returns for a command that the shell may not run."""


def _command_line(command: Any) -> str:
    if isinstance(command, str | bytes | os.PathLike):
        return os.fsdecode(command).strip()
    return shlex.join(os.fsdecode(word) for word in command)


def _is_compiling() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_COMPILING_MODULES):
        frame = frame.f_back
    return frame is not None


def _could_write(line: str) -> bool:
    """A compiler writes to its own cache, and a Python child redirects its writes as this process does."""
    program, _, arguments = line.partition(" ")
    is_known = program == sys.executable or _READS_ONLY.fullmatch(f"{os.path.basename(program)} {arguments}".strip())
    return not ((is_known and not _SHELL_SYNTAX.search(line)) or _is_compiling())


def guard_children(patches: Patches, sandbox: Sandbox) -> None:
    """Under Landlock a child runs and its writes fail. With no help from the kernel, it is not started."""

    def starting(position: int, keyword: str, original: Function) -> Function:
        def start(*args: Any, **kwargs: Any) -> Any:
            line = _command_line(args[position] if len(args) > position else kwargs[keyword])
            if not _could_write(line):
                return original(*args, **kwargs)
            # Its arguments may hold a secret.
            program = os.path.basename(next((word for word in line.split() if "=" not in word), ""))
            sandbox.note("child", program)
            if sandbox.guard is FileGuard.LANDLOCK:
                return original(*args, **kwargs)
            if original.__name__ == "system":
                return _NOT_EXECUTABLE
            raise HeldBackError(errno.EACCES, f"this trial did not start `{program}`, as it cannot guard its writes")

        return start

    patches.wrap(subprocess.Popen, "_execute_child", partial(starting, 1, "args"))
    patches.wrap(os, "system", partial(starting, 0, "command"))
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        patches.wrap(os, name, partial(starting, 1, "argv"))
