"""Reads a trial's footprint from its scratch folder."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from zeroscope.fixing.footprint import Contents, Footprint
from zeroscope.simulate.sandbox.line_counts import read_counts
from zeroscope.simulate.sandbox.overlay import Overlay, is_under
from zeroscope.trace.run import About
from zeroscope.trace.trial import Effect

_LARGEST_TEXT = 16 * 2**20
_NOT_THE_PROGRAMS = frozenset({"__pycache__", "zero_to_fp32.py", "zero_to_torch.py"})
"""DeepSpeed puts those scripts beside a sharded checkpoint."""
_TRAINERS_FLOPS = re.compile(rb'(?<="total_flos": )[\d.e+]+')
"""Transformers' Trainer estimates this from the weights' sizes, so sharding changes it in every job."""


def _contents(file: Path) -> Contents:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if file.stat().st_size > _LARGEST_TEXT or b"\0" in (data := file.read_bytes()):
        return Contents(digest)
    return Contents(digest, _TRAINERS_FLOPS.sub(b"0", data).decode(errors="replace").splitlines())


def _written(overlay: Overlay, about: About) -> Iterator[tuple[str, Path]]:
    """Each file's name as a report gives it, and where it is."""
    for held in about.held_back:
        if held.effect is Effect.WRITE:
            own = Path(overlay.own(os.path.abspath(held.target)))
            for file in own.rglob("*") if own.is_dir() else [own]:
                if file.is_file() and _NOT_THE_PROGRAMS.isdisjoint(file.parts) and file.suffix != ".lock":
                    yield str(Path(held.target, file.relative_to(own))), file


def read_footprint(scratch: Path, about: About, compared: Collection[str]) -> Footprint:
    """`compared` are the files and folders whose tensors the twin has compared."""
    files, covered = {}, [os.path.realpath(path) for path in compared]
    for name, file in _written(Overlay(scratch), about):
        if os.path.abspath(name) in covered:
            files[name] = Contents("")
        elif not any(is_under(os.path.abspath(name), folder) for folder in covered):
            files[name] = _contents(file)
    return Footprint([read_counts(scratch, rank) for rank in range(about.world_size)], files)
