"""Makes a run safe to share: no secrets, tensor values, home folders, user or host names."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Final, TypeVar

from msgspec import Struct, structs

from zeroscope.report.masking import Mask, assigned_secrets, hide_values
from zeroscope.trace import events
from zeroscope.trace.catalog import Frame
from zeroscope.trace.host_identity import HIDDEN, Identity, environment_secrets, identity, names_a_secret
from zeroscope.trace.run import Exit, Line, Run
from zeroscope.trace.verdict import Advice, Verdict

T = TypeVar("T")

REDACTED: Final = "Source and output were removed from this trace."
_WORDY: Final = (events.Engine, events.Raised, events.Blind, events.Unrepaired, events.Unsharded)
"""The details that hold free text. The others hold numbers, and names from the model and from torch."""
_INSTALLED: Final = re.compile(r".*/(?=(?:site|dist)-packages/)|.*/(?=lib/python3[\d.t]*/)")
_KEPT: Final = frozenset({"kind", "model", "parameters", "versions", "ignore", "run_id", "sentences"})
"""Fields that scripts match on, or that hold nothing of the user's."""
_MOST_SECRETS: Final = 1000


def _secrets(run: Run) -> Iterator[str]:
    """Values that one part of a run shows to be secret. They are hidden in every part."""
    for code in (*run.catalog.sources.values(), *{frame.text for frame in run.catalog.frames if frame.user}):
        yield from assigned_secrets(code, code=True)
    texts = [run.about.command, *(line.text for line in run.output)]
    texts += [rank.exit.last_words for rank in run.ranks if rank.exit]
    for detail in run.catalog.details:
        if isinstance(detail, events.Engine | events.Raised):
            texts.append(detail.config if isinstance(detail, events.Engine) else detail.message)
    yield from assigned_secrets("\n".join(dict.fromkeys(texts)))


class _Scrubber:
    def __init__(self, run: Run, redact: bool, others: Iterable[Identity]) -> None:
        tables = run.catalog
        names = (*(name for weight in tables.parameters for name in weight.names), *(x.label for x in tables.models))
        words = {word for name in names for word in re.split(r"[._]", name)}
        # A short plain word after `token =` is text for a tokenizer, and hiding it everywhere would wreck the code.
        found = [value for value in dict.fromkeys(_secrets(run)) if len(value) >= 6 and value not in words]
        self.mask = Mask({*found[:_MOST_SECRETS], *environment_secrets()}, (identity(), *others), words)
        self.redact = redact
        self._frames: dict[Frame, Frame] = {}

    def prose(self, text: str) -> str:
        lines, continued = [], False
        for line in self.mask(text).split("\n"):
            line, continued = hide_values(line, continued)
            lines.append(line)
        return "\n".join(lines)

    def path(self, path: str) -> str:
        folder, slash, name = (
            _INSTALLED.sub("", path, count=1).rpartition("/") if path[:1] == "/" else path.rpartition("/")
        )
        return self.mask(folder + slash) + name

    def frame(self, frame: Frame) -> Frame:
        if frame not in self._frames:
            text = "" if self.redact else self.mask(frame.text)
            span = frame.column, frame.end_column
            if text != frame.text:
                heads = [self.mask(frame.text[:column]) for column in span]
                span = (len(heads[0]), len(heads[1])) if all(map(text.startswith, heads)) else (0, 0)
            file = self.path(frame.file)
            self._frames[frame] = Frame(file, frame.line, frame.function, frame.user, text, *span, frame.module)
        return self._frames[frame]

    def _setting(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {self.mask(key): self._setting(one, key) for key, one in value.items()}
        if isinstance(value, list):
            return [self._setting(one, name) for one in value]
        if isinstance(value, str) and value:
            return HIDDEN if names_a_secret(name) else self.mask(value)
        return value

    def output(self, lines: Iterable[Line]) -> Iterator[Line]:
        continued: dict[tuple[int, ...], bool] = {}
        for line in lines:
            inside = continued.get(line.ranks, False) or any(continued.get((rank,)) for rank in line.ranks[:1])
            text, continued[line.ranks] = hide_values(self.mask(line.text), inside)
            continued.update({(rank,): continued[line.ranks] for rank in line.ranks[:64]})
            yield structs.replace(line, text=text)

    def clean(self, value: T) -> T:
        """Any record, with each piece of text in it made safe."""
        result: Any = value
        if type(value) is str:
            result = self.prose(str(value))
        elif isinstance(value, tuple):
            result = tuple(map(self.clean, value))
        elif isinstance(value, Frame):
            result = self.frame(value)
        elif isinstance(value, events.Engine):
            result = structs.replace(value, config=json.dumps(self._setting(json.loads(value.config))))
        elif self.redact and isinstance(value, Advice):
            result = Advice(self.prose(value.text))
        elif self.redact and isinstance(value, Exit):
            result = structs.replace(value, last_words="")
        elif isinstance(value, Struct):
            fields = {name: self.clean(one) for name, one in structs.asdict(value).items() if name not in _KEPT}
            result = structs.replace(value, **fields)
        return result  # type: ignore[no-any-return]


def scrub(run: Run, verdict: Verdict, redact: bool = False, others: Iterable[Identity] = ()) -> tuple[Run, Verdict]:
    """Copies that are safe to share. `others` are the machines, beside this one, that the ranks ran on."""
    scrubber, tables = _Scrubber(run, redact, others), run.catalog
    catalog = replace(
        tables,
        frames=[scrubber.frame(frame) for frame in tables.frames],
        details=[scrubber.clean(detail) if isinstance(detail, _WORDY) else detail for detail in tables.details],
        sources={} if redact else {scrubber.path(name): scrubber.mask(text) for name, text in tables.sources.items()},
    )
    ranks = [replace(rank, exit=scrubber.clean(rank.exit), fault=scrubber.clean(rank.fault)) for rank in run.ranks]
    about = scrubber.clean(run.about)
    if redact and REDACTED not in about.remarks:
        about = structs.replace(about, remarks=(*about.remarks, REDACTED))
    output = () if redact else tuple(scrubber.output(run.output))
    return Run(about, catalog, ranks, output), scrubber.clean(verdict)
