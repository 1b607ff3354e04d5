"""The user's and the host's names, and the secrets in the environment. Only the rank's own machine knows these."""

from __future__ import annotations

import getpass
import math
import os
import re
import socket
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, Final

from msgspec import Struct

from zeroscope.privacy.names import Hint, hint, is_secret
from zeroscope.privacy.search import SHORTEST, SecretSearch

HIDDEN: Final = "<secret>"
_SECRET_PART: Final = re.compile(r"(?:^|_)(?:TOKEN|SECRETS?|PASSWORD|CREDENTIALS?)_")
_LONGEST: Final = 20_000
_MOST_SETTINGS: Final = 500
_remembered: set[str] = set()
"""Secrets that are not in this process's environment now. They are held in memory only."""


class Identity(Struct, frozen=True, omit_defaults=True):
    user: str = ""
    host: str = ""
    home: str = ""


def identity() -> Identity:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = ""
    return Identity(user, socket.gethostname(), os.path.expanduser("~"))


def is_secret_variable(name: str, value: str) -> bool:
    """A variable's name is stronger evidence than a name in code, because the environment holds no data."""
    strength = hint(name)
    if strength and not value.isdecimal():
        strength = Hint.CERTAIN if strength >= Hint.LIKELY or _SECRET_PART.search(name) else Hint.LIKELY
    elif not strength and _SECRET_PART.search(name):
        strength = Hint.FAINT
    return name != "PWD" and len(value) >= SHORTEST and is_secret(strength, value) and not os.path.exists(value)


def secrets_among(variables: dict[Any, Any], nested: bool = True) -> Iterator[str]:
    """Strings with names such as `api_key` in a namespace and its small dictionaries. It runs no user code."""
    for name, value in list(variables.items()):
        if type(value) is str and type(name) is str:
            if SHORTEST <= len(value) <= _LONGEST and is_secret(hint(name), value) and name.lower() != value.lower():
                yield value
        elif nested and type(value) in (dict, OrderedDict) and len(value) <= _MOST_SETTINGS:
            yield from secrets_among(value, nested=False)


def remember(secrets: Iterable[str]) -> None:
    """Have these hidden from now on, as the environment's own are."""
    _remembered.update(secret for secret in secrets if len(secret) >= SHORTEST)


def environment_secrets() -> set[str]:
    return {value for name, value in dict(os.environ).items() if is_secret_variable(name, value)} | _remembered


@lru_cache(4)
def _search(secrets: frozenset[str]) -> SecretSearch:
    return SecretSearch(secrets)


def known_secret_spans(text: str, secrets: Iterable[str]) -> Iterator[tuple[int, int]]:
    return _search(frozenset(secrets)).spans(text)


def hide(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret with a marker, and keep its line breaks so that line numbers stay right."""
    pieces, at = [], 0
    for start, end in known_secret_spans(text, secrets):
        pieces += [text[at:start], HIDDEN, "\n" * text.count("\n", start, end)]
        at = end
    return "".join(pieces) + text[at:]


def hide_within(value: object, secrets: Collection[str]) -> object:
    """Parsed JSON without the secrets. NaN and the infinities, which JSON lacks, become strings."""
    if isinstance(value, dict):
        return {hide(key, secrets): hide_within(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_within(item, secrets) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return hide(value, secrets) if isinstance(value, str) else value
