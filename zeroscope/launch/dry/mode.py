"""The dispatch mode of a dry run. It computes what is small and real, and gives all else a shape alone."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zeroscope.capture.context import Context
from zeroscope.capture.torch_compat import without_torch_function
from zeroscope.launch.dry import invention
from zeroscope.launch.dry.collectives import exchange
from zeroscope.launch.dry.limits import CannotSimulate
from zeroscope.launch.dry.parts import Parts
from zeroscope.launch.dry.questions import Questions
from zeroscope.launch.dry.shapes import Outcome, Output, infer, leaves, mapped
from zeroscope.launch.dry.storages import Content, Storage, Storages, is_float, is_too_large, untouched
from zeroscope.trace.events import Answer, Phase

_Tensor = torch.Tensor
_REAL, _INVENTED, _UNIFORM, _NONE = Content
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FAKE, _running_mode = torch._C._TorchDispatchModeKey.FAKE, torch._C._get_dispatch_mode
_IN_A_STEP = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
_MOST_FOR_A_KERNEL = 1 << 24
"""Elements. Where no meta kernel serves, the real one runs on stand-ins up to this size."""
_MOST_OUTCOMES = 200_000
_TOUCH_NO_VALUES = frozenset(
    {"_unsafe_view", "set_", "is_same_size", "is_pinned", "is_set_to", "wait_tensor", "_wrap_tensor_autograd"}
    | {"_has_compatible_shallow_copy_type", "_fused_sdp_choice"}
)
_CHECKS = frozenset(
    {"_assert_async", "_amp_foreach_non_finite_check_and_unscale_", "check_for_nan", "_linalg_check_errors"}
)
"""They look for bad values, and find none."""
_COPIES = frozenset({"copy_", "_to_copy", "_foreach_copy_", "clone", "empty_like", "zeros_like", "new_empty"})
"""Their operands may stay on the host."""
_INDEXES = {"embedding": (1, 0, 0), "nll_loss_forward": (1, 0, -1)}
"""The argument that holds indices, the one that they index, and along which dimension."""


class _Way(Enum):
    NATIVE = auto()
    LITERAL = auto()
    COMPOSITE = auto()
    COLLECTIVE = auto()
    QUESTION = auto()
    GENERAL = auto()


class _Operator:
    """What the mode needs to know of one overload."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, function.overloadpacket.__name__
        schema, tags = function._schema, function.tags
        self.written = [
            (index, one.name)
            for index, one in enumerate(schema.arguments)
            if one.alias_info and one.alias_info.is_write
        ]
        self.resizes = self.name in ("resize_", "resize_as_") or any(one.is_out for one in schema.arguments)
        self.ignores_floats = torch.Tag.pointwise in tags or self.name.startswith(("_foreach_", "_fused_"))
        """Its scalars do not bear on shapes. A learning rate would make every step's calls new ones."""
        self.is_copy = self.name in _COPIES
        self.takes_shape_only = self.name.startswith("new_") or self.name.endswith("_like")
        self.way = self._way(function)

    def _way(self, function: Any) -> _Way:
        if function.namespace == "c10d":
            return _Way.COLLECTIVE
        if self.name == "lift_fresh":
            return _Way.LITERAL
        if self.name in ("_local_scalar_dense", "equal", "allclose"):
            return _Way.QUESTION
        if self.name in _TOUCH_NO_VALUES or function.namespace in ("prim", "profiler") or self.name.startswith("sym_"):
            return _Way.NATIVE
        name = function.name()
        if torch._C._dispatch_has_kernel(name) and function.has_kernel_for_dispatch_key(_COMPOSITE):
            if torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE) and not (
                torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
            ):
                return _Way.COMPOSITE  # It arrives whole under `inference_mode`.
        if function.is_view or (torch.Tag.inplace_view in function.tags and not self.resizes):
            return _Way.NATIVE
        return _Way.GENERAL

    def targets(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        given = [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written]
        return [one for one in leaves(given) if one is not None]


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

    def __init__(self, context: Context, storages: Storages, parts: Parts, questions: Questions) -> None:
        super().__init__()
        self._context, self._storages, self._parts, self._questions = context, storages, parts, questions
        self._operators: dict[Any, _Operator] = {}
        self._outcomes: dict[tuple[Any, ...], Outcome] = {}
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
                operator = self._operators[func] = _Operator(func)
            self.calls += 1
            way = operator.way
            if way is _Way.NATIVE or not self.is_on:
                if operator.name == "detach":
                    self._parts.note_gradient(self._storages.of, args[0])
                return func(*args, **kwargs)
            if way is _Way.COMPOSITE:
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if way is _Way.LITERAL:
                self._storages.of(args[0])
                return func(*args, **kwargs)
            if way is _Way.COLLECTIVE:
                return exchange(func, args, kwargs, self._storages)
            return self._operate(operator, args, kwargs)

    def _operate(self, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        function, table = operator.function, self._storages.by_address
        key: list[Any] = [function, *kwargs]
        tensors: list[Any] = []
        try:
            _scan((*args, *kwargs.values()), key, tensors, operator.ignores_floats)
            storages = [table.get(one.untyped_storage()._cdata) or self._storages.of(one) for one in tensors]
        except (RuntimeError, NotImplementedError):  # sparse and nested tensors
            return function(*args, **kwargs)
        if None in storages or getattr(kwargs.get("device"), "type", "cpu") != "cpu":
            return function(*args, **kwargs)
        known: list[Storage] = storages  # type: ignore[assignment]
        content = _REAL if operator.takes_shape_only else max([one.content for one in known], default=_REAL)
        if operator.way is _Way.QUESTION:
            return self._questions.answer(function, args, kwargs, known, content)
        place = self._place(operator, tensors, known)
        if operator.name in _CHECKS and content is not _REAL:
            return None
        if content < _UNIFORM and operator.written and not operator.resizes:
            return self._compute(operator, args, kwargs, content, place)
        outcome = self._outcomes.get(frozen := tuple(key))
        if outcome is None:
            try:
                outcome = infer(function, args, kwargs)
            except Exception as error:
                refusal = error.with_traceback(None)
            if outcome is None:
                return self._without_meta(operator, args, kwargs, tensors, known, content, place, refusal)
            if len(self._outcomes) > _MOST_OUTCOMES:
                self._outcomes.clear()
            if tensors or "dtype" in kwargs:  # Otherwise it depends on the default type.
                self._outcomes[frozen] = outcome
        if content < _UNIFORM and not outcome.is_too_large and not outcome.resized:
            return self._compute(operator, args, kwargs, content, place)
        if content < _UNIFORM and not outcome.is_too_large:
            self._resize(outcome, tensors, known, _REAL, place)
            return self._compute(operator, args, kwargs, content, place)
        return self._skip(operator, outcome, args, kwargs, tensors, known, content, place)

    def _place(self, operator: _Operator, tensors: list[Any], storages: list[Storage]) -> Storage | None:
        """The host's storage that the results go with, or None for the device."""
        on_host = [one for one in storages if one.on_host]
        if storages and not on_host:
            self._parts.note_reads(storages)
            return None
        in_a_step = self._context.phase in _IN_A_STEP
        if not storages:
            return None if in_a_step else _HOST
        if operator.is_copy:
            return on_host[0] if storages[0].on_host else None
        if len(on_host) == len(storages):
            offloaded = next((one for one in on_host if one.is_offloaded), None)
            if offloaded is not None or not in_a_step:
                return offloaded or _HOST
        elif not any(tensor.dim() for tensor, one in zip(tensors, storages, strict=True) if not one.on_host):
            if (offloaded := next((one for one in on_host if one.is_offloaded), None)) is not None:
                return offloaded
        for tensor, one in zip(tensors, storages, strict=True):
            if one.on_host and not one.is_offloaded:
                self._storages.bring_to_device(one, tensor)
        return None

    def _add(self, tensor: Any, content: Content, place: Storage | None, is_mapped: bool = False) -> Storage:
        storage = self._storages.add(tensor, content, place is not None, is_mapped)
        storage.is_offloaded = place is not None and place.is_offloaded
        return storage

    def _compute(self, operator: _Operator, args: Any, kwargs: Any, content: Content, place: Storage | None) -> Any:
        result, table = operator.function(*args, **kwargs), self._storages.by_address
        if content is not _REAL:
            for target in operator.targets(args, kwargs):
                storage = table[target.untyped_storage()._cdata]
                storage.content = max(storage.content, content)
        for one in leaves(result):
            if isinstance(one, _Tensor) and one.layout is torch.strided and one.untyped_storage()._cdata not in table:
                if operator.name.startswith(("empty", "new_empty")):
                    one.zero_()
                self._add(one, content, place)
        return result

    def _resize(self, outcome: Outcome, tensors: Any, storages: Any, content: Content, place: Storage | None) -> None:
        for index, (shape, stride, dtype, nbytes, _, _) in outcome.resized:
            tensor, memory = tensors[index], tensors[index].untyped_storage()
            if tensor.storage_offset() * dtype.itemsize + nbytes <= memory.nbytes():
                tensor.set_(memory, tensor.storage_offset(), shape, stride)
            elif content is _REAL and not storages[index].is_mapped:
                tensor.resize_(shape)
                self._storages.resize(storages[index], memory.nbytes(), tensor)
            else:
                tensor.set_(untouched(shape, stride, dtype, nbytes).untyped_storage(), 0, shape, stride)
                storages[index] = self._add(tensor, content, place, True)

    def _skip(
        self,
        operator: _Operator,
        outcome: Outcome,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Any],
        storages: list[Storage],
        content: Content,
        place: Storage | None,
    ) -> Any:
        made: list[tuple[Any, Storage]] = []

        def make(output: Output) -> Any:
            if output.operand < 0:
                tensor = untouched(*output[:4])
                made.append((tensor, self._add(tensor, _NONE, place, True)))
                return tensor
            operand = tensors[output.operand]
            if output.offset < 0:
                return operand
            return operand.as_strided(output.shape, output.stride, operand.storage_offset() + output.offset)

        if operator.name in _INDEXES:
            self._check_indices(operator.name, args)
        if outcome.resized:
            self._resize(outcome, tensors, storages, _NONE, place)
        result = make(outcome.result) if type(outcome.result) is Output else mapped(outcome.result, Output, make)
        if operator.written:
            self._overwrite(operator, args, kwargs, tensors, storages)
        elif content is _UNIFORM or (content is _NONE and not outcome.has_floats) or operator.name in invention.CHOICES:
            self._invent(operator, args, kwargs, tensors, storages, made, content)
        elif operator.is_copy and made:
            self._parts.note_copy(storages[0], made[0][1])
        return result

    def _check_indices(self, name: str, args: Any) -> None:
        """Tokens are real, so one that is outside the vocabulary fails here as it will on the cluster."""
        at, table, dim = _INDEXES[name]
        indices, storage = args[at], self._storages.of(args[at])
        if storage is not None and storage.content is _REAL and indices.numel():
            wrong = (indices < 0) | (indices >= args[table].shape[dim])
            if name == "embedding" and wrong.any():
                raise IndexError("index out of range in self")
            if name != "embedding" and (wrong := wrong & (indices != args[4])).any():
                raise IndexError(f"Target {indices[wrong][0].item()} is out of bounds.")

    def _overwrite(self, operator: _Operator, args: Any, kwargs: Any, tensors: Any, storages: list[Storage]) -> None:
        """Small counters and flags keep numbers. Any other tensor that is written to loses them."""
        targets = [
            (one, self._storages.by_address[one.untyped_storage()._cdata]) for one in operator.targets(args, kwargs)
        ]
        if all(storage.content < _UNIFORM and not is_float(one.dtype) for one, storage in targets) and all(
            one.numel() <= invention.SMALL for one in tensors
        ):
            args, kwargs = invention.stand_ins(args, kwargs, storages)
            self._compute(operator, args, kwargs, _INVENTED, None)
            return
        for _, storage in targets:
            storage.content, storage.fill = _NONE, 1

    def _invent(
        self, operator: _Operator, args: Any, kwargs: Any, tensors: Any, storages: Any, made: Any, content: Content
    ) -> None:
        if operator.name in invention.CHOICES and made and not is_float((indices := made[-1][0]).dtype):
            if indices.dtype is torch.int64 and (len(made) > 1 or operator.name not in ("max", "min", "median")):
                if not is_too_large(indices.nbytes, indices.dtype):
                    self._questions.note(operator.name, Answer.CHOICE)
                    invention.choose_evenly(operator.name, args, kwargs, indices)
                    made[-1][1].content = _INVENTED
                return
        if not made or (content is not _UNIFORM and is_float(made[0][0].dtype)):
            return
        if all(one.numel() <= invention.SMALL for one in (*tensors, *(tensor for tensor, _ in made))):
            args, kwargs = invention.stand_ins(args, kwargs, storages)
            values = [one for one in leaves(operator.function(*args, **kwargs)) if isinstance(one, _Tensor)]
            for (tensor, storage), value in zip(made, values, strict=False):
                tensor.copy_(value)
                storage.content = _INVENTED
            return
        fill = invention.constant_result(operator.function, args, kwargs, storages)
        for tensor, storage in made:
            if tensor.numel() <= invention.SMALL:
                tensor.fill_(fill)
            storage.content, storage.fill = _INVENTED if tensor.numel() <= invention.SMALL else _UNIFORM, fill

    def _without_meta(
        self,
        operator: _Operator,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Any],
        storages: list[Storage],
        content: Content,
        place: Storage | None,
        refusal: Exception,
    ) -> Any:
        """The shape depends on values, or the operands do not fit. The real kernel tells which, in its own words."""
        by_value = torch.Tag.dynamic_output_shape in operator.function.tags
        if operator.name in ("index", "masked_select") and (selection := self._selection(operator, args)) is not None:
            return selection()
        if content is not _REAL and by_value:
            self._questions.note(operator.name, Answer.SIZE)
        if content < _UNIFORM:
            return self._compute(operator, args, kwargs, content, place)
        absent = [one for one, storage in zip(tensors, storages, strict=True) if storage.content >= _UNIFORM]
        if sum(one.numel() for one in absent) > _MOST_FOR_A_KERNEL:
            if not by_value and not isinstance(refusal, NotImplementedError):
                raise RuntimeError(str(refusal)) if isinstance(refusal, AssertionError) else refusal
            if by_value or len(operator.written) < len(operator.function._schema.returns) or not operator.written:
                raise CannotSimulate(f"`{operator.name}` of a large tensor, whose result it cannot know the size of")
        else:
            stood_in, keywords = invention.stand_ins(args, kwargs, storages)
            result = self._compute(operator, stood_in, keywords, _REAL, place)
            for one in leaves(result):
                if (storage := self._storages.of(one)) is not None:
                    storage.content = _NONE if is_float(one.dtype) else _INVENTED
            if not operator.written:
                return result
        targets = operator.targets(args, kwargs)
        for target in targets:
            self._storages.by_address[target.untyped_storage()._cdata].content = _NONE
        return None if not operator.function._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

    def _selection(self, operator: _Operator, args: Any) -> Callable[[], Any] | None:
        """Indexing with masks, as indexing with the positions that they select."""
        source, masks = args[0], args[1] if operator.name == "index" else [args[1]]
        if not any(one is not None and one.dtype is torch.bool and one.dim() for one in masks):
            return None

        def select() -> Any:
            with self:
                if operator.name != "index":
                    whole, mask = torch.broadcast_tensors(source, masks[0])
                    return torch.ops.aten.index.Tensor(whole, list(mask.nonzero().unbind(1)))
                indices: list[Any] = []
                for one in masks:
                    if one is None or one.dtype is not torch.bool:
                        indices.append(one)
                    elif one.shape != source.shape[len(indices) : len(indices) + one.dim()]:
                        raise IndexError(
                            f"The shape of the mask {list(one.shape)} does not match the shape of the indexed tensor "
                            f"{list(source.shape)}"
                        )
                    else:
                        indices += one.nonzero().unbind(1)
                return operator.function(source, indices)

        return select


_HOST = Storage(_REAL, True)
