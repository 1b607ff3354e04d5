"""Says what each block of memory is for: at first from who allocates it, and later from who turns out to hold it."""

from __future__ import annotations

import re
import sys
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils._pytree import tree_leaves

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function, Patches
from zeroscope.patching.torch_compat import current_autograd_node, next_sequence_number, without_torch_function
from zeroscope.simulate.dry.memory.ledger import Block
from zeroscope.simulate.dry.storages import Content, Storage, Storages, is_float
from zeroscope.trace.catalog import NO_MODULE, ModuleId, StackId
from zeroscope.trace.events import Event, Kind, Phase, State
from zeroscope.trace.memory import FACTORY_WRAPPERS, Part

_RUNTIMES = ("deepspeed", "torch.distributed.fsdp", "torch.nn.parallel", "torch.optim")
_COMPUTE_FOR_THE_MODEL = (
    *("torch.autograd", "torch.utils.checkpoint", "torch.nn.modules", "deepspeed.runtime.zero.linear"),
    *("deepspeed.runtime.activation_checkpointing", "deepspeed.moe", "deepspeed.sequence", "deepspeed.module_inject"),
)
_BY_FUNCTION = (
    (re.compile(r"reduce|backward"), Part.BUFFERS),
    (re.compile(r"_partition_param(_sec)?$|defragment|_init_sharded_param|_get_shard"), Part.PARAMETERS),
    (re.compile(r"gather|unshard|fetch"), Part.GATHERED),
)
"""For a runtime's allocation, the innermost of its functions that one of these matches decides."""
_COORDINATOR, _NEAR = "deepspeed.runtime.zero.partitioned_param_coordinator", 16
_LISTS = ("ModuleList", "Sequential", "ModuleDict")


class BlockLabeller:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._is_over = False
        self._last_module = NO_MODULE
        self._by_stack: dict[StackId, Part] = {}
        self._is_deepspeeds: dict[StackId, bool] = {}
        self._default_stream = torch.cpu.current_stream()
        self._layers: dict[ModuleId, ModuleId] = {NO_MODULE: NO_MODULE}
        self._first_nodes: list[int] = []
        self._callers: list[ModuleId] = []
        """With `_first_nodes`: the module whose forward made the autograd nodes from each of those numbers on."""
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.holders: list[Callable[[], Iterable[tuple[Part, Any]]]] = []
        """Each gives the tensors that a library holds, in nested lists, with what they are."""

    def new_block(self, nbytes: int, on_host: bool, tensor: Any) -> Block:
        context = self._context
        if self._is_over:
            return Block(nbytes, on_host, Part.ACTIVATIONS)
        stack, module = context.stacks.take(sys._getframe(2)), context.local.module
        part = self._by_stack.get(stack) or self._by_stack.setdefault(stack, self._part_at(stack))
        block = Block(nbytes, on_host, part)
        block.stream = self._stream_at(stack, part)
        if module != NO_MODULE:
            if not self._callers or self._callers[-1] != module:
                self._first_nodes.append(next_sequence_number() - 1)
                self._callers.append(module)
            if part is Part.ACTIVATIONS and context.phase is Phase.FORWARD:
                block.layer = self._layer_of(module)
        elif context.local.cause_module != NO_MODULE:
            module = context.local.cause_module
        elif (node := current_autograd_node()) is not None:
            if type(node).__name__ == "AccumulateGrad":
                block.part = Part.GRADIENTS if part is Part.ACTIVATIONS else part
            elif at := bisect_right(self._first_nodes, node._sequence_nr()):
                module = self._callers[at - 1]
        if module == NO_MODULE and context.phase is Phase.BACKWARD:  # a reduction of the last module's gradients
            module = self._last_module
        block.stack, block.module, self._last_module = stack, module, module
        if tensor is not None:
            block.shape, block.dtype = tensor.shape, tensor.dtype
        return block

    def _stream_at(self, stack: StackId, part: Part) -> Hashable:
        """FSDP and the program switch streams here too. DeepSpeed does not: on a GPU, ZeRO-3 gathers on its own."""
        if (stream := torch.cpu.current_stream()) is not self._default_stream:
            return id(stream)
        if part is Part.GATHERED and stack not in self._is_deepspeeds:
            frames = self._context.recorder.catalog.stack(stack)
            self._is_deepspeeds[stack] = any(frame.is_in(_COORDINATOR) for frame in frames[-_NEAR:])
        return _COORDINATOR if part is Part.GATHERED and self._is_deepspeeds[stack] else None

    def _part_at(self, stack: StackId) -> Part:
        part = Part.ACTIVATIONS
        for frame in reversed(self._context.recorder.catalog.stack(stack)):
            if frame.is_in(*_COMPUTE_FOR_THE_MODEL) or not frame.is_in("torch", "deepspeed", "contextlib"):
                break
            if frame.is_in(*_RUNTIMES) and frame.name not in FACTORY_WRAPPERS:
                part = Part.BUFFERS
                if found := next((matched for pattern, matched in _BY_FUNCTION if pattern.search(frame.name)), None):
                    return found
        return part

    def _layer_of(self, module: ModuleId) -> ModuleId:
        """The outermost member of a list of layers around a module: what checkpointing would run again."""
        if module not in self._layers:
            modules = self._context.recorder.catalog.modules
            parent = modules[module].parent
            outer = self._layer_of(parent)
            is_listed = parent != NO_MODULE and modules[parent].class_name in _LISTS
            self._layers[module] = module if outer == NO_MODULE and is_listed else outer
        return self._layers[module]

    def note_reads(self, storages: list[Storage]) -> None:
        """What a layer hands to the next would be kept under checkpointing too."""
        if self._context.phase is Phase.FORWARD:
            layer = self._layer_of(self._context.local.module)
            for storage in storages:
                if (block := storage.block) is not None and block.layer != layer:
                    block.layer = NO_MODULE

    def note_gradient(self, storage_of: Callable[[Any], Storage | None], tensor: Any) -> None:
        """Autograd takes over a new gradient with `detach`, and ZeRO may free it before anyone else can see it."""
        if self._context.phase is not Phase.BACKWARD or type(current_autograd_node()).__name__ != "AccumulateGrad":
            return
        if (storage := storage_of(tensor)) is not None and storage.block and storage.block.part is Part.ACTIVATIONS:
            storage.block.part = Part.GRADIENTS

    def note_copy(self, source: Storage, copy: Storage) -> None:
        """A model that is cast or moved stays a model."""
        if self._context.phase not in (Phase.SETUP, Phase.BETWEEN) or not source.block or not copy.block:
            return
        is_master = copy.block.nbytes > source.block.nbytes  # or on its way to being one
        if copy.block.part is Part.ACTIVATIONS or (source.block.part is Part.PARAMETERS and not is_master):
            copy.block.part = source.block.part

    def watch(self, storages: Storages, patches: Patches) -> None:
        self._storages = storages

        def making_parameter(original: Function) -> Function:
            def new(*args: Any, **kwargs: Any) -> Any:
                made = original(*args, **kwargs)
                if (storage := storages.of(made)) is not None and storage.block is not None:
                    with without_torch_function():
                        storage.content = Content.NONE if is_float(made.dtype) else storage.content
                    if storage.block.part is Part.ACTIVATIONS:
                        storage.block.part = Part.PARAMETERS
                return made

            return new

        def before_step(optimizer: Any, *_: Any) -> None:
            self._optimizers.add(optimizer)
            with without_torch_function():
                self.label(
                    Part.GRADIENTS, [tensor.grad for group in optimizer.param_groups for tensor in group["params"]]
                )

        def at_phase(event: Event) -> None:
            if self._context.phase in (Phase.OPTIMIZER, Phase.BACKWARD):
                self.take_stock()

        patches.wrap(torch.nn.Parameter, "__new__", making_parameter)
        patches.later(optimizers.register_optimizer_step_pre_hook(before_step).remove)
        self._context.recorder.listen(at_phase, [Kind.PHASE])

    def label(self, part: Part, tensors: Any) -> None:
        for tensor in tree_leaves(tensors):
            if (storage := self._storages.of(tensor)) is not None and storage.block is not None:
                storage.block.part = part

    def take_stock(self) -> None:
        """Label what the optimizers, the engines and the weights hold now. A later label wins."""
        with self._context.inspecting(), without_torch_function():
            self.label(Part.OPTIMIZER, [list(optimizer.state.values()) for optimizer in self._optimizers])
            for part, tensors in (pair for holder in self.holders for pair in holder()):
                self.label(part, tensors)
            for weight in self._context.models.all_weights():
                tensor, capabilities = weight.tensor, weight.layout.capabilities
                if not weight.layout.has_engine and tensor.is_leaf:
                    self.label(Part.GRADIENTS, tensor.grad)
                if capabilities.has_placeholders:
                    self.label(Part.GATHERED, tensor)
                    self.label(Part.PARAMETERS, weight.local("weight"))
                elif not capabilities.gathers or weight.state is State.PARTITIONED:
                    self.label(Part.PARAMETERS, tensor)

    def stop(self) -> None:
        """The rank's stream is closed, and exit handlers may still allocate."""
        self._is_over = True
