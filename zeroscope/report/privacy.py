"""Makes a run safe to share: no secrets, tensor values, addresses, home folders, user or host names."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, Final, TypeVar

from msgspec import Struct, structs

from zeroscope.privacy.array_values import without_values
from zeroscope.privacy.edits import Edited
from zeroscope.privacy.host_identity import Identity, environment_secrets, identity
from zeroscope.privacy.search import SHORTEST
from zeroscope.report.masking import mask as masks
from zeroscope.report.masking.mask import Mask
from zeroscope.report.redaction import REDACTED as REDACTED
from zeroscope.report.redaction import redacted
from zeroscope.trace import events
from zeroscope.trace.catalog import Frame
from zeroscope.trace.edits import Hunk
from zeroscope.trace.hunks import split_lines
from zeroscope.trace.output_values import OutputValues
from zeroscope.trace.run import About, Catalog, Run
from zeroscope.trace.verdict import Advice, Finding, Verdict

T = TypeVar("T")

_WORDLESS: Final = (
    events.Change | events.Call | events.PhaseChange | events.Collective | events.Use | events.GatherContext
    | events.WriteFate | events.Replica | events.Checksum | events.Memory | events.Plan | events.Replacement
    | events.Footprint | events.Peak | events.LargeTensors | events.Asked | events.Inputs | events.Draw | events.Epoch
)  # fmt: skip
"""The details that hold only numbers, and names from the model and from torch."""
_INSTALLED: Final = re.compile(r".*/(?=(?:site|dist)-packages/)|.*/(?=lib/python3[\d.t]*/)")
_NAME_IN_USE: Final = re.compile(r"""(?<!["'\w])[A-Za-z]++(?=[.(\[]| = )""")
_ORDINARY: Final = frozenset({"password", "secret", "default", "required", "missing", "invalid"})
_KEPT: Final = frozenset({"kind", "model", "parameters", "versions", "ignore", "run_id", "sentences"})
"""Fields that scripts match on, or that hold nothing of the user's."""


def secrets_in_details(details: Iterable[events.AnyDetail]) -> Iterator[str]:
    for detail in details:
        if isinstance(detail, events.Engine):
            yield from masks.secrets_in_settings(json.loads(detail.config))
        elif isinstance(detail, events.Raised):
            yield from masks.secrets_in_text(detail.message)
        elif isinstance(detail, events.Blind):
            yield from masks.secrets_in_command(detail.command)


def model_words(catalog: Catalog) -> set[str]:
    names = (
        *(name for weight in catalog.parameters for name in weight.names),
        *(model.label for model in catalog.models),
    )
    return {word for name in names for word in (name, *re.split(r"[._]", name))}


def secrets_to_seek(found: Iterable[str], sources: Collection[str]) -> set[str]:
    """Of the secrets that were `found` and those in `sources`, the ones to hide wherever else they appear."""
    secrets = {*found, *(secret for source in sources for secret in masks.secrets_in_code(source))}
    # A password that is also a word of the program is hidden only where it is given, or code would be unreadable.
    if plain := {secret for secret in secrets if secret.isalpha() and len(secret) < 12}:
        secrets -= plain & _ORDINARY.union(*map(_NAME_IN_USE.findall, sources))
    return {secret for secret in secrets if len(secret) >= SHORTEST}


def make_mask(
    found: Iterable[str], sources: Collection[str], words: Collection[str] = (), others: Iterable[Identity] = ()
) -> Mask:
    """`words` are those of the model's names, and `others` the machines beside this one."""
    secrets = secrets_to_seek(found, sources).difference(words)
    return Mask(secrets | environment_secrets(), (identity(), *others), words)


class _Source:
    def __init__(self, text: str, mask: Mask) -> None:
        self.edited = mask.code(text)
        self._lines, self._masked = text.split("\n"), self.edited.text.split("\n")
        self._starts, self._masked_starts = (
            list(accumulate((len(line) + 1 for line in lines), initial=0)) for lines in (self._lines, self._masked)
        )

    def line_of(self, frame: Frame) -> tuple[str, int, int] | None:
        """The frame's text and columns in the filtered file, if it is a line of this one."""
        at = frame.line - 1
        if not (frame.text and 0 <= at < len(self._lines) and self._lines[at].startswith(frame.text)):
            return None
        if self._lines[at] == self._masked[at]:
            return frame.text, frame.column, frame.end_column
        text = self._masked[at].rstrip()[: len(frame.text) + 1000]
        start, end = (
            min(max(self.edited.moved(self._starts[at] + column) - self._masked_starts[at], 0), len(text))
            for column in (frame.column, frame.end_column)
        )
        return (text, start, end) if frame.end_column else (text, 0, 0)


def _moved(frame: Frame, edited: Edited) -> tuple[str, int, int]:
    columns = (edited.moved(frame.column), edited.moved(frame.end_column)) if frame.end_column else (0, 0)
    return edited.text, *columns


class _Scrubber:
    def __init__(self, run: Run, others: Iterable[Identity]) -> None:
        tables = run.catalog
        self.output = list(OutputValues().hide(run.output))
        found = [*masks.secrets_in_command(run.about.command), *secrets_in_details(tables.details)]
        found += masks.secrets_in_output(self.output)
        for words in {rank.exit.last_words for rank in run.ranks if rank.exit}:
            found += masks.secrets_in_text(words)
        loose = {frame.text for frame in tables.frames if frame.user and frame.file not in tables.sources}
        self.mask = make_mask(found, [*tables.sources.values(), *loose], model_words(tables), others)
        self._texts: Mapping[str, str] = tables.sources
        self.sources = {name: _Source(text, self.mask) for name, text in tables.sources.items()}
        self._frames: dict[Frame, Frame] = {}
        self._paths: dict[str, str] = {}

    def path(self, path: str) -> str:
        if path not in self._paths:
            folder, slash, name = (_INSTALLED.sub("", path, count=1) if path[:1] == "/" else path).rpartition("/")
            self._paths[path] = self.mask(folder + slash) + self.mask.name(name)
        return self._paths[path]

    def frame(self, frame: Frame) -> Frame:
        if frame not in self._frames:
            line = self.sources[frame.file].line_of(frame) if frame.file in self.sources else None
            line = line or _moved(frame, (self.mask.code if frame.user else self.mask.library_line)(frame.text))
            file = self.path(frame.file)
            self._frames[frame] = Frame(file, frame.line, frame.function, frame.user, *line, frame.module)
        return self._frames[frame]

    def _sides_of(self, hunk: Hunk) -> dict[str, str]:
        """Each side is filtered as a part of its whole file, where a secret is known by the lines around it."""
        lines, start = split_lines(self._texts.get(hunk.file, "")), hunk.line - 1
        end = start + len(split_lines(hunk.old))
        above, below = ("".join(part) for part in (lines[:start], lines[end:]))
        if "".join(lines[start:end]).rstrip() != hunk.old.rstrip():
            above = below = ""
        sides = {}
        for side, text in (("old", hunk.old), ("new", hunk.new)):
            edited = self.mask.code(above + text + below)
            sides[side] = edited.text[edited.moved(len(above)) : edited.moved(len(above + text))]
        return sides

    def _special(self, value: Struct) -> dict[str, Any]:
        """The fields that are not prose."""
        if isinstance(value, events.Engine):
            return {"config": json.dumps(self.mask.settings(json.loads(value.config)))}
        if isinstance(value, About | events.Blind):
            return {"command": self.mask.command(value.command)}
        if isinstance(value, Hunk):
            return {"file": self.path(value.file), **self._sides_of(value)}
        if isinstance(value, Finding):
            advice = (
                Advice(self.clean(given.text), self.mask.snippet(given.code), self.clean(given.hunks))
                for given in value.advice
            )
            return {"advice": tuple(advice)}
        return {}

    def clean(self, value: T) -> T:
        """Any record, with each piece of text in it made safe."""
        result: Any = value
        if type(value) is str:
            result = self.mask(without_values(str(value)))
        elif isinstance(value, tuple):
            result = tuple(map(self.clean, value))
        elif isinstance(value, Frame):
            result = self.frame(value)
        elif isinstance(value, Struct):
            fields = self._special(value)
            for name, field in structs.asdict(value).items():
                if name not in _KEPT and name not in fields:
                    fields[name] = self.clean(field)
            result = structs.replace(value, **fields)
        return result  # type: ignore[no-any-return]


def _without_variables(detail: events.AnyDetail) -> events.AnyDetail:
    """The program's own values serve only to tell why ranks parted."""
    return structs.replace(detail, snapshots=()) if isinstance(detail, events.Stall | events.Finished) else detail


def scrub(run: Run, verdict: Verdict, redact: bool = False, others: Iterable[Identity] = ()) -> tuple[Run, Verdict]:
    """Copies that are safe to share. `others` are the machines, beside this one, that the ranks ran on."""
    scrubber, tables = _Scrubber(run, others), run.catalog
    details = tables.details
    if not any(finding.sides for finding in (*verdict.findings, *verdict.ignored)):
        details = list(map(_without_variables, details))
    catalog = replace(
        tables,
        frames=[scrubber.frame(frame) for frame in tables.frames],
        details=[detail if isinstance(detail, _WORDLESS) else scrubber.clean(detail) for detail in details],
        sources={scrubber.path(name): source.edited.text for name, source in scrubber.sources.items()},
    )
    ranks = [replace(rank, exit=scrubber.clean(rank.exit), fault=scrubber.clean(rank.fault)) for rank in run.ranks]
    output = tuple(scrubber.mask.output(scrubber.output))
    shared = replace(run, about=scrubber.clean(run.about), catalog=catalog, ranks=ranks, output=output)
    return redacted(shared, scrubber.clean(verdict)) if redact else (shared, scrubber.clean(verdict))
