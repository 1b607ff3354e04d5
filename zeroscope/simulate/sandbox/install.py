"""Puts a process into its trial's sandbox: a rank, or a Python program that a rank has started."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.sandbox import kernel
from zeroscope.simulate.sandbox.children import guard_children
from zeroscope.simulate.sandbox.redirect import Redirect
from zeroscope.simulate.sandbox.requests import RequestGuard
from zeroscope.simulate.sandbox.services import switch_off_services
from zeroscope.simulate.sandbox.settings import VARIABLE, FileGuard, Sandbox
from zeroscope.simulate.sandbox.sources import load_sources_from

_STARTUP = str(Path(__file__).with_name("startup"))


def confine(sandbox: Sandbox) -> int | None:
    """The kernel's part, for a rank. Returns the descriptor on which the launcher's gate has to answer."""
    if sandbox.guard is FileGuard.OVERLAY:
        kernel.join_mounts(sandbox.mount_holder)
    elif sandbox.guard is FileGuard.LANDLOCK:
        kernel.refuse_writes_outside((sandbox.scratch, *sandbox.writable, "/dev", "/proc"))
    return kernel.gate_connections_and_signals()


def _renaming(original: Function) -> Function:
    """Each top folder is a mount of its own, and an unprivileged overlay cannot rename a folder of the real files."""

    def rename(src: Any, dst: Any, **folders: Any) -> None:
        try:
            original(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(folders.values()):
                raise
            spare = os.path.join(tempfile.mkdtemp(dir=os.path.dirname(os.path.abspath(dst))), "moved")
            is_folder = os.path.isdir(src) and not os.path.islink(src)
            try:
                if is_folder:
                    shutil.copytree(src, spare, symlinks=True)
                else:
                    shutil.copy2(src, spare, follow_symlinks=False)
                original(spare, dst)
            finally:
                shutil.rmtree(os.path.dirname(spare))
            (shutil.rmtree if is_folder else os.remove)(src)

    return rename


def _signalling(original: Function) -> Function:
    """A signal that arrives while the gate decides interrupts the call, and Python does not repeat this one."""

    def kill(pid: int, signal: int, /) -> None:
        try:
            original(pid, signal)
        except InterruptedError:
            kill(pid, signal)

    return kill


def _use_private_temporary_folder(patches: Patches, sandbox: Sandbox) -> None:
    """New temporary files are really there, so that native code and children find them."""
    folder = sandbox.temporary
    tempfile.gettempdir()  # It stays the real one for a program that looks for an existing file in it.
    os.environ["TMPDIR"] = folder

    def placing(original: Function) -> Function:
        def choose(prefix: Any, suffix: Any, directory: Any) -> Any:
            own = os.fsencode(folder) if isinstance(prefix or suffix, bytes) else folder
            return original(prefix, suffix, own if directory is None else directory)

        return choose

    patches.wrap(tempfile, "_sanitize_params", placing)


def patch_python(patches: Patches, sandbox: Sandbox) -> None:
    if sandbox.guard is FileGuard.OVERLAY:
        for name in ("rename", "replace"):
            patches.wrap(os, name, _renaming)
    else:
        load_sources_from(patches, sandbox.scratch)
        Redirect(patches, sandbox.scratch, False, sandbox.writable)
        _use_private_temporary_folder(patches, sandbox)
        guard_children(patches, sandbox)
    for name in ("kill", "killpg"):
        patches.wrap(os, name, _signalling)
    RequestGuard(patches, sandbox)
    switch_off_services(patches, sandbox)


def enter_as_rank(patches: Patches, sandbox: Sandbox) -> None:
    """Python's part, for a rank that `confine` has confined. Its Python children do the same as they start."""
    sandbox = replace(sandbox, agent=os.getppid())
    os.environ[VARIABLE] = sandbox.encode()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    patch_python(patches, sandbox)


def enter_as_child() -> None:
    patch_python(Patches(), Sandbox.decode(os.environ[VARIABLE]))
