"""Proves that ranks wait for something that can never come. A slow rank proves nothing."""

from __future__ import annotations

from zeroscope.analysis.ranks.final_state import FinalState, final_states
from zeroscope.analysis.ranks.matching import Matching
from zeroscope.analysis.ranks.waits import has_short_timeout
from zeroscope.trace.events import Collective
from zeroscope.trace.run import Run

_OVERDUE = 5.0
"""Seconds past its time-out after which a wait is taken to have none, as one that is queued behind another."""


def stuck_ranks(run: Run, matching: Matching, where: dict[int, FinalState]) -> set[int]:
    """The ranks that stay blocked whatever the running ones go on to do, time-outs aside."""
    where = {rank: final_state for rank, final_state in where.items() if rank not in matching.gaps}
    gone = {rank for rank, final_state in where.items() if final_state.gone}
    waits = {rank: final_state.wait for rank, final_state in where.items() if final_state.wait is not None}
    needs: dict[tuple[int, int], tuple[set[int], set[int], bool]] = {}
    awaited = {}
    for rank, wait in waits.items():
        if isinstance(wait.detail, Collective) and wait.detail.group in matching.groups:
            group, number = awaited[rank] = (wait.detail.group, wait.subject)
            if (group, number) not in needs:
                members = set(run.catalog.groups[group].ranks)
                difference = matching.first_difference(group, outline_only=True)
                missing = {member for member in members if matching.last(group, member) < number}
                missing |= {member for member in members & where.keys() if (group, number) in where[member].held_up}
                needs[group, number] = (members, missing, difference is not None and difference <= number)
    stuck = set(awaited)
    while True:
        halted = stuck | gone
        hopeless = {
            key
            for key, (members, missing, mismatched) in needs.items()
            if missing & halted or (mismatched and members <= halted)
        }
        still = {rank for rank in stuck if awaited[rank] in hopeless}
        if still == stuck:
            return stuck
        stuck = still


def time_out_is_near(where: dict[int, FinalState]) -> bool:
    """Some wait will soon raise. The program may catch that, and then free the other ranks too."""
    return any(
        has_short_timeout(state.wait) and state.quiet < state.wait.detail.timeout + _OVERDUE
        for state in where.values()
        if state.wait is not None and isinstance(state.wait.detail, Collective)
    )


def deadlocked(run: Run) -> bool:
    where = final_states(run)
    return not time_out_is_near(where) and bool(stuck_ranks(run, Matching(run), where))
