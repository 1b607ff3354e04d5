"""Makes watched weights cheap for those of DeepSpeed's functions that run none of the program's code.

They touch a weight about seventy times a step, and none of those touches is recorded. So inside them the thread's
operators skip `__torch_function__`, and a weight's `ds_` attributes are plain ones from their first read on.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import partition_parameters, stage3

from zeroscope.capture.context import Context
from zeroscope.capture.uses.subclass import TracingClasses, has_own_dispatch, set_class
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing

_OPTIMIZER = stage3.DeepSpeedZeroOptimizer_Stage3
_INTERNALS = (
    (partition_parameters.Init, "_all_gather"),
    (partition_parameters.Init, "_partition"),
    (_OPTIMIZER, "reduce_ready_partitions_and_remove_grads"),
    (_OPTIMIZER, "independent_gradient_partition_epilogue"),
    (_OPTIMIZER, "_partition_all_parameters"),
    (_OPTIMIZER, "has_overflow"),
    (_OPTIMIZER, "zero_grad"),
    (DeepSpeedEngine, "zero_grad"),
    (stage3, "count_used_parameters_in_backward"),
)
"""Beside the hooks. A release that lacks one is watched all the same, only more slowly."""


class _ClassPairs(dict[type, type]):
    def __missing__(self, kind: type) -> type:
        return kind


class FastPath:
    def __init__(self, context: Context, members: dict[str, Any], set_status: Callable[[Any, Any], None]) -> None:
        self._local = context.local
        self.silence: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.plain = _ClassPairs()
        """For each class of watched weight, the one whose `ds_` attributes tell of no reader."""
        self.watched = _ClassPairs()
        # A descriptor without `__get__` sees writes, and leaves reads to the instance's own dictionary.
        status = type("Status", (), {"__set__": staticmethod(set_status)})()
        self._classes = TracingClasses({**members, "ds_status": status}, shortcuts=False)
        for owner, name in _INTERNALS:
            if context.patches.find([owner], [name], only_slower=True):
                context.patches.wrap_unguarded(owner, name, self.untraced)
                context.light.lifts(owner, name)

    def register(self, tensor: Any) -> None:
        """Prepare for a weight that has just got its tracing class."""
        watched: Any = type(tensor)
        if watched not in self.plain:
            plain = self.plain[watched] = self._classes.make_class(watched.__base__)
            self.watched[plain] = watched
            # A quantised weight, say, has a `__torch_function__` of its own, which must run.
            self.silence = nullcontext if any(map(has_own_dispatch, self.plain)) else without_tracing

    def untraced(self, original: Function) -> Function:
        """`Hooks` has the same in line."""
        local, watched = self._local, self.watched

        def call(*args: Any, **kwargs: Any) -> Any:
            if local.fast_path is not None:
                return original(*args, **kwargs)
            plain = local.fast_path = []
            try:
                with self.silence():
                    return original(*args, **kwargs)
            finally:
                local.fast_path = None
                for tensor in plain:
                    set_class(tensor, watched[type(tensor)])

        return call
