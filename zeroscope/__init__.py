"""The debugger for sharded PyTorch training. Its public names load on first use, so importing it costs nothing."""

from zeroscope.version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from zeroscope.api.debug import debug
    from zeroscope.api.fixing.fix import Fix, fix
    from zeroscope.api.live import Live
    from zeroscope.api.record import record
    from zeroscope.api.run import run
    from zeroscope.api.trace import Trace, load
    from zeroscope.capture.allow import allow
    from zeroscope.errors import LaunchError, LiveError
    from zeroscope.trace.limits import TraceError

__all__ = [
    "Fix",
    "LaunchError",
    "Live",
    "LiveError",
    "Trace",
    "TraceError",
    "__version__",
    "allow",
    "debug",
    "fix",
    "load",
    "record",
    "run",
]

_HOMES = {
    "Fix": "api.fixing.fix",
    "LaunchError": "errors",
    "Live": "api.live",
    "LiveError": "errors",
    "Trace": "api.trace",
    "TraceError": "trace.limits",
    "allow": "capture.allow",
    "debug": "api.debug",
    "fix": "api.fixing.fix",
    "load": "api.trace",
    "record": "api.record",
    "run": "api.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'zeroscope' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(f"zeroscope.{_HOMES[name]}", fromlist=[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """What `%load_ext zeroscope` calls."""
    from zeroscope.notebook.magic import register

    register(shell)
