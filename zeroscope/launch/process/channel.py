"""Messages between the launcher and its own processes, over socket pairs that only they hold."""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("<Q")
_BATCH = 200
"""The kernel passes at most 253 descriptors in one message."""


class Channel:
    """One end of a socket pair. It has no name in any namespace, so no other process can connect to it."""

    def __init__(self, end: socket.socket) -> None:
        end.set_inheritable(False)
        end.settimeout(None)
        self.socket = end
        self.open = True
        self.descriptors: list[int] = []
        """The file descriptors received so far. The receiver removes them from this list."""
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """A message to a dead process is dropped. The caller learns of the death from `receive` or the exit status."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data, sent = _LENGTH.pack(len(data)) + data, 0
        with self._sending, contextlib.suppress(OSError):
            for start in range(0, len(descriptors), _BATCH):
                sent += socket.send_fds(self.socket, [data[sent : sent + 1]], descriptors[start : start + _BATCH])
            self.socket.sendall(memoryview(data)[sent:])

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 18, _BATCH)
        except OSError:
            data, descriptors = b"", []
        self._buffer += data
        self.descriptors += descriptors
        self.open = bool(data)

    def pending(self) -> bool:
        """Whether a whole message has been read and not yet taken."""
        return len(self._buffer) >= _LENGTH.size and len(self._buffer) >= self._end()

    def _end(self) -> int:
        return _LENGTH.size + int(_LENGTH.unpack_from(self._buffer)[0])

    def _take(self) -> Any:
        end = self._end()
        data = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        return pickle.loads(data)

    def receive(self) -> Any:
        """Wait for the next message; None when the other end has closed."""
        while self.open and not self.pending():
            self._read()
        return self._take() if self.pending() else None

    def drain(self) -> list[Any]:
        """Read once from a socket that is ready, and return the messages that are whole by then."""
        self._read()
        messages = []
        while self.pending():
            messages.append(self._take())
        return messages

    def close(self) -> None:
        self.open = False
        self.socket.close()
