"""Finds sends and receives that deadlock on NCCL, and that gloo gets through.

Between two ranks NCCL runs them one at a time, in the order of the calls, unless they are in one batch. So if both
ranks start with a receive, or with a send that is too large for NCCL's buffer, neither reaches its second call.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.cuda.places.refusals import Refusals
from zeroscope.trace.events import GpuRule

declare_role(__name__, CallerRole.CARRIER)

_BUFFER = 4 << 20
"""The default of `NCCL_BUFFSIZE`. A send that fits may end before its receive starts."""
_MOST_CROSSINGS = 256
_DEADLOCK = "NCCL would deadlock: ranks {} and {} each {} first, and the calls are not batched"


class _Transfer(NamedTuple):
    pair: tuple[str, int]
    """The group's name and the peer's rank in the run."""
    operation: str
    number: int
    """Among the pair's calls of this operation."""
    blocks: bool


def _is_batched(group: Any) -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "batch_isend_irecv":
        frame = frame.f_back
    return frame is not None or group in dist.distributed_c10d._world.pg_coalesce_state


class CrossingSends:
    def __init__(self, patches: Patches, refusals: Refusals) -> None:
        self._patches, self._refusals = patches, refusals
        self._counts: Counter[tuple[tuple[str, int], str]] = Counter()
        self._open: WeakKeyDictionary[Any, _Transfer] = WeakKeyDictionary()
        """By work: the calls that are not batched, and that nothing has waited for."""
        self._suspects: WeakKeyDictionary[Any, list[tuple[str, _Transfer]]] = WeakKeyDictionary()
        """By work: the keys that the peer sets if its calls mirror ours."""
        self._crossings = 0

    def follow(self, issue: Callable[[], Any], group: Any, operation: str, peer: int, tensor: Any) -> Any:
        """`issue` makes the call, and returns its work."""
        if not self._counts:
            self._patches.wrap(dist.Work, "wait", self._waiting)
        pair = group.group_name, dist.get_global_rank(group, peer)
        self._counts[pair, operation] += 1
        if self._crossings >= _MOST_CROSSINGS or _is_batched(group):
            return issue()
        blocks = operation == "recv" or tensor.nbytes > _BUFFER
        second = _Transfer(pair, operation, self._counts[pair, operation], blocks)
        mirrors = []
        for earlier, first in list(self._open.items()):
            if first.pair == pair and first.operation != operation and first.blocks:
                self._crossings += 1
                stem, rank = f"zeroscope/crossing/{pair[0]}/{first.operation}", dist.get_rank()
                dist.distributed_c10d._get_default_store().set(
                    f"{stem}/{rank}/{pair[1]}/{first.number}/{second.number}", ""
                )
                mirrors.append((f"{stem}/{pair[1]}/{rank}/{second.number}/{first.number}", first))
                self._suspects.setdefault(earlier, []).append(mirrors[-1])
        if (work := issue()) is not None:
            self._open[work], self._suspects[work] = second, mirrors
        return work

    def _waiting(self, original: Function) -> Function:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(work, *args, **kwargs)
            if self._open.pop(work, None) is not None:
                # The first call has ended only if the peer has made its second, and so has set its key.
                for key, first in self._suspects.pop(work, ()):
                    if dist.distributed_c10d._get_default_store().check([key]):
                        ranks, verb = (
                            sorted((dist.get_rank(), first.pair[1])),
                            first.operation.replace("recv", "receive"),
                        )
                        error = RuntimeError(_DEADLOCK.format(*ranks, verb))
                        self._refusals.refuse(GpuRule.BATCHED, error, f"i{first.operation}")
            return result

        return wait
