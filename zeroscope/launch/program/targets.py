"""What a rank runs, and running it as `python` would: a script, a module, a notebook cell or a function."""

from __future__ import annotations

import ast
import builtins
import importlib.machinery
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import sys
import sysconfig
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeroscope.errors import LaunchError
from zeroscope.launch.program.pickled import Pickled
from zeroscope.patching.user_code import compiled

_replaced: list[types.ModuleType] = []
"""Earlier `__main__` modules, whose frames are still running."""
received: dict[str, Any] = {}
"""What a session's cells were sent from the notebook, to tell it from what they bind."""


def new_main() -> dict[str, Any]:
    """Install an empty `__main__` and return its namespace."""
    _replaced.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    return vars(main)


@dataclass(frozen=True)
class Script:
    path: str
    arguments: tuple[str, ...] = ()
    typed: str = ""
    """The name that was typed, if the script is an installed command such as `torchrun`."""

    @property
    def words(self) -> str:
        return shlex.join([self.typed or self.path, *self.arguments])

    def search_path(self) -> list[str]:
        """The folders that come before the interpreter's own on `sys.path`."""
        return [os.path.dirname(os.path.realpath(self.path))]

    def text(self) -> bytes:
        """The text to search for mentions of CUDA. Imported modules are searched when they are imported."""
        return Path(self.path).read_bytes() + os.fsencode(self.words)

    def execute(self) -> None:
        path = os.path.abspath(self.path)
        sys.argv = [self.path, *self.arguments]
        sys.path[:0] = self.search_path()
        namespace = new_main()
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compiled(loader.get_data(path), path), namespace)


@dataclass(frozen=True)
class Module:
    name: str
    arguments: tuple[str, ...] = ()

    @property
    def words(self) -> str:
        return shlex.join(["-m", self.name, *self.arguments])

    def search_path(self) -> list[str]:
        return [os.getcwd()]

    def text(self) -> bytes:
        return os.fsencode(self.words)

    def execute(self) -> None:
        sys.argv = ["-m", *self.arguments]
        sys.path[:0] = self.search_path()
        new_main()
        # What `python -m` itself calls. `run_module` would take `__main__` away again before exit handlers run.
        runpy._run_module_as_main(self.name)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Cell:
    name: str
    """`<cell N>`; its text is among the pickled sources."""
    pickled: Pickled
    arguments: tuple[str, ...] = ()
    first: bool = True
    """False for the later cells of a session, which go on in the first one's namespace."""

    def search_path(self) -> list[str]:
        return list(self.pickled.path)

    def text(self) -> bytes:
        return self.pickled.text() + os.fsencode(shlex.join(self.arguments))

    def execute(self) -> object:
        """Returns the value of a final expression, which a notebook would show."""
        namespace = new_main() if self.first else vars(sys.modules["__main__"])
        before = dict(namespace)
        namespace.update(values := self.pickled.unpack(namespace))
        # A function brings the globals that it uses along.
        received.update(
            values | {name: value for name, value in namespace.items() if before.get(name, before) is not value}
        )
        del before
        sys.argv = [self.name, *self.arguments]
        # Not in `__main__`: `multiprocessing` and Transformers would open the file that they found named there.
        vars(builtins)["__file__"] = os.path.abspath(self.name)
        text = self.pickled.sources[self.name]
        tree = compile(text, self.name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body[-1] if tree.body and not text.rstrip().endswith(";") else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compiled(text, self.name, tree), namespace)
        if isinstance(last, ast.Expr):
            return eval(compile(ast.Expression(last.value), self.name, "eval", dont_inherit=True), namespace)
        return None


@dataclass(frozen=True)
class Function:
    name: str
    pickled: Pickled
    arguments: tuple[str, ...] = ()
    file: str = ""

    def search_path(self) -> list[str]:
        return list(self.pickled.path)

    def text(self) -> bytes:
        return self.pickled.text() + os.fsencode(shlex.join(self.arguments))

    def execute(self) -> None:
        namespace = new_main()
        namespace.update(self.pickled.unpack(namespace))
        sys.argv += self.arguments
        namespace[self.name]()


Program = Script | Module | Cell | Function
_NOT_PYTHON = {
    ".ipynb": "a notebook. Put `%%zeroscope` on its training cell, or convert it: `jupyter nbconvert --to script`",
    **dict.fromkeys((".json", ".yaml", ".yml", ".toml"), "a configuration file. Name the script that reads it"),
    **dict.fromkeys(
        (".sh", ".bash", ".slurm", ".sbatch"), "a shell script. Put `zeroscope run` before the launch line in it"
    ),
}


def program_for(words: Sequence[str], module: bool = False) -> Script | Module:
    """A command line's program. A name that is no file is looked for among the installed commands."""
    name, *arguments = words
    if module:
        return Module(name, tuple(arguments))
    if what := _NOT_PYTHON.get(Path(name).suffix.lower()):
        raise LaunchError(f"{name} is not a Python script but {what}")
    if os.path.isfile(name) or os.sep in name:
        return Script(name, tuple(arguments))
    if re.fullmatch(r"python[\d.]*", name) and arguments:
        arguments = arguments[arguments[0] == "-u" :]
        return program_for(arguments[1:], True) if arguments[:1] == ["-m"] else program_for(arguments or [name])
    command = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if command is not None:
        with open(command, "rb") as file:
            if b"python" not in (start := file.read(400)) or not start.startswith(b"#!"):
                raise LaunchError(f"{command} is not a Python program")
    return Script(command or name, tuple(arguments), typed=name)


def check_exists(program: Program) -> None:
    if isinstance(program, Script):
        try:
            open(program.path, "rb").close()
        except (OSError, ValueError) as error:
            raise LaunchError(f"cannot read {program.path}: {getattr(error, 'strerror', error)}") from None
    elif isinstance(program, Module):
        package = program.name.partition(".")[0]
        if not package or not (
            importlib.machinery.PathFinder.find_spec(package, program.search_path())
            or package in sys.modules
            or importlib.util.find_spec(package)
        ):
            raise LaunchError(f"there is no module {package or program.name}")
