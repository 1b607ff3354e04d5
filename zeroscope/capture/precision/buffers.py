"""Follows a rounded buffer beside its exact values, and records the operator at which the rounding comes to matter.

Most buffers are added to an activation or multiply one, which is no more exact than they are. Following ends there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from msgspec import structs

from zeroscope.capture.context import Context
from zeroscope.capture.model.registry import walk
from zeroscope.capture.precision.casts import Cast, Casts, dtype_name, is_narrow, own_buffers
from zeroscope.capture.uses.following import Following, Operation
from zeroscope.capture.uses.operators import Role, classify
from zeroscope.patching.torch_compat import without_torch_dispatch
from zeroscope.trace.catalog import NO_MODULE, ModuleId
from zeroscope.trace.events import Caster, Harm, Rounded


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPIES = _words("to float double half bfloat16 type type_as cpu cuda clone contiguous detach data")
_SELECTS = _words("__getitem__ narrow index_select gather take embedding")
_ARRANGES = _words(
    "view reshape flatten unsqueeze squeeze expand expand_as view_as repeat repeat_interleave tile transpose permute "
    "t T mT flip cat concat stack broadcast_to pad"
)
_PRODUCTS = _words("mul __rmul__ matmul __rmatmul__ outer ger einsum mm bmm div __rdiv__ __rtruediv__")
_FUNCTIONS = _PRODUCTS | _words(
    "add __radd__ sub rsub __rsub__ neg pow __rpow__ sqrt rsqrt reciprocal exp log log1p expm1 square cumprod cumsum"
)
_PERIODIC = _words("sin cos polar")
_LARGEST = 1 << 22
_STEPS = 2
_MOST_OPERATIONS = 2000
"""For each buffer, in a program that never steps."""
_WRONG_ANGLE = 1 / 32
_MAGNIFIED = 1 / 8
"""A relative error. That of the rounding itself is at most 1/256 in bfloat16."""


@dataclass(eq=False)
class _Source:
    cast: Cast
    dtype: str
    step: int
    is_whole: bool
    """It holds whole numbers that the cast made equal, as in a table of positions."""
    is_ordered: bool
    """It rises or falls throughout, as frequencies and schedules do, and statistics and random features do not."""
    was_complex: bool = False
    operations: int = 0
    fact: Rounded | None = None
    """The harm, until it is recorded under the names of the tensors that modules hold."""


class _Values(NamedTuple):
    """What a tensor has from a buffer: on the host, in double precision, as it is and as it would have been."""

    source: _Source
    rounded: Any
    exact: Any
    is_product: bool = False
    """It was since multiplied by another tensor."""


def _on_host(tensor: Any) -> Any:
    return tensor.detach().to("cpu", torch.float64, copy=True)


def _is_ordered(values: Any) -> bool:
    steps = values.reshape(-1).diff()
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    # A table of frequencies may hold its values twice.
    return not len(steps) or (rises + falls > 0 and min(rises, falls) <= (rises + falls) // 12)


def _error(values: _Values, relative: bool = False) -> float:
    errors = (values.rounded - values.exact).abs()
    errors = errors / values.exact.abs() if relative else errors
    return float(errors.nan_to_num(0.0, 1.0).max()) if errors.numel() else 0.0


def _harm_of(operator: str, values: _Values) -> tuple[Harm, float] | None:
    """For an operator that computes with the values and needs them exact: how, and their error, which may be 0."""
    if values.source.was_complex:
        return Harm.IMAGINARY, 1.0
    if values.source.is_whole and not values.is_product:
        return Harm.WHOLE_NUMBERS, _error(values)
    if operator not in _PERIODIC:
        return None
    if not values.is_product:
        return (Harm.ANGLES, error) if (error := _error(values)) >= _WRONG_ANGLE else None
    is_table = values.source.is_ordered and values.exact.numel() > 1
    return (Harm.FREQUENCIES, _error(values, relative=True)) if is_table else None


def buffer_name(context: Context, module: Any, attribute: str) -> tuple[ModuleId, str]:
    """Its model, and its dotted name there."""
    top = context.models.top(module)
    path = next((path for path, member, _ in walk(top) if member is module), "")
    return context.models.number(top), f"{path}.{attribute}".lstrip(".")


class RoundedBuffers:
    def __init__(self, context: Context, casts: Casts) -> None:
        self._context = context
        self._following: Following[_Values] = Following(context, self._see)
        self._seen: set[tuple[Any, ...]] = set()
        self._unnamed: list[_Source] = []
        context.at_any_end.append(self._record_unnamed)
        casts.on_narrowed.append(self._narrowed)
        context.after_step.append(self._after_step)

    def _after_step(self) -> None:
        if self._following or self._unnamed:
            self._record_unnamed()
            step = self._context.recorder.step
            self._following.clear(lambda values: step >= values.source.step + _STEPS)

    def _narrowed(self, buffer: Any, wide: Any, cast: Cast) -> None:
        step = self._context.recorder.step
        if wide.is_meta or buffer.is_meta or wide.layout is not torch.strided or not 0 < wide.numel() <= _LARGEST:
            return
        if step >= _STEPS:  # FSDP1 can cast its buffers to and fro for each evaluation.
            if (key := (cast.mark, tuple(wide.shape))) in self._seen:
                return
            self._seen.add(key)
        with without_torch_dispatch():
            if wide.is_complex():
                if wide.imag.any():
                    source = _Source(cast, dtype_name(buffer.dtype), step, False, False, was_complex=True)
                    self._following.put(buffer, _Values(source, _on_host(buffer), _on_host(wide.abs())))
                return
            if type(wide).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return
            earlier = self._following.get(wide)
            rounded, exact = _on_host(buffer), _on_host(wide)
            exact = earlier.exact if earlier and earlier.exact.shape == exact.shape else exact
            is_ordered = _is_ordered(exact)
            is_whole = is_ordered and exact.equal(exact.round()) and len(rounded.unique()) < len(exact.unique())
            values = _Values(_Source(cast, dtype_name(buffer.dtype), step, is_whole, is_ordered), rounded, exact)
            error = _error(values)
        # Under `zero.Init`, what is computed from an exact range is computed in its narrow dtype.
        if error >= _WRONG_ANGLE or (is_ordered and (error or (cast.by is Caster.ZERO_INIT and exact.numel() > 1))):
            self._following.put(buffer, values)

    def _see(self, operation: Operation) -> None:
        operand, following = operation.followed[0], self._following
        values = following[operand]
        source, is_subject = values.source, bool(operation.args) and operation.args[0] is operand
        if operation.name == ".data =" and is_subject:
            new = following.get(operation.args[1])
            return following.drop(operand) if new is None else following.put(operand, new)
        if operation.raised or not operation.results:
            return None
        source.operations += 1
        result = operation.results[0]
        if source.operations > _MOST_OPERATIONS or (source.fact and self._context.local.module != NO_MODULE):
            return self._stop(source)
        if result is operand and classify(operation.function).first is Role.OVERWRITE:
            # A load writes the same values, which a narrow dtype rounds again.
            return None if operation.name == "copy_" and is_narrow(operand.dtype) else self._stop(source)
        with without_torch_dispatch(), torch.no_grad():
            derived = None if source.fact else self._derive(operation, values)
        if source.fact and result.is_floating_point() and not result.requires_grad:
            derived = values  # A constructor has yet to give its table a name.
        if derived is not None:
            following.put(result, derived)
        elif result is operand:
            following.drop(operand)
        return None

    def _derive(self, operation: Operation, values: _Values) -> _Values | None:
        """What the result has from the buffer, if it is to be followed."""
        name, source, result = operation.name, values.source, operation.results[0]
        name = name if name.endswith("__") else name.removesuffix("_")
        is_subject = bool(operation.args) and operation.args[0] is operation.followed[0]
        if name in _COPIES and not is_subject:  # as the model of another tensor's dtype
            return None
        if result.is_floating_point() and (name in _COPIES or name in _ARRANGES or name in _SELECTS):
            # Which entries of a schedule a step takes is chance. Which positions it takes is not.
            return self._applied(operation, values) if source.is_whole and not values.is_product else values
        if classify(operation.function).first is Role.INERT or name.endswith("_like") or name.startswith("new_"):
            return None
        if (harm := _harm_of(name, values)) is not None:
            self._harmed(operation, source, *harm)
            return None
        if name not in _FUNCTIONS or result.requires_grad:
            return None
        if operation.others or (len(operation.followed) > 1 and name in _PRODUCTS):
            worst = max(map(self._following.__getitem__, operation.followed), key=lambda own: _error(own, True))
            return worst._replace(is_product=True) if name in _PRODUCTS else None
        return values if values.is_product else self._computed(operation, values)

    def _computed(self, operation: Operation, values: _Values) -> _Values | None:
        """An operator on buffers and numbers alone, as in `1 - alphas`."""
        if (derived := self._applied(operation, values)) is None:
            return None
        exact, source = derived.exact, values.source
        # A result that crosses zero has a large relative error there, and no harm comes of it.
        is_difference = "sub" in operation.name or "add" in operation.name
        if is_difference and source.is_ordered and ((exact > 0).all() or (exact < 0).all()):
            error = _error(derived, relative=True)
            if error >= _MAGNIFIED > _error(values, relative=True):
                self._harmed(operation, source, Harm.CANCELLATION, error)
                return None
        if is_narrow(dtype := operation.results[0].dtype):
            return derived._replace(rounded=derived.rounded.to(dtype).double())
        return derived

    def _applied(self, operation: Operation, values: _Values) -> _Values | None:
        """The operator once more on the rounded values, and on the exact ones."""
        if operation.name in _COPIES:
            return values

        def replaced(value: Any, field: str) -> Any:
            if type(value) in (list, tuple):
                return type(value)(replaced(item, field) for item in value)
            if not isinstance(value, torch.Tensor):
                return value
            own = self._following.get(value)
            return value.detach().cpu() if own is None else getattr(own, field).clone()

        if "out" in operation.kwargs:
            return None
        try:
            rounded, exact = (
                operation.function(
                    *replaced(operation.args, field),
                    **{key: replaced(value, field) for key, value in operation.kwargs.items()},
                )
                for field in ("rounded", "exact")
            )
        except (RuntimeError, IndexError, TypeError):  # The values are kept whole, so two may not fit each other.
            return None
        return values._replace(rounded=rounded, exact=exact)

    def _harmed(self, operation: Operation, source: _Source, harm: Harm, error: float) -> None:
        if error:
            context, cast = self._context, source.cast
            operator, use = operation.name.strip("_").replace("rsub", "sub"), context.stacks.take(operation.frame)
            error = float(f"{error:.3g}")
            source.fact = Rounded(NO_MODULE, "", source.dtype, cast.by, harm, operator, use, error, cast.allowed)
            self._unnamed.append(source)
            if cast.by is not Caster.ZERO_INIT or context.local.module != NO_MODULE:
                self._stop(source)

    def _names(self, source: _Source) -> Iterator[tuple[ModuleId, str]]:
        for module in self._context.models.nodes.keys():  # noqa: SIM118
            for attribute, tensor in (*own_buffers(module).items(), *vars(module).items()):
                if (values := self._following.get(tensor)) is not None and values.source is source:
                    yield buffer_name(self._context, module, attribute)

    def _stop(self, source: _Source) -> None:
        if source.fact is not None and source in self._unnamed:
            self._unnamed.remove(source)
            stack = self._context.stacks.resolve(source.cast.mark)
            for module, name in list(self._names(source)) or [(NO_MODULE, "")]:
                self._context.recorder.fact(structs.replace(source.fact, module=module, name=name), stack)
        source.fact = None
        self._following.clear(lambda values: values.source is source)

    def _record_unnamed(self) -> None:
        while self._unnamed:
            self._stop(self._unnamed[0])
