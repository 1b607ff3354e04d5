"""Names that a library chose only because it found no GPU. Each equals the plain string, and is saved as one."""

from __future__ import annotations


class _Substitute(str):
    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str.__str__(self),)


class DeviceName(_Substitute):
    """`cpu`, where it stands for `cuda`."""


class BackendName(_Substitute):
    """`gloo`, where it stands for `nccl`."""
