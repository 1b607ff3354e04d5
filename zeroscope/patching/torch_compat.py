"""Private names from torch's C extension that several modules share."""

from __future__ import annotations

from types import CodeType
from typing import Any

import torch

TensorBase = torch._C.TensorBase
without_tracing = torch._C.DisableTorchFunctionSubclass
"""A block in which no tensor's own `__torch_function__` runs."""
without_torch_function = torch._C.DisableTorchFunction
"""A block in which neither that nor any mode's runs."""
without_torch_dispatch = torch._C._DisableTorchDispatch
"""A block whose operators no dispatch mode sees."""
without_autocast = torch._C._DisableAutocast
is_under_functorch = torch._C._functorch.is_functorch_wrapped_tensor
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl

next_sequence_number = torch._C._autograd._get_sequence_nr
current_autograd_node = torch._C._current_autograd_node
current_backward = torch._C._current_graph_task_id
"""A number for the backward that this thread runs, or -1."""
CAN_INSPECT_SAVED = hasattr(torch._C._autograd.SavedTensor, "data")
"""A saved tensor can be looked at without unpacking it, which under checkpointing would run the forward again."""
storage_references = getattr(torch._C, "_storage_Use_Count", lambda _: 0)
"""Older CPU builds of torch cannot count them."""
jit_state = torch._C._get_tracing_state
"""What `torch.jit.trace` is recording on this thread, or None."""
set_jit_state = getattr(torch._C, "_set_tracing_state")  # noqa: B009


def skip_in_dynamo(code: CodeType, with_callees: bool = False) -> None:
    """Have Dynamo leave this code, and the code nested in it, uncompiled."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, callees)
        frames.set_code_exec_strategy(code, skip)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip_in_dynamo(constant, with_callees)
