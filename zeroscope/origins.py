"""Says whose file a path is: the user's, a library's, or zeroscope's.

A library's file is in the standard library, in `site-packages`, in a folder that `pip install --target` filled, or in
a checkout of an installed package. Two things are the user's wherever they are: the program that was run with its
package, and the checkout that the program lies in, because people install their own project with `pip install -e`.
"""

from __future__ import annotations

import contextlib
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

FRAMEWORKS = ("torch", "deepspeed", "transformers", "accelerate", "peft", "trl", "lightning", "pytorch_lightning")
"""The libraries whose releases a trace names. They stay libraries when the program is one of their own launchers or
examples, because rules know their functions by name."""

_ALWAYS_LIBRARIES = (*FRAMEWORKS, "safetensors")
_OURS = os.path.dirname(os.path.abspath(__file__)) + os.sep
_DEMOS = f"{_OURS}demos{os.sep}"
_STANDARD = frozenset(map(sysconfig.get_path, ("stdlib", "platstdlib")))
_INTERPRETERS = frozenset({*_STANDARD, sysconfig.get_path("scripts"), *site.getsitepackages()})
_CELLS = ("<cell ", "<ipython-input")
_CYTHON = (".pyx", ".pxi", ".pxd")


class _LibraryFile(NamedTuple):
    package_path: Path
    """The top-level package or module that holds the file."""
    module: str
    checkout: Path | None = None
    """The project's folder, if the package runs from its sources."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def is_ours(path: str) -> bool:
    """The demos are programs like any other. `runpy` is how zeroscope starts a module."""
    return (path.startswith(_OURS) and not path.startswith(_DEMOS)) or path == "<frozen runpy>"


def is_users(path: str) -> bool:
    """Whether a frame's file name is the user's code, in the process that runs the program."""
    return _is_users(path, getattr(sys.modules.get("__main__"), "__file__", None))


@cache
def _is_users(path: str, program: str | None) -> bool:
    if path.startswith("<"):
        return path.startswith(_CELLS)
    if is_ours(path) or path.endswith(_CYTHON):
        return False
    if path == program:
        return True
    if not os.path.isabs(path) and not os.path.isfile(path):
        return False  # a compiled extension names its sources from the folder that it was built in
    return not is_installed(path, program) or _is_in_programs_package(path, program)


def _is_in_programs_package(path: str, program: str | None) -> bool:
    file, main = _library_file(path), _library_file(program) if program else None
    if file is None or main is None or file.package_path != main.package_path:
        return False
    return file.package not in _ALWAYS_LIBRARIES and file.package not in sys.stdlib_module_names


def is_installed(path: str | os.PathLike[str], program: str | os.PathLike[str] | None = None) -> bool:
    """Whether the file is a library's or zeroscope's. It need not have been imported.

    A checkout that holds `program`, or without a program the working folder, is the user's project and not a library.
    """
    path = os.fspath(path)
    if path.startswith(_OURS):
        return is_ours(path)
    if (file := _library_file(path)) is None:
        return False
    if file.checkout is None or file.package in _ALWAYS_LIBRARIES:
        return True
    with contextlib.suppress(OSError):  # the working folder may be gone
        return not Path(program or os.getcwd()).resolve().is_relative_to(file.checkout.resolve())
    return True


def module_of(path: str) -> str:
    """The dotted name of a library's file or ours, such as `torch.nn.functional`. Empty for any other file."""
    if path.startswith(_OURS):
        return _dotted(Path(path), Path(_OURS))
    file = _library_file(path)
    return file.module if file is not None else ""


def library_of(path: str) -> str:
    """The top-level package of a library's file or ours, such as `torch`. Empty for any other file."""
    return module_of(path).partition(".")[0]


def is_library_folder(folder: str) -> bool:
    """All that is in the folder is installed: it is, or is inside, the standard library or `site-packages`."""
    return any(map(_is_interpreters, (Path(folder), *Path(folder).parents)))


def installed_in(folder: str) -> frozenset[str]:
    """The packages that an installer has put in the folder, as `pip install --target` does."""
    return _recorded_packages(folder, _modified(folder))


def list_editable_projects() -> None:
    """Fill the cache in a process that ranks are forked from."""
    for folder in sys.path:
        _editable_projects(folder, _modified(folder))


@cache
def _library_file(path: str) -> _LibraryFile | None:
    if path.startswith(("<", _OURS)) or not (os.path.isabs(path) or os.path.isfile(path)):
        return None
    file = Path(os.path.abspath(path))
    candidates = [file, *file.parents][:-1]

    def under(package: Path, checkout: Path | None = None) -> _LibraryFile:
        return _LibraryFile(package, _dotted(file, package), checkout)

    for package in candidates:
        if _is_interpreters(package.parent):
            return under(package)
    for package in reversed(candidates):
        if package.name.partition(".")[0] in installed_in(str(package.parent)):
            return under(package)
        if (checkout := _checkout_of(package)) is not None:
            return under(package, checkout)
    return None


def _dotted(file: Path, package: Path) -> str:
    return ".".join(file.relative_to(package.parent).parts).removesuffix(".py").removesuffix(".__init__")


def _is_interpreters(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or str(folder) in _INTERPRETERS


def _checkout_of(package: Path) -> Path | None:
    """The project's folder, if this is a top-level package that runs from a library's sources."""
    if os.path.isfile(package.parent / "__init__.py"):
        return None
    name = package.name.removesuffix(".py")
    folders = [folder for folder in sys.path if isinstance(folder, str) and os.path.isabs(folder)]
    for folder in folders:
        for project, names in _editable_projects(folder, _modified(folder)):
            if name in names and package.resolve().parent.is_relative_to(project) and package.resolve() != project:
                return project if _may_be_imported(package, project) else None
    if not os.path.isfile(package / "__init__.py"):
        return None
    installed = (Path(folder, name) for folder in folders if is_library_folder(folder) or name in installed_in(folder))
    if name in _ALWAYS_LIBRARIES or any(_is_copy(package, original) for original in installed):
        return package.parents[1] if package.parent.name == "src" else package.parent
    return None


def _may_be_imported(package: Path, project: Path) -> bool:
    """A folder such as `examples/kit` has the name of the project's package, but is not that package."""
    return os.path.isfile(package / "__init__.py") or package.resolve().parent in (project, project / "src")


def _is_copy(package: Path, original: Path) -> bool:
    """Most of its modules are in the original too. A user's own `datasets` package shares only the name."""
    try:
        modules, originals = (
            {name for name in os.listdir(path) if name[0] not in "._"} for path in (package, original)
        )
    except OSError:
        return False
    return modules == originals or 2 * len(modules & originals) > len(modules)


def _modified(folder: str) -> int:
    """Part of a cache's key: a folder changes when a package is installed into it."""
    try:
        return os.stat(folder).st_mtime_ns
    except (OSError, ValueError):
        return 0


def _distributions(folder: str) -> list[Path]:
    try:
        return [Path(folder, name) for name in os.listdir(folder) if name.endswith(".dist-info")]
    except (OSError, ValueError):
        return []


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []


@lru_cache(maxsize=256)
def _recorded_packages(folder: str, _modified: int) -> frozenset[str]:
    lines = (line for distribution in _distributions(folder) for line in _lines(distribution / "RECORD"))
    return frozenset(line.partition("/")[0].partition(".")[0] for line in lines) - {""}


@lru_cache(maxsize=256)
def _editable_projects(folder: str, _modified: int) -> list[tuple[Path, frozenset[str]]]:
    """Each project that `pip install -e` has linked into the folder, with the names of its packages."""
    projects = []
    for distribution in _distributions(folder):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            source = json.loads("".join(_lines(distribution / "direct_url.json")))
            if source["dir_info"]["editable"]:
                project = Path(unquote(urlsplit(source["url"]).path)).resolve()
                projects.append((project, frozenset(_lines(distribution / "top_level.txt") or _packages_in(project))))
    return projects


def _packages_in(project: Path) -> Iterator[str]:
    """Only setuptools lists a project's packages in `top_level.txt`."""
    for pattern in ("*/__init__.py", "src/*/__init__.py"):
        yield from (file.parent.name for file in project.glob(pattern) if file.parent.name not in ("test", "tests"))
