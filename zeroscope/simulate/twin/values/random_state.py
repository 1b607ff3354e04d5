"""The states of the global random generators, as one tensor of bytes."""

from __future__ import annotations

import random
from typing import Any, Final

import msgspec
import numpy as np
import torch

KEY: Final = "random|"
"""The start of the key of a random state on the tape."""


def _gpu_in_use() -> bool:
    return torch.cuda.is_initialized() and bool(torch.cuda.default_generators) and torch.version.cuda is not None


def current() -> Any:
    numpy_state: Any = np.random.get_state()
    states = [
        torch.default_generator.get_state().numpy().tobytes(),
        torch.cuda.get_rng_state().numpy().tobytes() if _gpu_in_use() else b"",
        random.getstate(),
        [numpy_state[1].tobytes(), *numpy_state[2:]],
    ]
    return torch.frombuffer(bytearray(msgspec.msgpack.encode(states)), dtype=torch.uint8)


def torch_seed(state: Any) -> int:
    cpu = msgspec.msgpack.decode(state.numpy().tobytes())[0]
    return int(torch.Generator().set_state(torch.frombuffer(bytearray(cpu), dtype=torch.uint8)).initial_seed())


def restore(state: Any) -> None:
    cpu, gpu, (version, words, gauss), (keys, at, has, kept) = msgspec.msgpack.decode(state.numpy().tobytes())
    torch.default_generator.set_state(torch.frombuffer(bytearray(cpu), dtype=torch.uint8))
    if gpu and _gpu_in_use():
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(gpu), dtype=torch.uint8))
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(("MT19937", np.frombuffer(keys, np.uint32), at, has, kept))
