"""The release number, in the lowest layer so that every layer can stamp its work with it."""

__version__ = "0.1.0"
