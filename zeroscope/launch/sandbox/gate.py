"""Answers the kernel's question before each connection and each signal of a trial's processes.

A connection passes if it stays inside the trial, if Python checks its traffic, or if a command that only downloads
makes it. A signal passes if it is for one of the trial's own processes.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import select
import socket
import struct
import threading
from pathlib import Path

import psutil

from zeroscope.simulate.sandbox.kernel import SYSTEM_CALLS
from zeroscope.simulate.sandbox.peers import Address, Peers, address_text
from zeroscope.simulate.sandbox.requests import CHECKED_IN_PYTHON
from zeroscope.simulate.sandbox.settings import Sandbox
from zeroscope.trace.trial import Effect

_QUESTION = struct.Struct("QIIiIQ6Q")
"""`struct seccomp_notif`: its id, the thread, flags, the call's number, the architecture, a pointer, six arguments."""
_ANSWER = struct.Struct("QqiI")
"""`struct seccomp_notif_resp`: the question's id, the value to return, the error, flags."""
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CARRY_OUT = 1
_DOWNLOAD_OPTIONS = {
    "curl": re.compile(
        r"-[fsSLOJkvI#]*[oHCAumr]?|--(location|silent|show-error|fail|output(-dir)?|remote-\S+|retry\S*|header|insecure"
        r"|continue-at|create-dirs|progress-bar|no-progress-meter|compressed|max-time|connect-timeout|user(-agent)?)"
    ),
    "wget": re.compile(
        r"-[qcN]*([OPTt]\S*)?|-n[cv]|--(quiet|continue|no-\S+|show-progress|progress|output-document|directory-prefix"
        r"|tries|timeout|header|user(-agent)?|password|timestamping|content-disposition)(=.*)?"
    ),
}
_GIT_DOWNLOADS = {"clone", "fetch", "pull", "ls-remote"}


def only_downloads(words: list[str]) -> bool:
    program, arguments = os.path.basename(words[0]) if words else "", words[1:]
    if program == "git":
        return bool(_GIT_DOWNLOADS.intersection(arguments)) and "push" not in arguments
    options = _DOWNLOAD_OPTIONS.get(program)
    return options is not None and all(options.fullmatch(word) for word in arguments if word[:1] == "-" != word)


def _descriptor_field(thread: int, descriptor: int, name: str) -> str:
    text = Path(f"/proc/{thread}/fdinfo/{descriptor}").read_text()
    return "".join(re.findall(rf"^{name}:\s*(\S+)", text, re.MULTILINE))


def _read_address(thread: int, pointer: int, size: int) -> Address | None:
    """None for a family that reaches no service, such as netlink."""
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        data = os.pread(memory.fileno(), min(max(size, 2), 128), pointer)
    family, port = struct.unpack_from("H", data)[0], int.from_bytes(data[2:4])
    if family == socket.AF_INET:
        return socket.inet_ntop(family, data[4:8]), port
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, data[8:24]), port
    if family != socket.AF_UNIX:
        return None
    if data[2:3] == b"\0":
        return os.fsdecode(data[2:]).replace("\0", "@")
    return os.path.join(os.readlink(f"/proc/{thread}/cwd"), os.fsdecode(data[2:].partition(b"\0")[0]))


class Gate:
    def __init__(self, sandbox: Sandbox, agent: int) -> None:
        self._sandbox, self._peers = sandbox, Peers(agent)
        self._lock = threading.Lock()

    def serve(self, listener: int) -> None:
        """Answer one rank and its children, on a thread, until the last of them has gone."""
        threading.Thread(target=self._serve, args=(listener,), name="zeroscope gate", daemon=True).start()

    def _serve(self, listener: int) -> None:
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        try:
            while poll.poll()[0][1] & select.POLLIN:
                question = bytearray(_QUESTION.size)
                with contextlib.suppress(FileNotFoundError):  # The call was interrupted meanwhile.
                    fcntl.ioctl(listener, _RECEIVE, question)
                    number, thread, _, call, _, _, *arguments = _QUESTION.unpack(question)
                    with self._lock:
                        error = self._refusal(thread, call, arguments)
                    answer = (0, 0, _CARRY_OUT) if error is None else (0, -error, 0)
                    fcntl.ioctl(listener, _SEND, _ANSWER.pack(number, *answer))
        finally:
            os.close(listener)

    def _refusal(self, thread: int, call: int, arguments: list[int]) -> int | None:
        """None to let the call through. Otherwise the error that it returns without being made, which may be 0."""
        assert SYSTEM_CALLS is not None
        first = struct.unpack("i", struct.pack("I", arguments[0] & 0xFFFFFFFF))[0]
        try:
            if call == SYSTEM_CALLS.connect:
                return None if self._may_connect(thread, first, arguments[1], arguments[2]) else errno.EACCES
            target = first if call == SYSTEM_CALLS.kill else int(_descriptor_field(thread, first, "Pid"))
            return None if self._may_signal(target) else 0
        except (OSError, ValueError, struct.error, psutil.Error):
            return errno.EACCES

    def _may_connect(self, thread: int, descriptor: int, pointer: int, size: int) -> bool:
        if int(_descriptor_field(thread, descriptor, "flags"), 8) & CHECKED_IN_PYTHON:
            return True
        # Connecting a datagram socket sends nothing, and `getaddrinfo` does it to sort its results.
        if os.getxattr(f"/proc/{thread}/fd/{descriptor}", "system.sockprotoname").startswith(b"UDP"):
            return True
        address = _read_address(thread, pointer, size)
        if address is None or not self._peers.is_outside(address):
            return True
        process = psutil.Process(thread)
        ancestors = [parent for parent in process.parents() if self._peers.is_in_trial(parent.pid)]
        if any(only_downloads(member.cmdline()) for member in (process, *ancestors)):
            return True
        self._sandbox.note(Effect.CONNECTION, address_text(address))
        return False

    def _may_signal(self, target: int) -> bool:
        """0 is the sender's own group, another negative number the group of that process, and -1 everybody."""
        pid = abs(target)
        try:
            if target == 0 or (target != -1 and self._peers.is_in_trial(pid)):
                return True
            name = psutil.Process(pid).name() if target != -1 else "every process"
        except psutil.NoSuchProcess:
            return True
        self._sandbox.note(Effect.SIGNAL, name)
        return False
