"""A process group of any size in one process. Every other rank is taken to put in what rank 0 does."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from zeroscope.patching.patches import Function, Patches, UnsupportedVersion
from zeroscope.simulate.dry.shapes import leaves
from zeroscope.simulate.dry.storages import Content, Storage, Storages

_SUM = 0
"""As `ReduceOp.op` gives it."""


def simulate_groups(patches: Patches) -> None:
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the backend)

    if not hasattr(torch._C._distributed_c10d, "FakeWork"):
        raise UnsupportedVersion(torch._C._distributed_c10d, "FakeWork, which --dry needs")

    def faking(original: Function) -> Function:
        def make_group(size: Any, rank: Any, ranks: Any, _backend: Any, *args: Any, **kwargs: Any) -> Any:
            kwargs |= dict.fromkeys(kwargs.keys() & {"backend_options", "pg_options", "device_id"})
            return original(size, rank, ranks, dist.Backend("fake"), *args, **kwargs)

        return make_group

    patches.wrap(dist.distributed_c10d, "_new_process_group_helper", faking)
    for owner in (dist, dist.distributed_c10d):
        patches.wrap(owner, "monitored_barrier", lambda _: lambda group=None, *_, **__: dist.barrier(group))


def _receive(name: str, outputs: list[Any], inputs: list[Any], factor: int) -> None:
    """Fill tensors that hold numbers."""
    if "reduce" in name:
        for output, given in zip(outputs, inputs[:: len(inputs) // len(outputs)], strict=False):
            output.copy_(given.reshape(-1)[: output.numel()].view_as(output))
            if factor > 1 and output.dtype is not torch.bool:
                output.mul_(factor)
        return
    for index, output in enumerate(outputs):
        given = inputs[0 if "alltoall" in name else index % len(inputs)].reshape(-1)
        if given.numel() and output.numel():
            output.copy_(given.repeat(-(-output.numel() // given.numel()))[: output.numel()].view_as(output))


def _stage_as_gloo(name: str, outputs: list[Any], inputs: list[Any], storages: Storages) -> None:
    """Gloo gathers into a copy of the whole, and reduces in one. NCCL needs neither."""
    staged = outputs if "allgather" in name else inputs if "reduce_scatter" in name else []
    copy = Storage(Content.NONE, False)
    storages.resize(copy, sum(block.nbytes for block in staged))
    storages.resize(copy, 0)


def exchange(operator: Any, args: Any, kwargs: dict[str, Any], storages: Storages, as_gloo: bool) -> Any:
    """One of c10d's operators. The first argument takes the result, and the second, if it is tensors, gives it."""
    name, schema = operator.overloadpacket.__name__, operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    outputs = [tensor for tensor in leaves(args[0]) if isinstance(tensor, torch.Tensor)]
    inputs = [tensor for tensor in leaves(args[1:2]) if isinstance(tensor, torch.Tensor)]
    known = [(tensor, storage) for tensor in (*outputs, *inputs) if (storage := storages.of(tensor)) is not None]
    for tensor, storage in known:
        if storage.on_host and not storage.is_offloaded and storage.content is Content.NONE:
            storages.bring_to_device(storage, tensor)
    if as_gloo:
        _stage_as_gloo(name, outputs, inputs, storages)
    content = max((storage.content for _, storage in known), default=Content.REAL)
    if name.startswith("recv") or (given.get("root_rank") and name in ("broadcast_", "scatter_")):
        content = max(content, Content.INVENTED)
    elif content < Content.UNIFORM and outputs and (inputs or "reduce" in name):
        size = dist.ProcessGroup.unbox(given["process_group"]).size()
        is_sum = "reduce_op" in given and given["reduce_op"].op() == _SUM
        if name == "alltoall_base_" and not given["input_split_sizes"]:
            inputs = [inputs[0].chunk(size)[0]]
        _receive(name, outputs, inputs or outputs, size if is_sum else 1)
    if name not in ("send", "barrier"):
        for _, storage in known[: len(outputs)]:
            storage.content = max(storage.content, content)
    work = _finished(outputs if name == "allreduce_" else None).boxed()
    return (None, work, (args[0], work))[len(schema.returns)]


def group_of(operator: Any, args: Any) -> str | None:
    """The name of the group that a collective uses, if that has other ranks."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
    group = given.get("group_name") or given.get("process_group")
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    elif group is not None and not isinstance(group, dist.ProcessGroup):
        group = dist.ProcessGroup.unbox(group)
    return group.group_name if group is not None and group.size() > 1 else None


def _finished(result: list[Any] | None) -> Any:
    """DDP takes its averaged gradients from the work's future."""
    if result is None:
        return torch._C._distributed_c10d.FakeWork()
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)
