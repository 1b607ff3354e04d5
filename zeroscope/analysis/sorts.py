"""Numbers events so that those which repeat each other have the same number."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def sorts_of(
    details: NDArray[np.integer], subjects: NDArray[np.integer], stacks: NDArray[np.integer]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The index of each sort's first event, and each event's sort. Events of one sort agree in all three columns."""
    _, pairs = np.unique(details.astype(np.int64) << 32 | subjects + 1, return_inverse=True)
    _, firsts, sorts = np.unique(pairs.astype(np.int64) << 32 | stacks + 1, return_index=True, return_inverse=True)
    return firsts, sorts
