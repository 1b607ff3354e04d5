"""Proves that ranks wait for something that can never come. A slow rank proves nothing."""

from __future__ import annotations

from zeroscope.analysis.matching import Matching
from zeroscope.analysis.standing import Standing, standings
from zeroscope.trace.events import Collective
from zeroscope.trace.run import Run


def stuck_ranks(run: Run, matching: Matching, where: dict[int, Standing]) -> set[int]:
    """The ranks that stay blocked whatever the running ones go on to do."""
    gone = {rank for rank, standing in where.items() if standing.gone}
    waits = {rank: standing.wait for rank, standing in where.items() if standing.wait is not None}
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


def deadlocked(run: Run) -> bool:
    return bool(stuck_ranks(run, Matching(run), standings(run)))
