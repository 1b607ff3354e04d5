"""Filters what a notebook shows of a run under way, with all that the run has shown to be secret so far."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from zeroscope.api.position import Position
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.report import privacy
from zeroscope.report.masking.mask import Mask, secrets_in_command, secrets_in_output, secrets_in_text
from zeroscope.trace.run import Line


class OutputFilter:
    def __init__(self) -> None:
        self._supervisor: Supervisor | None = None
        self._found: set[str] = set()
        self._sources: set[str] = set()
        self._words: set[str] = set()
        self._details_read: dict[int, int] = {}

    def watch(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._found.update(secrets_in_command(supervisor.plan.command))

    def _catch_up(self, supervisor: Supervisor) -> None:
        with supervisor.changed:
            for rank in supervisor.workers.ranks:
                catalog = rank.stream.catalog
                self._sources.update(catalog.sources.values())
                self._found.update(privacy.secrets_in_details(catalog.details[self._details_read.get(rank.rank, 0) :]))
                self._details_read[rank.rank] = len(catalog.details)
            self._words = privacy.model_words(supervisor.workers.ranks[0].stream.catalog)

    def _mask(self, more: Iterable[str]) -> Mask:
        if self._supervisor is not None:
            self._catch_up(self._supervisor)
        self._found.update(more)
        return privacy.make_mask(self._found, self._sources, self._words)

    def learn_from(self, lines: Sequence[Line]) -> None:
        self._found.update(secrets_in_output(lines))

    def output(self, lines: Sequence[Line], status: Sequence[str]) -> tuple[list[Line], list[str]]:
        mask = self._mask(secrets_in_output(lines))
        return mask.output(lines), list(map(mask, status))

    def text(self, text: str) -> str:
        return self._mask(())(text)

    def paused_rank(self, position: Position, variables: Mapping[str, str]) -> tuple[Position, dict[str, str]]:
        """`variables` are as `repr` writes them."""
        lines = {name: f"{name} = {text}" for name, text in variables.items()}
        mask = self._mask(secret for line in lines.values() for secret in secrets_in_text(line))
        stack = tuple(
            structs.replace(frame, file=mask(frame.file), text=mask.code(frame.text).text if frame.user else frame.text)
            for frame in position.stack
        )
        shown = {name: mask(line).partition(" = ")[2] for name, line in lines.items()}
        return replace(position, reason=mask(position.reason), stack=stack), shown
