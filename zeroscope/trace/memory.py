"""A dry run's settings, and the parts that its memory is counted in."""

from __future__ import annotations

from enum import StrEnum

from msgspec import structs

from zeroscope.trace.catalog import Record

FACTORY_WRAPPERS = ("wrapped_fn", "new_tensor")
"""DeepSpeed's functions that stand between a caller and torch's factories, and allocate nothing for themselves."""


class Dry(Record, frozen=True):
    """One process played rank 0, with tensors that had shapes and no values."""

    gpu_memory: int = 0
    """The bytes that a rank's device has; 0 if that was not given."""
    steps: int = 0
    """The optimizer steps to end after; 0 lets the run decide."""
    cpu_kernels: bool = False
    """Operators and collectives were counted as on CPU ranks, and not as on GPUs."""
    card: str = ""
    """Such as `H100` or `80GB`, where `gpu_memory` is what torch sees on such a card."""
    capability: tuple[int, int] = (8, 0)


class Reserved(Record, frozen=True):
    """What a rank takes of its GPU, as far as the run has come."""

    by_allocator: int
    """The most that torch's allocator holds: the tensors, and its cache."""
    overhead: int
    """An estimate for the CUDA context and NCCL's buffers."""
    when_full: int = 0
    """The most that the allocator still needed after it had to empty its cache; 0 if it never had to."""
    expandable: bool = False
    """The allocator was set to `expandable_segments`."""


class Fit(StrEnum):
    UNKNOWN = ""
    FITS = "fits"
    TIGHT = "tight"
    """It fits, but by less than the count can be trusted for."""
    DOES_NOT_FIT = "does not fit"


class Part(StrEnum):
    """In the order of the fields of `Parts`."""

    PARAMETERS = "parameters"
    GATHERED = "gathered"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"
    BUFFERS = "buffers"


class Parts(Record, frozen=True):
    """Bytes in one place at one moment."""

    parameters: int = 0
    """This rank's shards, and the weights that it keeps whole."""
    gathered: int = 0
    gradients: int = 0
    optimizer: int = 0
    """With the master copies."""
    activations: int = 0
    """With all other tensors of the program's."""
    buffers: int = 0
    """The libraries' own: buckets, and the temporary tensors of reductions and of the optimizer."""

    @property
    def total(self) -> int:
        return sum(structs.astuple(self))
