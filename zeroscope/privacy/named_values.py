"""Finds secrets in free text by the name beside them: `password=...`, `"api_key": "..."`, `--token ...`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final

from zeroscope.privacy.edits import Edit
from zeroscope.privacy.names import Hint, hint, is_secret

_TELLING: Final = re.compile(r"key|token|secret|pass|pw|pat(?![ch])|auth|cred|cookie|dsn|webhook|jwt|bearer")
"""Every name that suggests a secret contains one of these, in lower case."""
_NAMED: Final = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{2,80}+)
    (?: (?P<sign>(?:\\{0,3}["']\]?)?+(?::\ ?[A-Za-z\[\]|]{3,20}+(?:\ \|\ None)?\ (?==))?+
        \ {0,40}+(?:=>|:=|=(?!=)|:(?!:)))
        [\ \t]{0,40}+
      | (?P<listed>["'],\ ?(?:default=)?(?=[bu]?["']))
      | (?:\ is)?\ (?=\S))""",
    re.VERBOSE,
)
_QUOTED: Final = re.compile(
    r"""[rbu]?(?P<quote>"{3}|'{3}|\\{0,3}["'])(?P<value>(?:(?!(?P=quote))(?:\\.|[^\n])){1,8000}+)(?P<end>(?P=quote))?"""
)
_BARE_START: Final = re.compile(r"""[^\s"'`,;&=:()\[\]{}<>\\]{1,200}+""")
_BARE: Final = re.compile(r"""(?:[^\s"'`,;&<\\]|[,;&](?![\s"']|[\w-]{1,40}=|$))++""")
_WITH_A_DIGIT: Final = re.compile(r"[A-Za-z_-]{1,80}+\d")
_IDENTIFIER: Final = re.compile(r"[A-Za-z_][\w.]*")


def _strength(text: str, found: re.Match[str]) -> Hint:
    name = found["name"]
    strength = hint(name)
    if name.lower() in ("key", "token") and text.endswith(" ", 0, found.start()):
        # As in "API key: ..." and "next token: ...".
        before = text[max(found.start() - 20, 0) : found.start()].rpartition("\n")[2].split()[-1:]
        both = hint("_".join([*before, name]))
        strength = both if both is not Hint.LIKELY and "".join(before).isalpha() else strength
    if not strength:
        return strength
    if found["listed"]:
        return strength if name.isupper() or name.startswith("-") else min(strength, Hint.FAINT)
    if found["sign"] or name.startswith("--"):
        return strength
    # After a mere space, as in `print("password", password)`, most often a sentence goes on.
    return Hint.LIKELY if strength is Hint.CERTAIN and _WITH_A_DIGIT.match(text, found.end()) else Hint.FAINT


def _bare(text: str, found: re.Match[str], strength: Hint) -> Edit | None:
    at, sign = found.end(), found["sign"] or ""
    start = _BARE_START.match(text, at)
    if start is None or (start[0].startswith("-") and not sign):
        return None
    value, after = start[0], text[start.end() : start.end() + 1]
    if not found["name"].startswith("--") and _IDENTIFIER.fullmatch(value):
        line = text[max(found.start() - 200, 0) : found.start()].rpartition("\n")[2]
        # A traceback quotes code, in which a bare value is a variable, and a sentence goes on after a colon.
        if after in ("(", "[") or re.match(r"(?:args|self|os|cfg|config|settings)\.", value):
            return None
        if line.startswith("    ") and "=" in sign:
            strength = Hint.FAINT
        elif value.isalpha() and sign.endswith(":") and (after == " " or value in ("str", "bytes")):
            strength = min(strength, Hint.LIKELY)
    if after == ":" and text.startswith("//", start.end() + 1) and strength < Hint.CERTAIN:
        return None
    if (value.isdecimal() and strength < Hint.CERTAIN) or not is_secret(strength, value):
        return None
    whole = _BARE.match(text, at)
    value = (whole[0] if whole else value).rstrip(".:")
    for opening, closing in ("()", "[]", "{}"):
        value = value if opening in value else value.rstrip(closing)
    return Edit(at, at + len(value), secret=value)


def named_secrets(text: str) -> Iterator[Edit]:
    if not _TELLING.search(text.lower()):
        return
    end = 0
    for found in _NAMED.finditer(text):
        if found.start() < end or not hint(found["name"]) or not (strength := _strength(text, found)):
            continue
        if quoted := _QUOTED.match(text, found.end()):
            # In `print("token:", token)` the quote ends a string.
            value = quoted["value"]
            wanted = not re.match(r"[ ,)]|\.format\(", value) and is_secret(strength, value)
            edit = Edit(*quoted.span("value"), secret=value) if wanted else None
        else:
            edit = _bare(text, found, strength)
        if edit is not None:
            end = edit.end
            yield edit
