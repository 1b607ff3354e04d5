"""The dispatch mode of a dry run. It computes what is small and real, and gives all else a shape alone."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zeroscope.capture.context import Context
from zeroscope.patching.torch_compat import without_torch_function
from zeroscope.simulate.cuda.kernels.install import GpuKernels
from zeroscope.simulate.cuda.places.tracker import Places
from zeroscope.simulate.dry.collectives import exchange, group_of
from zeroscope.simulate.dry.limits import CannotSimulate
from zeroscope.simulate.dry.memory.parts import BlockLabeller
from zeroscope.simulate.dry.overloads import Handling, Overload
from zeroscope.simulate.dry.questions import Questions
from zeroscope.simulate.dry.real_kernels import RealKernels
from zeroscope.simulate.dry.results import OperatorCall, Results
from zeroscope.simulate.dry.shapes import Inference, infer
from zeroscope.simulate.dry.storages import Content, Storage, Storages
from zeroscope.trace.events import Phase

_Tensor = torch.Tensor
_REAL, _UNIFORM = Content.REAL, Content.UNIFORM
_HOST = Storage(_REAL, True)
_FAKE, _running_mode = torch._C._TorchDispatchModeKey.FAKE, torch._C._get_dispatch_mode
_IN_A_STEP = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
_MOST_OUTCOMES = 200_000
_CHECKS = frozenset(
    {"_assert_async", "_amp_foreach_non_finite_check_and_unscale_", "check_for_nan", "_linalg_check_errors"}
)
"""They look for bad values, and find none."""


def _scan(values: Any, key: list[Any], tensors: list[Any], ignores_floats: bool) -> None:
    for value in values:
        kind = type(value)
        if isinstance(value, _Tensor):
            tensors.append(value)
            key += (value.shape, value.stride(), value.dtype)
        elif kind is list or kind is tuple:
            key.append(len(value))
            _scan(value, key, tensors, ignores_floats)
        elif kind is torch.Generator or (kind is float and ignores_floats):
            key.append(kind)
        else:
            key += (kind, value)


class DryMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        context: Context,
        storages: Storages,
        parts: BlockLabeller,
        questions: Questions,
        places: Places,
        kernels: GpuKernels,
        as_gloo: bool,
    ) -> None:
        super().__init__()
        self._places, self._kernels, self._as_gloo = places, kernels, as_gloo
        self._context, self._storages, self._parts, self._questions = context, storages, parts, questions
        self._results = Results(storages, parts, questions)
        self._real_kernels = RealKernels(self, storages, self._results, questions)
        self._operators: dict[Any, Overload] = {}
        self._outcomes: dict[tuple[Any, ...], Inference] = {}
        self.calls = 0
        """A measure of how long the run has taken that is the same on every machine."""
        self.is_on = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _running_mode(_FAKE) is not None:  # DTensor is working out a shape
            return func(*args, **kwargs)
        for kind in types:
            if kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__:
                return NotImplemented  # A DTensor comes back here with its local tensors.
        with without_torch_function():
            operator = self._operators.get(func)
            if operator is None:
                if not isinstance(func, torch._ops.OpOverload):
                    raise CannotSimulate(f"the operator `{func.name()}`")
                operator = self._operators[func] = Overload(func)
            self.calls += 1
            handling = operator.handling
            if operator.communicates and (group := group_of(func, args)) is not None:
                self._storages.ledger.card.connect(group)
            if handling is Handling.NATIVE or not self.is_on:
                if operator.name == "detach":
                    self._parts.note_gradient(self._storages.of, args[0])
                return func(*args, **kwargs)
            if handling is Handling.COMPOSITE:
                with self:
                    return self._kernels.decompose(func, args, kwargs)
            if handling is Handling.LITERAL:
                self._storages.of(args[0])
                return func(*args, **kwargs)
            if handling is Handling.COLLECTIVE:
                return exchange(func, args, kwargs, self._storages, self._as_gloo)
            if not self._places.is_due():
                return self._operate(operator, args, kwargs)
            place = self._places.check(func, args, kwargs)
            result = self._operate(operator, args, kwargs)
            self._places.pass_on(place, result)
            return result

    def _operate(self, operator: Overload, args: Any, kwargs: dict[str, Any]) -> Any:
        function, table = operator.function, self._storages.by_address
        key: list[Any] = [function, *kwargs]
        tensors: list[Any] = []
        try:
            _scan((*args, *kwargs.values()), key, tensors, operator.ignores_floats)
            storages = [table.get(tensor.untyped_storage()._cdata) or self._storages.of(tensor) for tensor in tensors]
        except (RuntimeError, NotImplementedError):  # sparse and nested tensors
            return function(*args, **kwargs)
        if None in storages or getattr(kwargs.get("device"), "type", "cpu") != "cpu":
            return function(*args, **kwargs)
        known: list[Storage] = storages  # type: ignore[assignment]
        content = _REAL if operator.takes_shape_only else max([storage.content for storage in known], default=_REAL)
        if operator.handling is Handling.READS_VALUE:
            return self._questions.answer(function, args, kwargs, known, content)
        call = OperatorCall(operator, args, kwargs, tensors, known, content, self._place(operator, tensors, known))
        if operator.name in _CHECKS and content is not _REAL:
            return None
        if content < _UNIFORM and operator.written and not operator.resizes:
            return self._results.compute(call)
        outcome = self._outcomes.get(frozen := tuple(key))
        if outcome is None:
            try:
                outcome = infer(function, args, kwargs)
            except Exception as error:
                refusal = error.with_traceback(None)
            if outcome is None:
                return self._real_kernels.run(call, refusal)
            if len(self._outcomes) > _MOST_OUTCOMES:
                self._outcomes.clear()
            if tensors or "dtype" in kwargs:  # Otherwise it depends on the default type.
                self._outcomes[frozen] = outcome
        if content < _UNIFORM and not outcome.is_too_large:
            self._results.resize(call, outcome, _REAL)
            return self._results.compute(call)
        return self._results.skip(call, outcome)

    def _place(self, operator: Overload, tensors: list[Any], storages: list[Storage]) -> Storage | None:
        """The host's storage that the results go with, or None for the device."""
        on_host = [storage for storage in storages if storage.on_host]
        if storages and not on_host:
            self._parts.note_reads(storages)
            return None
        in_a_step = self._context.phase in _IN_A_STEP
        if not storages:
            return None if in_a_step else _HOST
        if operator.is_copy:
            return on_host[0] if storages[0].on_host else None
        offloaded = next((is_on_host for is_on_host in on_host if is_on_host.is_offloaded), None)
        on_device = [tensor for tensor, storage in zip(tensors, storages, strict=True) if not storage.on_host]
        if offloaded is not None and not any(tensor.dim() for tensor in on_device):
            return offloaded
        if not on_device and not in_a_step:
            return _HOST
        for tensor, storage in zip(tensors, storages, strict=True):
            if storage.on_host and not storage.is_offloaded:
                self._storages.bring_to_device(storage, tensor)
        return None
