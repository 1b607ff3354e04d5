"""NCCL by gloo, and the devices that process groups, meshes, DDP and FSDP are given."""

from __future__ import annotations

import re
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from zeroscope.capture.patches import Function
from zeroscope.launch.emulation.state import Emulation, is_program
from zeroscope.launch.emulation.tensors import CPU, is_gpu

_NCCL = "NCCL (by gloo)"


class _NcclOptions:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.config = SimpleNamespace()


class Distributed:
    def __init__(self, emulation: Emulation) -> None:
        self._emulation = emulation
        self._asked_for = ""
        c10d, edit = dist.distributed_c10d, emulation.edit_arguments
        edit(c10d, "init_process_group", self._edit_group)
        emulation.patches.set(dist, "init_process_group", c10d.init_process_group)
        edit(c10d, "_new_group_with_tag", self._edit_group)
        edit(device_mesh.DeviceMesh, "__init__", self._edit_mesh)
        edit(torch.nn.parallel.DistributedDataParallel, "__init__", self._edit_ddp)
        emulation.patches.when_imported("torch.distributed.fsdp", self._patch_fsdp)

    def arm(self) -> None:
        emulation, wrap = self._emulation, self._emulation.patches.wrap
        emulation.edit_arguments(dist, "barrier", lambda arguments: arguments.pop("device_ids", None))
        wrap(dist, "get_backend", self._naming_backend)
        for name in ("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"):
            wrap(dist.ProcessGroup, name, self._flattening, optional=True)
        wrap(dist.ProcessGroup, "allgather", self._gathering_unevenly)
        wrap(dist.ProcessGroup, "alltoall", self._exchanging_unevenly)
        if not hasattr(dist, "ProcessGroupNCCL"):
            emulation.patches.set(dist, "ProcessGroupNCCL", type("ProcessGroupNCCL", (), {"Options": _NcclOptions}))

    def _edit_group(self, arguments: dict[str, Any]) -> None:
        backend, on_gpu = str(arguments.get("backend") or "").lower(), is_gpu(arguments.get("device_id"))
        if re.search("nccl|cuda", backend) or (not backend and on_gpu):
            self._emulation.use(_NCCL)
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
        if is_gpu(arguments["device_type"]):
            self._emulation.use("meshes")
            arguments["device_type"] = "cpu"
            if not dist.is_initialized() and arguments.get("_init_backend", True):
                dist.init_process_group("nccl")

    def _edit_ddp(self, arguments: dict[str, Any]) -> None:
        if any(map(is_gpu, arguments.get("device_ids") or ())):
            self._emulation.use("devices")
            arguments["device_ids"] = arguments["output_device"] = None

    def _patch_fsdp(self, fsdp: ModuleType) -> None:
        def edit(arguments: dict[str, Any]) -> None:
            if arguments.get("device_id") is None or is_gpu(arguments["device_id"]):
                self._emulation.use("devices")
            arguments["device_id"] = CPU  # accelerate's has an index, which no tensor's device has

        self._emulation.edit_arguments(fsdp.FullyShardedDataParallel, "__init__", edit)
        refusal = "_check_module_states_for_sync_module_states"  # of weights on the CPU
        self._emulation.patches.wrap(fsdp._init_utils, refusal, lambda _: lambda *_: None, optional=True)
        # It takes the move for a copy, and frees the memory that it has moved.
        self._emulation.patches.set(fsdp._flat_param.FlatParamHandle, "to_cpu", lambda _: nullcontext())

    def _naming_backend(self, original: Function) -> Function:
        def get_backend(group: Any = None) -> Any:
            asked = self._asked_for and group in (None, dist.group.WORLD)
            return self._asked_for if asked and is_program(sys._getframe(1).f_code.co_filename) else original(group)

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
            if not (self._emulation.active and is_nested and len({one.shape for one in outputs[0]}) > 1):
                return original(group, outputs, inputs, *args, **kwargs)
            return _exchange(group, outputs[0], inputs * len(outputs[0]))

        return allgather

    def _exchanging_unevenly(self, original: Function) -> Function:
        def alltoall(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._emulation.active:
                return original(group, outputs, inputs, *args, **kwargs)
            return _exchange(group, outputs, inputs)

        return alltoall


def _exchange(group: Any, outputs: list[Any], inputs: list[Any]) -> Any:
    """Send each rank its tensor, of any size. Gloo can do that between flat buffers only."""
    expected, sent = [one.numel() for one in outputs], [one.numel() for one in inputs]
    with torch.no_grad():
        received = outputs[0].new_empty(sum(expected))
        flat = torch.cat([one.reshape(-1) for one in inputs])
        work = group.alltoall_base(received, flat, expected, sent, dist.distributed_c10d.AllToAllOptions())
        work.wait()
        for output, piece in zip(outputs, received.split(expected), strict=True):
            output.copy_(piece.view_as(output))
    return work
