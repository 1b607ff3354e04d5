"""Joins the searches, for each sort of text: prose, output, source, a snippet, a command and a configuration."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Final

from msgspec import structs

from zeroscope.privacy.edits import Edit, Edited
from zeroscope.privacy.host_identity import HIDDEN, Identity
from zeroscope.privacy.named_values import named_secrets
from zeroscope.privacy.names import Hint, hint, hint_within, is_secret
from zeroscope.privacy.search import SecretSearch
from zeroscope.privacy.token_shapes import shaped_secrets
from zeroscope.report.masking.addresses import mail_addresses, network_addresses
from zeroscope.report.masking.assignments import assigned_secrets
from zeroscope.report.masking.fragments import free_text, parse_fragments
from zeroscope.report.masking.identities import HOME, SOME_NAME, Names, library_folders
from zeroscope.trace.run import Line

_MARKER: Final = re.compile(r"<(?:secret|user|host|name|address)>")
_HOME_IN_PATH: Final = re.compile(r"""(?<!expanduser\(["'])~(?=[/"'])""")
_PUT_BACK: Final = "# Put back what was hidden here: "


@lru_cache(256)
def _read_code(code: str) -> tuple[Edit, ...]:
    """What is private in this source by its shape or by the name that it is assigned to."""
    fragments, whole = parse_fragments(code)
    edits = [edit for fragment in fragments for edit in assigned_secrets(fragment, code)]
    edits += [*shaped_secrets(code), *network_addresses(code)]
    # Outside strings and comments, `name = value` assigns a variable and `a@b.c` multiplies.
    passages = free_text(code) if whole else [(0, code)]
    for offset, text in passages:
        for edit in (*named_secrets(text), *mail_addresses(text)):
            edits.append(edit._replace(start=offset + edit.start, end=offset + edit.end))
    return tuple(edits)


@lru_cache(16)
def _read_text(text: str) -> tuple[Edit, ...]:
    return (*shaped_secrets(text), *named_secrets(text), *mail_addresses(text), *network_addresses(text))


def _settings(value: Any, strength: Hint = Hint.NONE, key: str = "") -> Iterator[tuple[Hint, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _settings(item, _inherited(name, key, strength), name)
    elif isinstance(value, list):
        for item in value:
            yield from _settings(item, strength, key)
    elif isinstance(value, str):
        yield strength, value


def _inherited(name: str, section: str, outer: Hint) -> Hint:
    return max(hint_within(section, name), min(outer, Hint.LIKELY if outer is Hint.CERTAIN else Hint.FAINT))


def _words(command: str) -> list[str]:
    """The command's words. Empty if it is not valid shell syntax, or is too long for `shlex`."""
    try:
        return shlex.split(command) if len(command) < 200_000 else []
    except ValueError:
        return []


def _flag_values(words: Sequence[str]) -> dict[int, str]:
    """By a word's index, the secret that it ends with."""
    found = {}
    for at, word in enumerate(words):
        name, sign, value = word.partition("=")
        if sign and re.fullmatch(r"[\w.+/-]+", name) and is_secret(hint(name), value):
            found[at] = value
        elif at and re.fullmatch(r"-[\w.-]+", words[at - 1]) and not word.startswith("--"):
            found |= {at: word} if is_secret(hint(words[at - 1]), word) else {}
    return found


def secrets_in_code(code: str) -> Iterator[str]:
    return (edit.secret for edit in _read_code(code))


def secrets_in_text(text: str) -> Iterator[str]:
    return (edit.secret for edit in _read_text(text))


def secrets_in_command(command: str) -> Iterator[str]:
    yield from _flag_values(_words(command)).values()
    yield from secrets_in_text("\n".join(_words(command)) or command)


def secrets_in_settings(settings: object) -> Iterator[str]:
    for strength, value in _settings(settings):
        yield from [value] if is_secret(strength, value) else secrets_in_text(value)


def _by_ranks(lines: Sequence[Line]) -> list[int]:
    """An order in which no other rank's line stands inside a rank's private key."""
    return sorted(range(len(lines)), key=lambda at: (lines[at].ranks, lines[at].error))


def _joined(lines: Sequence[Line]) -> str:
    return "\n".join(lines[at].text for at in _by_ranks(lines))


def secrets_in_output(lines: Sequence[Line]) -> Iterator[str]:
    return secrets_in_text(_joined(lines))


def _quoted(word: str) -> str:
    """For a shell, which expands `~` only at the start of a word and outside quotes."""
    head, *tails = re.split(r"(?<![^=:,])~(?=/|$)", word)
    if not head and len(tails) == 1 and shlex.quote(f"x{tails[0]}") == f"x{tails[0]}":
        return word
    return '"$HOME"'.join(shlex.quote(part) if part or not tails else "" for part in (head, *tails))


class Mask:
    """Hides a known set of secrets and names, and whatever is private by its shape or by the name beside it."""

    def __init__(self, secrets: Iterable[str], identities: Iterable[Identity], words: Collection[str] = ()) -> None:
        self._secrets = SecretSearch(secrets)
        self._names = Names(identities, words)
        self._known: dict[str, str] = {}

    def _known_secrets(self, text: str) -> list[Edit]:
        # A password such as "secret" is in the marker itself.
        markers = {at for found in _MARKER.finditer(text) for at in range(*found.span())}
        return [Edit(start, end) for start, end in self._secrets.spans(text) if start not in markers]

    def __call__(self, text: str) -> str:
        if text not in self._known:
            edits = (*_read_text(text), *self._known_secrets(text), *library_folders(text), *self._names.find(text))
            self._known[text] = Edited(text, edits).text
        return self._known[text]

    def name(self, name: str) -> str:
        """Mask a file's name. A user's or a host's name inside it is kept."""
        return Edited(name, (*shaped_secrets(name), *self._known_secrets(name))).text

    def library_line(self, line: str) -> Edited:
        """It is published code, so nothing in it is a secret by its name."""
        return Edited(line, (*self._known_secrets(line), *self._names.find(line)))

    def output(self, lines: Sequence[Line]) -> list[Line]:
        masked, texts = list(lines), iter(self(_joined(lines)).split("\n"))
        for at in _by_ranks(lines):
            text = "\n".join(next(texts) for _ in lines[at].text.split("\n"))
            masked[at] = structs.replace(lines[at], text=text)
        return masked

    def code(self, code: str) -> Edited:
        """Python source, which keeps its line numbers."""
        edits = [*_read_code(code), *self._known_secrets(code), *self._names.find(code)]
        edits += (edit._replace(text=f"{SOME_NAME}/") for edit in library_folders(code))
        return Edited(code, edits)

    def snippet(self, code: str) -> str:
        """Suggested code is made to be copied, so a comment above it lists what was hidden."""
        masked = self.code(code).text
        # Not by comparing the two: the code of a loaded trace is made from source that is already masked.
        hidden = [*dict.fromkeys(_MARKER.findall(masked))]
        if _HOME_IN_PATH.search(masked):
            hidden.append(f"{HOME} (your home folder)")
        return f"{_PUT_BACK}{', '.join(hidden)}\n{masked}" if hidden and not masked.startswith(_PUT_BACK) else masked

    def command(self, command: str) -> str:
        """A command line that a shell still reads as the same words."""
        words = _words(command)
        secrets = _flag_values(words)
        masked = [
            self(word.removesuffix(secrets[at]) + HIDDEN if at in secrets else word) for at, word in enumerate(words)
        ]
        # Some text is private only by the word before it.
        together = self(" ".join(masked))
        if words and shlex.join(words) == command:
            parts = iter(together.split(" "))
            if together.count(" ") == " ".join(masked).count(" "):
                masked = [" ".join(next(parts) for _ in word.split(" ")) for word in masked]
                return " ".join(
                    shlex.quote(old) if new == old else _quoted(new) for old, new in zip(words, masked, strict=True)
                )
        return self(command)

    def settings(self, value: Any, strength: Hint = Hint.NONE, key: str = "") -> Any:
        """Parsed JSON."""
        if isinstance(value, dict):
            return {
                self(name): self.settings(item, _inherited(name, key, strength), name) for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.settings(item, strength, key) for item in value]
        if isinstance(value, str):
            if is_secret(strength, value):
                return HIDDEN
            # With its key before it, an address is told from a version.
            named = f'{key}="' if re.fullmatch(r"[\w-]{1,80}", key) else ""
            text = Edited(named + value, network_addresses(named + value)).text.removeprefix(named)
            return self(text) if text != value or "version" not in key else self.name(value)
        return HIDDEN if strength is Hint.CERTAIN and type(value) is int and value >= 10**4 else value
