"""NCCL's rules, for the gloo groups that stand in for it: it refuses some calls that gloo takes, and the reverse."""

from __future__ import annotations

import os
import sys
import time
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._prims_common import suggest_memory_format

from zeroscope.capture.collectives.c10d import IGNORES_TAGS
from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.simulate.cuda.crossing_sends import CrossingSends
from zeroscope.simulate.cuda.places.marks import Place, certain_place
from zeroscope.simulate.cuda.places.rules import tensors_among
from zeroscope.simulate.cuda.places.tracker import Places
from zeroscope.simulate.cuda.state import Emulation, local_rank
from zeroscope.trace.events import GpuRule

declare_role(__name__, CallerRole.CARRIER)

# The method, by its names in several releases; its name in `torch.distributed`; the arguments that must be contiguous.
# NCCL copies the members of a list of outputs or inputs, and its other collectives do not look.
_METHODS = {
    "allreduce": ("all_reduce", (0,)),
    "allreduce_coalesced": ("all_reduce", ()),
    "broadcast": ("broadcast", (0,)),
    "reduce": ("reduce", (0,)),
    "allgather": ("all_gather", (1,)),
    "_allgather_base all_gather_single": ("all_gather_into_tensor", (0, 1)),
    "reduce_scatter": ("reduce_scatter", (0,)),
    "_reduce_scatter_base reduce_scatter_single": ("reduce_scatter_tensor", ()),
    "alltoall": ("all_to_all", ()),
    "alltoall_base all_to_all_single": ("all_to_all_single", ()),
    "gather": ("gather", ()),
    "scatter": ("scatter", ()),
    "send": ("send", ()),
    "recv": ("recv", ()),
}
_NO_BACKEND = "No backend type associated with device type cpu"
_NO_HOST_BACKEND = "A CPU backend must be enabled for async save"
_NCCL_ALONE = ("nccl", "cuda:nccl")
_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_DUPLICATE = "ncclInvalidUsage: Duplicate GPU detected : rank {} and rank {} both on CUDA device {}"
_HOST_MODULE = (
    "DistributedDataParallel device_ids and output_device arguments only work with single-device/multiple-device GPU "
    "modules or CPU modules, but got module parameters {device(type='cpu')}."
)
_CONNECTING = 10.0
"""Seconds for which a rank on another's GPU looks for that rank. NCCL too waits in a group's first collective."""


class Nccl:
    def __init__(self, emulation: Emulation, places: Places) -> None:
        self._emulation, self._places = emulation, places
        self._backends: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        """What each group would have on the cluster. Empty is torch's default: NCCL for GPUs, and gloo for the host."""
        self._next = ""
        self._has_connected = False
        self._crossing = CrossingSends(emulation.patches, places.refusals)
        emulation.patches.wrap(dist.distributed_c10d, "_new_process_group_helper", self._noting_backend)

    def expect_group(self, backend: str) -> None:
        """The program is about to make a group. With no backend, that takes the default group's."""
        inherits = not backend and dist.is_initialized()
        self._next = self._backends.get(dist.group.WORLD, "") if inherits else backend

    def _noting_backend(self, original: Function) -> Function:
        def make_group(*args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            if isinstance(made[0], dist.ProcessGroup):
                self._backends[made[0]] = self._next
            return made

        return make_group

    def arm(self) -> None:
        patches = self._emulation.patches
        for names, (operation, contiguous) in _METHODS.items():
            patches.wrap_found([dist.ProcessGroup], names.split(), self._checking(operation, contiguous))
        patches.when_imported(_SAVER, lambda _: patches.wrap_everywhere(_SAVER, "async_save", self._saving_apart))
        IGNORES_TAGS.append(self._carries)
        patches.later(lambda: IGNORES_TAGS.remove(self._carries))

    def _saving_apart(self, original: Function) -> Function:
        """Its thread uses gloo while training uses NCCL. One gloo group for both would mix up their calls."""
        for_host: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

        def async_save(*args: Any, process_group: Any = None, **kwargs: Any) -> Any:
            group = process_group or dist.group.WORLD
            backend = self._backends.get(group, "gloo") if group is not None else "gloo"
            if self._emulation.is_gpu_program and backend in _NCCL_ALONE:
                self._places.refusals.refuse(GpuRule.HOST_BACKEND, AssertionError(_NO_HOST_BACKEND), "async_save")
            if self._emulation.is_gpu_program and (not backend or "nccl" in backend):
                if group not in for_host:
                    ranks = dist.get_process_group_ranks(group)
                    is_some = len(ranks) < dist.get_world_size()
                    for_host[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=is_some)
                process_group = for_host[group]
            return original(*args, process_group=process_group, **kwargs)

        return async_save

    def _carries(self, group: Any, tensor: Any) -> bool:
        """NCCL would carry this tensor for the group."""
        backend = self._backends.get(group, "gloo")
        if not self._emulation.is_gpu_program or (backend and "nccl" not in backend):
            return False
        return backend in _NCCL_ALONE or ((place := certain_place(tensor)) is not None and not place.on_host)

    def _checking(self, operation: str, contiguous: tuple[int, ...]) -> Any:
        def make(original: Function) -> Function:
            def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
                tensors = tensors_among(args[:2])
                if not tensors or torch.compiler.is_compiling() or not self._carries(group, tensors[0]):
                    return original(group, *args, **kwargs)
                if self._places.is_awake or not self._has_connected or operation == "all_reduce":
                    self._check_places(group, operation, tensors)
                for tensor in tensors_among([args[at] for at in contiguous if at < len(args)]):
                    self._check_layout(operation, tensor)
                if operation in ("send", "recv"):
                    issue = partial(original, group, args[0], args[1], 0)  # NCCL ignores tags.
                    return self._crossing.follow(issue, group, operation, args[1], tensors[0])
                if "reduce" in operation:
                    args = self._without_factor(args)
                return original(group, *args, **kwargs)

            return collective

        return make

    def _check_layout(self, operation: str, tensor: Any) -> None:
        with without_torch_function():
            if tensor.layout is not torch.strided or tensor.is_contiguous():
                return
            is_dense = tensor.is_contiguous(memory_format=suggest_memory_format(tensor))
        if not is_dense:
            error = ValueError("Tensors must be contiguous")
            self._places.refusals.refuse(GpuRule.CONTIGUOUS, error, operation, tensor)

    def _is_on_host(self, place: Place | None) -> bool:
        places = self._places
        return place is not None and place.on_host and places.checks and not places.is_doubtful(place, sys._getframe())

    def _check_places(self, group: Any, operation: str, tensors: list[Any]) -> None:
        for tensor in tensors:
            if self._is_on_host(place := certain_place(tensor)):
                self._places.refusals.refuse(GpuRule.COLLECTIVE_ON_GPU, RuntimeError(_NO_BACKEND), operation, tensor)
            if not self._has_connected and group.size() > 1:
                self._connect(group, operation, tensor, None if place is None or place.on_host else place.gpu)

    def _connect(self, group: Any, operation: str, tensor: Any, gpu: int | None) -> None:
        """Each rank publishes its GPU. One that is not on its own looks whether that GPU's usual rank is."""
        self._has_connected = True
        if self._places.counter is not None:  # A dry run has no other rank.
            return
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
        store.set(f"zeroscope/gpu/{rank}", str(gpu))
        if gpu is None or gpu == local_rank() or rank != int(os.environ.get("RANK", -1)) or not self._places.checks:
            return
        if (owner := rank - local_rank() + gpu) not in dist.get_process_group_ranks(group):
            return
        key, deadline = f"zeroscope/gpu/{owner}", time.monotonic() + _CONNECTING
        while not store.check([key]):
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
        if store.get(key).decode() == str(gpu):
            error = dist.DistBackendError(_DUPLICATE.format(rank, owner, gpu))
            self._places.refusals.refuse(GpuRule.OWN_GPU, error, operation, tensor)

    def check_replica(self, module: Any, group: Any, has_device_ids: bool) -> None:
        """DDP compares and broadcasts its weights from C++."""
        weight = next(module.parameters(), None) if isinstance(module, torch.nn.Module) else None
        if weight is None or not dist.is_initialized():
            return
        group, name = group or dist.group.WORLD, "DistributedDataParallel"
        if has_device_ids and self._is_on_host(certain_place(weight)):
            self._places.refusals.refuse(GpuRule.WEIGHTS_ON_GPU, ValueError(_HOST_MODULE), name, weight)
        if self._carries(group, weight):
            self._check_places(group, name, [weight])

    def _without_factor(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """`PREMUL_SUM` is a sum of inputs that were multiplied first."""
        options = args[-1]
        operator = getattr(options, "reduceOp", None)
        if operator is None or operator != dist.ReduceOp.PREMUL_SUM or self._places.counter is not None:
            return args
        factor = operator.__getstate__()[1]
        options.reduceOp = dist.ReduceOp.SUM
        with torch.no_grad():
            if len(args) == 2:
                for tensor in tensors_among(args[:1]):
                    tensor.mul_(factor)
                return args
            return args[0], torch.utils._pytree.tree_map(lambda tensor: tensor * factor, args[1]), options
