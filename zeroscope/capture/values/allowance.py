"""How far rounding can move a value, from the run's dtypes, the lengths of its sums and the error seen so far.

The twin starts each step from the sharded run's very weights, so errors never add up over steps.
"""

from __future__ import annotations

import math
from typing import Any, Final

import torch

_SIGMAS: Final = 4.0
"""Rounding errors add up like a random walk. This many standard deviations of one is still called rounding."""
_SIGNIFICANCE: Final = 1e-6
"""The chance that two draws of one initialiser are called different."""


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


def rms(values: Any) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) / math.sqrt(max(values.numel(), 1))


class Allowance:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._coarsest = 0.0
        self._terms = 1
        self._passes = 0
        self.carried = 0.0
        """The largest relative error among this step's outputs. It is 0 while the runs agree to the bit."""

    def meet(self, dtype: torch.dtype, terms: int = 1) -> None:
        """The run computes in this dtype, with sums of so many terms."""
        tf32 = dtype is torch.float32 and torch.version.cuda and torch.get_float32_matmul_precision() != "highest"
        self._coarsest = max(self._coarsest, roundoff(torch.float16 if tf32 else dtype))
        self._terms = max(self._terms, terms)

    def begin_pass(self) -> None:
        self._passes += 1

    def end_step(self) -> None:
        self._passes, self.carried = 0, 0.0

    def computed(self, roundings: int = 1) -> float:
        """For a result that is rounded so often. Sums of 16-bit numbers are taken in float32."""
        in_sums = min(self._coarsest, roundoff(torch.float32)) * math.sqrt(self._terms)
        return _SIGMAS * (self._coarsest * math.sqrt(roundings) + in_sums + 2 * self.carried)

    def gradient(self, size: float, count: int, typical: float) -> float:
        """For the norm of the error of `count` elements. `size` is their rms, and `typical` that of all gradients.

        A gradient is rounded once for each rank and each accumulated pass. Where its terms cancel, as in a bias before
        a softmax, the error goes by the terms, of which `typical` is the measure.
        """
        share = self.computed(self._ranks * max(self._passes, 1))
        return share * (size * math.sqrt(count) + typical) + 2 * _SIGMAS * self.carried * typical * math.sqrt(count)


def drawn_alike(ours: Any, theirs: Any) -> bool:
    """Whether the elements in which two tensors differ look like two independent draws of one initialiser."""
    differ = ours != theirs
    ours, theirs = ours[differ].double(), theirs[differ].double()
    count = len(ours)
    if count == 0 or not bool((ours + theirs).isfinite().all()):
        return False
    if count > 1 and (bool(ours.min() == ours.max()) or bool(theirs.min() == theirs.max())):
        return False
    # Kolmogorov and Smirnov's two-sample test, with room for the steps of a 16-bit grid.
    both = torch.cat([ours[:100_000], theirs[:100_000]])
    shares = [torch.searchsorted(one.sort().values, both, right=True) / len(one) for one in both.chunk(2)]
    critical = math.sqrt(-math.log(_SIGNIFICANCE / 2) / (len(both) / 2)) + 4 * roundoff(torch.bfloat16)
    if float((shares[0] - shares[1]).abs().max()) > critical:
        return False
    sigmas = math.sqrt(-2 * math.log(_SIGNIFICANCE) / count)
    if abs(math.log(max(rms(ours), 1e-300) / max(rms(theirs), 1e-300))) > sigmas + 4 * roundoff(torch.bfloat16):
        return False
    return count < 3 or abs(float(torch.corrcoef(torch.stack([ours, theirs]))[0, 1])) < 0.5 + sigmas
