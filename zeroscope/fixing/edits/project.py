"""All of the user's files and cells that are known, parsed as they are needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from zeroscope.analysis.context import Context
from zeroscope.fixing.edits.source import Source
from zeroscope.syntax.tree import parse


class Project:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(texts)
        """By the name that a trace gives each file."""
        self._parsed: dict[str, Source | None] = {}

    @classmethod
    def of(cls, context: Context) -> Project:
        """For `Context.tracker`."""
        return cls(context.catalog.sources)

    def source(self, name: str) -> Source | None:
        if name not in self._parsed:
            text = self.texts.get(name, "")
            tree = parse(text) if text[:1] not in " \t" and "\r" not in text else None
            self._parsed[name] = Source(name, text, tree, self) if tree else None
        return self._parsed[name]

    def __iter__(self) -> Iterator[Source]:
        return filter(None, map(self.source, self.texts))

    def edited(self, texts: Mapping[str, str]) -> Project:
        return Project({**self.texts, **texts})
