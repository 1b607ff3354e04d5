"""Lets Python's sockets download, and nothing else.

Every HTTP library written in Python ends in a socket's `send`, with the request still in plain text. A request that is
not a download never leaves: it is answered here with an empty success. Native code and other programs do not pass
through here, and the launcher's gate refuses their connections.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import socket
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.sandbox.settings import HeldBackError, Sandbox

if TYPE_CHECKING:
    from zeroscope.simulate.sandbox.peers import Address, Peers

CHECKED_IN_PYTHON = os.O_APPEND
"""The flag that marks a socket whose traffic is checked here. It means nothing to a socket, and the gate can see it."""
_REQUEST_LINE = re.compile(rb"([A-Z]{3,10}) (\S+) HTTP/1\.[01]\r\n")
_HOST = re.compile(rb"\r\nhost: *([^\r\n]+)", re.IGNORECASE)
_BODY_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03[\x00-\x04]")
_READING_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"CONNECT")
_READING_PATHS = re.compile(rb"/api/\w+/.+/paths-info/|/git-upload-pack$|/(oauth2/(v[\d.]+/)?|api/)?token$")
"""Other requests that only read: the hub's list of files, a git fetch, and the token that a download needs."""
_EMPTY_SUCCESS = (
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}"
)
_LONGEST_HEAD = 65_536


@dataclass
class _Connection:
    allowed_bytes: int = 0
    """What is still to be sent of a request that may leave."""
    is_inside: bool = False
    is_encrypted: bool = False
    """It carries TLS records, whose plain text is checked in `SSLObject.write`."""
    is_cut: bool = False
    """It has its answer, and whatever else is sent is dropped."""


def _address(given: Any) -> Address:
    if isinstance(given, tuple):
        return str(given[0]), int(given[1])
    return os.fsdecode(given).replace("\0", "@", 1)


def _is_marked(connection: socket.socket) -> bool:
    return connection.fileno() >= 0 and bool(fcntl.fcntl(connection, fcntl.F_GETFL) & CHECKED_IN_PYTHON)


def _answer_locally(connection: Any) -> None:
    """Put a socket that holds an empty success in the place of the real one."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(_EMPTY_SUCCESS)
        os.dup2(ours.fileno(), connection.fileno(), inheritable=False)
    if hasattr(connection, "_sslobj"):
        connection._sslobj = None  # An `SSLSocket` then reads plain text.


def _refusal(request: str, peer: str) -> HeldBackError:
    return HeldBackError(errno.EACCES, f"this trial held back {request or f'data for {peer}'}")


class RequestGuard:
    def __init__(self, patches: Patches, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._connections: WeakKeyDictionary[Any, _Connection] = WeakKeyDictionary()
        for name in ("connect", "connect_ex"):
            patches.wrap(socket.socket, name, self._connecting)
        for name in ("send", "sendall"):
            patches.wrap(socket.socket, name, self._sending)
        patches.wrap(socket.socket, "sendto", self._sending_to)
        patches.wrap(socket.socket, "sendmsg", self._sending_buffers)
        patches.wrap(socket.socket, "sendfile", self._sending_file)
        patches.when_imported("ssl", partial(self._patch_tls, patches))

    def _patch_tls(self, patches: Patches, ssl: ModuleType) -> None:
        patches.wrap(ssl.SSLSocket, "send", self._sending_encrypted)
        patches.wrap(ssl.SSLSocket, "write", self._sending_encrypted)
        patches.wrap(ssl.SSLObject, "write", self._encrypting)

    @cached_property
    def _peers(self) -> Peers:
        from zeroscope.simulate.sandbox.peers import Peers  # It imports psutil, which most children never need.

        return Peers(self._sandbox.agent)

    def _state(self, connection: Any) -> _Connection:
        return self._connections.setdefault(connection, _Connection())

    def _is_download(self, state: _Connection, data: Any) -> bool:
        """Whether these bytes start a download's request, or continue one."""
        if state.allowed_bytes > 0:
            return True
        view = memoryview(data).cast("B")
        head = bytes(view[:_LONGEST_HEAD]).partition(b"\r\n\r\n")[0] + b"\r\n"
        line = _REQUEST_LINE.match(head)
        if line is None or not (line[1] in _READING_METHODS or _READING_PATHS.search(line[2].partition(b"?")[0])):
            return not view
        body = _BODY_LENGTH.search(head)
        state.allowed_bytes = len(head) + len(b"\r\n") + int(body[1] if body else 0)
        return True

    def _note(self, data: Any, peer: str) -> str:
        """Log the method and the host. The rest of a URL is often a secret, as in a webhook's."""
        head = bytes(memoryview(data).cast("B")[:_LONGEST_HEAD])
        line, host = _REQUEST_LINE.match(head), _HOST.search(head)
        if line is None:
            self._sandbox.note("connection", peer)
            return ""
        request = f"{line[1].decode()} {host[1].decode(errors='replace') if host else peer}"
        self._sandbox.note("request", request)
        return request

    def _may_send(self, connection: Any, data: Any) -> bool:
        """False if the data is to be dropped. Raises where the sender would wait in vain for an answer."""
        state = self._state(connection)
        if state.is_cut:
            return False
        if state.is_inside or state.is_encrypted or not _is_marked(connection) or self._is_download(state, data):
            return True
        is_stream = connection.type == socket.SOCK_STREAM
        if is_stream and _TLS_RECORD.match(memoryview(data).cast("B")):
            state.is_encrypted = True
            return True
        from zeroscope.simulate.sandbox.peers import address_text

        peer = _address(connection.getpeername())
        if not self._peers.is_outside(peer, is_stream):
            state.is_inside = True
            return True
        request = self._note(data, address_text(peer))
        # An event loop watches a non-blocking socket by its descriptor, so that socket cannot be exchanged.
        if is_stream and not (request and connection.getblocking()):
            raise _refusal(request, address_text(peer))
        state.is_cut = True
        if is_stream:
            _answer_locally(connection)
        return False

    def _connecting(self, original: Function) -> Function:
        def connect(connection: socket.socket, address: Any) -> Any:
            with contextlib.suppress(OSError, ValueError):  # The call itself says that the socket is closed.
                fcntl.fcntl(connection, fcntl.F_SETFL, fcntl.fcntl(connection, fcntl.F_GETFL) | CHECKED_IN_PYTHON)
            return original(connection, address)

        return connect

    def _sending(self, original: Function) -> Function:
        def send(connection: Any, data: Any, *rest: Any, **options: Any) -> Any:
            size = memoryview(data).nbytes
            if not self._may_send(connection, data):
                return None if original.__name__ == "sendall" else size
            sent = original(connection, data, *rest, **options)
            state = self._state(connection)
            state.allowed_bytes = max(state.allowed_bytes - (size if sent is None else sent), 0)
            return sent

        return send

    def _sending_encrypted(self, original: Function) -> Function:
        checked = self._sending(original)

        def send(connection: Any, *args: Any, **kwargs: Any) -> Any:
            # Without TLS the call goes on to the plain socket's, which is checked too.
            return (checked if connection._sslobj is not None else original)(connection, *args, **kwargs)

        return send

    def _encrypting(self, original: Function) -> Function:
        def write(tls: Any, data: Any) -> Any:
            state = self._state(tls)
            if not tls.server_side and not self._is_download(state, data):
                peer = tls.server_hostname or "a server"
                raise _refusal(self._note(data, peer), peer)
            written = original(tls, data)
            state.allowed_bytes = max(state.allowed_bytes - written, 0)
            return written

        return write

    def _may_send_to(self, address: Any) -> bool:
        from zeroscope.simulate.sandbox.peers import address_text

        if not self._peers.is_outside(peer := _address(address), is_stream=False):
            return True
        self._sandbox.note("connection", address_text(peer))
        return False

    def _sending_to(self, original: Function) -> Function:
        def sendto(connection: socket.socket, data: Any, *rest: Any) -> Any:
            is_network = connection.family in (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX)
            if is_network and not self._may_send_to(rest[-1]):
                return memoryview(data).nbytes
            return original(connection, data, *rest)

        return sendto

    def _sending_buffers(self, original: Function) -> Function:
        def sendmsg(connection: socket.socket, buffers: Any, *rest: Any) -> Any:
            data = b"".join(buffers)
            if len(rest) == 3 and rest[2] is not None and not self._may_send_to(rest[2]):
                return len(data)
            return self._sending(lambda _, whole: original(connection, [whole], *rest))(connection, data)

        return sendmsg

    def _sending_file(self, original: Function) -> Function:
        def sendfile(connection: Any, *args: Any, **kwargs: Any) -> Any:
            if _is_marked(connection) or self._state(connection).is_cut:
                return connection._sendfile_use_send(*args, **kwargs)
            return original(connection, *args, **kwargs)

        return sendfile
