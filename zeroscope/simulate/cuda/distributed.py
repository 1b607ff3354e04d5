"""NCCL by gloo, and the devices that process groups, meshes, DDP and FSDP are given."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function, Patches
from zeroscope.simulate.cuda.names import BackendName, DeviceName
from zeroscope.simulate.cuda.nccl import Nccl
from zeroscope.simulate.cuda.places.devices import CPU, is_gpu
from zeroscope.simulate.cuda.state import Emulation
from zeroscope.simulate.cuda.tensors import Tensors

declare_role(__name__, CallerRole.CARRIER)

_NCCL = "NCCL (by gloo)"
_REDUCE_SCATTER_SINGLE = ("_reduce_scatter_base", "reduce_scatter_single")
"""One method's names in several releases."""
_NOT_BATCHED = (
    "broadcast reduce allgather gather scatter reduce_scatter alltoall alltoall_base all_to_all_single send recv"
)
"""The methods of a process group that torch's coalescing block leaves to the backend."""


class _NcclOptions:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.config = SimpleNamespace()


class Distributed:
    def __init__(self, emulation: Emulation, tensors: Tensors) -> None:
        self._emulation, self._moves, self._places = emulation, tensors.moves, tensors.places
        self._has_gpu_mesh = False
        self._nccl = Nccl(emulation, tensors.places)
        self._move_inputs: WeakSet[Any] = WeakSet()
        self._asked_for = ""
        c10d, edit = dist.distributed_c10d, emulation.edit_arguments
        self._outputs: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
        """Of the work whose future gloo lacks, or fills with other tensors than the caller's."""
        edit(c10d, "init_process_group", partial(self._edit_group, c10d.init_process_group))
        emulation.patches.set(dist, "init_process_group", c10d.init_process_group)
        edit(c10d, "_new_group_with_tag", partial(self._edit_group, c10d._new_group_with_tag))
        edit(device_mesh.DeviceMesh, "__init__", self._edit_mesh)
        edit(torch.nn.parallel.DistributedDataParallel, "__init__", self._edit_ddp)
        emulation.patches.when_imported("torch.distributed.fsdp", self._patch_fsdp)

    def arm(self) -> None:
        emulation, wrap = self._emulation, self._emulation.patches.wrap
        emulation.edit_arguments(dist, "barrier", lambda arguments: arguments.pop("device_ids", None))
        wrap(torch.nn.parallel.DistributedDataParallel, "forward", self._moving_inputs)
        wrap(torch.nn.DataParallel, "forward", self._moving_inputs)
        emulation.patches.when_imported("torch.distributed.fsdp", self._move_fsdp_inputs)
        self._name_meshes_device()
        wrap(dist, "get_backend", self._naming_backend)
        for names in (("_allgather_base", "all_gather_single"), _REDUCE_SCATTER_SINGLE):
            emulation.patches.wrap_found([dist.ProcessGroup], names, self._flattening)
        wrap(dist.ProcessGroup, "allgather", self._gathering_unevenly)
        wrap(dist.ProcessGroup, "alltoall", self._exchanging_unevenly)
        wrap(dist.ProcessGroup, "reduce_scatter", self._noting_outputs, optional=True)
        emulation.patches.wrap_found([dist.ProcessGroup], _REDUCE_SCATTER_SINGLE, self._noting_outputs)
        wrap(dist.Work, "get_future", self._with_future)
        emulation.patches.wrap_found((dist.distributed_c10d, dist), ["_coalescing_manager"], self._coalescing)
        wrap(torch.nn.parallel.DistributedDataParallel, "_check_comm_hook", self._accepting_bf16, optional=True)
        emulation.when_active(self._nccl.arm)
        if not hasattr(dist, "ProcessGroupNCCL"):
            emulation.patches.set(dist, "ProcessGroupNCCL", type("ProcessGroupNCCL", (), {"Options": _NcclOptions}))

    def _edit_group(self, original: Function, arguments: dict[str, Any]) -> None:
        backend, on_gpu = str(arguments.get("backend") or "").lower(), is_gpu(arguments.get("device_id"))
        self._nccl.expect_group("nccl" if isinstance(arguments.get("backend"), BackendName) else backend)
        if re.search("nccl|cuda", backend) or (not backend and on_gpu):
            self._emulation.use(_NCCL, partial(original, **arguments))
            self._emulation.is_gpu_program = True
            self._asked_for = self._asked_for or backend or "nccl"
            arguments["backend"] = "gloo"
        elif not backend and self._emulation.active and not dist.is_initialized():
            arguments["backend"] = "gloo"  # a CUDA build of torch would choose NCCL
        if on_gpu:
            self._emulation.use("devices")
            arguments["device_id"] = None
        for name in arguments.keys() & {"pg_options", "backend_options"}:
            if "nccl" in repr(type(arguments[name])).lower():
                arguments[name] = None

    def _edit_mesh(self, arguments: dict[str, Any]) -> None:
        self._emulation.library_chose_gpu = True
        if is_gpu(arguments["device_type"]):
            self._emulation.use("meshes")
            arguments["device_type"], self._has_gpu_mesh = "cpu", True
            if not dist.is_initialized() and arguments.get("_init_backend", True):
                dist.init_process_group("nccl")

    def _edit_ddp(self, arguments: dict[str, Any]) -> None:
        if any(map(is_gpu, arguments.get("device_ids") or ())):
            self._emulation.use("devices")
            self._emulation.is_gpu_program = True
            self._move_inputs.add(arguments["self"])
            arguments["device_ids"] = arguments["output_device"] = None
        self._nccl.check_replica(
            arguments["module"], arguments.get("process_group"), arguments["self"] in self._move_inputs
        )

    def _moving_inputs(self, original: Function) -> Function:
        def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and (
                wrapper in self._move_inputs or isinstance(wrapper, torch.nn.DataParallel)
            ):
                args, kwargs = self._moves.inputs_to_gpu((args, kwargs))
            return original(wrapper, *args, **kwargs)

        return forward

    def _move_fsdp_inputs(self, fsdp: ModuleType) -> None:
        def moving(original: Function) -> Function:
            def root_pre_forward(state: Any, module: Any, args: Any, kwargs: Any) -> Any:
                if not torch.compiler.is_compiling() and state._state_ctx.iter_forward_root is None:
                    args, kwargs = self._moves.inputs_to_gpu((args, kwargs))
                return original(state, module, args, kwargs)

            return root_pre_forward

        self._emulation.patches.wrap(
            fsdp._fully_shard._fsdp_state.FSDPState, "_root_pre_forward", moving, optional=True
        )

    def _name_meshes_device(self) -> None:
        true: Any = vars(device_mesh.DeviceMesh).get("device_type")

        def device_type(mesh: Any) -> str:
            name = true.fget(mesh)
            is_shown = not torch.compiler.is_compiling() and name == "cpu" and self._emulation.active
            return DeviceName(name) if is_shown and (self._has_gpu_mesh or self._places.counter) else name

        if isinstance(true, property):
            self._emulation.patches.set(device_mesh.DeviceMesh, "device_type", property(device_type, true.fset))

    def _patch_fsdp(self, fsdp: ModuleType) -> None:
        def edit(arguments: dict[str, Any]) -> None:
            if arguments.get("device_id") is None or is_gpu(arguments["device_id"]):
                self._emulation.use("devices")
            arguments["device_id"] = CPU  # accelerate's has an index, which no tensor's device has

        self._emulation.edit_arguments(fsdp.FullyShardedDataParallel, "__init__", edit)
        refusal = "_check_module_states_for_sync_module_states"  # of weights on the CPU
        self._emulation.patches.wrap(fsdp._init_utils, refusal, lambda _: lambda *_: None, optional=True)
        # It takes the move for a copy, and frees the memory that it has moved.
        self._emulation.patches.replace(fsdp._flat_param.FlatParamHandle, "to_cpu", lambda _: nullcontext())
        if not hasattr(torch.cpu.Stream, "synchronize"):  # it waits for its copies to the host
            self._emulation.patches.set(torch.cpu.Stream, "synchronize", lambda _: None)

    def _accepting_bf16(self, original: Function) -> Function:
        """DDP refuses its hooks for bf16 by their names, though gloo reduces that dtype."""

        def check(ddp: Any, hook: Any) -> None:
            if not getattr(hook, "__name__", "").startswith("bf16_compress"):
                original(ddp, hook)
                return
            self._emulation.use(_NCCL, partial(original, ddp, hook))
            renamed = wraps(hook)(lambda: None)
            renamed.__name__ = "hook"
            original(ddp, renamed)

        return check

    def _noting_outputs(self, original: Function) -> Function:
        def collective(group: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
            work = original(group, outputs, *args, **kwargs)
            if self._emulation.active and work is not None:
                self._outputs[work] = outputs if isinstance(outputs, list) else [outputs]
            return work

        return collective

    def _with_future(self, original: Function) -> Function:
        def get_future(work: Any) -> Any:
            if work not in self._outputs:
                return original(work)
            work.wait()
            future: Any = torch.futures.Future()
            future.set_result(self._outputs[work])
            return future

        return get_future

    def _coalescing(self, original: Function) -> Function:
        """Given a device, the backend is to join the block's calls. Gloo cannot, so they are made one by one."""

        @contextmanager
        def block(group: Any = None, device: Any = None, async_ops: bool = False) -> Iterator[Any]:
            if is_gpu(device):
                self._emulation.use(_NCCL)
            works, for_now = list[Any](), Patches()

            def collecting(method: Function) -> Function:
                def collective(*args: Any, **kwargs: Any) -> Any:
                    works.append(work := method(*args, **kwargs))
                    return work

                return collective

            if device is not None and self._emulation.active:
                device = None
                for_now.wrap_found([dist.ProcessGroup], _NOT_BATCHED.split(), collecting)
            try:
                with original(group, device, async_ops) as handle:
                    yield handle
            finally:
                for_now.undo()
            # A second wait for one of gloo's sends would never end.
            for work in [work for work in works if work is not None and not work.is_completed()]:
                handle.append(work) if async_ops else work.wait()

        return block

    def _naming_backend(self, original: Function) -> Function:
        def get_backend(group: Any = None) -> Any:
            asked = self._asked_for and group in (None, dist.group.WORLD)
            return self._asked_for if asked and is_users(sys._getframe(1).f_code.co_filename) else original(group)

        return get_backend

    def _flattening(self, original: Function) -> Function:
        """NCCL looks at the number of elements alone, where gloo compares shapes."""

        def collective(group: Any, output: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if self._emulation.active and output.dim() + tensor.dim() != 2 and output.is_contiguous():
                output, tensor = output.detach().view(-1), tensor.detach().reshape(-1)
            return original(group, output, tensor, *args, **kwargs)

        return collective

    def _gathering_unevenly(self, original: Function) -> Function:
        def allgather(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_nested = isinstance(inputs, list) and len(inputs) == 1
            if not (self._emulation.active and is_nested and len({output.shape for output in outputs[0]}) > 1):
                return original(group, outputs, inputs, *args, **kwargs)
            self._outputs[work := _exchange(group, outputs[0], inputs * len(outputs[0]))] = outputs[0]
            return work

        return allgather

    def _exchanging_unevenly(self, original: Function) -> Function:
        def alltoall(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._emulation.active:
                return original(group, outputs, inputs, *args, **kwargs)
            self._outputs[work := _exchange(group, outputs, inputs)] = outputs
            return work

        return alltoall


def _exchange(group: Any, outputs: list[Any], inputs: list[Any]) -> Any:
    """Send each rank its tensor, of any size. Gloo can do that between flat buffers only."""
    expected, sent = [output.numel() for output in outputs], [sent.numel() for sent in inputs]
    with torch.no_grad():
        received = outputs[0].new_empty(sum(expected))
        flat = torch.cat([sent.reshape(-1) for sent in inputs])
        work = group.alltoall_base(received, flat, expected, sent, dist.distributed_c10d.AllToAllOptions())
        work.wait()
        for output, piece in zip(outputs, received.split(expected), strict=True):
            output.copy_(piece.view_as(output))
    return work
