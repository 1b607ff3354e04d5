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

from zeroscope.capture.patches import Function
from zeroscope.capture.probe import Probe
from zeroscope.capture.uses.disguise import Wardrobe, has_own_dispatch, set_class, unreported

_OPTIMIZER = stage3.DeepSpeedZeroOptimizer_Stage3
_CHORES = (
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


class _Twins(dict[type, type]):
    def __missing__(self, kind: type) -> type:
        return kind


class Backstage:
    def __init__(self, probe: Probe, members: dict[str, Any], set_status: Callable[[Any, Any], None]) -> None:
        self._local = probe.local
        self.silence: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.plain = _Twins()
        """For each class of watched weight, the one whose `ds_` attributes tell of no reader."""
        self._watched = _Twins()
        # A descriptor without `__get__` sees writes, and leaves reads to the instance's own dictionary.
        status = type("Status", (), {"__set__": staticmethod(set_status)})()
        self._wardrobe = Wardrobe({**members, "ds_status": status}, shortcuts=False)
        for owner, name in _CHORES:
            probe.patches.wrap(owner, name, self._chore, optional=True)

    def admit(self, tensor: Any) -> None:
        """Prepare for a weight that has just been dressed."""
        watched: Any = type(tensor)
        if watched not in self.plain:
            plain = self.plain[watched] = self._wardrobe.tailor(watched.__base__)
            self._watched[plain] = watched
            # A quantised weight, say, has a `__torch_function__` of its own, which must run.
            self.silence = nullcontext if any(map(has_own_dispatch, self.plain)) else unreported

    def restore(self, tensors: list[Any]) -> None:
        watched = self._watched
        for tensor in tensors:
            set_class(tensor, watched[type(tensor)])

    def _chore(self, original: Function) -> Function:
        local = self._local

        def chore(*args: Any, **kwargs: Any) -> Any:
            if local.backstage is not None:
                return original(*args, **kwargs)
            plain = local.backstage = []
            try:
                with self.silence():
                    return original(*args, **kwargs)
            finally:
                local.backstage = None
                if plain:
                    self.restore(plain)

        return chore
