"""Operators on what FSDP1 leaves of a weight outside its unit's forward: a flat piece, or a view of freed memory.

Work on a piece is often right, as an optimizer's is. So a use is recorded only where it takes the piece for the weight.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch

from zeroscope.capture.adapters.fsdp1.layout import Flattened, Sharded
from zeroscope.capture.adapters.fsdp1.new_memory import note_assignment
from zeroscope.capture.adapters.fsdp1.operators import OnPiece, on_piece
from zeroscope.capture.adapters.fsdp1.partial_results import PartialResults, ShardSize
from zeroscope.capture.collectives.c10d import Collectives
from zeroscope.capture.context import Context
from zeroscope.capture.identity import IdentityTable
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.stacks import Mark
from zeroscope.capture.uses.callers import CallerRole, caller_roles, for_runtime, saves_safetensors
from zeroscope.capture.uses.operators import Operator, Role, operands
from zeroscope.capture.uses.subclass import TracingType, restore_class
from zeroscope.capture.uses.torch_function import UseTracer
from zeroscope.capture.uses.use_recorder import Operand, shape_of
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.patching.torch_compat import without_tracing
from zeroscope.trace.catalog import ParameterId, StackId
from zeroscope.trace.events import Access, Guard, Kind, Phase, Route, State, Use

_RANK_OF = ("ndim", "dim", "ndimension")
_WRITES = (Role.WRITE, Role.OVERWRITE)
_LOAD = torch.nn.Module._load_from_state_dict.__code__
_DEEPCOPY = copy.deepcopy.__code__


class FlatPiece(NamedTuple):
    weights: tuple[Weight, ...]
    origin: Mark | None = None
    """Where it was made from a parameter, unless it is one."""
    is_view: bool = False
    """It is no piece, but has the weight's shape, and memory only while the unit is gathered."""


class ShardOperand(NamedTuple):
    tensor: Any
    piece: FlatPiece
    role: Role


class TorchCall(NamedTuple):
    name: str
    args: Any
    kwargs: Any
    frame: FrameType

    def tensors(self) -> list[Any]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, torch.Tensor)]


class ShardUses:
    def __init__(self, context: Context, tracer: UseTracer, collectives: Collectives) -> None:
        self._context = context
        self._tracer = tracer
        self._made: IdentityTable[FlatPiece] = IdentityTable()
        self._sizes_read: set[tuple[object, int, ParameterId]] = set()
        self._partial_results = PartialResults(context, collectives)
        context.patches.wrap(torch.utils, "swap_tensors", self._swapping, optional=True)
        context.patches.later(lambda: self._forget(*self._made.keys()))

    def _forget(self, *tensors: Any) -> None:
        for tensor in tensors:
            if self._made.pop(tensor) is not None:
                restore_class(tensor)

    def _swapping(self, original: Function) -> Function:
        def swap_tensors(t1: Any, t2: Any) -> None:
            self._forget(t1, t2)  # torch refuses a tensor that has a weak reference
            original(t1, t2)

        return swap_tensors

    def _piece(self, tensor: Any) -> FlatPiece | None:
        if type(type(tensor)) is not TracingType:
            return None
        weight = self._context.models.weights.get(tensor)
        if weight is None or not isinstance(layout := weight.layout, Sharded):
            made = self._made.get(tensor)
            return None if made and made.is_view and made.weights[0].state is State.GATHERED else made
        if layout.is_piece(weight, tensor):
            return FlatPiece(tuple(layout.changed_by(weight, tensor)))
        if id(tensor) in layout.unit.views and layout.guard(weight) is Guard.NONE:
            return FlatPiece((weight,), is_view=True)
        return None

    def among(self, operator: Operator, args: Any, kwargs: Any) -> list[ShardOperand]:
        pairs = operands(operator, args, kwargs)
        return [
            ShardOperand(tensor, piece, role)
            for tensor, role in pairs
            if role is not Role.INERT and (piece := self._piece(tensor))
        ]

    def observe(
        self,
        touches: list[ShardOperand],
        function: Function,
        call: tuple[Any, ...],
        run: Callable[[], Any],
        plain: Function,
    ) -> Any:
        """`run` makes the call with its other operands watched, and `plain` with none."""
        called = TorchCall(*call)
        in_torch = caller_roles[called.frame.f_code.co_filename] is CallerRole.CARRIER
        if in_torch and for_runtime(called.frame):
            return plain()
        if any(touch.piece.is_view for touch in touches):
            return self._on_views(touches, called, run, plain)
        if touches[0].role is Role.SHAPE:
            self._on_size(touches[0], called, in_torch)
            return run()
        is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed.")
        if is_collective or (in_torch and self._context.phase is Phase.OPTIMIZER):
            return run()
        return self._on_values(touches, called, run)

    def _on_views(self, touches: list[ShardOperand], call: TorchCall, run: Callable[[], Any], plain: Function) -> Any:
        """Recorded before the call: a use of freed memory can end the process."""
        if all(touch.role is Role.SHAPE for touch in touches):
            return plain()
        freed = [touch for touch in touches if touch.piece.weights[0].state is not State.GATHERED]
        if freed and call.name in ("data", "detach"):
            result = run()
            self._follow(result, freed[:1], call)
            return result
        self._record(freed, call)
        return run()

    def _on_size(self, touch: ShardOperand, call: TorchCall, in_torch: bool) -> None:
        frame, weights = call.frame, touch.piece.weights
        if caller_roles[frame.f_code.co_filename] is CallerRole.SAFETENSORS and saves_safetensors(frame):
            self._record([touch], call, Access.SAVE)
        elif frame.f_code is _LOAD:  # it reads the size, and gives up if the saved tensor has another
            saved = frame.f_locals.get("input_param")
            if isinstance(saved, torch.Tensor) and saved is not touch.tensor and not _fits(saved, touch.tensor):
                self._record([touch], call, Access.SHAPE)
        elif call.name.endswith("_like") or call.name == "is_same_size" or (in_torch and call.name not in _RANK_OF):
            return
        elif call.name not in _RANK_OF and is_users(frame.f_code.co_filename):
            self._partial_results.hold(
                frame, ShardSize(weights[0].names, id(touch.tensor)), lambda: self._uses([touch], call, Access.SHAPE)
            )
        elif (key := (frame.f_code, frame.f_lasti, weights[0].id)) not in self._sizes_read:
            self._sizes_read.add(key)
            if call.name not in _RANK_OF or any(map(_has_other_rank, weights)):
                self._record([touch], call, Access.SHAPE)

    def _on_values(self, touches: list[ShardOperand], call: TorchCall, run: Callable[[], Any]) -> Any:
        kind = OnPiece.EACH if call.name == ".data =" else on_piece(call.name)
        if kind is OnPiece.REDUCES and call.name in ("max", "min") and len(call.tensors()) > 1:
            kind = OnPiece.EACH
        if not _suits(kind, touches[0].tensor, call):
            self._record(touches, call)
            return run()
        if call.name == ".data =" and touches[0].tensor is call.args[0]:
            self._on_assignment(touches[0], call)
        try:
            result = run()
        except Exception:
            self._record(touches, call)
            raise
        if kind is OnPiece.REDUCES:
            self._hold(touches, call, result)
        elif kind is not OnPiece.TESTS:
            if len(touches) < len(call.tensors()) or call.name.startswith("_foreach_"):
                self._partial_results.fitted(call.frame)
            self._follow(result, touches, call)
        return result

    def _on_assignment(self, touch: ShardOperand, call: TorchCall) -> None:
        layout = touch.piece.weights[0].layout
        if isinstance(layout, Sharded) and touch.tensor is layout.unit.flat:
            record = partial(self._emit, self._uses([touch], call), self._context.stacks.take(call.frame))
            note_assignment(layout.unit, call.args[1], record)

    def _hold(self, touches: list[ShardOperand], call: TorchCall, result: Any) -> None:
        values = self._partial_results
        stack = values.hold(call.frame, None, lambda: self._uses(touches, call))
        if stack is not None and (node := getattr(result, "grad_fn", None)) is not None:
            # No collective makes it right as a part of the loss.
            node.register_prehook(self._context.boundary.guard(lambda _: values.record(stack)))

    def _follow(self, result: Any, touches: list[ShardOperand], call: TorchCall) -> None:
        if isinstance(result, (list, tuple)):
            if len(touches) >= len(result):
                for made, touch in zip(result, touches, strict=False):
                    self._follow(made, [touch], call)
        elif type(result) is torch.Tensor and type(type(result)) is not TracingType:
            if any(result is given for given in call.tensors()):
                return
            first = touches[0].piece
            weights = tuple(dict.fromkeys(weight for touch in touches for weight in touch.piece.weights))
            self._made.put(
                result, FlatPiece(weights, first.origin or self._context.stacks.mark(call.frame), first.is_view)
            )
            self._tracer.classes.trace(result)

    def kept(self, tensor: Any, access: Access, name: str, frame: FrameType) -> None:
        """A tensor is pickled or deep-copied. The copy of a piece is a piece, but that of a module is no module."""
        if (piece := self._piece(tensor)) is None or for_runtime(frame):
            return
        if access is Access.COPY:
            copier = _copier_of_module(frame)
            if copier is None and not piece.is_view:
                return
            frame = copier or frame
        if not piece.is_view or piece.weights[0].state is not State.GATHERED:
            self._record([ShardOperand(tensor, piece, Role.READ)], TorchCall(name, (), {}, frame), access)

    def _record(self, touches: list[ShardOperand], call: TorchCall, access: Access | None = None) -> None:
        self._emit(self._uses(touches, call, access), self._context.stacks.take(call.frame))

    def _emit(self, uses: dict[ParameterId, Use], stack: StackId) -> None:
        for number, use in uses.items():
            self._context.recorder.emit(Kind.USE, number, use, stack)

    def _uses(
        self, touches: list[ShardOperand], call: TorchCall, access: Access | None = None
    ) -> dict[ParameterId, Use]:
        uses: dict[ParameterId, Use] = {}
        for tensor, piece, role in touches:
            how = access or (Access.WRITE if role in _WRITES else Access.READ)
            route = Route.DIRECT if piece.origin is None else Route.EMPTY_ALIAS
            origin = self._context.stacks.resolve(piece.origin)
            others = tuple(shape_of(other) for other in call.tensors() if other is not tensor)[:4]
            for weight in piece.weights:
                running = isinstance(weight.layout, Sharded) and weight.layout.unit.flat_is_whole
                # In its own unit's forward, only a reference from outside it is still a piece.
                operand = Operand(
                    tensor, weight, None, Route.EMPTY_ALIAS if running else route, State.PARTITIONED, Guard.NONE
                )
                use = self._tracer.use_recorder.describe(operand, how, call.name, origin, operands=others)
                uses.setdefault(weight.id, use)
        return uses


def _has_other_rank(weight: Weight) -> bool:
    """A piece has one dimension, which for a bias is the right answer."""
    return isinstance(weight.layout, Flattened) and len(weight.layout.whole_shape) != 1


def _fits(other: Any, piece: Any) -> bool:
    return shape_of(other) in ((), (1,), shape_of(piece))


def _suits(kind: OnPiece, piece: Any, call: TorchCall) -> bool:
    """Whether the call does to the piece what it would do to those elements of the whole weight."""
    if kind is OnPiece.INDEXES:
        index = call.args[1]
        with without_tracing():
            is_mask = isinstance(index, torch.Tensor) and index.dtype is torch.bool and _fits(index, call.args[0])
        return is_mask or index is Ellipsis or (isinstance(index, slice) and index == slice(None))
    if kind is OnPiece.JOINS or call.name in ("to", "type_as"):
        return True
    return kind is not OnPiece.WRONG and all(_fits(other, piece) for other in call.tensors())


def _copier_of_module(frame: FrameType | None) -> FrameType | None:
    """The frame that called `deepcopy`, if a module is among the things that it is in the middle of copying."""
    found, of_module = None, False
    while frame is not None:
        if frame.f_code is _DEEPCOPY:
            found, of_module = frame.f_back, of_module or isinstance(frame.f_locals["x"], torch.nn.Module)
        frame = frame.f_back
    return found if of_module else None
