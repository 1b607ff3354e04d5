"""Inside a rank: makes each of capture's functions raise, the first time that it is called from each line."""

import os
import sys
from contextlib import contextmanager

import torch
import torch.distributed as dist

import zeroscope.capture

CAPTURE = os.path.dirname(zeroscope.capture.__file__)
# These record nothing. They make the program's own call, or are the boundary, so nothing could stand in for them.
EXEMPT_FILES = ("boundary.py", "subclass.py", "patches.py")
EXEMPT = {
    "_act_unwatched",
    "UseTracer.__init__.<locals>.<lambda>",
    "Parameters._asked.<locals>.get",
    "Parameters._asked.<locals>.<lambda>",
    "Parameters._status_setter.<locals>.put",
    "FastPath.untraced.<locals>.call",
    "Hooks._hook.<locals>.hook",
    "Hooks._fetching.<locals>.get",
    "Parameters._partitioning.<locals>.partition",
    "Fsdp2._moving.<locals>.move",
    "AutogradHooks.attach.<locals>.before_node",
    "IdentityTable.put.<locals>.<lambda>",  # the callback of a weak reference
    "IdentityTable._forget",
}
struck = set()


def _strike(frame, event, _):
    code, caller = frame.f_code, frame.f_back
    if not code.co_filename.startswith(CAPTURE) or code.co_filename.endswith(EXEMPT_FILES):
        return
    if frame.f_lineno != code.co_firstlineno:
        return  # A generator goes on. An exception from here would skip its `finally`, as no real one can.
    site = (code.co_filename, code.co_qualname, caller.f_code.co_filename, caller.f_lineno)
    if site not in struck and code.co_qualname not in EXEMPT and not _in_boundary(frame):
        struck.add(site)
        sys.setprofile(_arm)  # Python takes a trace function away when it raises.
        raise LookupError("injected")


def _in_boundary(frame):
    while frame is not None and frame.f_code.co_name != "hold_back":
        frame = frame.f_back
    return frame is not None


def _arm(*_):
    sys.setprofile(None)
    sys.settrace(_strike)


@contextmanager
def injecting():
    sys.settrace(_strike)
    try:
        yield
    finally:
        sys.setprofile(None)
        sys.settrace(None)


def _on_any_rank(truth):
    """Ranks hold different shards and so reach different sites, but must run the same number of rounds."""
    if dist.is_initialized():
        dist.all_reduce(flag := torch.tensor(int(truth)))
        return bool(flag)
    return truth


def until_no_site_is_new(work):
    """`work` must give the same result with every round of faults. Returns the functions that were struck."""
    expected, before = work(), -1
    while _on_any_rank(len(struck) > before):
        before = len(struck)
        with injecting():
            result = work()
        assert result == expected, (result, expected)
    return sorted({function for _, function, *_ in struck})
