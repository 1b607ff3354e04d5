"""The state and the stack of one rank of a live run."""

from __future__ import annotations

from dataclasses import dataclass

from zeroscope.trace.catalog import Frame, innermost_user_frame


@dataclass(frozen=True)
class Position:
    """Where one rank stands."""

    rank: int
    state: str
    """`paused`, `waiting` (in a collective), `running`, `finished`, `failed` or `gone`."""
    reason: str
    step: int
    phase: str
    stack: tuple[Frame, ...]
    """Outermost first."""

    @property
    def site(self) -> Frame | None:
        """The innermost frame in the user's code."""
        return innermost_user_frame(self.stack)

    def __repr__(self) -> str:
        place = f" at {self.site.place}" if self.site else ""
        return f"rank {self.rank} {self.state}{place}, step {self.step}" + (f": {self.reason}" if self.reason else "")
