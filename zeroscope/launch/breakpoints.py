"""The places at which a run can be told to pause."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from zeroscope.formatting import counted

if TYPE_CHECKING:
    from zeroscope.trace.run import Catalog

FORMS = "finding, exception, module:PATTERN, gather:PATTERN, release:PATTERN, step:N or line:[FILE:]N"


@dataclass(frozen=True)
class Break:
    kind: str
    pattern: str = ""
    """A glob for a module's or a weight's dotted name. For `line`, the end of a file's path."""
    number: int = 0

    def fits(self, names: Iterable[str]) -> str | None:
        """The first of the dotted names that the pattern fits, whole or at its end."""
        return next(
            (name for name in names if fnmatchcase(name, self.pattern) or fnmatchcase(name, f"*.{self.pattern}")), None
        )

    def misnamed(self, catalog: Catalog) -> str:
        """A sentence, if the pattern fits nothing that the program has built."""
        if self.kind == "module":
            names = [
                *map(catalog.module_name, range(len(catalog.modules))),
                *(module.class_name for module in catalog.modules),
            ]
        else:
            names = [name for weight in catalog.parameters for name in weight.names]
        if self.kind not in ("module", "gather", "release") or self.fits(names):
            return ""
        near = difflib.get_close_matches(self.pattern, list(dict.fromkeys(names)), 3)
        hint = f" Did you mean {' or '.join(near)}?" if near else ""
        return f"no {'module' if self.kind == 'module' else 'weight'} has such a name.{hint}"

    def unreached(self, steps: int) -> str:
        """Why a finished program never paused here. Empty for `finding` and `exception`, where that is good news."""
        return {
            "module": "no such module was called.",
            "gather": "no such weight was gathered.",
            "release": "no such weight was released.",
            "step": f"the program took {counted(steps, 'step')}, and they count from 0.",
            "line": "no code ran on that line.",
        }.get(self.kind, "")


def parse(spec: str) -> Break:
    kind, colon, rest = spec.partition(":")
    if kind in ("finding", "exception") and not colon:
        return Break(kind)
    if kind in ("module", "gather", "release") and rest:
        return Break(kind, rest)
    if kind == "step" and rest.isdecimal():
        return Break(kind, number=int(rest))
    file, _, number = rest.rpartition(":")
    if kind == "line" and number.isdecimal() and int(number) > 0:
        return Break(kind, file, int(number))
    raise ValueError(f"{spec!r} is not a place to break at; use {FORMS}")
