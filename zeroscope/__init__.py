"""The debugger for sharded PyTorch training."""

from zeroscope.trace.version import __version__

__all__ = ["__version__"]
