"""Moves what a trial downloaded from the Hugging Face hub into the real cache, so that it is downloaded once.

The cache names each file by its hash. So a download can be told from anything else that a program wrote there, as
`save_pretrained` into a snapshot's folder does. Nothing that is already in the cache is replaced.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from pathlib import Path

from zeroscope.simulate.sandbox.overlay import Overlay


def _is_download(blob: Path) -> bool:
    """Large files are named by their SHA-256, and the others as git names them."""
    if blob.is_symlink() or not blob.is_file():
        return False
    digest = hashlib.sha256() if len(blob.name) == 64 else hashlib.sha1(b"blob %d\0" % blob.stat().st_size)
    with blob.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == blob.name


def keep_downloads(overlay: Overlay, cache: str) -> None:
    own = Path(overlay.own(cache))

    def new_files(pattern: str) -> list[tuple[Path, Path]]:
        pairs = [(path, Path(cache, path.relative_to(own))) for path in own.glob(pattern)]
        return [(path, real) for path, real in pairs if not os.path.lexists(real)]

    for blob, real in new_files("*--*/blobs/*"):
        if _is_download(blob):
            real.parent.mkdir(parents=True, exist_ok=True)
            # Another disk takes a copy, and nobody may find half of one under the final name.
            Path(shutil.move(blob, f"{real}.{os.getpid()}.incomplete")).rename(real)
    for folder in own.glob("*--*/snapshots/*"):
        for parent, _, names in os.walk(folder):
            for link in filter(Path.is_symlink, (Path(parent, name) for name in names)):
                real = Path(cache, link.relative_to(own))
                target = Path(os.path.normpath(real.parent / link.readlink()))
                if not os.path.lexists(real) and target.parent.name == "blobs" and target.is_file():
                    real.parent.mkdir(parents=True, exist_ok=True)
                    real.symlink_to(link.readlink())
    for reference, real in new_files("*--*/refs/*"):
        commit = reference.read_bytes() if reference.is_file() else b""
        if re.fullmatch(rb"[0-9a-f]{40}", commit) and (real.parent.parent / "snapshots" / commit.decode()).is_dir():
            real.parent.mkdir(exist_ok=True)
            real.write_bytes(commit)
