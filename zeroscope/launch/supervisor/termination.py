"""Decides when a run is over, and when the launcher has waited long enough to end it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from zeroscope.launch.options import Options
from zeroscope.launch.process.messages import Job
from zeroscope.launch.supervisor.progress import Progress
from zeroscope.trace.run import Ending

DEADLOCK_SILENCE = 1.5
BLOCKED_SILENCE = 0.4
STOPPED_SECONDS = 3.0
PEER_SILENCE = 4.0
PEER_GRACE = 10.0
"""After a rank fails, its peers may go on for this long, so that a fault that all share is recorded on all."""


@dataclass
class Termination:
    options: Options
    job: Job
    deadlocked: Callable[[], bool]
    asleep: Callable[[Progress], bool]
    began: float
    _first_failure: float | None = None
    _next_proof: float = 0.0

    def blocked(self, rank: Progress, now: float) -> bool:
        """It waits in a collective, and is not merely short of a core."""
        return bool(rank.collective) and now - rank.moved >= BLOCKED_SILENCE and self.asleep(rank)

    def exclude_time(self, seconds: float) -> None:
        """Time spent paused counts towards no limit."""
        self.began += seconds
        self._first_failure = None

    def ending(self, ranks: Sequence[Progress], now: float) -> Ending | None:
        running = [rank for rank in ranks if rank.running]
        failed = any(rank.failed for rank in ranks)
        if not running and (failed or self.job.stays_alive or all(rank.exited or rank.leaving_since for rank in ranks)):
            return Ending.FAILED if failed else Ending.FINISHED
        if any(rank.stopped_since and now - rank.stopped_since >= STOPPED_SECONDS for rank in ranks):
            return Ending.FAILED
        silence = now - max(rank.moved for rank in ranks)
        if failed and self._peers_are_done(running, silence, now):
            return Ending.FAILED
        if self.options.timeout and now - self.began >= self.options.timeout:
            return Ending.FAILED if failed else Ending.TIMEOUT
        waiting = any(rank.collective for rank in running)
        if waiting and not failed and silence >= DEADLOCK_SILENCE and now >= self._next_proof:
            # A slow rank can keep the others waiting for hours, and each proof reads the whole run.
            self._next_proof = now + silence / 2
            if self.deadlocked():
                return Ending.DEADLOCK
        elif silence < DEADLOCK_SILENCE:
            self._next_proof = 0.0
        if self.options.hang_after and silence >= self.options.hang_after:
            return Ending.HANG
        return None

    def _peers_are_done(self, running: Sequence[Progress], silence: float, now: float) -> bool:
        self._first_failure = self._first_failure or now
        if all(self.blocked(rank, now) for rank in running):
            return True
        # A session's ranks hold work that is lost with them, so they may take their time.
        waited = now - self._first_failure
        return not self.job.session and (waited >= PEER_GRACE or min(silence, waited) >= PEER_SILENCE)
