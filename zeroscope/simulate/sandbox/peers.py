"""Tells the trial's own processes and servers from everybody else's."""

from __future__ import annotations

import contextlib
import ipaddress
import os

import psutil

from zeroscope.simulate.sandbox.overlay import is_under
from zeroscope.simulate.sandbox.settings import SYSTEM_SOCKETS

Address = tuple[str, int] | str
"""A host's number and a port, or the path of a Unix socket. An abstract socket's path starts with `@`."""
_DNS_PORT = 53


def address_text(address: Address) -> str:
    return address if isinstance(address, str) else f"{address[0]}:{address[1]}"


def _is_this_machine(host: str) -> bool:
    try:
        number = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host in ("", "localhost")
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    return number.is_loopback or number.is_unspecified or str(number) in own


class Peers:
    def __init__(self, agent: int) -> None:
        self._agent = agent
        self._own_ports: set[int] = set()
        """Listing all sockets is slow, and each rank connects to every other."""

    def is_in_trial(self, pid: int | None) -> bool:
        with contextlib.suppress(psutil.Error):
            while pid and pid != self._agent:
                pid = psutil.Process(pid).ppid()
        return pid == self._agent

    def is_outside(self, address: Address, is_stream: bool = True) -> bool:
        """Whether traffic to this address would reach a service that is not part of the trial or of the system."""
        try:
            if isinstance(address, str):
                return self._is_outside_path(address)
            host, port = address
            if port == _DNS_PORT:
                return False
            return not _is_this_machine(host) or self._is_outside_port(port, is_stream)
        except psutil.AccessDenied:  # macOS lists sockets for root only
            return True

    def _is_outside_port(self, port: int, is_stream: bool) -> bool:
        if is_stream and port in self._own_ports:
            return False
        sockets = psutil.net_connections("tcp" if is_stream else "udp")
        servers = [(found.laddr.port, found.pid) for found in sockets if found.laddr and not found.raddr]
        outside = {number for number, owner in servers if not self.is_in_trial(owner)}
        if is_stream:
            self._own_ports = {number for number, _ in servers} - outside
        return port in outside  # With no server on the port, the connection simply fails.

    def _is_outside_path(self, path: str) -> bool:
        def real(name: str) -> str:
            return name if name.startswith("@") else os.path.realpath(name)

        path = real(path)
        if any(is_under(path, folder) for folder in SYSTEM_SOCKETS):
            return False
        sockets = psutil.net_connections("unix")
        owners = [found.pid for found in sockets if found.laddr and real(str(found.laddr)) == path]
        # A socket that is passed into a container has a file and no listed owner.
        return not any(map(self.is_in_trial, owners)) and (bool(owners) or os.path.exists(path))
