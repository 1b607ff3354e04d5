"""`torch.cuda` and `torch.accelerator`: one GPU for each local rank, whose work is done as soon as it is issued."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil
import torch

from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.places.devices import is_gpu
from zeroscope.simulate.cuda.state import Emulation, NeedsGpu, local_rank, local_ranks
from zeroscope.simulate.cuda.tensors import Tensors

_CUDA_VERSION, _CUDNN_VERSION, _NCCL_VERSION = "12.8", 91000, (2, 27, 0)
_STREAMS, _MEMORY = "streams and events", "memory figures (the process's own)"
_MEMORY_KEYS = ("allocated_bytes", "active_bytes", "requested_bytes")


def _nothing(*_: Any, **__: Any) -> None:
    return None


@contextlib.contextmanager
def _idle_block(*_: Any, **__: Any) -> Iterator[None]:
    yield


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._time - self._time) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = _nothing


class Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    cuda_stream = stream_id = priority = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)
        self.device = torch.device("cuda", local_rank())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    wait_event = wait_stream = synchronize = _nothing


class Memory:
    """How far the process has grown since the program first named CUDA."""

    def __init__(self) -> None:
        self._start, self._peak = psutil.Process().memory_info().rss, 0

    def now(self, *_: Any, **__: Any) -> int:
        size = max(psutil.Process().memory_info().rss - self._start, 0)
        self._peak = max(self._peak, size)
        return int(size)

    def peak(self, *_: Any, **__: Any) -> int:
        return max(self.now(), self._peak)

    def reserved(self, *_: Any, **__: Any) -> int:
        return self.now()

    def peak_reserved(self, *_: Any, **__: Any) -> int:
        return self.peak()

    def empty_cache(self) -> None:
        """The process has no cache."""

    def reset(self, *_: Any, **__: Any) -> None:
        self._peak = 0

    def free_and_total(self, *_: Any, **__: Any) -> tuple[int, int]:
        return psutil.virtual_memory().available, psutil.virtual_memory().total

    def stats(self, *_: Any, **__: Any) -> dict[str, int]:
        figures = {"current": self.now(), "peak": self.peak()}
        named = {f"{key}.all.{kind}": size for key in _MEMORY_KEYS for kind, size in figures.items()}
        named |= {"reserved_bytes.all.current": self.reserved(), "reserved_bytes.all.peak": self.peak_reserved()}
        return {**named, "num_alloc_retries": 0, "num_ooms": 0}

    def summary(self, *_: Any, **__: Any) -> str:
        return f"{self.now():,} bytes in use, {self.peak():,} at the peak"


def _index_of(device: Any) -> int | None:
    if isinstance(device, str):
        device = int(device) if device.isdecimal() else torch.device(device)
    if getattr(device, "type", "") == "cpu":  # a library's, in place of this rank's GPU
        return local_rank()
    index = getattr(device, "index", device)
    return None if index is None or index < 0 else int(index)


def _no_graphs(*_: Any, **__: Any) -> NoReturn:
    raise NeedsGpu("a CUDA graph")


class _Runtime:
    """`torch.cuda.cudart()`, of which programs mostly want the profiler's switch."""

    def __getattr__(self, name: str) -> Callable[[], int]:
        if name in ("cudaProfilerStart", "cudaProfilerStop"):
            return lambda: 0
        raise NeedsGpu(f"CUDA's runtime (`{name}`)") if name.startswith("cuda") else AttributeError(name)


class Cuda:
    def __init__(self, emulation: Emulation, tensors: Tensors) -> None:
        self._emulation, self._tensors = emulation, tensors
        self._memory: Memory | None = None
        self._command(torch.cuda, "devices", set_device=self._set_device)

    def _properties(self, *_: Any, **__: Any) -> Any:
        (major, minor), total = self._emulation.capability, (self._memory or Memory()).free_and_total()[1]
        return SimpleNamespace(
            name=self._emulation.card, major=major, minor=minor, total_memory=total,
            multi_processor_count=psutil.cpu_count(),
        )  # fmt: skip

    def _set_device(self, device: Any) -> None:
        if (index := _index_of(device)) is not None:
            self._emulation.gpu = index
        self._emulation.is_gpu_program = True

    def _replace(self, owners: object, stand_ins: dict[str, Function], applies: Function) -> None:
        """Each gets a function object of its own, as Dynamo files them by identity.

        `applies` gets the caller's frame, and the call as it would be made without a stand-in. `owners` may be a tuple
        of modules that share most of their names. It is enough that one has each.
        """
        for name, stand_in in stand_ins.items():

            def make(original: Function, stand_in: Function = stand_in) -> Function:
                def call(*args: Any, **kwargs: Any) -> Any:
                    if not torch.compiler.is_compiling() and applies(
                        sys._getframe(1), partial(original, *args, **kwargs)
                    ):
                        return stand_in(*args, **kwargs)
                    return original(*args, **kwargs)

                return call

            self._emulation.patches.wrap_found(owners if isinstance(owners, tuple) else [owners], [name], make)

    def _command(self, owners: object, what: str, **stand_ins: Function) -> None:
        """Calls that fail without a GPU. Until the program has used one, a library may be probing for that failure."""

        def applies(caller: Any, attempt: Callable[[], object]) -> bool:
            if is_users(caller.f_code.co_filename):
                self._emulation.use(what, attempt)
            return self._emulation.active

        self._replace(owners, stand_ins, applies)

    def _reading(self, owners: object, what: str, **stand_ins: Function) -> None:
        """Calls that give nothing without a GPU."""

        def applies(caller: Any, _: object) -> bool:
            if answered := self._emulation.active and is_users(caller.f_code.co_filename):
                self._emulation.use(what)
            return answered

        self._replace(owners, stand_ins, applies)

    def arm(self) -> None:
        self._answer_questions()
        self._stand_in_for_devices()
        self._stand_in_for_streams()
        self.stand_in_for_memory(Memory())
        self._stand_in_for_generator()

    def _answer_questions(self) -> None:
        def yes(*_: Any, **__: Any) -> bool:
            return True

        both: dict[str, Function] = {"is_available": yes, "device_count": local_ranks}
        for owner, answers in (
            (torch.cuda, {**both, "is_bf16_supported": yes, "is_tf32_supported": yes}),
            (torch.accelerator, {**both, "current_accelerator": lambda *_, **__: torch.device("cuda")}),
            (torch.distributed, {"is_nccl_available": yes}),
            (torch.backends.cuda, {"is_built": yes}),
            (torch.backends.cudnn, {"is_available": yes, "version": lambda: _CUDNN_VERSION}),
        ):
            self._replace(owner, answers, lambda caller, _: self._emulation.has_gpu(caller))
        if torch.version.cuda is None:
            self._answer_for_version()

    def _answer_for_version(self) -> None:
        def read(name: str) -> str | None:
            if name != "cuda":
                raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
            shown = not torch.compiler.is_compiling() and self._emulation.has_gpu(sys._getframe(1))
            return _CUDA_VERSION if shown else None

        del torch.version.cuda
        self._emulation.patches.later(partial(setattr, torch.version, "cuda", None))
        self._emulation.patches.set(torch.version, "__getattr__", read)

    def _stand_in_for_devices(self) -> None:
        def remember(block: Any, device: Any) -> None:
            block.other = _index_of(device) if is_gpu(device) else None
            block.swaps = block.other is not None

        def swap(block: Any, *_: Any) -> None:
            if getattr(block, "swaps", False):
                block.other, self._emulation.gpu = self._emulation.gpu, block.other

        cuda, setter, index = torch.cuda, self._set_device, self._emulation.current_gpu
        self._command(
            cuda, "devices", current_device=index, init=_nothing, synchronize=_nothing, ipc_collect=_nothing,
            get_device_name=lambda *_, **__: self._emulation.card,
            get_device_capability=lambda *_, **__: self._emulation.capability,
            get_device_properties=self._properties, utilization=lambda *_, **__: 0, set_sync_debug_mode=_nothing,
            can_device_access_peer=lambda *_: True,
        )  # fmt: skip
        self._command(
            torch.accelerator, "devices", current_device_index=index, current_device_idx=index, synchronize=_nothing,
            set_device_index=setter, set_device_idx=setter,
        )  # fmt: skip
        self._reading(cuda, "devices", is_initialized=lambda: True)
        self._command(cuda.nccl, "NCCL (by gloo)", version=lambda: _NCCL_VERSION)
        self._command(cuda.profiler, "profiler marks", start=_nothing, stop=_nothing, profile=_idle_block)
        self._command(cuda, "profiler marks", cudart=_Runtime, check_error=_nothing)
        self._command(torch.autograd.profiler.emit_nvtx, "profiler marks", __enter__=_nothing, __exit__=_nothing)
        marks = dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _nothing)
        self._command(cuda.nvtx, "profiler marks", **marks, range=_idle_block)
        self._emulation.edit_arguments(torch.profiler.profile, "__init__", self._profile_the_cpu)
        for owner, name in self._emulation.patches.find((cuda, torch.accelerator), ("device", "device_index")):
            self._command(getattr(owner, name), "devices", __init__=remember, __enter__=swap, __exit__=swap)

    def _profile_the_cpu(self, arguments: dict[str, Any]) -> None:
        if list(arguments.get("activities") or ()) == [torch.profiler.ProfilerActivity.CUDA]:
            self._emulation.use("the profiler")
            arguments["activities"] = [torch.profiler.ProfilerActivity.CPU]

    def _stand_in_for_streams(self) -> None:
        cuda, emulation, default = torch.cuda, self._emulation, Stream()

        def on_stream(stream: Any) -> Any:
            """A dry run's allocator tells streams apart by the CPU's current one."""
            return torch.cpu.stream(torch.cpu._default_cpu_stream if stream is default else stream)

        self._command(
            (cuda, torch.accelerator), _STREAMS,
            current_stream=lambda *_, **__: default, default_stream=lambda *_, **__: default,
            set_stream=_nothing, stream=on_stream, is_current_stream_capturing=lambda: False,
        )  # fmt: skip
        for kind, original in ((Stream, cuda.Stream), (Event, cuda.Event)):

            def create(cls: type, *_: Any, original: type = original, **__: Any) -> Any:
                emulation.use(_STREAMS, original)
                return object.__new__(cls)

            emulation.patches.set(cuda, kind.__name__, type(kind.__name__, (kind,), {"__new__": create}))
        emulation.patches.set(cuda, "CUDAGraph", type("CUDAGraph", (cuda.CUDAGraph,), {"__new__": _no_graphs}))
        self._command(cuda, _STREAMS, make_graphed_callables=_no_graphs)

    def constructors(self) -> dict[str, Function]:
        """`torch.Stream` and `torch.Event`, which serve any device."""

        def choosing(name: str, original: type) -> Function:
            def make(device: Any = None, **kwargs: Any) -> Any:
                on_gpu = is_gpu(device) or (device is None and self._emulation.active)
                return getattr(torch.cuda, name)() if on_gpu else original(*filter(None, [device]), **kwargs)

            return make

        return {name: choosing(name, getattr(torch, name)) for name in ("Stream", "Event")}

    def stand_in_for_memory(self, memory: Memory) -> None:
        self._memory = memory
        current = {"memory_allocated": memory.now, "memory_reserved": memory.reserved, "memory_cached": memory.reserved}
        peaks = dict.fromkeys(("max_memory_reserved", "max_memory_cached"), memory.peak_reserved)
        peaks["max_memory_allocated"] = memory.peak
        resets = dict.fromkeys(
            ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), memory.reset
        )
        owners = (torch.cuda, torch.cuda.memory, torch.accelerator)
        self._reading(owners, _MEMORY, **current, **peaks, memory_stats=memory.stats, empty_cache=memory.empty_cache)
        self._command(
            owners, _MEMORY, **resets, reset_accumulated_memory_stats=_nothing, memory_summary=memory.summary,
            mem_get_info=memory.free_and_total, get_memory_info=memory.free_and_total,
            set_per_process_memory_fraction=_nothing, _record_memory_history=_nothing, _dump_snapshot=_nothing,
        )  # fmt: skip

    def _stand_in_for_generator(self) -> None:
        emulation, tensors = self._emulation, self._tensors
        generators, default = tensors.generators, torch.default_generator

        def state(*_: Any, **__: Any) -> Any:
            tensors.use_gpu()
            return default.get_state()

        def change(action: Callable[[], object], **_: Any) -> None:
            tensors.use_gpu()
            generators.change_gpus(action)

        def set_state(new_state: Any, *_: Any, **__: Any) -> None:
            change(partial(default.set_state, new_state))

        def set_states(states: Any) -> None:
            """A library that sees no GPU has saved none."""
            for own in list(states)[emulation.current_gpu() :][:1]:
                set_state(own)

        def initial_seed() -> int:
            tensors.use_gpu()
            return int(default.initial_seed())

        def is_for_gpu_alone(caller: Any, _: object) -> bool:
            """`torch.manual_seed` and `torch.seed` come through here on their way to seeding the host alike."""
            if for_both := caller.f_globals.get("__name__") == "torch.random":
                generators.join()
            return not for_both

        def is_callers_own(caller: Any, _: object) -> bool:
            """Megatron restores the generator's state in such a call. Torch's own would touch the driver."""
            return emulation.active and not caller.f_globals.get("__name__", "").startswith("torch.")

        seeds = dict.fromkeys(("manual_seed", "manual_seed_all"), lambda seed: generators.seed_gpu(int(seed)))
        owners = (torch.cuda, torch.cuda.random)
        self._replace(owners, seeds, is_for_gpu_alone)
        self._command(
            owners, "generators", get_rng_state=state, set_rng_state=set_state, initial_seed=initial_seed,
            get_rng_state_all=lambda: [state()] * local_ranks(),
            set_rng_state_all=set_states,
        )  # fmt: skip
        self._replace(torch.cuda, {"_lazy_call": change}, is_callers_own)
        emulation.patches.set(torch.cuda, "default_generators", (default,) * local_ranks())
