"""Scans a program and the user's modules for imports, variables and anything else that affects a warm start."""

from __future__ import annotations

import ast
import contextlib
import os
import site
import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from zeroscope.launch.process.messages import Needs
from zeroscope.launch.program.targets import Cell, Module, Program, Script
from zeroscope.origins import is_installed, is_library_folder

_MOST_FILES = 300
_TRAINERS = ("deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning", "torch.optim")
_IMPORT_TORCH = ("deepspeed", "accelerate", "peft", "lightning", "pytorch_lightning")
_ORDERED_USES = frozenset({"list", "tuple", "enumerate", "zip", "iter", "map", "fromkeys", "join", "extend"})


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _locate(name: str, folders: list[str]) -> list[Path]:
    """The files that importing `name` from these folders runs, outermost package first."""
    files = []
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            break
        if spec.origin and spec.origin.endswith(".py"):
            files.append(Path(spec.origin))
        folders = [os.path.join(folder, part) for folder in folders]
    return files


class _Scan(ast.NodeVisitor):
    """Visits the source in order, and enters the user's modules where they are imported.

    It assumes that any code may run, and that a function may run as soon as it is defined. A wrong guess therefore
    costs a cold start, and never changes a result.
    """

    def __init__(self, path: list[str]) -> None:
        self.path = path
        self.main_file: Path | None = None
        """The script or module that is run. A checkout that holds it is the user's project."""
        self.imports: dict[str, None] = {}
        self.settings: dict[str, str] = {}
        self.later_settings: dict[str, frozenset[str]] = {}
        self.obstacle = ""
        self.pauses = self.hashes = False
        self._done: set[str] = set()
        """The imports that have certainly been made by this point."""
        self._files: set[Path] = set()
        self._file: Path | None = None
        self._sets: set[str] = set()
        self._certain = True
        """The node being visited runs unconditionally."""
        self._unknown_setting = False
        self._done_in_block: frozenset[str] = frozenset()

    def read(self, text: str | bytes) -> None:
        # A program that does not parse is the rank's to report.
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
            self.visit(ast.parse(text))

    def enter(self, file: Path) -> None:
        if file in self._files or len(self._files) >= _MOST_FILES:
            return
        self._files.add(file)
        outer = self._file, self._sets
        self._file, self._sets = file, set()
        with contextlib.suppress(OSError):
            self.read(file.read_bytes())
        self._file, self._sets = outer

    def visit(self, node: ast.AST) -> None:
        certain, done = self._certain, self._done_in_block
        is_compound = isinstance(node, ast.stmt) and hasattr(node, "cases" if isinstance(node, ast.Match) else "body")
        self._certain &= not is_compound
        if isinstance(node, ast.For | ast.comprehension):
            self._iterates(node.iter)
        super().visit(node)
        self._certain = certain
        if is_compound or isinstance(node, ast.ExceptHandler | ast.match_case):
            self._done_in_block = done

    def _visit_blocks(self, *blocks: Iterable[ast.AST]) -> None:
        """Each block may run without the blocks before it."""
        done = self._done_in_block
        for block in blocks:
            for node in block:
                self.visit(node)
            self._done_in_block = done

    def visit_If(self, node: ast.If) -> None:
        self._visit_blocks([node.test], node.body, node.orelse)

    def visit_Try(self, node: ast.Try) -> None:
        self._visit_blocks([*node.body, *node.orelse], node.handlers, node.finalbody)

    def _users_folders(self, package: str) -> list[str]:
        """The folders to look for a package in, or none if an import of it finds a library."""
        spec = PathFinder.find_spec(package, self.path)
        if spec is not None and spec.origin is not None:
            folder = Path(spec.origin).parents[spec.submodule_search_locations is not None]
            return [] if is_installed(spec.origin, self.main_file) else [str(folder)]
        return [folder for folder in self.path if not is_library_folder(folder)]

    def _import(self, module: str, names: list[str], within: Path | None = None) -> None:
        """`within` is the folder of a relative import."""
        package = module.partition(".")[0]
        folders = self._users_folders(package) if within is None else [str(within)]
        files = [file for name in [module, *(f"{module}.{name}" for name in names)] for file in _locate(name, folders)]
        for file in files:
            self.enter(file)
        if files or within is not None or package in sys.stdlib_module_names:
            return
        if self._unknown_setting and self._certain and module != "dotenv":
            self.obstacle = "the program computes environment variables before its imports"
        parts = module.split(".")
        wanted = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        wanted += [f"{module}:{name}" for name in names if name != "*"]
        self.imports.update(dict.fromkeys(wanted))
        made = {*wanted, "torch"} if package in _IMPORT_TORCH else set(wanted)
        self._done_in_block |= made
        if self._certain:
            self._done |= made

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._import(alias.name, [])

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        names = [alias.name for alias in node.names]
        if not node.level:
            self._import(node.module or "", names)
        elif self._file is not None and node.level < len(self._file.parents):
            package = self._file.parents[node.level - 1]
            self._import(".".join(filter(None, [package.name, node.module])), names, package.parent)

    def _set(self, key: ast.AST | None, value: ast.AST | None, replaces: bool = True) -> None:
        name, text = _text(key), _text(value)
        if name is None:
            self._unknown_setting = True
        elif text is not None and self._certain and not self.imports:
            self.settings[name] = text if replaces else self.settings.get(name, os.environ.get(name, text))
        else:
            done = self._done_in_block | self._done
            self.later_settings[name] = self.later_settings.get(name, done) & done

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for target in node.targets:
            if isinstance(target, ast.Subscript) and _last_name(target.value) == "environ":
                self._set(target.slice, node.value)
            elif isinstance(target, ast.Name):
                (self._sets.add if self._is_set(node.value) else self._sets.discard)(target.id)
            else:
                self.visit(target)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if _last_name(node.value) == "environ" and not isinstance(node.ctx, ast.Load):
            self._set(node.slice, None)
        self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._unknown_setting |= _last_name(node.target) == "environ"
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        name = _last_name(node.func)
        first, second = [*node.args, None, None][:2]
        on_environ = isinstance(node.func, ast.Attribute) and _last_name(node.func.value) == "environ"
        if on_environ and name == "setdefault":
            self._set(first, second, replaces=False)
        elif on_environ and name == "update" and isinstance(first, ast.Dict | None):
            pairs = [(ast.Constant(keyword.arg), keyword.value) for keyword in node.keywords]
            given = list(zip(first.keys, first.values, strict=True)) if first else []
            for key, value in [*given, *pairs]:
                self._set(key, value)
        elif (on_environ and name in ("pop", "update", "clear")) or name in ("putenv", "unsetenv"):
            self._set(first, None)
        elif name == "load_dotenv":
            self._unknown_setting = True
        elif name in ("insert", "append") and ast.unparse(node.func).startswith("sys.path."):
            self._extend_path(name, second if name == "insert" else first)
        elif name == "breakpoint":
            self.pauses = True
        elif name == "hash" and isinstance(node.func, ast.Name):
            self._depends_on_hashes()
        elif name in _ORDERED_USES:
            for argument in node.args:
                self._iterates(argument)

    def _extend_path(self, how: str, folder: ast.AST | None) -> None:
        if (text := _text(folder)) is not None:
            self.path.insert(0 if how == "insert" else len(self.path), os.path.abspath(text))
        elif how == "insert" and not self.imports:
            self.obstacle = "the program changes sys.path before its imports"

    def _is_set(self, node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):
            return self._is_set(node.left) or self._is_set(node.right)
        if isinstance(node, ast.Call):
            return isinstance(node.func, ast.Name) and node.func.id in ("set", "frozenset")
        return isinstance(node, ast.Set | ast.SetComp) or (isinstance(node, ast.Name) and node.id in self._sets)

    def _iterates(self, node: ast.AST) -> None:
        if self._is_set(node):
            self._depends_on_hashes()

    def _depends_on_hashes(self) -> None:
        # Forked ranks share one hash seed. New interpreters do not, so they may iterate over a set in different orders.
        self.hashes |= os.environ.get("PYTHONHASHSEED", "random") == "random"


def scan_source(program: Program) -> Needs:
    path = [*program.search_path(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    path += [os.path.dirname(os.__file__), *site.getsitepackages()]
    visitor = _Scan(list(dict.fromkeys(map(os.path.abspath, path))))
    if isinstance(program, Script):
        visitor.main_file = Path(program.path).absolute()
        visitor.enter(visitor.main_file)
    elif isinstance(program, Module):
        files = _locate(f"{program.name}.__main__", [*visitor.path, *sys.path])
        visitor.main_file = files[-1] if files else None
        for file in files:
            visitor.enter(file)
    else:
        visitor.read(program.pickled.outline)
        if isinstance(program, Cell):
            visitor.read(program.pickled.sources[program.name])
    # Building any optimizer imports this, which takes longer than torch itself.
    trains = any(name.startswith(_TRAINERS) for name in visitor.imports)
    return Needs(
        (*visitor.imports, *(["torch._dynamo"] if trains else [])),
        visitor.settings,
        visitor.later_settings,
        tuple(dict.fromkeys(visitor.path)),
        visitor.obstacle,
        visitor.hashes,
        visitor.pauses,
    )
