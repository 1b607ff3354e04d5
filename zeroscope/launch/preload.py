"""The imports that a fork server has made, and whether a rank forked from it would behave like a new process."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import linecache
import os
import pickle
import random
import re
import sys
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import chain
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from zeroscope.launch.environment import PER_RANK
from zeroscope.launch.process.messages import Needs, Refusal
from zeroscope.origins import installed_in, list_editable_projects
from zeroscope.patching.importers import IMPORTERS

LIBRARIES = frozenset(
    {"torch", "deepspeed", "transformers", "accelerate", "peft", "numpy", "safetensors", "cloudpickle"}
)
"""Importing these changes nothing for a program that does not use them. Any other library might patch
its neighbours, so the server holds it only where one of these imports it."""
_ALWAYS = (
    "torch",
    "numpy.random",
    "torch.distributed",
    "zeroscope.launch.worker.main",
    "zeroscope.capture.adapters.registry",
    "zeroscope.simulate.cuda.torch_cuda",
    "zeroscope.simulate.cuda.distributed",
)
_ACTS_ON_IMPORT = re.compile(r"__main__|testing|^zeroscope[.:]demos")
_READ_BY_C = (
    "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "DNNL_", "ONEDNN_", "TORCH_", "PYTORCH_", "GLOG_",
    "CUDA_", "HIP_", "TQDM_",
)  # fmt: skip
"""Variables that torch's import reads where `os.environ` does not see it."""


@contextlib.contextmanager
def _reading(names: set[str]) -> Iterator[None]:
    """Collect the variables that are asked for by name."""
    plain: Any = type(os.environ)
    walk: list[str] = []

    class Watched(plain):
        def __iter__(self) -> Iterator[str]:
            keys = list(super().__iter__())
            walk[:] = reversed(keys)
            return iter(keys)

        def __getitem__(self, name: str) -> Any:
            # Copying the environment reads every variable in turn, and depends on none.
            if walk[-1:] == [name]:
                walk.pop()
            else:
                walk.clear()
                names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Watched
    try:
        yield
    finally:
        os.environ.__class__ = plain


def _random_state() -> bytes:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    generators = [numpy and numpy.get_state(), torch and torch.get_rng_state().numpy()]
    return pickle.dumps([random.getstate(), *generators])


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


class Preloaded:
    def __init__(self, defaults: dict[str, str]) -> None:
        """`defaults` are variables for the imports to see, unless they are set already."""
        self._reads: dict[str, set[str]] = {}
        """The variables that each import read."""
        self._stale: Refusal | None = None
        self.has_guessed = False
        """It holds imports that no program asked for, so a new server may suit a program that it does not."""
        # A folder on the path changes when a package is installed into it.
        folders = [folder for folder in sys.path if folder.endswith("-packages") or installed_in(folder)]
        self._files = {folder: _modified(folder) for folder in folders}
        self._seen: set[str] = set()
        self._set_before = dict(os.environ)
        os.environ.update(defaults | self._set_before)
        list_editable_projects()
        self._load_all(_ALWAYS)
        from zeroscope.trace.streams.definitions import Definition, checked  # only now, as it imports NumPy

        checked(Definition(remark=""))  # msgspec prepares a type at its first use.

    def _eligible(self, wanted: str) -> bool:
        package = wanted.partition(":")[0].partition(".")[0]
        if wanted in self._reads or wanted in sys.modules or _ACTS_ON_IMPORT.search(wanted):
            return False
        return package in sys.modules or (package in LIBRARIES and importlib.util.find_spec(package) is not None)

    def load(self, imports: Iterable[str]) -> None:
        wanted = filter(self._eligible, imports)
        if first := next(wanted, None):
            self._load_all(chain([first], wanted))

    def _load_all(self, imports: Iterable[str]) -> None:
        try:
            os.getcwd()
        except OSError:  # an earlier run's folder has been removed, and some imports ask where they are
            os.chdir(os.sep)
        gc.disable()
        for wanted in imports:
            if self._stale is None and self._eligible(wanted):
                self._load(wanted)
        IMPORTERS.index()
        # Collections in the ranks then pass over these objects, and do not copy the pages that hold them.
        gc.freeze()
        gc.enable()
        # These undo imports that the ranks share. Unregistering torch's operators is most of an exit's time.
        finalizers = list(weakref.finalize._registry)  # type: ignore[attr-defined]
        for finalizer in finalizers:
            finalizer.atexit = False
        # Some releases of torch import a module that they write into such a folder, which a rank's exit removes.
        owners = [(finalizer.peek() or [None])[0] for finalizer in finalizers]
        temporary = tuple(owner.name + os.sep for owner in owners if isinstance(owner, TemporaryDirectory))
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            # Not by attribute: lazy modules import on any access.
            with contextlib.suppress(AttributeError):
                file = object.__getattribute__(sys.modules[name], "__dict__").get("__file__")
                if file and not file.startswith(temporary):
                    self._files.setdefault(file, _modified(file))
        # As two objects: after a fork, to touch thousands of old ones is to copy the pages that they are on.
        self._paths, self._times = "\0".join(self._files), array("q", self._files.values())

    def read(self, sources: Iterable[str]) -> None:
        """Cache these source files, but only those checked for edits, so that no rank gets outdated lines."""
        for path in self._files.keys() & sources:
            linecache.getlines(path)

    def _load(self, wanted: str) -> None:
        module, _, name = wanted.partition(":")
        reads = self._reads[wanted] = set()
        before, problem = _random_state(), ""
        try:
            with _reading(reads):
                __import__(module, fromlist=[name] if name else [])
        except ModuleNotFoundError as error:
            problem = "" if f"{module}.".startswith(f"{error.name}.") else "fails"
        except BaseException:
            problem = "fails"
        if reads & PER_RANK:
            problem = f"reads {min(reads & PER_RANK)}"
        elif threading.active_count() > 1:
            problem = "starts a thread"
        elif wanted not in ("torch", "numpy.random") and before != _random_state():
            problem = "draws random numbers"
        if problem:
            self._stale = Refusal(f"importing {module} {problem}", stale=True, culprit=wanted)

    def variables(self) -> dict[str, str]:
        """The environment variables that the imports have set."""
        return {name: text for name, text in os.environ.items() if self._set_before.get(name) != text}

    def meet(self, needs: Needs) -> Refusal | None:
        """Make the program's imports, or say why a rank forked from here would behave unlike a new process."""
        paths = self._paths.split("\0")
        if (times := array("q", map(_modified, paths))) != self._times:
            edited = next(path for path, now, then in zip(paths, times, self._times, strict=True) if now != then)
            return Refusal(f"{edited} has changed", stale=True)
        self.load(needs.imports)
        if self._stale is not None:
            return self._stale
        if needs.one_thread and psutil.Process().num_threads() > 1:
            return Refusal("an import started a thread, and such a process cannot join the trial's sandbox")
        for name, earlier in needs.later_settings.items():
            readers = [wanted for wanted, reads in self._reads.items() if name in reads]
            readers += ["torch"] if name.startswith(_READ_BY_C) else []
            if late := [wanted for wanted in readers if wanted not in earlier]:
                reason = f"the program sets {name}, which importing {late[0].partition(':')[0]} reads"
                return Refusal(reason, stale=self.has_guessed and not {*late} & {"torch", *needs.imports})
        if hidden := self._shadowed(needs.search_path):
            return Refusal(f"{hidden} takes the name of an installed module", stale=self.has_guessed)
        return None

    def _shadowed(self, folders: Sequence[str]) -> str | None:
        """A file that the program would import, with `folders` as its path, in place of a module that is loaded."""
        for folder in folders:
            if folder in sys.path or not os.path.isdir(folder) or not os.access(folder, os.R_OK):
                continue
            names = {entry.removesuffix(".py") for entry in os.listdir(folder)} - {"__main__", "zeroscope"}
            for name in sorted(names & sys.modules.keys()):
                spec = PathFinder.find_spec(name, folders)
                origin = spec.origin if spec is not None else None
                if origin is not None and origin.startswith(folder + os.sep) and origin not in self._files:
                    return os.path.relpath(origin, folder)
        return None
