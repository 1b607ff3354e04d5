"""How far rounding can move a value, from the run's dtypes, the lengths of its sums and the error seen so far.

The twin starts each step from the sharded run's own weights, so errors never add up over steps. A "roundoff" is the
largest relative error of one rounding in some dtype: 2**-8 for bfloat16, and 2**-24 for float32.
"""

from __future__ import annotations

import math
from typing import Final, NamedTuple

FLOAT32_ROUNDOFF: Final = 2.0**-24
_SIGMAS: Final = 4.0
"""Rounding errors add up like a random walk. This many standard deviations of the walk still count as rounding."""
_CANCELLATION: Final = 64
"""The ranks' gradients may be this many times larger than their sum, at no more cost than float32's rounding."""
_FEWEST_FOR_FACTOR: Final = 16


class Distance(NamedTuple):
    """How a tensor of the sharded run lies to the twin's."""

    error: float
    """The norm of their difference."""
    size: float
    """The norm of the twin's."""
    factor: float
    """The multiple of the twin's tensor that is nearest to the sharded one."""
    effective_count: float
    """How many elements carry the norm: all if they are equally large, and 1 if a single one dwarfs the rest."""

    @property
    def residual(self) -> float:
        """The norm of the error that the factor leaves."""
        return math.sqrt(max(self.error * self.error - ((self.factor - 1) * self.size) ** 2, 0))


class Allowance:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._coarsest = 0.0
        self._longest_sum = 1
        self._output_error = 0.0
        """The largest relative error among this step's outputs. It is 0 while the runs agree to the bit."""

    def computes_with(self, roundoff: float, sum_length: int = 1) -> None:
        self._coarsest = max(self._coarsest, roundoff)
        self._longest_sum = max(self._longest_sum, sum_length)

    def saw_output_error(self, relative_error: float) -> None:
        self._output_error = max(self._output_error, relative_error)

    def end_step(self) -> None:
        self._output_error = 0.0

    def relative(self, roundings: int = 1) -> float:
        """The relative error of a result that is rounded so many times. Kernels sum 16-bit numbers in float32."""
        in_sums = min(self._coarsest, FLOAT32_ROUNDOFF) * math.sqrt(self._longest_sum)
        return _SIGMAS * (self._coarsest * math.sqrt(roundings) + in_sums + 2 * self._output_error)

    def gradient_error(self, size: float, count: int, typical: float, passes: int) -> float:
        """The norm of the error of a gradient whose norm is `size`, after so many backward passes.

        A gradient is rounded once for each rank and each pass. Where its terms cancel, as in a bias before a softmax,
        the error goes by the size of the terms. `typical`, the root mean square of all gradients, stands for that.
        """
        cancelled = 2 * _SIGMAS * self._output_error * typical * math.sqrt(count)
        if self._ranks > 2:  # Two terms give the same sum in either order.
            cancelled += _SIGMAS * FLOAT32_ROUNDOFF * math.sqrt(self._ranks) * _CANCELLATION * size
        return self.relative(self._ranks * max(passes, 1)) * (size + typical) + cancelled

    def is_common_factor(self, distance: Distance, allowed_error: float, roundoff: float, passes: int) -> bool:
        """Whether two gradients differ by a factor that rounding cannot give. `roundoff` is that of their dtype.

        Elements round up as often as down, so their errors average out of the factor. These do not: the rounding of a
        scalar that multiplies them all, such as the clipping coefficient; an error of the outputs; and small terms that
        vanish from a long sum of passes.
        """
        if not abs(distance.factor - 1) * distance.size > distance.residual:
            return False
        # Terms that cancel leave large errors. In a few elements, as in a bias `[g, -g]`, those can fit a factor.
        if distance.effective_count < _FEWEST_FOR_FACTOR and self._ranks * max(passes, 1) > 2:
            return False
        averaged = allowed_error / distance.size / math.sqrt(distance.effective_count)
        scalars = self._coarsest + _SIGMAS * roundoff
        inherited = self.relative() if self._output_error else 0.0
        return abs(distance.factor - 1) > averaged + scalars + inherited + (self._coarsest * passes) ** 2 / 2
