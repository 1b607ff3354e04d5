"""The errors for a run that cannot start, and for a request that running ranks cannot meet."""


class LaunchError(ValueError):
    """A run cannot start as it was asked for. The message is one line."""


class LiveError(RuntimeError):
    """Running ranks cannot do what they were asked to."""
