"""Making tensors: on a GPU, in pinned memory, from a file or as a copy of a storage."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._pytree import tree_leaves

from zeroscope.capture.uses.callers import CallerRole, caller_of, declare_role
from zeroscope.origins import is_ours, is_users
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.generators import Generators
from zeroscope.simulate.cuda.places.devices import CPU, is_gpu
from zeroscope.simulate.cuda.places.marks import MAYBE_GPU, Place, doubt, marks_of, place_in, put
from zeroscope.simulate.cuda.places.moves import Moves
from zeroscope.simulate.cuda.places.tracker import Places
from zeroscope.simulate.cuda.state import Emulation

declare_role(__name__, CallerRole.DISPATCH)

_MORE_FACTORIES = (
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal from_file from_numpy"
)
_NEW_METHODS = "new_empty new_empty_strided new_zeros new_ones new_full new_tensor"
_DRAWING = ("rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "randint_like")
_CONVERTING = ("as_tensor", "asarray")
"""They give back a tensor that needs no change."""
_PINNED = "zeroscope_pinned"
_ON_HOST = Place(True, True)


def _fills_on_host(tensor: Any) -> bool:
    """Nothing has put it on the GPU. A sharded weight is of another class, and is there."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or "ds_id" in tensor.__dict__:
        return False
    return (place := place_in(marks_of(tensor))) is None or place.on_host


class Tensors:
    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        self.generators = Generators(emulation, _fills_on_host)
        self.places = Places(emulation)
        self.moves = Moves(emulation, self.places, self.use_gpu)
        self._default = _ON_HOST
        """As `set_default_tensor_type` leaves it."""
        torch.serialization._package_registry.insert(0, entry := (0, lambda _: None, self._restore))
        emulation.patches.later(lambda: torch.serialization._package_registry.remove(entry))

    def arm(self) -> None:
        patches = self._emulation.patches
        # Torch's device context knows the factories by identity, and must have met the originals.
        factories = {*_device_constructors(), *(getattr(torch, name) for name in _MORE_FACTORIES.split())}
        self._replace_everywhere({id(factory): factory for factory in factories})
        for name in _NEW_METHODS.split():
            patches.wrap(torch.Tensor, name, self._factory)
        for storage in (torch.UntypedStorage, torch.TypedStorage):  # in a `map_location` that is a function
            patches.wrap(storage, "cuda", lambda _: lambda moved, *_, **__: self._restore(moved, "cuda"))
        patches.wrap(torch.UntypedStorage, "clone", self._cloning)
        patches.wrap(torch.Tensor, "type", self._typed)
        patches.wrap(torch, "set_default_tensor_type", self._typed_by_default)
        patches.wrap(torch.Tensor, "pin_memory", self._pin_memory)
        patches.wrap(torch.Tensor, "is_pinned", lambda _: lambda tensor, *_, **__: _PINNED in marks_of(tensor))
        patches.wrap(torch.Tensor, "record_stream", lambda _: lambda *_: None)
        patches.wrap(DeviceContext, "__init__", self._defaulting)
        workers = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
        patches.wrap(workers, "_process_data", self._from_worker, optional=True)
        for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"):
            patches.set(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
        for part in (self.generators, self.moves, self.places):
            part.arm()

    def _replace_everywhere(self, factories: dict[int, Function]) -> None:
        """`zero.Init` keeps its own references to the factories, and puts those into `torch` when it ends."""
        patches = self._emulation.patches
        replacements = {number: patches.wrapper(factory, self._factory) for number, factory in factories.items()}
        for number, replacement in replacements.items():
            if builtin := _find_builtin(factories[number]):
                _register_builtin(replacement, builtin)
        for name, module in list(sys.modules.items()):
            outside_torch = not name.startswith("torch.") or name in ("torch.fft", "torch.nested")
            if outside_torch and isinstance(module, ModuleType):
                members = object.__getattribute__(module, "__dict__")
                if not replacements.keys().isdisjoint(map(id, members.values())):
                    for key in [key for key, value in members.items() if id(value) in replacements]:
                        patches.set(module, key, replacements[id(members[key])])

    def use_gpu(self, device: Any = None, attempt: Callable[[], object] | None = None) -> None:
        """Something is about to be put on the GPU. `attempt` is the program's call, unchanged."""
        if not torch.compiler.is_compiling():
            self._emulation.use("devices", attempt)
            self._emulation.is_gpu_program |= device is not None and not (type(device) is str and device.isdecimal())
            self.generators.start()

    def _defaulting(self, original: Function) -> Function:
        def init(context: Any, device: Any) -> None:
            if on_gpu := is_gpu(device):
                self.use_gpu(device)
            original(context, CPU if on_gpu else device)
            if not torch.compiler.is_compiling():
                devices, caller = self.places.devices, sys._getframe(1)
                if (place := devices.meaning(device, caller)) is not None:
                    context.device = devices.shown(place, truthfully=False)

        return init

    def _place_for(self, name: str, args: tuple[Any, ...], device: Any, caller: FrameType) -> Place | None:
        """Of a factory's result. None leaves that to the operators inside it."""
        if device is not None:
            return self.places.devices.meaning(device, caller)
        if name == "from_numpy":
            return _ON_HOST
        if args and isinstance(args[0], torch.Tensor):
            if name not in (*_CONVERTING, "tensor") and not name.startswith("new_") and not name.endswith("_like"):
                return None
            place = place_in(marks_of(args[0]))
            return place or (None if isinstance(args[0], torch.nn.Parameter) else MAYBE_GPU)
        if torch._C._len_torch_function_stack():
            for mode in reversed(_get_current_function_mode_stack()):
                if isinstance(mode, DeviceContext):
                    return self.places.devices.meaning(mode.device, caller)
        return self._default

    def _factory(self, original: Function) -> Function:
        name, generators, places = original.__name__, self.generators, self.places
        draws, converts = name in _DRAWING, name in _CONVERTING

        def factory(*args: Any, **kwargs: Any) -> Any:
            device, is_pinned = kwargs.get("device"), False
            if device is not None and is_gpu(device):
                self.use_gpu(device, partial(original, *args, **kwargs))
                kwargs["device"] = CPU
            elif kwargs.get("pin_memory"):
                self._emulation.use("pinned memory", partial(original, *args, **kwargs))
                kwargs["pin_memory"], is_pinned = False, True
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            caller = sys._getframe(1)
            if draws and is_ours(caller.f_code.co_filename):  # In some steps, capture's patch lies over this one.
                caller = caller_of(caller)[0]
            if is_users(caller.f_code.co_filename):
                places.reach(caller)
            elif places.is_idle and generators.host is None and not (is_pinned or converts):
                return original(*args, **kwargs)
            place = self._place_for(name, args, device, caller)
            if draws and generators.host is not None and place is not None and place.on_host:
                with generators.on_host():
                    made = original(*args, **kwargs)
            else:
                made = original(*args, **kwargs)
            marks, follows = marks_of(made), device is None and bool(args) and isinstance(args[0], torch.Tensor)
            if is_pinned:
                marks[_PINNED] = True
            if place is None or kwargs.get("out") is not None:
                return made
            if converts and args and marks_of(args[0]) is marks:
                return made if follows else self.moves.move(made, place, (), {}, caller)
            put(marks, place if follows else places.from_call(place, caller))
            if places.counter is not None and not follows:
                places.counter.settle(made, place.on_host, caller, device is not None)
            return made

        return factory

    def _from_worker(self, original: Function) -> Function:
        """A data loader's worker sends its batch through the host's memory."""

        def process_data(*args: Any, **kwargs: Any) -> Any:
            batch = original(*args, **kwargs)
            if self.places.is_awake:
                for leaf in tree_leaves(batch):
                    put(marks_of(leaf), Place(True, True))
            return batch

        return process_data

    def _place_storage(self, storage: Any, place: Place | None, source: Any = None) -> None:
        """`source` is the storage that it is a copy of."""
        if place is not None:
            put(vars(storage), place)
        if (counter := self.places.counter) is not None:
            over = [torch._C._VariableFunctions.empty(0, dtype=torch.uint8, device=CPU) for _ in range(2)]
            on_host = source is not None and bool(counter.is_on_host(over[0].set_(source)))
            counter.settle(over[1].set_(storage), on_host, sys._getframe(), False)

    def _cloning(self, original: Function) -> Function:
        """`deepcopy` of a tensor copies its storage, with no factory."""

        def clone(storage: Any) -> Any:
            copy = original(storage)
            if copy.device.type == "cpu":
                self._place_storage(copy, place_in(vars(storage)), storage)
            return copy

        return clone

    def _typed(self, original: Function) -> Function:
        """CUDA's tensor types are the CPU's here, so a type does not tell the place."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[-1], str) and ".cuda." in args[-1]:
                self.use_gpu("cuda")
                args = (*args[:-1], args[-1].replace(".cuda.", "."))
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling() and not isinstance(args[-1], torch.dtype):
                doubt(result)
            return result

        return call

    def _typed_by_default(self, original: Function) -> Function:
        def set_default_tensor_type(kind: Any) -> None:
            self._default = Place(True)
            self._typed(original)(kind)

        return set_default_tensor_type

    def _pin_memory(self, original: Function) -> Function:
        def pin_memory(tensor: Any, device: Any = None) -> Any:
            self._emulation.use("pinned memory", partial(original, tensor))
            pinned = tensor if _PINNED in marks_of(tensor) else tensor.clone()
            marks_of(pinned)[_PINNED] = True
            return pinned

        return pin_memory

    def _restore(self, storage: Any, location: str) -> Any:
        """`torch.load` of a file that was saved from a GPU, or with one as its `map_location`."""
        if not location.startswith("cuda"):
            return None
        self.use_gpu()
        untyped = getattr(storage, "_untyped_storage", storage)
        self._place_storage(untyped, Place(False, self._emulation.is_gpu_program))
        return storage
