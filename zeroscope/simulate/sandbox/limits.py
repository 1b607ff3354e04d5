"""Tells an exception that the sandbox caused from one that the program would raise anywhere."""

from __future__ import annotations

import errno
import os
import posix
import re
import time

from zeroscope.simulate.sandbox.overlay import Overlay
from zeroscope.simulate.sandbox.settings import FileGuard, HeldBackError, Sandbox

_CAUSES = {
    "request": "the request `{}`",
    "connection": "a connection to {}",
    "upload": "an upload to `{}`",
    "child": "the child process `{}`",
    "signal": "a signal to `{}`",
}
_SOON = 10 * 10**9
"""Nanoseconds after something was held back in which an exception is put down to it."""
_NOT_FOUND = re.compile(r"no such file|not found|not exist|unable to open", re.IGNORECASE)
_PATH = re.compile(r"[^\s'\"`:,()]*[./][^\s'\"`:,()]*[^\s'\"`:,().]")


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def _really_exists(path: str) -> bool:
    """`posix` has the functions of `os` as they were before the redirection."""
    return posix.access(path, os.F_OK)


def _file_limit(error: BaseException, sandbox: Sandbox) -> str:
    """Native libraries raise errors of their own, which have the system's reason and the path in their text alone."""
    text = str(error)
    if sandbox.guard is FileGuard.OVERLAY:
        if any(os.strerror(number) in text for number in (errno.EROFS, errno.EOVERFLOW)):
            return "a write to a file system or to another user's file that it cannot copy"
        return ""
    if os.strerror(errno.EACCES) in text and sandbox.guard is FileGuard.LANDLOCK:
        return "a write by native code"
    overlay = Overlay(sandbox.scratch)
    paths = [os.path.abspath(word) for word in _PATH.findall(text)[:20]]
    if getattr(error, "filename", None) is None:  # Python's own file functions set it, and they see the new folders.
        paths += map(os.path.dirname, list(paths))
    is_only_in_trial = any(os.path.exists(overlay.own(path)) and not _really_exists(path) for path in paths)
    return (
        "a file or folder that native code then could not find" if is_only_in_trial and _NOT_FOUND.search(text) else ""
    )


def held_back_for(error: BaseException, sandbox: Sandbox, last_progress: int) -> str:
    """What the trial held back, if that may be why the program ended.

    `last_progress` is the time of the rank's last module call, collective or step. A program that made progress
    after something was held back has coped with it.
    """
    chain = _chain(error)
    entries = [entry for entry in sandbox.noted() if entry.effect in _CAUSES]
    since = max(last_progress, time.monotonic_ns() - _SOON)
    if entries and (entries[-1].time > since or any(isinstance(link, HeldBackError) for link in chain)):
        return _CAUSES[entries[-1].effect].format(entries[-1].target)
    children = [entry.target for entry in entries if entry.effect == "child"]
    if children and isinstance(error, FileNotFoundError):
        return _CAUSES["child"].format(children[-1])
    return next(filter(None, (_file_limit(link, sandbox) for link in chain)), "")
