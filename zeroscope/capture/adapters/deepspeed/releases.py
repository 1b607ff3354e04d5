"""Tells a function that DeepSpeed did not have yet from one that it has lost.

An older release does not do what a later function does, so nothing goes unseen for lack of it.
"""

from __future__ import annotations

import deepspeed

_ADDED_IN = {
    "count_used_parameters_in_backward": (0, 18, 3),
    "release_backward_leftovers": (0, 19, 3),
}


def is_expected(name: str) -> bool:
    release = (deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__)
    return release >= _ADDED_IN.get(name, ())
