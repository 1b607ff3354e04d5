"""Makes frames of the paths that another process wrote. It goes by their text, as the files may not be here."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from zeroscope.origins import FRAMEWORKS
from zeroscope.trace.catalog import Frame

DEEPEST: Final = 300
_INSTALLED: Final = re.compile(r".*/(?:site|dist)-packages/|.*/lib(?:64)?/python\d[\d.t]*/")
_CHECKOUT: Final = re.compile(
    r"(?:.*/)?(?=torch/(?:nn|distributed|autograd|utils|optim|cuda|multiprocessing|_\w+)[/.]"
    r"|deepspeed/(?:runtime|comm|utils|launcher|ops|moe)/)|.*/src/(?=(?:transformers|accelerate|peft|lightning)/)"
)
_LIBRARIES: Final = frozenset(
    {*FRAMEWORKS, *sys.stdlib_module_names, "datasets", "filelock", "safetensors", "typing_extensions", "zeroscope"}
) - {"code", "test"}
_CALL_PLUMBING: Final = ("_wrapped_call_impl", "_call_impl", "inner")


class PrintedFrame(NamedTuple):
    path: str
    line: int
    function: str
    text: str = ""


@lru_cache(maxsize=4096)
def library_module(path: str) -> str:
    """The dotted name of a library's file, and empty for the user's. py-spy writes a path from its package on."""
    if path.startswith("<"):
        return "" if path.startswith(("<ipython-input", "<cell ")) else path.strip("<>").removeprefix("frozen ")
    path = path.replace("\\", "/").replace("/Lib/", "/lib/python3/")
    root = _INSTALLED.match(path) or _CHECKOUT.match(path)
    dotted = path[root.end() if root else 0 :].removesuffix(".py").replace("/", ".").removesuffix(".__init__")
    if root or dotted.partition(".")[0] in _LIBRARIES:
        return dotted
    return "script" if re.search(r"/bin/[\w-]+$", path) else ""


def frames_of(printed: Sequence[PrintedFrame]) -> tuple[Frame, ...]:
    """Outermost first. A program that is itself an installed package counts as the user's."""
    if len(printed) > DEEPEST:
        printed = [*printed[: DEEPEST // 2], *printed[-DEEPEST // 2 :]]
    modules = [library_module(frame.path) for frame in printed]
    packages = [module.partition(".")[0] for module in modules]
    program = "" if "" in packages else next((name for name in packages if name not in {*_LIBRARIES, "script"}), "")
    return tuple(
        Frame(frame.path, frame.line, frame.function, package == program, frame.text, module=module)
        for frame, module, package in zip(printed, modules, packages, strict=True)
        if not (module == "torch.nn.modules.module" and frame.function.rpartition(".")[2] in _CALL_PLUMBING)
    )


def main_stack(main: Sequence[PrintedFrame], others: Sequence[Sequence[PrintedFrame]]) -> list[PrintedFrame]:
    """On a GPU, backward runs on a thread of autograd's, whose stack starts in C++. It continues the main thread's."""
    if main and library_module(main[-1].path).startswith("torch.autograd"):
        for stack in others:
            if stack and library_module(stack[0].path) != "threading":
                return [*main, *stack]
    return list(main)
