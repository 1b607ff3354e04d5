"""Joins a value that the ranks have sent, with the sharded tensors in it made whole."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from zeroscope.api.peek import assemble
from zeroscope.errors import LiveError
from zeroscope.formatting import ranks_text, shape_text
from zeroscope.launch.debug.pulled import Distributed, Pulled, WeightPart


def join(answers: Mapping[int, Pulled], fetch: Callable[[WeightPart], NDArray[Any]]) -> dict[int, Any]:
    """Each rank's value. The ranks that share a tensor get the same array."""

    @functools.cache
    def whole(name: WeightPart | Distributed) -> NDArray[Any]:
        if isinstance(name, WeightPart):
            return fetch(name)
        pieces = {rank: answer.pieces[name] for rank, answer in answers.items() if name in answer.pieces}
        values, owners = assemble(pieces, tuple(map(range, name.shape)))
        if (owners < 0).any():
            raise LiveError(
                f"it holds a DTensor of {shape_text(name.shape)}, of which {ranks_text(set(name.ranks) - set(pieces))} "
                "sent no shard. Pull it where every rank has it, or pull its `.to_local()`"
            )
        return values

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: WeightPart | Distributed) -> Any:
            return whole(name)

    return {rank: Unpickler(io.BytesIO(answer.pickled)).load() for rank, answer in answers.items()}
