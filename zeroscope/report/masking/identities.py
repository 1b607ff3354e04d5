"""The names of users and machines, and the folders that tell them."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Final

from zeroscope.privacy.edits import Edit
from zeroscope.privacy.host_identity import Identity

HOME: Final = "~"
USER: Final = "<user>"
_HOST: Final = "<host>"
SOME_NAME: Final = "<name>"
_ANY_HOME: Final = re.compile(
    r"""(?:(?<![\w.~>-])/(?:home|Users)/|\b[A-Z]:\\{1,2}Users\\{1,2})([^\s/\\"'`:,;)<{$%*][^\s/\\"'`:,;)]*+)"""
)
_INSTALLED: Final = re.compile(r"""(?<![^\s"'(])/[^\s"'(]{0,300}/(?=(?:site|dist)-packages/)""")
_COMMON: Final = frozenset(
    {*keyword.kwlist, *dir(builtins)}
    | {"root", "user", "admin", "test", "dev", "app", "main", "master", "worker", "node", "host", "server", "runner"}
    | {"localhost", "model", "train", "data", "torch", "cuda", "gpu", "cpu", "rank", "python", "deepspeed"}
)
"""An account or machine of such a name is hidden only in paths and addresses, or code would be unreadable."""


def _any_of(template: str, names: Iterable[str]) -> list[re.Pattern[str]]:
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return [re.compile(template.format(choices))] if choices else []


def library_folders(text: str) -> Iterator[Edit]:
    """The part of a path that leads to the installed packages."""
    if "-packages/" in text:
        for found in _INSTALLED.finditer(text):
            yield Edit(*found.span(), "")


class Names:
    def __init__(self, identities: Iterable[Identity], words: Collection[str]) -> None:
        """`words` are those of the model's own names."""
        self._markers: dict[str, str] = {}
        homes = set()
        for machine in identities:
            homes.add(machine.home.rstrip("/"))
            self._markers |= {machine.host: _HOST, machine.host.partition(".")[0]: _HOST, machine.user: USER}
        names = [name for name in self._markers if name and not name.isdigit()]
        plain = [name for name in names if len(name) < 3 or name in _COMMON or name in words]
        homes -= {"", HOME}
        self._markers |= dict.fromkeys(homes, HOME)
        self._patterns = [
            *_any_of(r"(?<![\w.~>}})\]-])(?:{0})(?![\w-]|\.\w)", homes),
            *_any_of(r"(?<![^\W_])(?<!<)(?:{0})(?![^\W_])", {*names} - {*plain}),
            *_any_of(r"(?<![\w.<])(?:{0})(?=@\w++(?![.(\[]))|(?<=\w@)(?:{0})\b(?![.(\[])", plain),
            *_any_of(r"(?<=/)(?:{0})(?=/)", [name for name in plain if name not in _COMMON or name in dir(builtins)]),
        ]

    def find(self, text: str) -> Iterator[Edit]:
        if any(name and name in text for name in self._markers):
            for pattern in self._patterns:
                yield from (Edit(*found.span(), self._markers[found[0]]) for found in pattern.finditer(text))
        if "/home/" in text or "Users" in text:
            yield from (Edit(*found.span(1), SOME_NAME) for found in _ANY_HOME.finditer(text))
