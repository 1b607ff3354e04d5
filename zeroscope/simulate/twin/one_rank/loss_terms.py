"""Finds the sums and means in a loss's graph, and the weight that backward gives their summands.

Those weights show what the loss was divided by, however the program wrote it, and dropout does not change them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, Final

import torch
from torch.autograd.function import BackwardCFunction

from zeroscope.capture.model.regions import piece_of
from zeroscope.trace.step_notes import Term

_SUM_OR_MEAN: Final = ("Sum", "Mean")
_PICKING_LOSSES: Final = ("NllLoss", "NllLoss2D")
_ELEMENTWISE_LOSSES: Final = (
    "MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits",
)  # fmt: skip
_LINEAR: Final = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias", "Stack")
_MEAN: Final = 1
"""ATen's number for `reduction="mean"`."""
_MOST_NODES: Final = 200


def _operator(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name())


def _inputs(node: Any) -> list[tuple[Any, int]]:
    """The nodes that made this one's operands, each with the number of elements in that operand."""
    edges = [(below, number) for below, number in node.next_functions if below is not None]
    return [(below, math.prod(below._input_metadata[number].shape)) for below, number in edges]


def _is_linear(node: Any) -> bool:
    """A custom function of a scalar is one of the hooks that DDP, FSDP and DeepSpeed put on a model's outputs."""
    if (operator := _operator(node)) in ("Mul", "Div"):
        return len(_inputs(node)) == 1 and (operator == "Mul" or node.next_functions[0][0] is not None)
    return operator in (*_LINEAR, *_SUM_OR_MEAN) or isinstance(node, BackwardCFunction)


def reductions(loss: Any) -> Iterator[Any]:
    """The nodes that reduce a tensor to a number which the loss is a linear function of."""
    found = [loss.grad_fn] if loss.grad_fn is not None and loss.numel() == 1 else []
    for node in found:
        operator, inputs = _operator(node), _inputs(node)
        is_loss_function = operator in (*_PICKING_LOSSES, *_ELEMENTWISE_LOSSES)
        if is_loss_function or (operator in _SUM_OR_MEAN and inputs[0][1] > 1):
            yield node
        elif _is_linear(node) and len(found) < _MOST_NODES:
            found += [below for below, size in inputs if size == 1 and below not in found]


class Reduction:
    """It does not hold its node, as the node's hook holds it."""

    def __init__(self, node: Any) -> None:
        self._operator = _operator(node)
        self._is_mean = self._operator == "Mean" or getattr(node, "_saved_reduction", None) == _MEAN

    def term(self, to_operands: tuple[Any, ...], from_loss: tuple[Any, ...]) -> Term | None:
        """The arguments are the gradients that leave the node and that reach it."""
        leaving = next((gradient for gradient in to_operands if gradient is not None), None)
        pieces = [gradient is not None and piece_of(gradient) for gradient in (leaving, from_loss[0])]
        if not pieces[0] or not pieces[1] or not pieces[0].region.is_whole:
            return None
        summands, weight = pieces[0].values.numel(), abs(float(pieces[1].values))
        if self._operator in _PICKING_LOSSES:  # Ignored targets do not count.
            summands = int(torch.count_nonzero(pieces[0].values))
        if self._is_mean and summands:
            return Term(self._operator, weight / summands, summands)
        return Term(self._operator, weight)
