"""Has the kernel confine this process, and every process that it starts from now on."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Iterable
from typing import NamedTuple


class SystemCalls(NamedTuple):
    """The numbers of one processor architecture."""

    architecture: int
    seccomp: int
    connect: int
    kill: int
    pidfd_send_signal: int = 424


SYSTEM_CALLS = {
    "x86_64": SystemCalls(0xC000003E, 317, 42, 62),
    "aarch64": SystemCalls(0xC00000B7, 277, 203, 129),
}.get(platform.machine() if sys.platform == "linux" else "")

_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_CAPABILITY_VERSION = 0x20080522
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK_LISTENER = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER = 1, 8
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """Have a descendant whose parent exits, such as a daemon, stay a descendant of this process."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def join_mounts(holder: int) -> None:
    """Take on the holder's view of the files. This process must have one thread only."""
    theirs = f"/proc/{holder}/ns"
    kinds = [kind for kind in ("user", "mnt") if not os.path.samefile(f"{theirs}/{kind}", f"/proc/self/ns/{kind}")]
    namespaces = [os.open(f"{theirs}/{kind}", os.O_RDONLY) for kind in kinds]
    for namespace in namespaces:
        _checked(_libc.setns(namespace, 0))
        os.close(namespace)
    if "user" in kinds and os.geteuid() != 0:
        # Joining a user namespace grants every capability in it, with which the program could ignore permissions.
        _checked(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))


def has_landlock() -> bool:
    if sys.platform != "linux":
        return False
    import landlock

    ctypes.set_errno(0)  # The package takes any number left there for a failure of its own call.
    try:
        return bool(landlock.landlock_abi_version() >= 2)  # The first version refuses every move between folders.
    except (OSError, ValueError):
        return False


def refuse_writes_outside(folders: Iterable[str]) -> None:
    from landlock import FSAccess, Ruleset

    ctypes.set_errno(0)
    reads = FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.IOCTL_DEV
    rules = Ruleset(FSAccess.all() & ~reads)
    rules.allow(*filter(os.path.isdir, folders))
    rules.apply()


def _filter(calls: SystemCalls) -> bytes:
    """A classic BPF program over `struct seccomp_data`. A jump counts the instructions that it skips."""
    program = [
        (_LOAD, 0, 0, 4),  # the architecture
        (_JUMP_IF_EQUAL, 0, 7, calls.architecture),
        (_LOAD, 0, 0, 0),  # the call's number
        (_JUMP_IF_EQUAL, 4, 0, calls.connect),
        (_JUMP_IF_EQUAL, 1, 0, calls.kill),
        (_JUMP_IF_EQUAL, 0, 3, calls.pidfd_send_signal),
        (_LOAD, 0, 0, 24),  # the signal: 0 only asks whether a process exists
        (_JUMP_IF_EQUAL, 1, 0, 0),
        (_RETURN, 0, 0, _ASK_LISTENER),
        (_RETURN, 0, 0, _ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def gate_connections_and_signals() -> int | None:
    """From now on each connection and signal waits for an answer on the returned descriptor.

    None where the kernel cannot do that: before Linux 5.5, or under another such filter, as in WSL.
    """
    if SYSTEM_CALLS is None or [int(part) for part in platform.release().split("-")[0].split(".")[:2]] < [5, 5]:
        return None
    program = _filter(SYSTEM_CALLS)
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    listener: int = _libc.syscall(SYSTEM_CALLS.seccomp, _SET_FILTER, _NEW_LISTENER, header)
    return listener if listener >= 0 else None
