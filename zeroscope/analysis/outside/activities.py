"""Says in training terms what a stack is doing, by the library functions in it."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import Final, NamedTuple

from zeroscope.trace.catalog import Frame


class Waits(Enum):
    FOR_RANKS = auto()
    PERHAPS = auto()
    """In C++ or for a GPU, where a wait for other ranks does not show in Python's stack."""
    ALONE = auto()
    """For something that is no other rank, such as a worker or a lock."""
    UNKNOWN = auto()


class Occasion(StrEnum):
    NONE = ""
    SAVE = "a save"
    LOAD = "the load of a checkpoint"
    GENERATE = "`generate`"
    EVALUATION = "evaluation"
    SET_UP = "the set-up of the model"
    STEP = "the optimizer's step"
    BACKWARD = "backward"
    FORWARD = "forward"


class Activity(NamedTuple):
    what: str = ""
    waits: Waits = Waits.UNKNOWN
    occasion: Occasion = Occasion.NONE

    @property
    def text(self) -> str:
        """To follow `in`."""
        return ", in ".join(filter(None, (self.what, self.occasion)))


class _Sign(NamedTuple):
    """Functions of a module or package. With none, any of them."""

    module: str
    functions: str = ""

    def is_in(self, frames: Sequence[Frame]) -> bool:
        names = self.functions.split()
        return any(
            not frame.user and frame.is_in(self.module) and (not names or frame.name in names) for frame in frames
        )


_C10D: Final = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives", "deepspeed.comm")
_OPERATIONS: Final = (
    *("monitored_barrier", "barrier", "all_reduce", "all_gather_object", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast_object_list", "broadcast", "gather_object", "gather", "scatter", "reduce", "send", "recv"),
    *("new_group", "destroy_process_group", "init_process_group", "wait_tensor"),
)
_DECORATORS: Final = ("deepspeed.utils.nvtx", "torch.utils._contextlib", "torch._dynamo.eval_frame", "torch._compile")
_ZERO: Final = "deepspeed.runtime.zero"
_FSDP: Final = "torch.distributed.fsdp"
_DDP: Final = "torch.nn.parallel.distributed"
GATHERED_PARAMETERS: Final = "the gather of a `GatheredParameters` block"
_WAITS_IN_LIBRARY: Final = (
    _Sign(f"{_ZERO}.partition_parameters", "wait"),
    _Sign(f"{_ZERO}.partitioned_param_coordinator", "fetch_sub_module _fetch_sub_module_impl"),
    _Sign(_FSDP, "wait_for_unshard foreach_all_gather_copy_out"),
    _Sign("torch.distributed.utils", "_verify_param_shape_across_processes _sync_params_and_buffers"),
    _Sign(_DDP, "_distributed_broadcast_coalesced _pre_forward"),
    _Sign("torch.distributed.rendezvous"),
)
"""Innermost frames that block for other ranks in C++."""
_PURPOSES: Final = (
    (_Sign(f"{_ZERO}.partitioned_param_coordinator", "reset_step"), "ZeRO-3's check of the order of modules"),
    (_Sign(_ZERO, "pre_sub_module_forward_function pre_sub_module_backward_function"), "ZeRO-3's gather{module}"),
    (_Sign(f"{_ZERO}.partition_parameters", "_post_init_method"), "the partitioning of a new layer by `zero.Init`"),
    (_Sign(f"{_ZERO}.partition_parameters", "__enter__"), GATHERED_PARAMETERS),
    (_Sign(f"{_ZERO}.partition_parameters", "__exit__"), "the end of a `GatheredParameters` block"),
    (
        _Sign("deepspeed", "allreduce_gradients reduce_ready_partitions_and_remove_grads"),
        "ZeRO's reduction of gradients",
    ),
    (_Sign(_FSDP, "unshard _unshard wait_for_unshard"), "FSDP's gather{module}"),
    (_Sign(_FSDP, "post_backward _post_backward_hook"), "FSDP's reduction of gradients"),
    (_Sign("torch.distributed.utils", "_verify_param_shape_across_processes"), "DDP's check of shapes"),
    (_Sign(_DDP), "a broadcast of DDP's"),
    (_Sign("torch.distributed.rendezvous"), "the rendezvous of `init_process_group`"),
)
_OTHER_WAITS: Final = (
    (_Sign("bdb"), "a debugger's prompt"),
    (_Sign("torch.utils.data.dataloader"), "the data loader"),
    (_Sign("torch.utils.file_baton"), "a wait for the lock on an extension's build folder"),
    (_Sign("filelock"), "a wait for a lock file"),
    (_Sign("torch.utils.cpp_extension"), "the build of an extension"),
    (_Sign("torch._dynamo.convert_frame"), "`torch.compile`"),
    (_Sign("torch.serialization", "save"), "`torch.save`"),
    (_Sign("torch.serialization", "load"), "`torch.load`"),
    (_Sign("safetensors", "save_file save_model"), "the writing of a safetensors file"),
    (_Sign("datasets", "map filter load_dataset"), "the preparation of a data set"),
    (_Sign("subprocess"), "a wait for a child process"),
    *((_Sign(module), "a network request") for module in ("socket", "ssl", "http.client")),
    (_Sign("threading", "_shutdown"), "the wait for its threads at exit"),
    *((_Sign(module), "a wait for a thread or a process") for module in ("threading", "queue", "multiprocessing.pool")),
)
_SAVES: Final = "save_checkpoint save_16bit_model save_model _save_checkpoint save_state save_pretrained get_state_dict"
_OCCASIONS: Final = (
    *((_Sign(package, _SAVES), Occasion.SAVE) for package in ("deepspeed", "transformers", "accelerate", "lightning")),
    (_Sign("pytorch_lightning", _SAVES), Occasion.SAVE),
    (_Sign("torch.distributed.checkpoint", "save get_state_dict get_model_state_dict"), Occasion.SAVE),
    (_Sign("torch.nn.modules.module", "state_dict"), Occasion.SAVE),
    (_Sign("deepspeed", "load_checkpoint"), Occasion.LOAD),
    (_Sign("torch.distributed.checkpoint", "load"), Occasion.LOAD),
    (_Sign("transformers", "generate"), Occasion.GENERATE),
    (_Sign("transformers", "evaluate predict"), Occasion.EVALUATION),
    (_Sign("transformers", "from_pretrained"), Occasion.SET_UP),
    (_Sign("deepspeed", "initialize"), Occasion.SET_UP),
    (_Sign(_DDP, "__init__"), Occasion.SET_UP),
    *((_Sign(module, "backward"), Occasion.BACKWARD) for module in ("torch.autograd", "deepspeed.runtime.engine")),
    (_Sign(_ZERO, "pre_sub_module_backward_function"), Occasion.BACKWARD),
    *((_Sign(module, "forward"), Occasion.FORWARD) for module in ("deepspeed.runtime.engine", _DDP, _FSDP)),
    (_Sign(_FSDP, "_pre_forward"), Occasion.FORWARD),
    *((_Sign(module, "step"), Occasion.STEP) for module in ("torch.optim", "deepspeed.runtime.engine")),
)


def _operation(frames: Sequence[Frame]) -> str:
    """The outermost is the one that the program asked for."""
    names = (frame.name.lstrip("_").removeprefix("i") for frame in frames if frame.is_in(*_C10D))
    found = (known for name in names for known in _OPERATIONS if name.startswith(known.removeprefix("i")))
    return next(found, "")


def _one(class_name: str) -> str:
    return f"{'an' if class_name[0] in 'AEIO' else 'a'} `{class_name}`"


def activity_of(frames: Sequence[Frame], module_class: str = "") -> Activity:
    occasion = next((occasion for sign, occasion in _OCCASIONS if sign.is_in(frames)), Occasion.NONE)
    own = max((at for at, frame in enumerate(frames) if frame.user), default=-1)
    below = [frame for frame in frames[own + 1 :] if not frame.is_in(*_DECORATORS)]
    # A program's own code can run inside these, as a data set's does.
    for sign, what in _OTHER_WAITS:
        inside = frames if sign.module in ("bdb", "torch.utils.data.dataloader") else below
        if sign.is_in(inside) and not _operation(below):
            return Activity(what, Waits.ALONE, occasion)
    operation = _operation(below)
    if operation or any(sign.is_in(below[-1:]) for sign in _WAITS_IN_LIBRARY):
        purpose = next((what for sign, what in _PURPOSES if sign.is_in(below)), f"`{operation}`" * bool(operation))
        module = f" for {_one(module_class)}" if module_class else ""
        return Activity(purpose.format(module=module) or "a collective", Waits.FOR_RANKS, occasion)
    if _Sign("torch.cuda", "synchronize").is_in(below[-1:]):
        return Activity("a wait for the GPU", Waits.PERHAPS, occasion)
    if _Sign("torch.autograd", "_engine_run_backward backward").is_in(below[-1:]):
        return Activity("", Waits.PERHAPS, occasion)  # DDP waits for its gradients there.
    return Activity(_one(module_class) if module_class else "", Waits.UNKNOWN, occasion)
