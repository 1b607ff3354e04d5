"""What a trace keeps of training data: digests, indices and the settings of samplers."""

from __future__ import annotations

from typing import Final, NewType

from zeroscope.trace.catalog import Record

Digest = NewType("Digest", int)
"""A hash of 32 bits."""
SampleIndex = NewType("SampleIndex", int)

NO_DIGEST: Final = Digest(0)
FIRST_TURNS: Final = 12
"""A model's inputs are recorded before each of a program's first so many backward passes, and then now and again."""


class Split(Record, frozen=True):
    """A sampler, or a wrapper around one, that takes one of several parts of the data."""

    by: str
    """Its class."""
    parts: int
    part: int
    seed: Digest = NO_DIGEST
    """Of what torch's `DistributedSampler` shuffles by."""
    deals: bool = False
    """It is accelerate's, and deals out the batches of the sampler inside it."""


class Source(Record, frozen=True):
    """A loader's data set. Its digests are of a few values that it holds, and are absent where none could be found."""

    size: int = -1
    """-1 for an `IterableDataset`. For a `Subset`, it and `digest` are the parent's."""
    digest: Digest = NO_DIGEST
    whole: Digest = NO_DIGEST
    """As `digest`, with each view of a tensor taken for the tensor that it is cut from."""
    subset_size: int = -1
    subset: Digest = NO_DIGEST
    bare: bool = False
    """It is one tensor, with no labels."""

    @property
    def length(self) -> int:
        return self.size if self.subset_size < 0 else self.subset_size
