"""Puts the emulation into a rank, and switches its parts on as the program's source calls for them."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType

from zeroscope.capture.recorder import Recorder
from zeroscope.origins import is_users
from zeroscope.patching.patches import Patches
from zeroscope.simulate.cuda.libraries import accelerate, deepspeed, lightning, transformers
from zeroscope.simulate.cuda.state import Emulation

_NAMES_GPU = re.compile(
    rb"cuda|nccl|pin_memory|torch\.accelerator|GradScaler|flash_attn|apex\b|current_device|capturable|"
    rb"cudnn|sync_?batch_?norm|flex_attention|"
    rb"(\.to\(|device\(|device\w* ?= ?)(\d+\b|[^\n,)]{0,40}(rank|gpu))",
    re.IGNORECASE,
)
_COPIES_TO_HOST = re.compile(rb"\.cpu\(")
"""A match only makes patches, which by themselves change no result."""


class Installer:
    def __init__(self, patches: Patches, recorder: Recorder, always: bool = False) -> None:
        """`always`: the program is told that there is a GPU, even if it could do without."""
        self._emulation = emulation = Emulation(patches, recorder)
        self._waiting: dict[re.Pattern[bytes], Callable[[], None]] = {
            _NAMES_GPU: emulation.arm,
            _COPIES_TO_HOST: partial(self._with_torch, self._copy_to_host),
        }
        self._module = ""
        self._with_torch(self._patch_torch)
        emulation.on_arm.append(partial(self._with_torch, self._arm))
        for library in (deepspeed, accelerate, transformers, lightning):
            library.install(emulation)
        patches.before_source_runs(self._read_import)
        if always:
            emulation.use("devices")

    @property
    def active(self) -> bool:
        return self._emulation.active

    def use(self, what: str) -> None:
        self._emulation.use(what)

    def show_card(self, name: str, capability: tuple[int, int]) -> None:
        """The program is told of this card, and gets its kernels."""
        self._emulation.capability = capability
        if name and not name[0].isdigit():
            self._emulation.card = f"NVIDIA {name}"

    def read(self, text: bytes, module: str = "") -> None:
        """Take in some of the program before it runs: source, arguments or pickled values. `module` runs as it."""
        self._module = module or self._module
        for pattern in list(self._waiting):
            if pattern.search(text):
                self._call(pattern)

    def _call(self, pattern: re.Pattern[bytes]) -> None:
        if (action := self._waiting.pop(pattern, None)) is not None:
            action()

    def _read_import(self, name: str, path: str) -> None:
        if self._waiting and (is_users(path) or name in (self._module, f"{self._module}.__main__")):
            self.read(SourceFileLoader(name, path).get_data(path))

    def _with_torch(self, action: Callable[[], None]) -> None:
        """Torch is imported when the program chooses to, which may first set variables for it."""

        def call(_: ModuleType) -> None:
            action()

        self._emulation.patches.when_imported("torch", call)

    def _patch_torch(self) -> None:
        from zeroscope.simulate.cuda.distributed import Distributed
        from zeroscope.simulate.cuda.kernels.install import GpuKernels
        from zeroscope.simulate.cuda.tensors import Tensors
        from zeroscope.simulate.cuda.torch_cuda import Cuda

        self.tensors = Tensors(self._emulation)
        self.kernels = GpuKernels(self._emulation, self.tensors.places.refusals)
        self.cuda = Cuda(self._emulation, self.tensors)
        self._distributed = Distributed(self._emulation, self.tensors)

    def _arm(self) -> None:
        from zeroscope.simulate.cuda import call_sites, kernel_packages, operators, precision
        from zeroscope.simulate.cuda.places import answers, optimizers

        emulation = self._emulation
        self._call(_COPIES_TO_HOST)
        for part in (self.tensors, self.cuda, self._distributed, self.kernels):
            part.arm()
        precision.arm(emulation)
        operators.arm(emulation)
        answers.install(emulation, self.tensors.places)
        emulation.when_active(partial(optimizers.install, emulation.patches, self.tensors.places))
        call_sites.replace_constructors(emulation, call_sites.constructors(emulation) | self.cuda.constructors())
        emulation.patches.provide_modules(kernel_packages.KernelPackages(emulation).spec_for)

    def _copy_to_host(self) -> None:
        self.tensors.moves.copy_to_host()
