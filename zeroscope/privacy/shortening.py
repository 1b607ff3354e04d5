"""The one way to cut text that the privacy filter has not seen yet.

The filter knows a secret by its whole shape, its whole value or the name before it, and an array by its opening
bracket. A cut can take any of these away. So text is filtered first, and then cut between words, which keeps whole
what the filter learns to be private only later, such as a secret in a file that has not been imported yet.
"""

from __future__ import annotations

import re
from typing import Final

from zeroscope.privacy.array_values import past_array_at
from zeroscope.privacy.edits import Edit, Edited
from zeroscope.privacy.host_identity import environment_secrets, known_secret_spans, remember
from zeroscope.privacy.named_values import named_secrets
from zeroscope.privacy.names import looks_random
from zeroscope.privacy.token_shapes import shaped_secrets

CONTEXT: Final = 20_000
"""The filter reads this many characters on each side of a cut. No secret that it knows is longer."""
_GAP: Final = re.compile(r"\s")
_LAST_GAP: Final = re.compile(r"\s\S*+\Z")


def remember_secrets_in(text: str) -> None:
    """For text that is about to be dropped or split: have the secrets that it shows hidden wherever they appear."""
    secrets = (edit.secret for edit in (*shaped_secrets(text), *named_secrets(text)))
    # A plain word, such as "default", would be hidden all over every later report of this process.
    remember(secret for secret in secrets if looks_random(secret) or not secret.isalpha())


def _edited(text: str) -> Edited:
    edits = [*shaped_secrets(text), *named_secrets(text)]
    secrets = environment_secrets().union(edit.secret for edit in edits)
    return Edited(text, [*edits, *(Edit(*span) for span in known_secret_spans(text, secrets))])


def without_secrets(text: str) -> str:
    """For text that is about to be changed in another way than by `shorten`, as by joining its lines."""
    return _edited(text).text


def shorten(text: str, length: int, start: int = 0) -> str:
    """At most about `length` characters from `start` on, with `...` for the rest. Text that fits stays as it is."""
    if len(text) <= length:
        return text
    start = min(max(start, 0), len(text) - length)
    skipped = max(start - CONTEXT, 0)
    edited = _edited(text[skipped : start + length + CONTEXT])
    goes_on, text, start = len(text) > start + length + CONTEXT, edited.text, edited.moved(start - skipped)
    if start:
        gap = _GAP.search(text, start - 1)
        start = past_array_at(text, gap.end() if gap else len(text))
    part = text[start : start + length + 1]
    if goes_on := goes_on or len(part) > length:
        # A single word is cut where it must be. The filter knows the start of a secret by the dots after it.
        gap = _LAST_GAP.search(part)
        part = part[: gap.start() + 1] if gap and gap.start() else part[:length]
    return f"{'... ' if start or skipped else ''}{part}{'...' if goes_on else ''}"


def split_point(text: str, near: int) -> int:
    """Where to break a line without changing it: at a space before `near` that is in no secret, if there is one."""
    offset = max(near - CONTEXT, 0)
    window = text[offset : near + CONTEXT]
    remember_secrets_in(window)
    for start, end in reversed(list(known_secret_spans(window, environment_secrets()))):
        near = offset + start if start < near - offset < end else near
    gap = _LAST_GAP.search(text, offset, near)
    return gap.start() if gap and gap.start() else near
