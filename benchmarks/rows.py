"""A line of the speed table, and the launcher that the peers use."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
PEER = str(Path(__file__).with_name("peer.py"))


class Row(NamedTuple):
    what: str
    result: str
    peers: str = ""

    def __str__(self) -> str:
        return f"| {self.what} | {self.result} | {self.peers} |"
