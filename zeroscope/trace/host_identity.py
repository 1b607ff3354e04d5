"""What only the machine that ran a rank knows to be private: its names, and its environment's secrets."""

from __future__ import annotations

import getpass
import math
import os
import re
import socket
from collections.abc import Collection, Iterable
from typing import Final

from zeroscope.trace.catalog import Record

HIDDEN: Final = "<secret>"
_SECRET_NAME: Final = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|(?:^|[_-])(?:pat|pwd|pass|auth|dsn)"
    r"|(?:api|access|private|secret|account|license|auth)[_-]?key|webhook(?:_url)?)(?:[_-](?:key|id|value|\d+))?$",
    re.IGNORECASE,
)
_SECRET_PART: Final = re.compile(r"(?:^|_)(?:TOKEN|SECRETS?|PASSWORD|CREDENTIALS?)_|_KEY$")
_VOCABULARY: Final = re.compile(r"(?:^|_)(?:pad|[be]os|unk|sep|cls|mask|image|video|start|end|stop|next)_token", re.I)


class Identity(Record, frozen=True):
    user: str = ""
    host: str = ""
    home: str = ""


def identity() -> Identity:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = ""
    return Identity(user, socket.gethostname(), os.path.expanduser("~"))


def names_a_secret(name: str) -> bool:
    """`HF_TOKEN` and `api_key` do; `pad_token` and `max_tokens` do not."""
    return bool(_SECRET_NAME.search(name[-64:])) and not _VOCABULARY.search(name)


def environment_secrets() -> set[str]:
    return {
        value
        for name, value in dict(os.environ).items()
        if len(value) >= 6 and (names_a_secret(name) or (_SECRET_PART.search(name) and not value.isdecimal()))
        if name != "PWD" and not os.path.exists(value)
    }


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def hide_within(value: object, secrets: Collection[str]) -> object:
    """Parsed JSON without the secrets. NaN and the infinities, which JSON lacks, become strings."""
    if isinstance(value, dict):
        return {key: hide_within(one, secrets) for key, one in value.items()}
    if isinstance(value, list):
        return [hide_within(one, secrets) for one in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return hide(value, secrets) if isinstance(value, str) else value
