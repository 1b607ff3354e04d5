"""Follows the result of a collective whose input needs a gradient, and records it if a backward pass gets to it.

`torch.distributed`'s collectives are no part of autograd. Inside an `autograd.Function`, gradients are switched off.
"""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.model.module_calls import tensors_in
from zeroscope.capture.model.replicas import digest, has_values
from zeroscope.capture.uses.callers import CallerRole, caller_roles, declare_role, for_runtime
from zeroscope.capture.uses.following import Following, Operation
from zeroscope.origins import is_users
from zeroscope.patching.torch_compat import without_torch_dispatch, without_torch_function
from zeroscope.trace.catalog import NO_STACK, GroupId, StackId
from zeroscope.trace.events import CutGradient

declare_role(__name__, CallerRole.CARRIER)

_IN_PLACE = ("all_reduce", "reduce", "broadcast")
_WITH_OUTPUT = ("all_gather", "all_to_all", "reduce_scatter", "gather")
_DETACHING = frozenset({"detach", "detach_", "data", "requires_grad_", "__deepcopy__"})
_JOINING = frozenset({"cat", "concat", "concatenate", "stack", "vstack", "__setitem__", "copy_", "slice_scatter"})
_TAKING_DTYPE = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_REFUSED_VIEW = "is being modified inplace"
_WATCHED_CALLS = 3
"""At each place. A loss that is gathered for the log in every step costs nothing after these."""
_MOST_OPERATIONS = 200
_NEAR = 4


def _lineage(tensor: Any) -> list[tuple[Any, int]]:
    """A tensor's place in the graph, and those of the tensors that it alone was made from, as by `contiguous`."""
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    edges = [(edge.node, edge.output_nr)]
    while len(edges) < _NEAR and len(inputs := [one for one in edges[-1][0].next_functions if one[0]]) == 1:
        edges.append(inputs[0])
    return edges


@dataclass(eq=False)
class _Cut:
    group: GroupId
    operation: str
    reduction: str
    stack: StackId
    by_user: bool
    allowed: bool
    lineage: list[tuple[Any, int]]
    is_open: bool = True
    operations: int = 0
    use: StackId | None = None
    """The operator through which backward came."""


class CutGradients:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._calls: Counter[StackId] = Counter()
        self._following: Following[_Cut] = Following(context, self._see)
        context.after_step.append(lambda: self._following.clear() if self._following else None)
        self._latest: tuple[StackId, CutGradient] | None = None

    def explain(self, exception: BaseException) -> None:
        """For an exception out of a collective. gloo writes some results into views, which autograd then refuses."""
        if self._latest is not None and _REFUSED_VIEW in str(exception):
            self._context.recorder.fact(self._latest[1], self._latest[0])

    def issued(self, group: GroupId, operation: str, inputs: list[Any], args: Any, stack: StackId) -> None:
        """`args` are those of the process group's method, which has been called with gradients on."""
        context = self._context
        if self._calls[stack] >= _WATCHED_CALLS or operation not in (*_IN_PLACE, *_WITH_OUTPUT):
            return
        with without_torch_function():
            # A leaf that is changed in place is a weight that is being set.
            sent = [one for one in inputs if one.requires_grad and (operation in _WITH_OUTPUT or not one.is_leaf)]
            ranks = context.recorder.catalog.groups[group].ranks
            if not sent or for_runtime(frame := sys._getframe(1)) or (operation in _IN_PLACE and len(ranks) == 1):
                return
            self._calls[stack] += 1
            while frame.f_back and caller_roles[frame.f_code.co_filename] is not CallerRole.PROGRAM:
                frame = frame.f_back
            by_user = is_users(frame.f_code.co_filename)
            cut = _Cut(group, operation, _reduction(args[-1]), stack, by_user, allowed.get(), _lineage(sent[0]))
            results = sent if operation in _IN_PLACE else tensors_in(args[0])
            if operation in ("all_gather", "gather") and len(inputs) == 1 and len(results) == len(ranks):
                results = [results[ranks.index(context.recorder.rank)]]  # The others' own ranks answer for them.
            if operation in _WITH_OUTPUT:
                results += [result._base for result in results if result._base is not None]
                self._latest = stack, CutGradient(group, operation, NO_STACK, raised=True, allowed=cut.allowed)
            for result in results:
                self._following.put(result, cut)
            if operation in _IN_PLACE:
                node, index = cut.lineage[0]
                node.register_prehook(context.boundary.guard(lambda gradients: self._arrived(cut, gradients[index])))
                cut.lineage = []  # The node holds the hook, which would then hold the node.

    def _see(self, operation: Operation) -> None:
        name, subject = operation.name, operation.args[0] if operation.args else None
        for cut in dict.fromkeys(map(self._following.__getitem__, operation.followed)):
            cut.operations += 1
            if not cut.is_open or cut.operations > _MOST_OPERATIONS:
                self._following.clear(lambda other, cut=cut: other is cut)  # type: ignore[misc]
            elif name == "backward" and cut.operation in _WITH_OUTPUT:
                cut.use = self._context.stacks.take(operation.frame)
                self._record(cut, raised=operation.raised)
            elif name in _DETACHING or name.endswith("_like") or name.startswith("new_"):
                if name.endswith("_"):
                    self._following.drop(subject)
            elif name not in _TAKING_DTYPE or self._following.get(subject) is cut:
                self._pass_on(cut, operation)

    def _pass_on(self, cut: _Cut, operation: Operation) -> None:
        results = [result for result in operation.results if result.is_floating_point()]
        if not results or not torch.is_grad_enabled():
            return
        live = [tensor for tensor in operation.others if tensor.requires_grad]
        if cut.operation in _IN_PLACE:
            # A framework scales the loss that it is given, whatever was done to that before.
            meets = not cut.by_user or is_users(operation.frame.f_code.co_filename) or results[0].numel() > 1
        elif operation.name in _JOINING and any(_is_near(cut.lineage, _lineage(tensor)) for tensor in live):
            cut.is_open = False  # The program puts its own tensor back.
            return
        else:
            meets = bool(live)
        if not meets:
            for result in results:
                self._following.put(result, cut)
            return
        use = self._context.stacks.take(operation.frame)
        for node in {result.grad_fn for result in results} - {None}:
            node.register_prehook(self._context.boundary.guard(lambda _: self._reached(cut, use)))

    def _reached(self, cut: _Cut, use: StackId) -> None:
        cut.use = use
        if cut.operation in _WITH_OUTPUT:
            self._record(cut)

    def _arrived(self, cut: _Cut, gradient: Any) -> None:
        """A tensor that was reduced in place keeps its history, so its own gradient goes on as if nothing was done."""
        if cut.use is not None and cut.is_open:
            with self._context.inspecting(), without_torch_function(), without_torch_dispatch():
                is_known = self._context.has_values and has_values(gradient)
                self._record(cut, digest(gradient.detach()) if is_known else "")

    def _record(self, cut: _Cut, gradient: str = "", raised: bool = False) -> None:
        if cut.is_open and cut.use is not None:
            cut.is_open, cut.lineage, self._calls[cut.stack] = False, [], _WATCHED_CALLS
            fact = CutGradient(cut.group, cut.operation, cut.use, cut.reduction, gradient, raised, cut.allowed)
            self._context.recorder.fact(fact, cut.stack)


def _is_near(ours: list[tuple[Any, int]], theirs: list[tuple[Any, int]]) -> bool:
    return bool(ours) and (ours[0] in theirs or theirs[0] in ours)


def _reduction(options: Any) -> str:
    given = getattr(options, "reduceOp", None)
    names = [
        name for name in ("SUM", "AVG", "MAX", "MIN") if given is not None and given == getattr(dist.ReduceOp, name)
    ]
    return "".join(names).lower()
